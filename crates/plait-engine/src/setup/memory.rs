//! The memory that a setup takes. Unless they say otherwise, sizes are of its device's memory.

use plait_plan::{DRAFT_STEP_ROWS, StateLayout};

use super::Setup;
use crate::{Error, Result};

impl Setup {
    /// Refuses a setup that needs more memory than is available.
    pub fn check_memory(&self) -> Result<()> {
        let (weights, available) = (self.weight_bytes(), self.available_bytes());
        let (path, context) = (self.path.clone(), self.context());
        let state = self.reserved(self.sequence_bytes());
        if let Some(gpu) = self.gpu().map(ToString::to_string) {
            let (hosted, limit) = (self.hosted_bytes(), self.state_limit());
            if hosted > self.host_available {
                let available = self.host_available;
                return Err(Error::TooLargeForBoth { path, gpu, hosted, available });
            } else if weights.saturating_add(state) > available {
                return Err(Error::TooLargeForGpu {
                    path,
                    gpu,
                    weights,
                    state,
                    context,
                    available,
                });
            } else if self.state_budget() > limit {
                return Err(Error::StateLimit { gpu, state: self.state_budget(), context, limit });
            }
        } else if weights.saturating_add(state) > available {
            return Err(Error::TooLarge { path, weights, state, context, available });
        }
        match self.checkpoint_budget() {
            budget if self.reserved(budget) <= available - weights => Ok(()),
            budget => Err(Error::BudgetTooLarge { budget, weights, available }),
        }
    }

    /// Whether it fits with a twentieth of the memory left for all else.
    pub(super) fn fits_with_margin(&self) -> bool {
        let available = self.available_bytes();
        self.total_bytes() <= available - available / 20
            && self.sequence_bytes() <= self.state_limit()
    }

    pub(crate) fn layout(&self) -> StateLayout {
        match self.gpu() {
            Some(gpu) => gpu.backend.state_layout(&self.plan, &self.settings),
            None => StateLayout::new(&self.plan, &self.settings),
        }
    }

    /// The memory for weights and buffers.
    pub fn weight_bytes(&self) -> usize {
        match &self.placed {
            Some(placed) => {
                let is_hosted = |op: &_| placed.split.is_hosted(op);
                placed.gpu.backend.memory_needed(&self.plan, &self.settings, &is_hosted)
            }
            None => plait_cpu::memory_needed(&self.plan, &self.settings, &self.cpu),
        }
    }

    /// The main memory for the part of a model that its GPU has no room for.
    pub fn hosted_bytes(&self) -> usize {
        self.placed.as_ref().filter(|placed| placed.split.hosted > 0).map_or(0, |placed| {
            let is_hosted = |op: &_| placed.split.is_hosted(op);
            plait_cpu::host_memory_needed(&self.plan, &is_hosted, &self.settings, &self.cpu)
        })
    }

    /// The memory that a sequence of this many tokens takes.
    pub fn state_bytes(&self, tokens: usize) -> usize {
        self.layout().bytes_for(tokens)
    }

    /// The state of every sequence at its longest. A GPU cannot overdraw for a step, so there it
    /// includes the copies that a step may make.
    fn sequence_bytes(&self) -> usize {
        let layout = self.layout();
        let copies = self.gpu().map_or(0, |_| layout.growth_bytes(DRAFT_STEP_ROWS));
        layout.bytes_for(self.context()).saturating_mul(self.sequences).saturating_add(copies)
    }

    /// What it takes to hold this much state.
    fn reserved(&self, state: usize) -> usize {
        state.saturating_add(self.gpu().map_or(0, |_| state / 8))
    }

    fn state_limit(&self) -> usize {
        self.gpu().map_or(usize::MAX, |gpu| gpu.backend.state_limit())
    }

    /// The memory in use when every sequence has filled its context.
    pub fn total_bytes(&self) -> usize {
        let state = self.sequence_bytes();
        let checkpoints = self.gpu().and(self.checkpoint_bytes).unwrap_or(0);
        self.weight_bytes().saturating_add(self.reserved(state.max(checkpoints)))
    }

    /// The most memory that checkpoints hold.
    pub fn checkpoint_budget(&self) -> usize {
        let half = || self.available_bytes().saturating_sub(self.weight_bytes()) / 2;
        self.checkpoint_bytes.unwrap_or_else(|| half().min(self.state_limit()))
    }

    /// The most memory for checkpoints and running requests together. On the CPU, that is what the
    /// weights leave, less a twentieth of the whole if that can be spared. A GPU reserves it at the
    /// start, so there it is only what the sequences or the checkpoints need.
    pub fn state_budget(&self) -> usize {
        if self.placed.is_some() {
            return self.sequence_bytes().max(self.checkpoint_budget());
        }
        let most = (self.host_available - self.host_available / 20).max(self.total_bytes());
        (most - self.weight_bytes()).max(self.checkpoint_budget())
    }

    /// The most memory that it is sure to take.
    pub(super) fn taken_bytes(&self) -> usize {
        match self.placed {
            Some(_) => self.weight_bytes().saturating_add(self.reserved(self.state_budget())),
            None => self.total_bytes(),
        }
    }

    /// The memory that is still free when every sequence has filled its context.
    pub fn spare_bytes(&self) -> usize {
        self.available_bytes().saturating_sub(self.taken_bytes())
    }

    /// The memory that it was fitted to.
    pub fn available_bytes(&self) -> usize {
        match &self.placed {
            Some(placed) if placed.gpu.shares_memory => {
                placed.available.min(self.host_available.saturating_sub(self.hosted_bytes()))
            }
            Some(placed) => placed.available,
            None => self.host_available,
        }
    }
}
