//! What a step costs, counted from the plan.

use std::ops::{Add, Mul};

use plait_plan::Op;

use crate::{Model, Stage};

/// The work of matrix products. Attention and recurrences are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Multiplications and additions.
    pub operations: f64,
    /// Bytes of weights read, at the size they are stored in.
    pub bytes: f64,
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { operations: self.operations + other.operations, bytes: self.bytes + other.bytes }
    }
}

impl Mul<usize> for Work {
    type Output = Self;

    fn mul(self, times: usize) -> Self {
        Self { operations: self.operations * times as f64, bytes: self.bytes * times as f64 }
    }
}

impl Model {
    /// The work in one `stage` of a step that reads `rows` tokens and gives logits for `wanted`.
    /// It takes each token's experts to be chosen at random.
    pub fn work(&self, stage: Stage, rows: usize, wanted: usize) -> Work {
        let plan = self.plan();
        let (mut work, stateful) = (Work::default(), plan.stateful_prefix());
        for (index, node) in plan.nodes().iter().enumerate().filter(|(_, n)| n.stage == stage) {
            let rows = if index < stateful { rows } else { wanted } as f64;
            // The share of the node's weights that one token meets.
            let share = match &node.op {
                Op::Linear { .. } => 1.0,
                Op::Experts(all) => {
                    (plan.width(node.inputs[1]) / 2) as f64 / all.experts.len() as f64
                }
                _ => continue,
            };
            for matrix in node.op.matrices() {
                work.operations += 2.0 * rows * share * (matrix.rows() * matrix.columns()) as f64;
                work.bytes += (1.0 - (1.0 - share).powf(rows)) * matrix.bytes() as f64;
            }
        }
        work
    }
}
