//! The checkpoints in memory, under a budget.

use std::collections::VecDeque;

use plait_plan::{Block, Program, State, StateLayout};

use super::{
    Odds,
    tree::{NodeId, Place, Tree},
};
use crate::Result;

/// How many evicted checkpoints are remembered, to explain misses.
const REMEMBERED: usize = 4096;

struct Checkpoint {
    state: State,
    odds: Odds,
    /// The clock at its last use.
    used: f64,
    fingerprint: u64,
}

pub(super) struct Resident {
    tree: Tree<Checkpoint>,
    budget: usize,
    /// How many checkpoints hold each block, by its number.
    holders: Vec<u32>,
    /// Of those blocks, and of each checkpoint's table of them.
    block_bytes: usize,
    /// Rises to the worth of each evicted checkpoint, and a little with each new one, so that one
    /// which is never used again is overtaken in the end, however much it could save.
    clock: f64,
    /// The lengths and fingerprints of the latest evictions.
    evicted: VecDeque<(usize, u64)>,
}

/// The best start that memory has for some tokens.
pub(crate) struct Found {
    /// The tokens that need not be computed.
    pub position: usize,
    /// The tokens that are known from an earlier text.
    pub matched: usize,
    /// Whether that text goes on after them.
    pub goes_on: bool,
    source: Option<NodeId>,
}

impl Resident {
    pub fn new(budget: usize) -> Self {
        let (holders, evicted) = Default::default();
        Self { tree: Tree::new(), budget, holders, block_bytes: 0, clock: 0.0, evicted }
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    /// The size of everything that the checkpoints hold, with shared blocks counted once.
    pub fn bytes(&self) -> usize {
        self.block_bytes + self.tree.tokens() * size_of::<u32>()
    }

    pub fn find(&self, tokens: &[u32], layout: &StateLayout) -> Found {
        let Place { node, matched, goes_on } = self.tree.walk(tokens);
        let mut later = self.tree.below(node).take_while(|_| layout.register_bytes() == 0);
        let rewound =
            later.find(|(_, later)| matched > 0 && later.state.can_rewind(matched, layout));
        let best = rewound
            .or_else(|| self.tree.above(node).find(|(_, kept)| kept.state.position() <= matched));
        let position = best.map_or(0, |(_, best)| best.state.position().min(matched));
        Found { position, matched, goes_on, source: best.map(|(node, _)| node) }
    }

    /// The state that was just `found`.
    pub fn take(&mut self, found: &Found, program: &mut dyn Program) -> Result<State> {
        let Some(checkpoint) = found.source.and_then(|node| self.tree.value(node).as_mut()) else {
            return Ok(program.new_state()?);
        };
        (checkpoint.used, checkpoint.odds) = (self.clock, Odds::Good);
        super::fork_at(&checkpoint.state, found.position, program)
    }

    /// Keeps a fork of `state`, which has read `tokens`, at the cost of other checkpoints.
    pub fn keep(
        &mut self,
        tokens: &[u32],
        state: &State,
        mut odds: Odds,
        program: &mut dyn Program,
    ) -> Result<()> {
        if self.budget == 0 {
            return Ok(());
        }
        let fingerprint = fingerprints(tokens).last().unwrap_or(0);
        if state.blocks().map(|block| size_of::<Block>() + block.bytes).sum::<usize>()
            + size_of_val(tokens)
            > self.budget
        {
            self.remember(tokens.len(), fingerprint);
            return Ok(());
        }
        let mut state = program.fork(state)?;
        let known = self.tree.tokens();
        let node = self.tree.reach(tokens);
        self.clock += (self.tree.tokens() - known) as f64 / self.budget as f64;
        if let Some(same) = self.tree.value(node).take() {
            program.release(state)?;
            (state, odds) = (same.state, odds.max(same.odds));
        } else {
            for block in state.blocks() {
                self.holders.resize(self.holders.len().max(block.id + 1), 0);
                let holders = &mut self.holders[block.id];
                self.block_bytes +=
                    size_of::<Block>() + if *holders == 0 { block.bytes } else { 0 };
                *holders += 1;
            }
        }
        *self.tree.value(node) = Some(Checkpoint { state, odds, used: self.clock, fingerprint });
        while self.bytes() > self.budget && self.evict(Some(node), program)? {}
        Ok(())
    }

    /// Drops the checkpoint of least worth, unless there is none but the `spared` one.
    pub fn evict(&mut self, spared: Option<NodeId>, program: &mut dyn Program) -> Result<bool> {
        // One that frees nothing now is worth no more than if it had a page to itself.
        let least_bytes = program.storage().0.bytes_for(1);
        let others = self.tree.all().filter(|&(node, _)| Some(node) != spared);
        let worths = others.map(|(node, kept)| (node, self.worth(node, kept, least_bytes)));
        let least = worths.min_by(|(_, one), (_, other)| one.total_cmp(other));
        let Some((node, worth)) = least else { return Ok(false) };
        self.clock = self.clock.max(worth);
        let Checkpoint { state, fingerprint, .. } = self.tree.remove(node).expect("it was listed");
        for block in state.blocks() {
            let holders = &mut self.holders[block.id];
            *holders -= 1;
            self.block_bytes -= size_of::<Block>() + if *holders == 0 { block.bytes } else { 0 };
        }
        self.remember(state.position(), fingerprint);
        program.release(state)?;
        Ok(true)
    }

    /// The tokens that a checkpoint saves over the one before it, for each byte that only it holds.
    fn worth(&self, node: NodeId, checkpoint: &Checkpoint, least_bytes: usize) -> f64 {
        let Checkpoint { state, odds, used, .. } = checkpoint;
        let before = self.tree.above(node).nth(1).map_or(0, |(_, before)| before.state.position());
        let own = state.blocks().filter(|block| self.holders[block.id] == 1);
        let bytes = own.map(|block| block.bytes).sum::<usize>().max(least_bytes);
        used + odds.weight() * (state.position() - before) as f64 / bytes as f64
    }

    fn remember(&mut self, length: usize, fingerprint: u64) {
        self.evicted.truncate(REMEMBERED - 1);
        self.evicted.push_front((length, fingerprint));
    }

    /// The longest prefix of `tokens` whose checkpoint there was no room for.
    pub fn longest_evicted(&self, tokens: &[u32]) -> usize {
        let prefixes: Vec<u64> = fingerprints(tokens).collect();
        let ours =
            self.evicted.iter().filter(|(length, hash)| prefixes.get(length - 1) == Some(hash));
        ours.map(|&(length, _)| length).max().unwrap_or(0)
    }
}

/// A hash of each prefix. A collision could only misname the reason for a miss.
fn fingerprints(tokens: &[u32]) -> impl Iterator<Item = u64> {
    tokens.iter().scan(1_u64, |hash, &token| {
        *hash = (hash.rotate_left(23) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Some(*hash)
    })
}
