use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plait_plan::{Program, Span, State};

use crate::{Error, Result, Sampler, Setup, StageTimes, logits};

/// A model that is ready to compute, for any number of [`Sequence`]s.
pub struct Engine {
    setup: Setup,
    program: Box<dyn Program>,
    dropped: Arc<Dropped>,
}

/// The states of an engine's dropped sequences, whose memory only its program can take back.
#[derive(Debug, Default)]
struct Dropped(Mutex<Vec<State>>);

impl Dropped {
    fn states(&self) -> MutexGuard<'_, Vec<State>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Some tokens and what a model remembers of them. Dropping it leaves its memory to the engine's
/// other sequences.
#[derive(Debug)]
pub struct Sequence {
    /// `None` until the first token is read.
    state: Option<State>,
    tokens: Vec<u32>,
    dropped: Arc<Dropped>,
}

impl Engine {
    /// Packs the weights, which is the slow part of loading.
    pub fn new(setup: Setup) -> Result<Self> {
        setup.check_memory()?;
        let program = plait_cpu::compile(&setup.plan, &setup.settings, &setup.cpu)?;
        Ok(Self { setup, program, dropped: Arc::default() })
    }

    /// What it was made from.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// An empty sequence. It takes memory as it grows.
    pub fn sequence(&self) -> Sequence {
        let tokens = Vec::with_capacity(self.setup.context());
        Sequence { state: None, tokens, dropped: Arc::clone(&self.dropped) }
    }

    /// A copy of `sequence` that goes its own way.
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Sequence> {
        self.reclaim()?;
        let mut fork = self.sequence();
        fork.state = sequence.state.as_ref().map(|state| self.program.fork(state)).transpose()?;
        fork.tokens.extend(&sequence.tokens);
        Ok(fork)
    }

    /// Reads up to [`Setup::step_rows`] tokens, and gives a row of logits for each of the last
    /// `wanted` of them.
    pub fn step(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        wanted: usize,
    ) -> Result<&[f32]> {
        if !Arc::ptr_eq(&self.dropped, &sequence.dropped) {
            return Err(plait_plan::Error::ForeignState.into());
        }
        self.reclaim()?;
        let state = match &mut sequence.state {
            Some(state) => state,
            empty => empty.insert(self.program.new_state()?),
        };
        self.program.step(&mut [Span::new(state, tokens, wanted)])?;
        sequence.tokens.extend(tokens);
        let rows = self.program.output(0);
        if !logits::all_finite(rows) {
            let (path, position) = (self.setup.path.clone(), sequence.tokens.len());
            return Err(Error::NotFinite { path, position });
        }
        Ok(rows)
    }

    /// Reads as many tokens off the front of `unread` as fit in a step. If they were the last,
    /// samples the token that follows them.
    pub fn advance(
        &mut self,
        sequence: &mut Sequence,
        unread: &mut &[u32],
        sampler: &mut Sampler,
    ) -> Result<Option<u32>> {
        let (now, later) = unread.split_at(unread.len().min(self.setup.step_rows()));
        let logits = self.step(sequence, now, usize::from(later.is_empty()))?;
        *unread = later;
        Ok(later.is_empty().then(|| sampler.sample(logits, sequence.tokens.len())))
    }

    /// The time spent in each stage of the model since the last call.
    pub fn take_times(&mut self) -> StageTimes {
        self.program.take_times()
    }

    fn reclaim(&mut self) -> Result<()> {
        Ok(self.dropped.states().drain(..).try_for_each(|state| self.program.release(state))?)
    }
}

impl Sequence {
    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Forgets every token.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.dropped.states().extend(self.state.take());
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.clear();
    }
}
