use std::sync::mpsc::{self, Receiver, Sender};

use plait_plan::{Program, Span, State};

use crate::{Error, Result, Sampler, Setup, StageTimes, logits, plait_cpu};

/// A model that is ready to compute, for any number of [`Sequence`]s.
pub struct Engine {
    setup: Setup,
    program: Box<dyn Program>,
    /// The states of dropped sequences, whose memory only the program can take back.
    dropped: Receiver<State>,
    on_drop: Sender<State>,
}

/// Some tokens and what a model remembers of them. Dropping it leaves its memory to the engine's
/// other sequences.
#[derive(Debug)]
pub struct Sequence {
    /// `None` until the first token is read.
    state: Option<State>,
    tokens: Vec<u32>,
    on_drop: Sender<State>,
}

impl Engine {
    /// Packs the weights, which is the slow part of loading.
    pub fn new(setup: Setup) -> Result<Self> {
        setup.check_memory()?;
        let program = Box::new(plait_cpu::compile(&setup.plan, &setup.settings, &setup.cpu)?);
        let (on_drop, dropped) = mpsc::channel();
        Ok(Self { setup, program, dropped, on_drop })
    }

    /// What it was made from.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// An empty sequence. It takes memory as it grows.
    pub fn sequence(&self) -> Sequence {
        let tokens = Vec::with_capacity(self.setup.context());
        Sequence { state: None, tokens, on_drop: self.on_drop.clone() }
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
        self.reclaim()?;
        let state = match &mut sequence.state {
            Some(state) => state,
            empty => empty.insert(self.program.new_state()?),
        };
        self.program.step(&mut [Span { state, tokens, wanted }])?;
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
        Ok(self.dropped.try_iter().try_for_each(|state| self.program.release(state))?)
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
        if let Some(state) = self.state.take() {
            // If the engine is gone, so is the memory.
            let _ = self.on_drop.send(state);
        }
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.clear();
    }
}
