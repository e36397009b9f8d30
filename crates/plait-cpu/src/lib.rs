//! The CPU backend: compiles a plan to packed weights and a schedule of parallel jobs.
//!
//! A token's outputs are bit-identical whatever the chunk size, the number of threads or its
//! neighbours in the batch. Work is split by output, never along a sum, and every sum has one order.

#![allow(unsafe_code, reason = "vector instructions, and threads that share buffers")]
#![allow(clippy::needless_range_loop, reason = "kernels index tiles of registers by constants")]

mod buffer;
mod frame;
mod instructions;
mod kernels;
mod matmul;
mod pool;
mod program;
mod schedule;
mod simd;
mod store;
mod workspace;

pub use instructions::Instructions;
use instructions::with_simd;
use plait_plan::{Plan, Program, Result, Settings};
use program::CpuProgram;

/// A good [`Settings::max_rows`]: enough to spread the cost of reading each weight.
pub const STEP_ROWS: usize = 256;

/// How to run on the CPU.
#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    /// Threads to compute on, the caller's included.
    pub threads: usize,
    /// The instruction set.
    pub instructions: Instructions,
    /// Leaves experts in their mapped file, to be read as they are chosen.
    pub stream_experts: bool,
}

/// Packs the plan's weights and lays out its buffers.
pub fn compile(plan: &Plan, settings: &Settings, options: &CpuOptions) -> Result<Box<dyn Program>> {
    let program = with_simd!(options.instructions, |simd| {
        Ok(Box::new(CpuProgram::new(simd, plan, settings, options)?) as Box<dyn Program>)
    });
    program.unwrap_or_else(|| Err(Instructions::missing(options.instructions)))
}

/// About how much memory [`compile`]'s program holds, apart from its sequences' state and from all
/// rows of output but one.
pub fn memory_needed(plan: &Plan, settings: &Settings, options: &CpuOptions) -> usize {
    let outputs: usize = plan.outputs().iter().map(|&output| plan.width(output)).sum();
    let before_outputs = &plan.nodes()[..plan.stateful_prefix()];
    let widest = before_outputs.iter().map(|node| node.width).max().unwrap_or(0);
    // A feed-forward network keeps three of its widest values, and an encoded copy of one.
    let buffers = (4 * widest * settings.max_rows + outputs) * size_of::<f32>();
    let weights = with_simd!(options.instructions, |simd| {
        store::Placement::new(simd, plan, settings.exact, options.stream_experts).resident_bytes()
    });
    weights.unwrap_or(0) + buffers
}
