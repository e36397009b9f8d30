//! Finding devices, and the little that a program asks of one.

mod cache;
mod cuda;
mod portable;

use std::{fmt, ops::DerefMut};

pub use cache::KernelCache;
use plait_plan::{Error, Result};

use crate::{
    kernels::{Grid, Rows},
    tables::Shape,
    trace::{Buffer, Code, Kernel},
};

/// A way to reach a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// NVIDIA's.
    Cuda,
    /// Any maker's, on Linux and Windows.
    Vulkan,
    /// Apple's.
    Metal,
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["cuda", "vulkan", "metal"][*self as usize])
    }
}

/// The language of a device's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// With ten times the compute capability.
    Cuda {
        generation: usize,
    },
    Vulkan,
    Metal,
}

impl Target {
    /// Whether a kernel can start, and ask for its weights, while the one before it finishes.
    pub fn overlaps_kernels(self) -> bool {
        matches!(self, Self::Cuda { generation: 90.. })
    }

    pub fn has_clocks(self) -> bool {
        matches!(self, Self::Cuda { .. })
    }
}

/// A device's hardware for products of half-precision matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    None,
    /// NVIDIA's instruction, which says what each thread holds.
    Open,
    /// Cooperative matrices with these lines, columns and steps, in subgroups of at most `width`.
    Closed {
        size: [usize; 3],
        width: usize,
    },
}

/// What kernels need to know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub target: Target,
    /// The neighbouring threads that can always swap registers.
    pub lanes: usize,
    pub shared_bytes: usize,
    pub unit: Unit,
    /// Whether cuBLASLt is there.
    pub has_library: bool,
}

impl Traits {
    /// Those of an H100, by either way to reach it, or of an Apple processor.
    pub fn typical(api: Api) -> Self {
        let (target, kilobytes, unit) = match api {
            Api::Cuda => (Target::Cuda { generation: 90 }, 227, Unit::Open),
            Api::Vulkan => (Target::Vulkan, 48, Unit::Closed { size: [16; 3], width: 32 }),
            Api::Metal => (Target::Metal, 32, Unit::Closed { size: [8; 3], width: 32 }),
        };
        Self {
            target,
            lanes: 32,
            shared_bytes: kilobytes << 10,
            unit,
            has_library: api == Api::Cuda,
        }
    }
}

/// A device that could run a model.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// How it is reached.
    pub api: Api,
    /// As its maker calls it.
    pub name: String,
    /// The versions of its driver and libraries.
    pub driver: String,
    /// The memory that was free when it was found.
    pub free_bytes: usize,
    /// All its memory.
    pub total_bytes: usize,
    /// All state must fit in one buffer of this size.
    pub largest_buffer: usize,
    /// Whether it is a CPU that imitates a GPU.
    pub is_software: bool,
    /// Whether its memory is the host's.
    pub shares_memory: bool,
    pub(crate) traits: Traits,
    handle: Handle,
}

#[derive(Clone, Debug)]
enum Handle {
    Cuda(cuda::Handle),
    Portable(wgpu::Adapter),
}

impl Adapter {
    /// Gives up matrix units that software imitates. They gain nothing, and a kernel for wide
    /// heads takes many minutes to compile with them.
    pub fn without_imitated_units(mut self) -> Self {
        if self.is_software {
            self.traits.unit = Unit::None;
        }
        self
    }

    /// A good [`plait_plan::Settings::max_rows`]. Longer steps are faster, but take more memory.
    pub fn step_rows(&self) -> usize {
        match self.total_bytes >> 30 {
            _ if self.is_software => 256,
            _ if self.shares_memory => 512,
            40.. if self.api == Api::Cuda => 4096,
            20.. => 2048,
            10.. => 1024,
            _ => 512,
        }
    }

    /// Everything about it that decides the bits of a result.
    pub fn arithmetic(&self) -> String {
        format!("{}, {}, {:?}", self.name, self.driver, self.traits)
    }

    /// Whether it multiplies matrices in hardware made for that.
    pub fn has_matrix_units(&self) -> bool {
        self.traits.unit != Unit::None
    }

    /// About what kernels, libraries and transfers take of its memory.
    pub(crate) fn overhead_bytes(&self) -> usize {
        if self.api == Api::Cuda { 256 << 20 } else { 64 << 20 }
    }

    pub(crate) fn open(&self) -> Result<Box<dyn Device>> {
        Ok(match &self.handle {
            Handle::Cuda(handle) => Box::new(cuda::Cuda::new(handle, self.traits)?),
            Handle::Portable(adapter) => Box::new(portable::Portable::new(adapter)?),
        })
    }
}

/// The devices of one [`Api`].
#[derive(Debug, Default)]
pub struct Survey {
    /// Those that can be used.
    pub adapters: Vec<Adapter>,
    /// What is missing or unusable, and what to do about it.
    pub notes: Vec<String>,
}

/// Looks for devices.
pub fn survey(api: Api) -> Survey {
    if api == Api::Cuda { cuda::survey() } else { portable::survey(api) }
}

pub struct Launch {
    /// Kernels are numbered in the order that they were loaded.
    pub kernel: usize,
    pub views: Vec<Buffer>,
    pub parameters: Vec<u32>,
    pub grid: Grid,
}

/// Products of bfloat16 matrices in the work. Each member has its own part of the rows.
#[derive(Clone, Copy)]
pub struct LibraryProduct {
    pub members: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// The word at which the weights start, and the numbers from one member to the next.
    pub weights: (usize, usize),
    pub input: Rows,
    pub output: Rows,
}

pub enum Command {
    Launch(Launch),
    Library(LibraryProduct),
}

/// Host memory that a device can write to quickly.
pub type HostBuffer = Box<dyn DerefMut<Target = [f32]> + Send>;

/// Operations take effect in the order of the calls. Offsets and sizes are bytes, in whole words.
pub trait Device: Send + Sync {
    /// Gives a buffer new memory, with any content.
    fn allocate(&mut self, buffer: Buffer, bytes: usize) -> Result<()>;
    fn host_buffer(&self, len: usize) -> Result<HostBuffer>;

    fn write(&self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Waits for everything before it, and fills each part from its offset.
    fn read(&self, buffer: Buffer, parts: &mut [(usize, &mut [u8])]) -> Result<()>;
    fn clear(&self, buffer: Buffer, offset: usize, bytes: usize) -> Result<()>;
    /// Copies within the state.
    fn copy(&mut self, from: usize, to: usize, bytes: usize) -> Result<()>;

    /// The slow part of getting a kernel ready, whose result may be kept.
    fn compile(&self, kernel: &Kernel) -> Result<Code>;
    /// Loads all of the kernels or none.
    fn load(&mut self, kernels: &[(Code, Kernel)]) -> Result<()>;
    /// Starts the commands of this `id`. If they are likely to be run again with the same `shape`,
    /// it `repeats`, and the device gets ready for that.
    fn run(&mut self, id: usize, commands: &[Command], shape: Shape, repeats: bool) -> Result<()>;
}

fn out_of_memory(buffer: Buffer, bytes: usize, held: usize) -> Error {
    let purpose = match buffer {
        Buffer::Weights(_) => "weights",
        Buffer::State => "state",
        _ => "working memory",
    };
    Error::Device(format!(
        "the GPU is out of memory: it refused {bytes} bytes for {purpose}, beside the {held} that \
         the model already holds"
    ))
}
