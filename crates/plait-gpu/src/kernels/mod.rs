//! Every kernel, written once for all devices.

pub mod attention;
pub mod commit;
pub mod direct;
mod logs;
pub mod products;
pub mod recurrence;
mod ring;
pub mod route;
pub mod rows;
mod scores;
pub mod select;
mod share;
pub mod staged;
mod sums;
pub mod unpack;
mod warp_sums;

use std::array;

use plait_plan::StateLayout;

use crate::{
    constants::Constants,
    device::Traits,
    graph::{Graph, Node},
    tables::Shape,
    trace::{Buffer, F, Piece, Pointer, U, block, parameter, when, word},
};

/// What the kernels of one graph are written for.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub graph: &'a Graph,
    pub layout: &'a StateLayout,
    pub constants: &'a Constants,
    pub traits: Traits,
}

impl Setting<'_> {
    /// Where a node's input number `index` is stored.
    fn input(&self, node: &Node, index: usize) -> Rows {
        self.graph.nodes[node.inputs[index]].rows()
    }

    fn input_width(&self, node: &Node, index: usize) -> usize {
        self.graph.nodes[node.inputs[index]].width
    }
}

/// The blocks of a launch for a pass of some shape.
pub type Grid = Box<dyn Fn(Shape) -> [usize; 3] + Send + Sync>;

/// A kernel that is yet to be recorded, and how to launch it.
pub struct Job<'a> {
    pub name: &'static str,
    pub threads: usize,
    pub grid: Grid,
    pub body: Box<dyn FnOnce() + 'a>,
}

impl<'a> Job<'a> {
    fn new(
        name: &'static str,
        threads: usize,
        grid: impl Fn(Shape) -> [usize; 3] + Send + Sync + 'static,
        body: impl FnOnce() + 'a,
    ) -> Self {
        Self { name, threads, grid: Box::new(grid), body: Box::new(body) }
    }
}

/// Some blocks of a launch that do a job of their own. The body gets a block's index among them.
struct Team<'a> {
    blocks: usize,
    body: Box<dyn FnOnce(U) + 'a>,
}

impl<'a> Team<'a> {
    fn new(blocks: usize, body: impl FnOnce(U) + 'a) -> Self {
        Self { blocks, body: Box::new(body) }
    }

    /// One launch for independent teams, side by side along the grid's first axis.
    fn join(
        name: &'static str,
        threads: usize,
        teams: Vec<Self>,
        height: impl Fn(Shape) -> usize + Send + Sync + 'static,
    ) -> Job<'a> {
        let width = teams.iter().map(|team| team.blocks).sum();
        let body = move || {
            let mut first = 0;
            for Team { blocks, body } in teams {
                let index = block()[0] - first;
                if blocks == width {
                    body(index);
                } else {
                    when(index.is_below(blocks), || body(index));
                }
                first += blocks;
            }
        };
        Job::new(name, threads, move |shape| [width, height(shape), 1], body)
    }
}

/// A value's rows in [`Buffer::Work`]. Both numbers count words, and are multiples of eight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub start: usize,
    pub stride: usize,
}

impl Rows {
    /// The word at which a row starts.
    fn row(self, row: U) -> U {
        parameter(self.start) + row * self.stride
    }
}

fn work<const N: usize>(word: U) -> Pointer<N> {
    Buffer::Work.at(word / N)
}

fn load_piece(first: Pointer<4>) -> [F; 8] {
    let halves = [first.get(), first.skip(1).get()];
    array::from_fn(|index| halves[index / 4][index % 4])
}

fn store_piece(first: Pointer<4>, piece: [F; 8]) {
    for (index, half) in piece.as_chunks().0.iter().enumerate() {
        first.skip(index).set(*half);
    }
}

/// Eight of the `width` numbers that start at word `first` of the work, from `column` on, with
/// zeros for those past the end. `first` is a multiple of `width` or of eight.
fn load_padded(first: U, column: U, width: usize) -> [F; 8] {
    if width.is_multiple_of(Piece::LEN) {
        let piece = load_piece(work(first + column.min(width - Piece::LEN)));
        return piece.map(|value| column.is_below(width).float(value, 0.0));
    }
    array::from_fn(|index| {
        let [value] = work(first + (column + index).min(width - 1)).get();
        (column + index).is_below(width).float(value, 0.0)
    })
}

/// Bits that order as the number does, with both zeros alike.
fn rank_of(value: F) -> U {
    let bits = value.bits();
    let is_negative = word(0x8000_0000_u32).is_below(bits);
    is_negative.word(bits ^ u32::MAX, bits | 0x8000_0000_u32)
}

/// Element `index` of some numbers.
fn pick(index: U, values: &[F]) -> F {
    (1..values.len()).fold(values[0], |rest, at| index.is(at).float(values[at], rest))
}

/// The sum of the products of two rows, in two chains so that their steps overlap.
fn dot(a: &[F], b: &[F]) -> F {
    let chain = |first: usize| {
        let pairs = a.iter().zip(b).skip(first + 2).step_by(2);
        pairs.fold(a[first] * b[first], |sum, (&a, &b)| a.mul_add(b, sum))
    };
    chain(0) + chain(1)
}
