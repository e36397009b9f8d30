use std::sync::Arc;

use plait_plan::Program;

use crate::{
    DiskOptions, Error, Model, Request, RequestId, Result, Sequence, Setup, Speculation,
    StageTimes, Usage, checkpoints::Checkpoints, disk::Disk, draft::Speculator, job::Job,
    sequence::Dropped,
};

/// A model that is ready to compute, for any number of requests at once.
pub struct Engine {
    pub(crate) setup: Setup,
    pub(crate) program: Box<dyn Program>,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) speculator: Speculator,
    /// The unfinished requests, oldest first.
    pub(crate) jobs: Vec<Job>,
    pub(crate) dropped: Arc<Dropped>,
    submitted: u64,
}

/// The memory that state takes now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryUse {
    /// Bytes of all state, within [`Setup::state_budget`].
    pub state: usize,
    /// Bytes that checkpoints hold, within [`Setup::checkpoint_budget`].
    pub checkpoints: usize,
}

impl Engine {
    /// Packs the weights, which is the slow part of loading. It speculates without a draft model,
    /// and keeps no state on disk.
    pub fn new(setup: Setup) -> Result<Self> {
        Ok(Self {
            program: setup.compile()?,
            checkpoints: Checkpoints::new(&setup),
            speculator: Speculator::new(Speculation::Auto, None, &setup)?,
            jobs: Vec::new(),
            dropped: Arc::default(),
            submitted: 0,
            setup,
        })
    }

    /// Chooses how tokens are guessed ahead, perhaps by a smaller `draft` model. No reply changes.
    pub fn speculate(&mut self, mode: Speculation, draft: Option<Setup>) -> Result<()> {
        self.check_idle()?;
        self.speculator = Speculator::new(mode, draft, &self.setup)?;
        Ok(())
    }

    /// From now on, also keeps checkpoints on disk and finds those of earlier processes there.
    /// `model` is the one that this engine was set up for.
    pub fn use_disk(&mut self, options: &DiskOptions, model: &Model) -> Result<()> {
        self.flush();
        self.checkpoints.disk = Some(Disk::open(options, model, &self.setup)?);
        Ok(())
    }

    /// What it was made from.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// Queues a request for [`Self::step`] to work on, or refuses one that cannot be answered.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let id = RequestId(self.submitted);
        self.jobs.push(Job::new(id, request, &self.setup, &mut self.speculator)?);
        self.submitted += 1;
        Ok(id)
    }

    /// Like [`Self::submit`], but starts from a fork of `sequence`, which the prompt must extend.
    pub fn submit_from(&mut self, sequence: &Sequence, request: Request) -> Result<RequestId> {
        let (read, prompt) = (sequence.tokens(), &request.prompt.tokens);
        if prompt.len() <= read.len() || !prompt.starts_with(read) {
            return Err(Error::NotAContinuation { tokens: read.len() });
        }
        let mut fork = self.fork(sequence)?;
        let id = self.submit(request)?;
        if let Some(state) = fork.state.take() {
            self.set_off(self.jobs.len() - 1, state, 0);
        }
        Ok(id)
    }

    /// Drops a request, and gives its usage unless it was over. Its work is kept as a checkpoint.
    pub fn cancel(&mut self, id: RequestId) -> Option<Usage> {
        let index = self.jobs.iter().position(|job| job.id == id)?;
        let usage = self.jobs[index].usage;
        self.retire(index);
        Some(usage)
    }

    /// What an unfinished request has taken so far.
    pub fn usage(&self, id: RequestId) -> Option<Usage> {
        self.jobs.iter().find(|job| job.id == id).map(|job| job.usage)
    }

    /// The memory that state takes now.
    pub fn memory_use(&mut self) -> MemoryUse {
        self.reclaim();
        let state = self.program.storage().1.used_bytes();
        MemoryUse { state, checkpoints: self.checkpoints.bytes() }
    }

    /// Evicts checkpoints from memory, the least useful first, until they hold at most `bytes`.
    pub fn trim_checkpoints(&mut self, bytes: usize) -> Result<()> {
        self.checkpoints.trim(bytes, &mut *self.program)
    }

    /// Waits until every checkpoint that is bound for disk is there. Dropping the engine does too.
    pub fn flush(&mut self) {
        self.checkpoints.flush(&mut *self.program);
    }

    /// What the disk cache has had to report since the last call, such as a damaged file.
    pub fn take_notices(&mut self) -> Vec<String> {
        self.checkpoints.disk.as_mut().map(Disk::take_notices).unwrap_or_default()
    }

    /// The time spent in each stage of the model since the last call.
    pub fn take_times(&mut self) -> StageTimes {
        self.program.take_times()
    }

    pub(crate) fn check_idle(&self) -> Result<()> {
        if self.jobs.is_empty() { Ok(()) } else { Err(Error::Busy(self.jobs.len())) }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // After a panic in a step, the program is in no condition to be used.
        if !std::thread::panicking() {
            self.flush();
        }
    }
}
