//! Fitting a model to the machine, before any weight is read.

use std::{path::PathBuf, str::FromStr};

use plait_cpu::CpuOptions;
use plait_plan::{Op, Plan, Settings, StateLayout};

use crate::{CacheFormat, Error, Instructions, Model, Result, error::require, host, logits};

/// Bounds the tables that are sized by the context, whatever a model's file claims.
const MAX_CONTEXT: usize = 1 << 24;
const MAX_THREADS: usize = 1024;
/// A step lists its spans on the stack.
pub(crate) const MOST_RUNNING: usize = 256;
/// A default context shrinks to fit in memory, but one smaller than this is of little use.
const LEAST_DEFAULT_CONTEXT: usize = 1024;

/// What computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The best one present.
    #[default]
    Auto,
    /// The processor.
    Cpu,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            _ => Err(Error::UnknownDevice(name.into())),
        }
    }
}

/// How to run a model. Whatever is `None` is chosen to suit the model and the machine.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What computes.
    pub device: Device,
    /// By default, one for each physical core that the process may use.
    pub threads: Option<usize>,
    /// The most tokens in a sequence. By default the model's own, or the most that fit.
    pub context: Option<usize>,
    /// Keeps activations in `f32` rather than rounding them to suit the weights.
    pub exact: bool,
    /// The format of keys and values. By default `f16`, or `f32` when `exact`.
    pub cache: Option<CacheFormat>,
    /// The most tokens in a step.
    pub step_rows: Option<usize>,
    /// How many full sequences there must be room for. By default, one.
    pub sequences: Option<usize>,
    /// The bytes that may be used. By default, what is available now.
    pub memory: Option<usize>,
    /// The most bytes that checkpoints may hold in memory, or zero for none. By default, half of
    /// what the weights leave.
    pub checkpoint_bytes: Option<usize>,
    /// By default, the best that this processor has.
    pub instructions: Option<Instructions>,
}

/// A model's [`Options`] with every choice made, and the memory that they take.
#[derive(Clone, Debug)]
pub struct Setup {
    pub(crate) path: PathBuf,
    pub(crate) plan: Plan,
    pub(crate) settings: Settings,
    pub(crate) cpu: CpuOptions,
    pub(crate) vocabulary: usize,
    sequences: usize,
    checkpoint_bytes: Option<usize>,
    available: usize,
}

