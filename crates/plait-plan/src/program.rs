//! What a backend makes of a plan.

use std::time::Duration;

use crate::{CacheFormat, Error, Memory, Result, Stage, State, StateLayout};

/// What every backend must know to compile a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Keeps activations in `f32` rather than rounding them to suit the weights.
    pub exact: bool,
    /// The format of logs.
    pub cache: CacheFormat,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The most tokens in a step.
    pub max_rows: usize,
}

/// The next tokens of one sequence.
#[derive(Debug)]
pub struct Span<'a> {
    /// The sequence so far.
    pub state: &'a mut State,
    /// What it reads now.
    pub tokens: &'a [u32],
    /// How many of the last tokens need their outputs.
    pub wanted: usize,
}

/// Time spent, indexed by [`Stage`].
pub type StageTimes = [Duration; Stage::ALL.len()];

/// A compiled plan. Callers use the provided methods, and backends supply the others.
pub trait Program: Send {
    /// The layout of this program's states, and the memory that holds them.
    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory);

    /// Computes a step that [`Program::step`] has checked and found pages for.
    fn compute(&mut self, spans: &[Span]) -> Result<()>;

    /// The wanted rows of one of the plan's outputs in the last step, span after span.
    fn output(&self, index: usize) -> &[f32];

    /// The time spent in each stage since the last call.
    fn take_times(&mut self) -> StageTimes;

    /// The state of an empty sequence.
    fn new_state(&mut self) -> Result<State> {
        let (layout, memory) = self.storage();
        State::new(layout, memory)
    }

    /// A copy of a state.
    fn fork(&mut self, state: &State) -> Result<State> {
        let (layout, memory) = self.storage();
        if state.follows(layout) { state.duplicate(memory) } else { Err(Error::ForeignState) }
    }

    /// Makes a state's memory available to other sequences.
    fn release(&mut self, state: State) -> Result<()> {
        let (layout, memory) = self.storage();
        if !state.follows(layout) {
            return Err(Error::ForeignState);
        }
        state.release(memory);
        Ok(())
    }

    /// Reads each span's tokens into its state. A step that is refused changes nothing.
    fn step(&mut self, spans: &mut [Span]) -> Result<()> {
        let (layout, memory) = self.storage();
        layout.check(spans)?;
        for span in spans.iter_mut() {
            span.state.reserve(span.tokens.len(), layout, memory)?;
        }
        self.compute(spans)?;
        let (layout, memory) = self.storage();
        spans.iter_mut().for_each(|span| span.state.advance(span.tokens.len(), layout, memory));
        Ok(())
    }
}

impl StateLayout {
    /// Whether a step fits this layout and its settings.
    pub fn check(&self, spans: &[Span]) -> Result<()> {
        let Settings { context, max_rows, .. } = *self.settings();
        let vocabulary = self.vocabulary();
        for &Span { ref state, tokens, wanted } in spans {
            let needed = state.position() + tokens.len();
            if !state.follows(self) {
                return Err(Error::ForeignState);
            } else if needed > context {
                return Err(Error::ContextFull { needed, context });
            } else if tokens.is_empty() || wanted > tokens.len() {
                return Err(Error::BadSpan { tokens: tokens.len(), wanted });
            } else if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary)
            {
                return Err(Error::UnknownToken { token, vocabulary });
            }
        }
        match spans.iter().map(|span| span.tokens.len()).sum() {
            rows if rows > max_rows => Err(Error::StepTooLarge { rows, limit: max_rows }),
            _ => Ok(()),
        }
    }
}
