//! A GPU for tests, which computes on the CPU.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use plait_cpu::{CpuOptions, Instructions};
use plait_plan::{Host, Op, Plan, Program, Result, Settings, StateLayout};

use super::{Backend, Device, Gpu};

/// Its buffers take this much for each row of a step.
pub const ROW_BYTES: usize = 64;

#[derive(Debug, Default)]
pub struct Pretend {
    /// Whether its attention is wrong.
    pub is_faulty: bool,
    pub state_limit: Option<usize>,
    pub compiled: AtomicUsize,
}

pub fn gpu(name: &str, free_bytes: usize, backend: impl Into<Arc<Pretend>>) -> Gpu {
    Gpu {
        device: Device::Vulkan,
        name: name.into(),
        driver: "1.0".into(),
        free_bytes,
        total_bytes: free_bytes,
        is_software: false,
        shares_memory: false,
        has_matrix_units: false,
        backend: backend.into(),
    }
}

impl Backend for Pretend {
    fn step_rows(&self) -> usize {
        2048
    }

    fn arithmetic(&self) -> String {
        "pretended".into()
    }

    fn state_limit(&self) -> usize {
        self.state_limit.unwrap_or(usize::MAX)
    }

    fn state_layout(&self, plan: &Plan, settings: &Settings) -> StateLayout {
        StateLayout::new(plan, settings)
    }

    fn memory_needed(
        &self,
        plan: &Plan,
        settings: &Settings,
        hosted: &dyn Fn(&Op) -> bool,
    ) -> usize {
        let ops = plan.nodes().iter().map(|node| &node.op).filter(|op| !hosted(op));
        let weights: usize = ops.flat_map(Op::matrices).map(|matrix| matrix.bytes()).sum();
        weights + ROW_BYTES * settings.max_rows
    }

    fn compile(
        &self,
        plan: &Plan,
        settings: &Settings,
        _: usize,
        _: Option<&Path>,
        _: Option<Box<dyn Host>>,
    ) -> Result<Box<dyn Program>> {
        self.compiled.fetch_add(1, Ordering::Relaxed);
        let plan = plan.rewrite(|plan, mut node| {
            if let (Op::Attention(attention), true) = (&mut node.op, self.is_faulty) {
                attention.scale *= 1.2;
            }
            plan.push(node.op, &node.inputs, node.stage)
        })?;
        let instructions = Instructions::best();
        let options = CpuOptions { threads: 1, instructions, stream_experts: false };
        plait_cpu::compile(&plan, settings, &options)
    }
}
