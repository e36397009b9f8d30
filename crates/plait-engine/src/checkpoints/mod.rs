//! States to resume from, in memory and on disk.

mod marks;
mod resident;
mod tree;

use std::fmt;

use plait_plan::{Program, State};

pub(crate) use self::marks::{Marks, WORTH_A_STOP};
pub(crate) use self::resident::Found;
use self::resident::Resident;
use crate::{Error, Result, Setup, disk::Disk};

/// Loading a token from disk is taken to be this many times as fast as computing it.
const DISK_ADVANTAGE: usize = 64;

/// Why a prompt did not simply continue from an earlier text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Miss {
    /// The engine keeps no checkpoints.
    Off,
    /// No text that is remembered starts like it.
    Unseen,
    /// It parts from the closest earlier text.
    Diverged {
        /// The number of tokens that they share.
        at: usize,
    },
    /// It ends within an earlier text, which has no checkpoint there.
    Shortened,
    /// The budget had no room for a checkpoint that it could have used.
    Evicted {
        /// That checkpoint's position.
        at: usize,
    },
    /// Its checkpoint on disk could not be read.
    Unreadable,
}

impl fmt::Display for Miss {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Off => write!(out, "checkpoints are off"),
            Self::Unseen => write!(out, "no remembered text starts like the prompt"),
            Self::Diverged { at } => {
                write!(out, "the prompt parts from an earlier one at token {at}")
            }
            Self::Shortened => write!(out, "the prompt ends between an earlier one's checkpoints"),
            Self::Evicted { at } => {
                write!(out, "there was no room for the checkpoint at token {at}")
            }
            Self::Unreadable => write!(out, "the checkpoint on disk could not be read"),
        }
    }
}

/// How likely a checkpoint is to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Odds {
    /// It is only there in case a prompt parts somewhere after it.
    Long,
    /// Texts are known to end or part there.
    Good,
}

impl Odds {
    fn weight(self) -> f64 {
        if self == Self::Good { 1.0 } else { 1.0 / 16.0 }
    }
}

pub(crate) struct Checkpoints {
    resident: Resident,
    pub disk: Option<Disk>,
    /// The most memory for all state, that of running requests included.
    room: usize,
    /// Whether any state can go back to any position, so that one checkpoint serves a whole text.
    rewinds: bool,
}

impl Checkpoints {
    pub fn new(setup: &Setup) -> Self {
        let (logs, registers) = (setup.plan.logs(), setup.plan.registers());
        Self {
            resident: Resident::new(setup.checkpoint_budget()),
            disk: None,
            room: setup.state_budget(),
            rewinds: registers.is_empty() && logs.iter().all(|log| log.window.is_none()),
        }
    }

    pub fn bytes(&self) -> usize {
        self.resident.bytes()
    }

    pub fn room(&self) -> usize {
        self.room
    }

    pub fn are_kept(&self) -> bool {
        self.disk.is_some() || self.resident.budget() > 0
    }

    /// Whether a prompt needs checkpoints along the way.
    pub fn need_marks(&self) -> bool {
        self.disk.is_some() || (self.resident.budget() > 0 && !self.rewinds)
    }

    pub fn find(&self, tokens: &[u32], program: &mut dyn Program) -> Found {
        self.resident.find(tokens, program.storage().0)
    }

    /// The state after as many of `tokens` as need no computing: what was just `found`, or better.
    pub fn resume(
        &mut self,
        tokens: &[u32],
        found: &Found,
        program: &mut dyn Program,
    ) -> Result<(State, Option<Miss>)> {
        let mut state = self.resident.take(found, program)?;
        let (mut rest, mut unreadable) = (tokens, false);
        while let Some(stored) = self.disk.as_mut().map(|disk| disk.longest(rest))
            && stored > state.position() + stored / DISK_ADVANTAGE
        {
            let bytes = program.storage().0.bytes_for(stored);
            self.make_room(bytes, program)?;
            match self.disk.as_mut().and_then(|disk| disk.load(&rest[..stored], program)) {
                Some(loaded) => {
                    program.release(std::mem::replace(&mut state, loaded))?;
                    self.resident.keep(&rest[..stored], &state, Odds::Good, program)?;
                }
                None => (rest, unreadable) = (&rest[..stored - 1], true),
            }
        }
        let miss = self.explain(tokens, found, state.position());
        Ok((state, if unreadable { Some(Miss::Unreadable) } else { miss }))
    }

    /// Why no more than `position` of `tokens` could be skipped.
    pub fn explain(&self, tokens: &[u32], found: &Found, position: usize) -> Option<Miss> {
        let evicted = self.resident.longest_evicted(tokens);
        match found.matched {
            _ if position == tokens.len() => None,
            _ if evicted > position => Some(Miss::Evicted { at: evicted }),
            at if at < position || (at == position && at > 0 && !found.goes_on) => None,
            0 if !self.are_kept() => Some(Miss::Off),
            0 => Some(Miss::Unseen),
            at if at == tokens.len() => Some(Miss::Shortened),
            at => Some(Miss::Diverged { at }),
        }
    }

    /// Keeps `state`, which has read the start of `tokens`, and whose last logits were finite.
    pub fn keep(
        &mut self,
        tokens: &[u32],
        state: &State,
        odds: Odds,
        program: &mut dyn Program,
    ) -> Result<()> {
        let tokens = &tokens[..state.position()];
        if let Some(disk) = self.disk.as_mut().filter(|_| odds == Odds::Good) {
            disk.save(tokens, state, program);
        }
        self.resident.keep(tokens, state, odds, program)
    }

    /// Evicts until `bytes` more of state fit, or nothing is left to evict.
    pub fn make_room(&mut self, bytes: usize, program: &mut dyn Program) -> Result<()> {
        while program.storage().1.used_bytes().saturating_add(bytes) > self.room {
            // States that wait to be written hold memory too.
            self.flush(program);
            let is_enough = program.storage().1.used_bytes().saturating_add(bytes) <= self.room;
            if is_enough || !self.resident.evict(None, program)? {
                break;
            }
        }
        Ok(())
    }

    /// If `error` says that the free memory is in pieces too small, frees more, and says if it could.
    pub fn relieve(&mut self, error: &Error, program: &mut dyn Program) -> Result<bool> {
        if !matches!(error, Error::Plan(plait_plan::Error::NoRoom { .. })) {
            return Ok(false);
        }
        let used = program.storage().1.used_bytes();
        self.flush(program);
        Ok(program.storage().1.used_bytes() < used || self.resident.evict(None, program)?)
    }

    /// Evicts until the checkpoints in memory hold at most `bytes`.
    pub fn trim(&mut self, bytes: usize, program: &mut dyn Program) -> Result<()> {
        while self.bytes() > bytes && self.resident.evict(None, program)? {}
        Ok(())
    }

    pub fn flush(&mut self, program: &mut dyn Program) {
        if let Some(disk) = &mut self.disk {
            disk.flush(program);
        }
    }
}

/// A fork of `state` that has gone back to `position`, which it must be able to.
pub(crate) fn fork_at(state: &State, position: usize, program: &mut dyn Program) -> Result<State> {
    let mut fork = program.fork(state)?;
    let (layout, memory) = program.storage();
    fork.rewind(position, layout, memory)?;
    Ok(fork)
}
