//! The devices that can compute, and the choice among them.

#[cfg(feature = "gpu")]
mod adapter;
#[cfg(test)]
pub(crate) mod pretend;
pub(crate) mod trial;

use std::{fmt, path::Path, str::FromStr, sync::Arc};

use plait_plan::{Host, Op, Plan, Program, Settings, StateLayout};

#[cfg(feature = "gpu")]
use self::adapter::survey;
use crate::{Error, Result};

/// What computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The best GPU that works, or else the processor. Never a GPU that software imitates.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// An NVIDIA GPU, through CUDA.
    Cuda,
    /// Any GPU with a Vulkan driver.
    Vulkan,
    /// An Apple GPU.
    Metal,
}

impl Device {
    const ALL: [Self; 5] = [Self::Auto, Self::Cpu, Self::Cuda, Self::Vulkan, Self::Metal];

    /// The ways to reach a GPU, the best first.
    const APIS: [Self; 3] = [Self::Cuda, Self::Metal, Self::Vulkan];

    /// The GPUs that this choice allows, the best first. A later API is asked only if need be.
    pub(crate) fn surveys(self) -> impl Iterator<Item = Survey> {
        let apis = Self::APIS.into_iter().filter(move |&api| self == api || self == Self::Auto);
        apis.map(move |api| survey(api).ranked(self == Self::Auto))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(["auto", "cpu", "cuda", "vulkan", "metal"][*self as usize])
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|device| device.to_string() == name);
        found.ok_or_else(|| Error::UnknownDevice(name.into()))
    }
}

/// A GPU, as one API reaches it.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// The API.
    pub device: Device,
    /// What its maker calls it.
    pub name: String,
    /// The name and version of its driver.
    pub driver: String,
    /// Its memory that was free when it was found.
    pub free_bytes: usize,
    /// All its memory.
    pub total_bytes: usize,
    /// Whether it is only the processor, imitating a GPU.
    pub is_software: bool,
    /// Whether its memory is the processor's too.
    pub shares_memory: bool,
    /// Whether prefill can use its matrix units.
    pub has_matrix_units: bool,
    pub(crate) backend: Arc<dyn Backend>,
}

impl fmt::Display for Gpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} ({})", self.name, self.device)
    }
}

/// What the engine asks of one GPU.
pub(crate) trait Backend: fmt::Debug + Send + Sync {
    /// A good number of tokens for a step.
    fn step_rows(&self) -> usize;
    /// Everything about it that decides the bits of results.
    fn arithmetic(&self) -> String;
    /// The most state that it can hold, however much memory is free.
    fn state_limit(&self) -> usize;
    fn state_layout(&self, plan: &Plan, settings: &Settings) -> StateLayout;
    /// Its memory for weights and buffers.
    fn memory_needed(
        &self,
        plan: &Plan,
        settings: &Settings,
        hosted: &dyn Fn(&Op) -> bool,
    ) -> usize;
    /// Reserves `state_bytes` and an eighth more, and keeps compiled `kernels` in that folder.
    fn compile(
        &self,
        plan: &Plan,
        settings: &Settings,
        state_bytes: usize,
        kernels: Option<&Path>,
        host: Option<Box<dyn Host>>,
    ) -> plait_plan::Result<Box<dyn Program>>;
}

/// The GPUs of this machine.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The best first. One that two APIs reach comes twice.
    pub gpus: Vec<Gpu>,
    /// Each library that is missing and each device that cannot be used, with what to do about it.
    pub notes: Vec<String>,
}

impl Survey {
    /// Asks every API.
    pub fn new() -> Self {
        let mut all = Self::default();
        for Self { gpus, notes } in Device::APIS.map(survey) {
            all.gpus.extend(gpus);
            all.notes.extend(notes);
        }
        all.notes.dedup();
        all.ranked(false)
    }

    pub(crate) fn ranked(mut self, only_real: bool) -> Self {
        self.gpus.retain(|gpu| !(only_real && gpu.is_software));
        self.gpus.sort_by_key(|gpu| {
            let is_cuda = gpu.device == Device::Cuda;
            (gpu.is_software, !is_cuda, gpu.shares_memory, usize::MAX - gpu.total_bytes)
        });
        self
    }
}

#[cfg(not(feature = "gpu"))]
fn survey(_: Device) -> Survey {
    let note = "this build of plait lacks its `gpu` feature";
    Survey { gpus: Vec::new(), notes: vec![note.into()] }
}
