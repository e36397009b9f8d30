//! State that the caller holds: read, fork, rewind, save and restore.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plait_plan::{Span, State};

use crate::{Engine, Result, checkpoints::Odds, error::require, logits::Logits};

/// The states of an engine's dropped sequences, whose memory only its program can take back.
#[derive(Debug, Default)]
pub(crate) struct Dropped(Mutex<Vec<State>>);

impl Dropped {
    fn states(&self) -> MutexGuard<'_, Vec<State>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Some tokens and what a model remembers of them. Unlike a checkpoint, it is never evicted.
/// Dropping it gives its memory back to the engine.
#[derive(Debug)]
pub struct Sequence {
    /// `None` until the first token is read.
    pub(crate) state: Option<State>,
    tokens: Vec<u32>,
    /// Whether the last token is known to have given finite logits.
    is_sound: bool,
    dropped: Arc<Dropped>,
}

impl Engine {
    /// An empty sequence. It takes memory as it grows.
    pub fn sequence(&self) -> Sequence {
        self.sequence_of(None, &[])
    }

    /// A copy of `sequence` that goes its own way. They share memory until then.
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Sequence> {
        self.check_owner(sequence)?;
        let state = sequence.state.as_ref().map(|state| self.program.fork(state)).transpose()?;
        let mut fork = self.sequence_of(state, &sequence.tokens);
        fork.is_sound = sequence.is_sound;
        Ok(fork)
    }

    /// Reads tokens, and gives a row of logits for each of the last `wanted` of them, which may be
    /// at most [`crate::Setup::step_rows`]. If they are refused, nothing changes.
    pub fn read(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        wanted: usize,
    ) -> Result<&[f32]> {
        self.check_owner(sequence)?;
        self.setup.check_prompt(sequence.tokens.len() + tokens.len())?;
        self.setup.check_tokens(tokens)?;
        let rows = self.setup.step_rows();
        let most = rows.min(tokens.len());
        require(wanted <= most, "the rows of logits", wanted, format_args!("at most {most}"))?;
        self.reclaim();
        let program = &mut *self.program;
        // Counted from the end, so that the wanted rows share a step.
        for (later, chunk) in tokens.rchunks(rows).enumerate().rev() {
            let growth = program.storage().0.growth_bytes(chunk.len());
            self.checkpoints.make_room(growth, program)?;
            let state = match &mut sequence.state {
                Some(state) => state,
                empty => empty.insert(program.new_state()?),
            };
            program.step(&mut [Span::new(state, chunk, if later == 0 { wanted } else { 0 })])?;
            sequence.tokens.extend(chunk);
            sequence.is_sound = false;
        }
        if wanted == 0 {
            return Ok(&[]);
        }
        self.setup.check_logits(Logits::of(program), sequence.tokens.len())?;
        sequence.is_sound = true;
        Ok(program.output(0))
    }

    /// Makes `sequence` forget the tokens from `position` on. Where the model cannot go back, it
    /// reads on from the nearest checkpoint.
    pub fn rewind(&mut self, sequence: &mut Sequence, position: usize) -> Result<()> {
        self.check_owner(sequence)?;
        let length = sequence.tokens.len();
        let expected = format_args!("at most the sequence's {length} tokens");
        require(position <= length, "the position to rewind to", position, expected)?;
        let (layout, memory) = self.program.storage();
        match &mut sequence.state {
            Some(state) if state.can_rewind(position, layout) => {
                state.rewind(position, layout, memory)?;
                sequence.tokens.truncate(position);
            }
            _ => {
                let tokens = &sequence.tokens[..position];
                let mut rewound = self.restore(tokens)?;
                let rest = &tokens[rewound.tokens.len()..];
                if !rest.is_empty() {
                    self.read(&mut rewound, rest, 1)?;
                }
                *sequence = rewound;
            }
        }
        Ok(())
    }

    /// Keeps `sequence` as a checkpoint, for [`Self::restore`] and for requests. Its last
    /// [`Self::read`] must have given logits, which show that its state is sound.
    pub fn save(&mut self, sequence: &Sequence) -> Result<()> {
        self.check_owner(sequence)?;
        match sequence.state.as_ref().filter(|state| state.position() > 0) {
            Some(_) if !sequence.is_sound => Err(crate::Error::Unchecked),
            Some(state) => {
                self.checkpoints.keep(&sequence.tokens, state, Odds::Good, &mut *self.program)
            }
            None => Ok(()),
        }
    }

    /// A sequence of as many of `tokens` as checkpoints in memory or on disk can supply, which may
    /// be none. Nothing is computed.
    pub fn restore(&mut self, tokens: &[u32]) -> Result<Sequence> {
        let program = &mut *self.program;
        let found = self.checkpoints.find(tokens, program);
        let (state, _) = self.checkpoints.resume(tokens, &found, program)?;
        let tokens = &tokens[..state.position()];
        Ok(self.sequence_of(Some(state), tokens))
    }

    fn sequence_of(&self, state: Option<State>, tokens: &[u32]) -> Sequence {
        let dropped = Arc::clone(&self.dropped);
        Sequence { state, tokens: tokens.to_vec(), is_sound: true, dropped }
    }

    fn check_owner(&self, sequence: &Sequence) -> Result<()> {
        let is_ours = Arc::ptr_eq(&self.dropped, &sequence.dropped);
        if is_ours { Ok(()) } else { Err(plait_plan::Error::ForeignState.into()) }
    }

    pub(crate) fn reclaim(&mut self) {
        for state in self.dropped.states().drain(..) {
            self.program.release(state).expect("a sequence's state comes from its own engine");
        }
    }
}

impl Sequence {
    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.dropped.states().extend(self.state.take());
    }
}
