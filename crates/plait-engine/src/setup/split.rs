//! Which of a model's matrices stay on the CPU when the GPU has no room for all.

use std::fmt;

use plait_plan::{Op, Plan};
use plait_weights::Matrix;

/// Matrices that move together, in the order that they leave the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// A token reads only one row of these.
    Tables,
    /// A token reads only a few of a layer's.
    Experts(usize),
    Layer(usize),
    /// All else, with any table that is the output head too.
    Output,
}

/// The parts of a model, and how many of them are on the CPU.
#[derive(Clone, Debug)]
pub(super) struct Split {
    parts: Vec<Part>,
    tied: Vec<Matrix>,
    pub hosted: usize,
}

/// Every format has the number of a matrix's layer first in its name.
fn layer_of(matrix: &Matrix) -> Option<usize> {
    matrix.name().split('.').find_map(|word| word.parse().ok())
}

impl Split {
    /// With nothing on the CPU.
    pub fn new(plan: &Plan) -> Self {
        let nodes = [plan].into_iter().chain(plan.head()).flat_map(Plan::nodes);
        let ops = nodes.map(|node| &node.op);
        let is_multiplied = |table: &Matrix| {
            ops.clone().any(|op| matches!(op, Op::Linear { weights, .. } if weights.is(table)))
        };
        let tied = ops.clone().filter_map(|op| match op {
            Op::Embed(table) if is_multiplied(table) => Some(table.clone()),
            _ => None,
        });
        let mut split = Self { parts: Vec::new(), tied: tied.collect(), hosted: 0 };
        split.parts = ops.filter_map(|op| split.part_of(op)).collect();
        split.parts.sort_unstable();
        split.parts.dedup();
        split
    }

    fn part_of(&self, op: &Op) -> Option<Part> {
        let matrix = op.first_matrix()?;
        Some(match op {
            Op::Embed(_) if !self.tied.iter().any(|tied| tied.is(matrix)) => Part::Tables,
            Op::Experts(_) => Part::Experts(layer_of(matrix).unwrap_or(0)),
            _ => layer_of(matrix).map_or(Part::Output, Part::Layer),
        })
    }

    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    pub fn is_hosted(&self, op: &Op) -> bool {
        self.part_of(op).is_some_and(|part| self.parts[..self.hosted].last() >= Some(&part))
    }

    /// Whether the CPU has matrix products to compute, which slows every step.
    pub fn hosts_products(&self) -> bool {
        self.parts[..self.hosted].iter().any(|&part| part != Part::Tables)
    }

    pub fn hosts_experts(&self) -> bool {
        self.count(|part| matches!(part, Part::Experts(_))).0 > 0
    }

    /// How many parts of a kind are on the CPU, and how many there are.
    fn count(&self, is_kind: fn(&&Part) -> bool) -> (usize, usize) {
        let count = |parts: &[Part]| parts.iter().filter(is_kind).count();
        (count(&self.parts[..self.hosted]), count(&self.parts))
    }
}

/// Lists what is on the CPU.
impl fmt::Display for Split {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let tables = self.count(|part| **part == Part::Tables);
        let experts = self.count(|part| matches!(part, Part::Experts(_)));
        let layers = self.count(|part| matches!(part, Part::Layer(_)));
        let output = self.count(|part| **part == Part::Output);
        let phrases = [
            (tables.0, "the embeddings".into()),
            (experts.0, format!("the experts of {} of {} layers", experts.0, experts.1)),
            (layers.0, format!("the matrices of {} of {} layers", layers.0, layers.1)),
            (output.0, "the output head".into()),
        ];
        let hosted = phrases.into_iter().filter(|(count, _)| *count > 0).map(|(_, phrase)| phrase);
        out.write_str(&hosted.collect::<Vec<String>>().join(", "))
    }
}