impl Setup {
    /// Makes the choices that `options` leaves open, and refuses a model that does not fit.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let setup = Self::closest(model, options)?;
        setup.check_memory()?;
        Ok(setup)
    }

    /// Like [`Self::new`], but where nothing fits, gives the setup that comes closest.
    pub fn closest(model: &Model, options: &Options) -> Result<Self> {
        let wanted = options.context.unwrap_or(model.context().min(MAX_CONTEXT));
        let threads = options.threads.unwrap_or_else(host::threads);
        let step_rows = options.step_rows.unwrap_or(plait_cpu::STEP_ROWS);
        for (name, value, most) in [
            ("the context", wanted, MAX_CONTEXT),
            ("the number of threads", threads, MAX_THREADS),
            ("the number of tokens in a step", step_rows, MAX_CONTEXT),
        ] {
            require((1..=most).contains(&value), name, value, format_args!("from 1 to {most}"))?;
        }
        let least = options.context.unwrap_or(wanted.min(LEAST_DEFAULT_CONTEXT));
        let cache = if options.exact { CacheFormat::F32 } else { CacheFormat::F16 };
        let mut setup = Self {
            path: model.path().to_owned(),
            plan: model.plan().clone(),
            settings: Settings {
                exact: options.exact,
                cache: options.cache.unwrap_or(cache),
                context: least,
                max_rows: step_rows
                    .min(wanted.saturating_mul(options.sequences.unwrap_or(1).max(1))),
            },
            cpu: CpuOptions {
                threads,
                instructions: options.instructions.unwrap_or_else(Instructions::best),
                stream_experts: false,
            },
            vocabulary: model.vocabulary(),
            sequences: options.sequences.unwrap_or(1).max(1),
            checkpoint_bytes: options.checkpoint_bytes,
            available: options.memory.unwrap_or_else(host::available_memory),
        };
        let has_experts = setup.plan.nodes().iter().any(|node| matches!(node.op, Op::Experts(_)));
        setup.cpu.stream_experts = has_experts && setup.check_memory().is_err();
        setup.grow_context(wanted);
        Ok(setup)
    }

    /// Raises the context as far toward `wanted` as fits, with some memory left for all else.
    fn grow_context(&mut self, wanted: usize) {
        let room = self.available - self.available / 20;
        let (mut fitting, mut too_large) = (self.settings.context, wanted + 1);
        self.settings.context = wanted;
        while too_large - fitting > 1 {
            if self.total_bytes() <= room {
                fitting = self.settings.context;
            } else {
                too_large = self.settings.context;
            }
            self.settings.context = fitting.midpoint(too_large);
        }
    }

    /// Refuses a setup that needs more memory than is available.
    pub fn check_memory(&self) -> Result<()> {
        let (weights, available) = (self.weight_bytes(), self.available);
        if self.total_bytes() > available {
            let (path, state) = (self.path.clone(), self.total_bytes() - weights);
            return Err(Error::TooLarge {
                path,
                weights,
                state,
                context: self.context(),
                available,
            });
        }
        match self.checkpoint_budget() {
            budget if budget <= available - weights => Ok(()),
            budget => Err(Error::BudgetTooLarge { budget, weights, available }),
        }
    }

    /// Refuses ids that the model has no embedding for.
    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.plan.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(plait_plan::Error::UnknownToken { token, vocabulary }.into()),
            None => Ok(()),
        }
    }

    /// Refuses logits, computed after `position` tokens, that are not finite.
    pub(crate) fn check_logits(&self, rows: &[f32], position: usize) -> Result<()> {
        if logits::all_finite(rows) {
            return Ok(());
        }
        Err(Error::NotFinite { path: self.path.clone(), position })
    }

    /// Refuses a prompt of this many tokens if it is empty or longer than the context.
    pub fn check_prompt(&self, tokens: usize) -> Result<()> {
        match tokens {
            0 => Err(Error::EmptyPrompt),
            _ if tokens <= self.context() => Ok(()),
            _ => Err(Error::PromptTooLong { tokens, context: self.context() }),
        }
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.settings.context
    }

    /// The most tokens in a step.
    pub fn step_rows(&self) -> usize {
        self.settings.max_rows
    }

    /// The most requests that run at once. Later ones wait.
    pub fn most_running(&self) -> usize {
        MOST_RUNNING.min(self.step_rows())
    }

    /// The format of keys and values.
    pub fn cache(&self) -> CacheFormat {
        self.settings.cache
    }

    /// The number of threads that compute.
    pub fn threads(&self) -> usize {
        self.cpu.threads
    }

    /// The instruction set of the kernels.
    pub fn instructions(&self) -> Instructions {
        self.cpu.instructions
    }

    /// Whether the experts stay in their files, since they do not fit in memory.
    pub fn streams_experts(&self) -> bool {
        self.cpu.stream_experts
    }

    /// The memory for weights and buffers.
    pub fn weight_bytes(&self) -> usize {
        plait_cpu::memory_needed(&self.plan, &self.settings, &self.cpu)
    }

    /// The memory that a sequence of this many tokens takes.
    pub fn state_bytes(&self, tokens: usize) -> usize {
        StateLayout::new(&self.plan, &self.settings).bytes_for(tokens)
    }

    /// The memory in use when every sequence has filled its context.
    pub fn total_bytes(&self) -> usize {
        let state = self.state_bytes(self.context()).saturating_mul(self.sequences);
        self.weight_bytes().saturating_add(state)
    }

    /// The most memory that checkpoints hold.
    pub fn checkpoint_budget(&self) -> usize {
        let half = || self.available.saturating_sub(self.weight_bytes()) / 2;
        self.checkpoint_bytes.unwrap_or_else(half)
    }

    /// The most memory for checkpoints and running requests together: what the weights leave, less
    /// a twentieth of the whole if that can be spared.
    pub fn state_budget(&self) -> usize {
        let weights = self.weight_bytes();
        let most = (self.available - self.available / 20).max(self.total_bytes());
        (most - weights).max(self.checkpoint_budget())
    }

    /// The memory that is still free when every sequence has filled its context.
    pub fn spare_bytes(&self) -> usize {
        self.available.saturating_sub(self.total_bytes())
    }

    /// The memory that it was fitted to.
    pub fn available_bytes(&self) -> usize {
        self.available
    }
}
