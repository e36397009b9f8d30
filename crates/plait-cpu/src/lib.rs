//! The CPU backend: compiles a plan to packed weights and a schedule of parallel jobs.
//!
//! A token's outputs are bit-identical whatever the chunk size, the number of threads or its
//! neighbours in the batch. Work is split by output, never along a sum, and every sum has one order.

#![allow(unsafe_code, reason = "vector instructions, and threads that share buffers")]
#![allow(clippy::needless_range_loop, reason = "kernels index tiles of registers by constants")]

mod buffer;
mod frame;
mod host;
mod instructions;
mod kernels;
mod matmul;
mod pool;
mod program;
mod schedule;
mod simd;
mod store;
mod workspace;

use frame::Drafted;
use host::{CpuHost, hosted_plan};
pub use instructions::Instructions;
use instructions::with_simd;
use kernels::attention::PARTIALS_BYTES;
use plait_plan::{DRAFT_STEP_ROWS, Host, Node, Op, Plan, Program, Result, Settings, StateLayout};
use program::CpuProgram;
use schedule::Schedule;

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

/// Packs the matrices of some of a plan's operations, to compute those for another backend.
pub fn host(
    plan: &Plan,
    is_hosted: &dyn Fn(&Op) -> bool,
    settings: &Settings,
    options: &CpuOptions,
) -> Result<Box<dyn Host>> {
    let plan = hosted_plan(plan, is_hosted)?;
    let host = with_simd!(options.instructions, |simd| {
        Ok(Box::new(CpuHost::new(simd, &plan, settings, options)?) as Box<dyn Host>)
    });
    host.unwrap_or_else(|| Err(Instructions::missing(options.instructions)))
}

/// About how much memory [`host`] takes, apart from logits.
pub fn host_memory_needed(
    plan: &Plan,
    is_hosted: &dyn Fn(&Op) -> bool,
    settings: &Settings,
    options: &CpuOptions,
) -> usize {
    let wide = plan.nodes()[..plan.stateful_prefix()].iter().filter(|node| is_hosted(&node.op));
    let per_row = wide.map(|node| elements_per_row(plan, node)).max().unwrap_or(0);
    let hosted = hosted_plan(plan, is_hosted).expect("these operations were checked before");
    packed_bytes(&hosted, settings, options) + per_row * settings.max_rows * size_of::<f32>()
}

/// About how many values are alive around a node.
fn elements_per_row(plan: &Plan, node: &Node) -> usize {
    match &node.op {
        Op::Experts(op) => {
            let (visits, inner) = (plan.width(node.inputs[1]) / 2, op.experts[0].gate.rows());
            visits * (node.width + 3 * inner)
        }
        // A feed-forward network keeps three of its widest values, and an encoded copy of one.
        _ => 4 * node.width,
    }
}

/// About how much memory [`compile`]'s program holds, apart from its sequences' state and from
/// outputs for more rows than a draft has.
pub fn memory_needed(plan: &Plan, settings: &Settings, options: &CpuOptions) -> usize {
    let wide = plan.nodes()[..plan.stateful_prefix()].iter();
    let per_row = wide.map(|node| elements_per_row(plan, node)).max().unwrap_or(0);
    let prefill = per_row * settings.max_rows;
    let drafts = Schedule::new(plan, true).shared_width * settings.max_rows.min(DRAFT_STEP_ROWS);
    let layout = StateLayout::new(plan, settings);
    let attention = PARTIALS_BYTES.min(layout.bytes_for(settings.context));
    let buffers =
        prefill.max(drafts) * size_of::<f32>() + Drafted::new(plan, &layout).bytes() + attention;
    packed_bytes(plan, settings, options) + buffers
}

/// The part of [`memory_needed`] that is weights.
pub fn packed_bytes(plan: &Plan, settings: &Settings, options: &CpuOptions) -> usize {
    let bytes = with_simd!(options.instructions, |simd| {
        store::Placement::new(simd, plan, settings.exact, options.stream_experts).resident_bytes()
    });
    bytes.unwrap_or(0)
}
