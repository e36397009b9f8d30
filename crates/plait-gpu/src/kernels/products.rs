//! What the kernels for matrix products share: their operands, and who computes which.

use super::{Rows, Setting, work};
use crate::{
    graph::{Encoding, Node, Precision, Product, Task},
    tables::Pass,
    trace::{B, Pointer, U, block, blocks, parameter, repeat, when, word},
    weights::{Stack, layout::STRIP},
};

/// Blocks that share one expert's visits.
pub const SORTED_BLOCKS: usize = 4;

/// One product in a launch.
#[derive(Clone, Copy)]
pub struct Operands {
    pub product: Product,
    pub encoding: Encoding,
    pub input: Rows,
    pub output: Rows,
    /// For experts: each row's route, or in a pass of many rows, each expert's list of visits.
    pub experts: Option<Rows>,
    pub is_sorted: bool,
}

impl Operands {
    pub fn new(setting: Setting, node: &Node) -> Option<Self> {
        let nodes = &setting.graph.nodes;
        let Task::Product(product) = node.task else { return None };
        let Task::Encode(encoding) = nodes[node.inputs[0]].task else { return None };
        let experts = node.inputs.get(1).map(|&input| &nodes[input]);
        Some(Self {
            product,
            encoding,
            input: setting.input(node, 0),
            output: node.rows(),
            experts: experts.map(Node::rows),
            is_sorted: experts.is_some_and(|node| matches!(node.task, Task::Sort { .. })),
        })
    }

    pub fn is_exact(&self) -> bool {
        self.encoding.precision == Precision::Single
    }

    /// Whether each row reads weights of its own.
    pub fn is_routed(&self) -> bool {
        self.experts.is_some() && !self.is_sorted
    }

    /// The blocks for each run of outputs.
    fn depth(&self) -> usize {
        if self.is_sorted { self.product.stack.members } else { self.product.slots }
    }

    /// Whether one piece of code can compute both.
    fn is_like(&self, other: &Self) -> bool {
        let kind = |Self { product: Product { stack, slots }, encoding, experts, .. }: &Self| {
            (stack.layout, stack.buffer, stack.members, *slots, *encoding, experts.is_some())
        };
        kind(self) == kind(other)
    }
}

/// Products that one piece of code computes, and the tiles that each of its blocks takes.
pub struct Class {
    pub all: Vec<Operands>,
    pub tiles: usize,
}

impl Class {
    /// Sorts products into classes. Those with the longest tiles come first, since they start first.
    pub fn of(products: Vec<Operands>, tiles: impl Fn(&Operands) -> usize) -> Vec<Self> {
        let mut classes: Vec<Self> = Vec::new();
        for product in products {
            let tiles = tiles(&product);
            match classes.iter_mut().find(|class| class.all[0].is_like(&product)) {
                Some(class) => class.all.push(product),
                None => classes.push(Self { all: vec![product], tiles }),
            }
        }
        classes.sort_by_key(|class| {
            let stack = class.all[0].product.stack;
            std::cmp::Reverse(stack.strips() * stack.layout.strip_bytes())
        });
        classes
    }

    fn runs(&self, product: &Operands) -> usize {
        product.product.stack.tiles().div_ceil(self.tiles)
    }

    pub fn blocks(&self) -> usize {
        self.all.iter().map(|product| self.runs(product) * product.depth()).sum()
    }

