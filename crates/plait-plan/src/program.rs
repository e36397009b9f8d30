//! What a backend makes of a plan.

use std::{sync::atomic::Ordering, time::Duration};

use crate::{
    CacheFormat, DRAFT_STEP_ROWS, Error, Memory, Op, Result, Span, Stage, State, StateLayout,
    span::Draft,
};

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

/// Time spent, indexed by [`Stage`].
pub type StageTimes = [Duration; Stage::ALL.len()];

/// The logits that share one of [`Program::peaks`].
pub const PEAK_RUN: usize = 128;

/// Computes some operations on behalf of a backend that has no room for their matrices.
pub trait Host: Send {
    /// Its number for an [`Op::Embed`], [`Op::Linear`] or [`Op::Experts`] that it computes.
    fn find(&self, op: &Op) -> Option<usize>;

    /// Computes operation number `op` for a row of each token. Every input holds all those rows.
    fn compute(&mut self, op: usize, tokens: &[u32], inputs: &[&[f32]]) -> Result<&[f32]>;
}

/// A compiled plan. Callers use the provided methods, and backends supply the others.
pub trait Program: Send {
    /// The layout of this program's states, and the memory that holds them.
    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory);

    /// Computes a step that [`Program::step`] has checked and found pages for.
    fn compute(&mut self, spans: &[Span]) -> Result<()>;

    /// Writes to `state` what a `path` of the last step's span number `span` would have, had it not
    /// been a draft. [`Program::accept`] has checked the path and found pages for it.
    fn replay(&mut self, state: &mut State, span: usize, path: &[usize]) -> Result<()>;

    /// Runs the head on the last token of a `chain`, a draft that [`Program::guess`] has checked.
    /// The calls just before this one were for its earlier tokens. Returns the logits.
    fn compute_head(&mut self, chain: &Span) -> Result<&[f32]>;

    /// The wanted rows of one of the plan's outputs in the last step, span after span.
    fn output(&self, index: usize) -> &[f32];

    /// For each wanted row of the last step's logits, the highest of each [`PEAK_RUN`] of them, or
    /// NaN where one is not finite. A backend that finds these saves the sampler a pass over all.
    fn peaks(&self) -> Option<&[f32]> {
        None
    }

    /// The time spent in each stage since the last call.
    fn take_times(&mut self) -> StageTimes;

    /// The state of an empty sequence.
    fn new_state(&mut self) -> Result<State> {
        let (layout, memory) = self.storage();
        State::new(layout, memory)
    }

    /// A state that is the same for now. The two share their memory until they part ways.
    fn fork(&mut self, state: &State) -> Result<State> {
        let (layout, memory) = self.storage();
        state.fork(layout, memory)
    }

    /// Makes a state's memory available to other sequences.
    fn release(&mut self, state: State) -> Result<()> {
        let (layout, memory) = self.storage();
        state.release(layout, memory)
    }

    /// Reads each span's tokens into its state, except for drafts. A step that is refused changes
    /// nothing.
    fn step(&mut self, spans: &mut [Span]) -> Result<()> {
        let (layout, memory) = self.storage();
        layout.check(spans)?;
        let step = layout.steps.fetch_add(1, Ordering::Relaxed) + 1;
        for span in spans.iter_mut().filter(|span| span.parents.is_none()) {
            span.state.reserve(span.tokens.len(), layout, memory)?;
        }
        self.compute(spans)?;
        let (layout, memory) = self.storage();
        for (index, span) in spans.iter_mut().enumerate() {
            match span.parents {
                Some(parents) => span.state.draft = Some(Draft::new(step, index, parents)),
                None => span.state.advance(span.tokens.len(), layout, memory),
            }
        }
        Ok(())
    }

    /// Runs the plan's head from `token`, which follows a `state` whose last outputs were wanted.
    /// `choose` gets each guess's logits, and gives the token to go on from, if any. The state
    /// stays as it is, but the last step's outputs and drafts are lost.
    fn guess(
        &mut self,
        state: &mut State,
        token: u32,
        choose: &mut dyn FnMut(&[f32]) -> Option<u32>,
    ) -> Result<()> {
        let parents: [usize; DRAFT_STEP_ROWS] = std::array::from_fn(|index| index);
        let mut tokens = [token; DRAFT_STEP_ROWS];
        for last in 0..DRAFT_STEP_ROWS {
            let chain = [Span::draft(state, &tokens[..=last], &parents[..last])];
            let (layout, _) = self.storage();
            layout.check(&chain)?;
            layout.steps.fetch_add(1, Ordering::Relaxed);
            match (choose(self.compute_head(&chain[0])?), tokens.get_mut(last + 1)) {
                (Some(chosen), Some(next)) => *next = chosen,
                _ => break,
            }
        }
        Ok(())
    }

    /// Reads into `state` the tokens of its draft in the last step, from the first to `last`. The
    /// step's outputs stay readable.
    fn accept(&mut self, state: &mut State, last: usize) -> Result<()> {
        let (layout, memory) = self.storage();
        state.check(layout)?;
        let step = layout.steps.load(Ordering::Relaxed);
        let draft = state.draft.filter(|draft| draft.step == step && last < draft.tokens);
        let draft = draft.ok_or(Error::NoSuchDraft(last))?;
        let mut room = [0; DRAFT_STEP_ROWS];
        let path = draft.path_to(last, &mut room);
        state.reserve(path.len(), layout, memory)?;
        self.replay(state, draft.span, path)?;
        let (layout, memory) = self.storage();
        state.advance(path.len(), layout, memory);
        Ok(())
    }
}
