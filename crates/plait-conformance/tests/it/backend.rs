//! What the tests run on.

use std::{env, fmt};

use plait_cpu::{CpuOptions, Instructions};
use plait_plan::{Plan, Program, Settings};

/// One way to turn a plan into a program.
#[derive(Clone, Debug)]
pub enum Backend {
    Cpu(CpuOptions),
    #[cfg(feature = "gpu")]
    Gpu(plait_gpu::Adapter),
}

impl Backend {
    /// Every backend of the devices that `PLAIT_TEST_DEVICES` names.
    pub fn all() -> Vec<Self> {
        Self::by_device().into_iter().flatten().collect()
    }

    /// One backend of each device, for slow tests. Different turns pick different ones.
    pub fn one_each(turn: usize) -> Vec<Self> {
        Self::by_device().into_iter().map(|all| all[turn % all.len()].clone()).collect()
    }

    fn by_device() -> Vec<Vec<Self>> {
        let cpu = |instructions| {
            Self::Cpu(CpuOptions { threads: 2, instructions, stream_experts: false })
        };
        let of_device = |name: &str| match name {
            "cpu" => Instructions::available().into_iter().map(cpu).collect(),
            #[cfg(feature = "gpu")]
            "cuda" | "vulkan" | "metal" => vec![Self::Gpu(crate::gpu::adapter(name))],
            _ => panic!("PLAIT_TEST_DEVICES names `{name}`, which this build does not know"),
        };
        env::var("PLAIT_TEST_DEVICES").unwrap_or("cpu".into()).split(',').map(of_device).collect()
    }

    /// Its options, if it is a CPU.
    pub fn cpu(&self) -> Option<CpuOptions> {
        match self {
            Self::Cpu(options) => Some(*options),
            #[cfg(feature = "gpu")]
            Self::Gpu(_) => None,
        }
    }

    /// Whether it is a GPU in software, which is too slow for long tests.
    pub fn is_imitated(&self) -> bool {
        match self {
            Self::Cpu(_) => false,
            #[cfg(feature = "gpu")]
            Self::Gpu(adapter) => adapter.is_software,
        }
    }

    /// The same on this many threads, if it has threads.
    pub fn with_threads(&self, threads: usize) -> Self {
        self.cpu().map_or_else(|| self.clone(), |cpu| Self::Cpu(CpuOptions { threads, ..cpu }))
    }

    /// Steps of up to this many rows give a token the same bits.
    pub fn same_bits_rows(&self) -> usize {
        if self.cpu().is_some() { usize::MAX } else { plait_plan::DRAFT_STEP_ROWS }
    }

    pub fn compile(&self, plan: &Plan, settings: &Settings) -> Box<dyn Program> {
        let program = match self {
            Self::Cpu(options) => plait_cpu::compile(plan, settings, options),
            #[cfg(feature = "gpu")]
            Self::Gpu(adapter) => crate::gpu::compile(plan, settings, adapter),
        };
        program.unwrap_or_else(|error| panic!("{self}: {error}"))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(options) => options.instructions.fmt(f),
            #[cfg(feature = "gpu")]
            Self::Gpu(adapter) => adapter.api.fmt(f),
        }
    }
}
