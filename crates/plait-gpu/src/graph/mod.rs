//! Part of a plan as the tasks of one kind of pass, each with its turn and its place in memory.

mod arrange;
mod lower;

pub use lower::{Ingredients, Part};
use plait_plan::{Attention, Op, Route, Select, Stage};

use crate::{
    constants::Constant,
    kernels::{
        Rows,
        attention::{Division, Partials},
    },
    weights::{Stack, layout::STRIP},
};

/// A kind of pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    Few,
    Many,
    /// So many rows that it pays to unpack matrices for NVIDIA's library.
    Library,
}

/// The numbers that a product reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Floats, in their own order.
    Single,
    /// Halves in the order of the weights, and after them a scale for each strip.
    Half,
    /// Bfloat16 in the order of the weights.
    Brain,
}

impl Precision {
    pub fn words(self, numbers: usize) -> usize {
        if self == Self::Single { numbers } else { numbers / 2 }
    }
}

/// A row as `slots` equal parts of some `inputs`, each padded to whole strips.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub precision: Precision,
    pub slots: usize,
    pub inputs: usize,
}

impl Encoding {
    fn width(self) -> usize {
        self.slots * self.inputs.next_multiple_of(STRIP)
    }

    pub fn scales_start(self) -> usize {
        self.precision.words(self.width())
    }
}

/// Each row's products with `slots` members of a stack: all of them in order, or those of its
/// route. Each reads its own slot of the input, unless that has only one.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub stack: Stack,
    pub slots: usize,
}

/// What a node computes.
pub enum Task {
    /// Nothing: it is there before the pass starts.
    Given,
    /// An operation on one row.
    Row(Op),
    /// The sum of the parts of a product that was cut.
    Fold,
    /// Attention, from its partial results.
    Merge(Partials),
    Encode(Encoding),
    Peaks,
    Embed(Stack),
    /// Reads an [`Self::Encode`], and for experts, a [`Self::Route`] or a [`Self::Sort`].
    Product(Product),
    Route(Route),
    Sort {
        experts: usize,
    },
    Recur(Op),
    Attend(Attention, Division),
    Select(Select),
    /// The host's operation of this number.
    Hosted(usize),
}

pub struct Node {
    pub task: Task,
    pub inputs: Vec<usize>,
    /// The nodes that write the logs that it reads.
    after: Vec<usize>,
    pub width: usize,
    pub stage: Stage,
    /// Its turn. Nodes that share one depend on each other only within a kernel.
    pub slot: usize,
    /// Where it is stored, unless it lives in registers only.
    place: Option<Rows>,
}

impl Node {
    pub fn rows(&self) -> Rows {
        self.place.expect("whatever a later slot reads is stored")
    }

    /// Whether it leaves anything in memory.
    pub fn is_root(&self) -> bool {
        self.place.is_some() || matches!(self.task, Task::Row(Op::Append(_)))
    }
}

/// What happens in one turn.
#[derive(Default)]
pub struct Slot {
    pub nodes: Vec<usize>,
    /// The first word of the room that its kernels may use for themselves.
    pub scratch: usize,
    /// The list of the histories to bring up to date, its length, and their greatest width.
    pub histories: Option<(Constant, usize, usize)>,
}

pub struct Graph {
    pub mode: Mode,
    /// The most rows in a pass.
    pub capacity: usize,
    pub nodes: Vec<Node>,
    pub slots: Vec<Slot>,
    /// The values that a prefix ends with, or that a suffix starts from.
    pub carried: Vec<usize>,
    /// The plan's outputs, and then the peaks of its logits.
    pub outputs: Vec<usize>,
    /// The word of the work at which its memory ends.
    pub end: usize,
}

impl Graph {
    pub fn is_few(&self) -> bool {
        self.mode == Mode::Few
    }
}
