//! The interpreter under the CPU backend's interface, until that backend replaces it.

use std::{fmt, str::FromStr};

use plait_plan::{Interpreter, Plan, Result, Settings};

pub const STEP_ROWS: usize = 128;

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instructions;

impl Instructions {
    /// The best one that this processor has.
    pub fn best() -> Self {
        Self
    }

    /// Each one that this processor has.
    pub fn available() -> Vec<Self> {
        vec![Self]
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("scalar")
    }
}

impl FromStr for Instructions {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if name == "scalar" { Ok(Self) } else { Err(format!("unknown instruction set {name}")) }
    }
}

#[derive(Clone, Debug)]
pub struct CpuOptions {
    pub threads: usize,
    pub instructions: Instructions,
    pub stream_experts: bool,
}

pub fn compile(plan: &Plan, settings: &Settings, _: &CpuOptions) -> Result<Interpreter> {
    Ok(Interpreter::new(plan, settings))
}

pub fn memory_needed(plan: &Plan, _: &Settings, options: &CpuOptions) -> usize {
    let ops = plan.nodes().iter().map(|node| &node.op);
    let kept =
        ops.filter(|op| !(options.stream_experts && matches!(op, plait_plan::Op::Experts(_))));
    kept.flat_map(|op| op.matrices()).map(|matrix| matrix.bytes()).sum()
}
