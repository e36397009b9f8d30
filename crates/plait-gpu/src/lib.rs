//! The GPU backend: compiles a plan to packed weights and lists of kernel launches.
//!
//! A step becomes *passes*. One of *few* rows takes decoded tokens, or all of a small step, and
//! gives a row the same bits whatever else is in it. One of *many* rows takes the rest of a prompt.

#![allow(unsafe_code, reason = "calls into drivers")]

mod blueprint;
mod constants;
mod device;
mod graph;
mod heap;
mod kernels;
mod program;
mod script;
mod tables;
mod trace;
mod weights;

use std::path::PathBuf;

use blueprint::Blueprint;
pub use device::{Adapter, Api, Survey, survey};
use plait_plan::{CacheFormat, Host, Op, Plan, Program, Result, Settings, StateLayout};
use program::GpuProgram;
pub use script::translate_all;
use weights::Weights;

/// How to run on a GPU.
#[derive(Clone, Debug)]
pub struct GpuOptions {
    /// The device.
    pub adapter: Adapter,
    /// The memory to reserve for state, at most [`state_limit`]. An eighth more is taken, since
    /// blocks of different sizes leave gaps.
    pub state_bytes: usize,
    /// A folder to keep compiled kernels in.
    pub kernel_cache: Option<PathBuf>,
}

/// The most that [`GpuOptions::state_bytes`] can be.
pub fn state_limit(adapter: &Adapter) -> usize {
    adapter.largest_buffer / 9 * 8
}

/// The layout of state. Kernels write whole words, so a log whose entries would end within one
/// gets a more precise format.
pub fn state_layout(plan: &Plan, settings: &Settings) -> StateLayout {
    StateLayout::with_formats(plan, settings, |log| match settings.cache {
        CacheFormat::Q8 if log.width.is_multiple_of(2 * CacheFormat::Q8_GROUP) => CacheFormat::Q8,
        CacheFormat::Q8 | CacheFormat::F16 if log.width.is_multiple_of(2) => CacheFormat::F16,
        _ => CacheFormat::F32,
    })
}

/// About how much of the device's memory [`compile`]'s program holds, apart from state. A buffer
/// that is larger than the device allows counts as all its memory.
pub fn memory_needed(
    plan: &Plan,
    settings: &Settings,
    adapter: &Adapter,
    is_hosted: &dyn Fn(&Op) -> bool,
) -> usize {
    let weights = Weights::new(blueprint::ops(plan).filter(|op| !is_hosted(op)));
    let hosted = |op: &Op| is_hosted(op).then_some(0);
    let blueprint = Blueprint::new(plan, settings, adapter.traits, &weights, &hosted);
    let buffers = weights.arenas().chain(blueprint.buffers()).map(|(_, bytes)| bytes);
    let cost = |bytes: usize| {
        if bytes > adapter.largest_buffer { bytes.max(adapter.total_bytes) } else { bytes }
    };
    buffers.map(cost).sum::<usize>() + adapter.overhead_bytes()
}

/// The device memory that an operation's matrices take.
pub fn packed_bytes(op: &Op) -> usize {
    Weights::new([op].into_iter()).arenas().map(|(_, bytes)| bytes).sum()
}

/// Sends the plan's weights to the device, except for those of the operations that `host` computes.
/// Kernels are compiled at the first step that needs them.
pub fn compile(
    plan: &Plan,
    settings: &Settings,
    options: &GpuOptions,
    host: Option<Box<dyn Host>>,
) -> Result<Box<dyn Program>> {
    Ok(Box::new(GpuProgram::new(plan, settings, options, host)?))
}
