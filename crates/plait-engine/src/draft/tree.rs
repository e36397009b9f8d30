//! A draft, and growing one from matches.

use plait_plan::DRAFT_STEP_ROWS;

use super::{
    cost::Budget,
    suffix::{BRANCHES, Cursor, Matcher, Text},
};

/// A draft must promise this much speed, since the forecasts are rough.
pub const LEAST_SPEED: f32 = 1.03;
/// A token that is less likely than this never repays its row.
const LEAST_CHANCE: f32 = 0.04;

/// Tokens whose parents precede them.
#[derive(Debug)]
pub struct Tree {
    pub tokens: Vec<u32>,
    pub parents: Vec<usize>,
}

impl Tree {
    pub fn new() -> Self {
        let rows = DRAFT_STEP_ROWS;
        Self { tokens: Vec::with_capacity(rows), parents: Vec::with_capacity(rows) }
    }

    pub fn restart(&mut self, root: u32) {
        self.tokens.clear();
        self.parents.clear();
        self.tokens.push(root);
    }

    pub fn push(&mut self, parent: usize, token: u32) {
        self.tokens.push(token);
        self.parents.push(parent);
    }
}

/// A token that could join a tree.
#[derive(Debug)]
struct Bud {
    /// That the whole path to it is right.
    chance: f32,
    parent: usize,
    token: u32,
    cursor: Cursor,
}

/// Room for growing trees.
#[derive(Debug)]
pub struct Grower(Vec<Bud>);

impl Grower {
    pub fn new() -> Self {
        Self(Vec::with_capacity(DRAFT_STEP_ROWS * BRANCHES))
    }

    /// Adds to a lone root the likeliest tokens, as many as give the most speed, and returns that.
    pub fn grow(&mut self, tree: &mut Tree, matcher: &Matcher, text: &Text, budget: Budget) -> f32 {
        let buds = &mut self.0;
        buds.clear();
        let (mut chance, mut cursor, mut expected) = (1.0, text.cursor(), 1.0);
        let (mut best_rows, mut best_speed) = (1, LEAST_SPEED);
        while tree.tokens.len() < budget.most {
            let (guesses, parent) = (matcher.guess(text, &cursor), tree.tokens.len() - 1);
            for guess in guesses.iter() {
                let (token, share) = (guess.token, chance * matcher.rate(guess));
                buds.push(Bud {
                    chance: share,
                    parent,
                    token,
                    cursor: cursor.after(token, &guesses),
                });
                chance -= share;
            }
            let likeliest =
                (0..buds.len()).max_by(|&a, &b| buds[a].chance.total_cmp(&buds[b].chance));
            let Some(at) = likeliest.filter(|&at| buds[at].chance >= LEAST_CHANCE) else { break };
            let bud = buds.swap_remove(at);
            tree.push(bud.parent, bud.token);
            (chance, cursor, expected) = (bud.chance, bud.cursor, expected + bud.chance);
            let speed = budget.speed(tree.tokens.len(), expected, 0.0);
            if speed > best_speed {
                (best_rows, best_speed) = (tree.tokens.len(), speed);
            }
        }
        tree.tokens.truncate(best_rows);
        tree.parents.truncate(best_rows - 1);
        best_speed
    }
}
