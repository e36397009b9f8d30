use std::path::PathBuf;

use super::Setup;
use crate::{CacheFormat, Device, Instructions};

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
    /// The bytes of main memory that may be used. By default, what is available now.
    pub memory: Option<usize>,
    /// The most bytes of a GPU's memory that may be used. By default, what is free now.
    pub gpu_memory: Option<usize>,
    /// A cache folder such as [`crate::DiskOptions::folder`], where a GPU's compiled kernels are
    /// kept for later processes. Without one, each process compiles them anew.
    pub kernel_cache: Option<PathBuf>,
    /// The most bytes that checkpoints may hold in memory, or zero for none. By default, half of
    /// what the weights leave.
    pub checkpoint_bytes: Option<usize>,
    /// By default, the best that this processor has.
    pub instructions: Option<Instructions>,
}

impl Options {
    /// The same for a second model, in the memory that the `first` leaves.
    pub fn beside(self, first: &Setup) -> Self {
        let Some(placed) = &first.placed else {
            return Self { memory: Some(first.spare_bytes()), ..self };
        };
        let taken = first.taken_bytes();
        let in_main = first.hosted_bytes() + if placed.gpu.shares_memory { taken } else { 0 };
        Self {
            memory: Some(first.host_available.saturating_sub(in_main)),
            gpu_memory: Some(placed.available.saturating_sub(taken)),
            ..self
        }
    }
}