    /// What block number `index` computes.
    pub fn assign(&self, index: U) -> Assignment {
        let mut end = 0;
        let ends = self.all.iter().map(|product| {
            end += self.runs(product) * product.depth();
            end
        });
        let starts: Vec<usize> = [0].into_iter().chain(ends).take(self.all.len()).collect();
        let is_before: Vec<B> = starts[1..].iter().map(|&start| index.is_below(start)).collect();
        let choose = |value: &dyn Fn(usize) -> U| {
            let later = is_before.iter().enumerate().rev();
            later.fold(value(self.all.len() - 1), |rest, (at, is)| is.word(value(at), rest))
        };
        let size = |size: &dyn Fn(&Operands) -> usize| choose(&|at| word(size(&self.all[at])));
        let place =
            |place: &dyn Fn(&Operands) -> usize| choose(&|at| parameter(place(&self.all[at])));
        let (index, runs) = (index - choose(&|at| word(starts[at])), size(&|own| self.runs(own)));
        let like = self.all[0];
        let (run, layer) =
            if like.depth() == 1 { (index, word(0)) } else { (index % runs, index / runs) };
        Assignment {
            like,
            first_tile: run * self.tiles,
            tiles: size(&|own| own.product.stack.tiles()),
            outputs: size(&|own| own.product.stack.outputs),
            layer,
            weights: place(&|own| own.product.stack.address),
            input: place(&|own| own.input.start),
            output: (place(&|own| own.output.start), size(&|own| own.output.stride)),
            experts: like.experts.map(|_| place(&|own| own.experts.map_or(0, |rows| rows.start))),
            rows: Pass::rows(),
        }
    }
}

/// A block's part of a product.
pub struct Assignment {
    pub like: Operands,
    pub first_tile: U,
    pub tiles: U,
    pub outputs: U,
    /// Its slot, or if visits are sorted, its expert.
    layer: U,
    weights: U,
    input: U,
    output: (U, U),
    experts: Option<U>,
    rows: U,
}

/// Where one row's input for one slot is, and its scales, and where its output goes.
pub struct Visit {
    pub input: Pointer<4>,
    pub scales: Pointer<1>,
    pub output: U,
}

impl Assignment {
    pub fn stack(&self) -> Stack {
        self.like.product.stack
    }

    /// The member of the stack. A routed product must have waited for its inputs.
    pub fn member(&self) -> U {
        let (Some(start), Some(route), false) =
            (self.experts, self.like.experts, self.like.is_sorted)
        else {
            return self.layer;
        };
        work(start + block()[1] * route.stride + self.layer).float().to_word()
    }

    /// The address of a tile, or of the last one if there is no such tile.
    pub fn address(&self, member: U, tile: U) -> U {
        let size = self.stack().strips() * self.stack().layout.strip_bytes() / 16;
        self.weights + (member * self.tiles + tile.min(self.tiles - 1)) * size
    }

    /// Calls `body` for each of the block's batches of at most `len` visits. It gets their number,
    /// and a way to find each. Those past the end repeat the last.
    pub fn batches(&self, len: usize, body: impl FnOnce(U, &dyn Fn(U) -> Visit)) {
        let (slots, members) = (self.like.product.slots, self.stack().members);
        let list = self.experts.filter(|_| self.like.is_sorted).map(|start| {
            let [first, count] = work(start + self.layer * 2).load();
            (start + 2 * members + first, count)
        });
        let count = list.map_or(self.rows, |(_, count)| count);
        let batch = |first: U| {
            body((count - first).min(len), &|index| {
                let index = (first + index).min(count - 1);
                let Some((list, _)) = list else { return self.visit(index, self.layer) };
                let [visit] = work(list + index).load();
                self.visit(visit / slots, visit % slots)
            });
        };
        // The grid covers all rows, but it cannot know how many visits an expert gets.
        let first = block()[1] * len;
        match list {
            Some(_) => repeat(first, count, blocks()[1] * len, batch),
            None => when(first.is_below(count), || batch(first)),
        }
    }

    fn visit(&self, row: U, slot: U) -> Visit {
        let (encoding, strips) = (self.like.encoding, self.stack().strips());
        let first = self.input + row * self.like.input.stride;
        let strip = if encoding.slots == 1 { word(0) } else { slot * strips };
        Visit {
            input: work(first + strip * encoding.precision.words(STRIP)),
            scales: work(first + encoding.scales_start() + strip),
            output: self.output.0 + row * self.output.1 + slot * self.outputs,
        }
    }
}
