//! How far to run a drafter that takes a step of its own for each token.

use super::{cost::Budget, rate::Rate};

/// The most tokens that such a drafter guesses at once.
pub const DEEPEST: usize = 8;
/// A drafter that is not worth running is tried again after this many times its cost, in case the
/// text has changed.
const PATIENCE: f32 = 100.0;

/// What is known of one drafter.
#[derive(Debug)]
pub struct Record {
    /// How often its first guess is right, and a later one after right ones.
    right: [Rate; 2],
    /// The cost of a guess, in steps of the main model.
    cost: Rate,
    idle_steps: f32,
}

impl Record {
    pub fn new(believed_cost: f32) -> Self {
        Self { right: [0.7, 0.65].map(Rate::new), cost: Rate::new(believed_cost), idle_steps: 0.0 }
    }

    /// How many tokens to guess, if that beats a draft that is already there with `rival` speed.
    pub fn depth(&mut self, budget: Budget, rival: f32, rival_rows: usize) -> usize {
        let (mut chance, mut expected, mut best) = (1.0, 1.0, (0, rival));
        for depth in 1..budget.most.min(DEEPEST + 1) {
            chance *= self.right[usize::from(depth > 1)].get();
            expected += chance;
            let speed = budget.speed(depth + 1, expected, depth as f32 * self.cost.get());
            if speed > best.1 {
                best = (depth, speed);
            }
        }
        self.idle_steps += 1.0;
        let trial_cost = self.cost.get() + budget.costs.of(2) - 1.0;
        let is_due = rival_rows == 1 && self.idle_steps > PATIENCE * trial_cost;
        let depth = best.0.max(is_due.into());
        if depth > 0 {
            self.idle_steps = 0.0;
        }
        depth
    }

    /// Notes that some guesses took this many `steps` of the main model.
    pub fn timed(&mut self, guesses: usize, steps: f32) {
        self.cost.record(steps / guesses as f32);
    }

    /// Notes that the first `right` of some guesses were accepted.
    pub fn judged(&mut self, guesses: usize, right: usize) {
        for index in 0..guesses.min(right + 1) {
            self.right[index.min(1)].record(index < right);
        }
    }
}
