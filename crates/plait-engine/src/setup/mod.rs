//! Fitting a model to the machine, before any weight is read.

mod fit;
mod memory;
mod options;
mod split;

use std::path::PathBuf;

use plait_cpu::CpuOptions;
use plait_plan::{Plan, Program, Settings};

use self::fit::Placed;
pub use self::options::Options;
use crate::{
    CacheFormat, Device, Error, Gpu, Instructions, Model, Result, error::require, host,
    logits::Logits,
};

/// Bounds the tables that are sized by the context, whatever a model's file claims.
const MAX_CONTEXT: usize = 1 << 24;
const MAX_THREADS: usize = 1024;
/// A step lists its spans on the stack.
pub(crate) const MOST_RUNNING: usize = 256;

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
    host_available: usize,
    placed: Option<Placed>,
    notes: Vec<String>,
}

impl Setup {
    /// Makes the choices that `options` leaves open, and refuses a model that does not fit. A GPU
    /// that has not been used before is first compared with the CPU.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let setup = Self::closest(model, options)?;
        setup.check_memory()?;
        Ok(setup)
    }

    /// Like [`Self::new`], but where nothing fits, gives the setup that comes closest.
    pub fn closest(model: &Model, options: &Options) -> Result<Self> {
        Self::wanted(model, options)?.place(options, options.device.surveys())
    }

    /// With all that the options ask for, and no device yet.
    fn wanted(model: &Model, options: &Options) -> Result<Self> {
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
        let cache = if options.exact { CacheFormat::F32 } else { CacheFormat::F16 };
        Ok(Self {
            path: model.path().to_owned(),
            plan: model.plan().clone(),
            settings: Settings {
                exact: options.exact,
                cache: options.cache.unwrap_or(cache),
                context: wanted,
                max_rows: step_rows,
            },
            cpu: CpuOptions {
                threads,
                instructions: options.instructions.unwrap_or_else(Instructions::best),
                stream_experts: false,
            },
            vocabulary: model.vocabulary(),
            sequences: options.sequences.unwrap_or(1).max(1),
            checkpoint_bytes: options.checkpoint_bytes,
            host_available: options.memory.unwrap_or_else(host::available_memory),
            placed: None,
            notes: Vec::new(),
        })
    }

    /// Packs the weights, which is the slow part of loading.
    pub(crate) fn compile(&self) -> Result<Box<dyn Program>> {
        self.check_memory()?;
        let Self { plan, settings, cpu, .. } = self;
        let Some(Placed { gpu, split, kernels, .. }) = &self.placed else {
            return Ok(plait_cpu::compile(plan, settings, cpu)?);
        };
        let host = || plait_cpu::host(plan, &|op| split.is_hosted(op), settings, cpu);
        let host = (split.hosted > 0).then(host).transpose()?;
        Ok(gpu.backend.compile(plan, settings, self.state_budget(), kernels.as_deref(), host)?)
    }

    /// Everything about the devices that decides the bits of results.
    pub(crate) fn arithmetic(&self) -> String {
        let (instructions, streamed) = (self.instructions(), self.streams_experts());
        let cpu =
            format!("cpu {instructions}, bf16 {}, streamed {streamed}", instructions.has_bf16());
        match &self.placed {
            Some(Placed { gpu, split, .. }) if split.hosted > 0 => {
                format!("gpu {}, {cpu}, hosted {split}", gpu.backend.arithmetic())
            }
            Some(Placed { gpu, .. }) => format!("gpu {}", gpu.backend.arithmetic()),
            None => cpu,
        }
    }

    /// Whether every matrix product runs on a GPU.
    pub(crate) fn multiplies_on_gpu(&self) -> bool {
        self.placed.as_ref().is_some_and(|placed| !placed.split.hosts_products())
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
    pub(crate) fn check_logits(&self, rows: Logits, position: usize) -> Result<()> {
        if rows.are_finite() {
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

    /// What computes. It is never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.gpu().map_or(Device::Cpu, |gpu| gpu.device)
    }

    /// The GPU that computes, if one does.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.placed.as_ref().map(|placed| &placed.gpu)
    }

    /// In words, the matrices that stay on the CPU since the GPU has no room for them.
    pub fn hosted(&self) -> Option<String> {
        let split = &self.placed.as_ref()?.split;
        (split.hosted > 0).then(|| split.to_string())
    }

    /// What the user should know of the choice of device, such as why a GPU was passed over.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

#[cfg(test)]
mod tests;
