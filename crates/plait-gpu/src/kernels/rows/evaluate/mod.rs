//! Some columns of a value, computed from the columns of its inputs that they depend on.

mod positions;
mod totals;

use std::collections::{BTreeSet, HashMap};

use plait_plan::{Op, RegisterId, Vector};

use super::functions::{activate, angle, gate, sinkhorn};
use crate::{
    graph::{Encoding, Node, Task},
    kernels::{Setting, load_piece, pick, work},
    tables::Row,
    trace::{Buffer, F, Piece, U, float, parameter, thread, threads, word},
};

const PIECE: usize = Piece::LEN;

/// What a thread asks of a value: one column, or an aligned piece.
#[derive(Clone, Copy)]
pub struct Columns {
    first: U,
    count: usize,
    /// Neighbouring threads between them ask for all of an aligned window of columns, if its size
    /// divides the second number and is a multiple of the first.
    windows: (usize, usize),
}

impl Columns {
    fn one(first: U) -> Self {
        Self { first, count: 1, windows: (1, 1) }
    }

    /// As many from `first` on, where the move keeps together any window that divides `sizes`.
    fn moved(self, first: U, sizes: usize) -> Self {
        let most = self.windows.1.min(1 << sizes.trailing_zeros().min(20));
        Self { first, windows: (self.windows.0, most), ..self }
    }

    /// Whether a piece would straddle parts whose sizes, joined by `|`, are `sizes`.
    fn straddle(self, sizes: usize) -> bool {
        !sizes.is_multiple_of(self.count)
    }
}

/// What has been computed so far, and is still in reach.
#[derive(Clone, Default)]
struct Known {
    numbers: HashMap<(usize, U, usize), Vec<F>>,
    /// What a node works out once for a whole row.
    whole: HashMap<usize, Vec<F>>,
    /// The thread's piece in each turn over a row of some width.
    pieces: HashMap<(usize, usize), Columns>,
}

pub struct Evaluator<'a> {
    setting: Setting<'a>,
    /// The nodes to compute. All others are stored.
    pending: &'a BTreeSet<usize>,
    row: U,
    facts: Row,
    /// The row's parent, its parent, and so on, as far as the pass has them.
    ancestors: Vec<U>,
    known: Known,
}

impl<'a> Evaluator<'a> {
    /// Also asks for the constants and histories that block number `block` is going to read.
    pub fn new(
        setting: Setting<'a>,
        pending: &'a BTreeSet<usize>,
        (row, facts): (U, Row),
        block: U,
    ) -> Self {
        let mut depth = 0;
        for node in pending.iter().map(|&index| &setting.graph.nodes[index]) {
            let Task::Row(op) = &node.task else { continue };
            if let Op::Convolve { taps, .. } = op {
                depth = depth.max(taps.len() / node.width - 1);
            }
            if setting.graph.is_few() {
                setting.constants.of(op).for_each(|constant| constant.prefetch(block));
                if let Op::Convolve { history, .. } = op {
                    let words = setting.layout.register(*history);
                    let place = Buffer::State.far(facts.registers) + parameter(words.start / 4);
                    place.prefetch((thread() | block).is(0), words.len() / 4 * 16);
                }
            }
        }
        let ancestor = |age: usize| match setting.graph.is_few() {
            true => Buffer::Tables.at(facts.path + facts.depth.saturating_sub(age)).word(),
            false => row - facts.depth.min(age),
        };
        Self {
            setting,
            pending,
            row,
            facts,
            ancestors: (1..=depth).map(ancestor).collect(),
            known: Known::default(),
        }
    }

    /// Piece number `index` of a row, which is the thread's own in some `turn` if a block has the
    /// whole row. Past the end, it goes round.
    pub fn piece(&mut self, index: U, width: usize, turn: Option<usize>) -> Columns {
        let whole = Columns { first: index, count: PIECE, windows: (1, threads() * PIECE) };
        let new = || whole.moved(index % width.div_ceil(PIECE) * PIECE, width);
        turn.map_or_else(new, |turn| *self.known.pieces.entry((width, turn)).or_insert_with(new))
    }

    /// The piece that a root stores, of a row of `width`. Columns past the end repeat the last.
    pub fn root(&mut self, root: usize, columns: Columns, width: usize) -> [F; 8] {
        let node = &self.setting.graph.nodes[root];
        let source = if matches!(node.task, Task::Row(Op::Append(_)) | Task::Peaks) {
            node.inputs[0]
        } else {
            root
        };
        self.clamped(source, columns, width).try_into().expect("it is a piece")
    }

    fn clamped(&mut self, index: usize, columns: Columns, width: usize) -> Vec<F> {
        if !columns.straddle(width) {
            return self.get(index, columns);
        }
        (0..PIECE)
            .flat_map(|at| self.get(index, Columns::one((columns.first + at).min(width - 1))))
            .collect()
    }

    fn get(&mut self, index: usize, columns: Columns) -> Vec<F> {
        let (key, node) = ((index, columns.first, columns.count), &self.setting.graph.nodes[index]);
        if let Some(numbers) = self.known.numbers.get(&key) {
            return numbers.clone();
        }
        let numbers = match self.pending.contains(&index) {
            false => self.load(node, self.row, columns),
            true => self.compute(index, columns).unwrap_or_else(|| {
                (0..PIECE)
                    .flat_map(|at| self.get(index, Columns::one(columns.first + at)))
                    .collect()
            }),
        };
        self.known.numbers.insert(key, numbers.clone());
        numbers
    }

    fn load(&self, node: &Node, row: U, columns: Columns) -> Vec<F> {
        let first = node.rows().row(row) + columns.first;
        if columns.count == 1 {
            work::<1>(first).get().to_vec()
        } else {
            load_piece(work(first)).to_vec()
        }
    }

    /// Some columns of a constant that repeats.
    fn constant(&self, vector: &Vector, columns: Columns) -> Vec<F> {
        let (constant, len) = (self.setting.constants.find(vector), vector.len());
        match len {
            1 => vec![parameter(vector[0].to_bits() as usize).to_float_bits(); columns.count],
            _ if columns.count > 1 && !columns.straddle(len) => {
                load_piece(constant.quads() + columns.first % len / 4).to_vec()
            }
            _ => (0..columns.count)
                .map(|at| (constant.words() + (columns.first + at) % len).float())
                .collect(),
        }
    }

    fn register(&self, register: RegisterId, columns: Columns) -> Vec<F> {
        let first = parameter(self.setting.layout.register(register).start) + columns.first;
        match columns.count {
            1 => (Buffer::State.far::<1>(self.facts.registers) + first).get().to_vec(),
            _ => load_piece(Buffer::State.far(self.facts.registers) + first / 4).to_vec(),
        }
    }

    /// `None` if the columns of a piece have to be computed one by one.
    fn compute(&mut self, index: usize, columns: Columns) -> Option<Vec<F>> {
        let nodes = &self.setting.graph.nodes;
        let (node, Columns { first, count, .. }) = (&nodes[index], columns);
        let width = |input: usize| nodes[node.inputs[input]].width;
        let whole = |sizes: usize| (!columns.straddle(sizes)).then_some(());
        let zip = |a: Vec<F>, b: Vec<F>, join: &dyn Fn(F, F) -> F| {
            a.into_iter().zip(b).map(|(a, b)| join(a, b)).collect()
        };
        let op = match &node.task {
            Task::Row(op) => op,
            Task::Encode(encoding) => return Some(self.padded(node, *encoding, columns)),
            Task::Merge(partials) => {
                whole(partials.width)?;
                return Some(partials.merge(
                    nodes[node.inputs[0]].rows().row(self.row),
                    first,
                    count,
                ));
            }
            _ => {
                let firsts = (0..width(0))
                    .step_by(node.width)
                    .map(|part| columns.moved(first + part, node.width));
                let parts: Vec<_> = firsts.map(|part| self.get(node.inputs[0], part)).collect();
                return parts.into_iter().reduce(|a, b| zip(a, b, &|a, b| a + b));
            }
        };
        let x = |own: &mut Self, input: usize| own.get(node.inputs[input], columns);
        Some(match op {
            Op::Norm(norm) => whole(norm.part).map(|()| self.normalise(index, norm, columns))?,
            Op::Activate(activation) => {
                x(self, 0).into_iter().map(|x| activate(*activation, x)).collect()
            }
            Op::Gate(gating) => zip(x(self, 0), x(self, 1), &|a, b| gate(*gating, a, b)),
            Op::Add => zip(x(self, 0), x(self, 1), &|a, b| a + b),
            Op::Multiply if width(0) == width(1) => zip(x(self, 0), x(self, 1), &|a, b| a * b),
            Op::Multiply => {
                let (run, factors) = (width(0) / width(1), &nodes[node.inputs[1]]);
                whole(run)?;
                let factor = match factors.task {
                    Task::Row(Op::Sum(part))
                        if part == run && self.pending.contains(&node.inputs[1]) =>
                    {
                        self.total(factors.inputs[0], part, columns, &|x| x)
                    }
                    _ => self.get(node.inputs[1], Columns::one(first / run))[0],
                };
                x(self, 0).into_iter().map(|x| x * factor).collect()
            }
            Op::Affine { scale, bias } => {
                let scaled = zip(x(self, 0), self.constant(scale, columns), &|a, b| a * b);
                zip(scaled, self.constant(bias, columns), &|a, b| a + b)
            }
            Op::Slice { part, columns: kept } => {
                let sizes = part | kept.start | kept.len();
                whole(sizes)?;
                let source = first / kept.len() * *part + first % kept.len() + kept.start;
                self.get(node.inputs[0], columns.moved(source, sizes))
            }
            Op::Concat(parts) => {
                let lens: Vec<usize> =
                    (0..node.inputs.len()).map(|input| width(input) / parts).collect();
                let (sizes, period) =
                    (lens.iter().fold(0, |all, len| all | len), node.width / parts);
                whole(sizes)?;
                let (within, mut start, mut numbers) = (first % period, 0, vec![float(0.0); count]);
                for (&input, len) in node.inputs.iter().zip(lens) {
                    let source = first / period * len + (within + (len - start % len)) % len;
                    let is_earlier = within.is_below(start);
                    numbers =
                        zip(numbers, self.get(input, columns.moved(source, sizes)), &|a, b| {
                            is_earlier.float(a, b)
                        });
                    start += len;
                }
                numbers
            }
            Op::Sum(part) => {
                whole(1)?;
                vec![self.total(node.inputs[0], *part, Columns::one(first * *part), &|x| x)]
            }
            Op::Mix(part) => {
                whole(*part)?;
                let parts = (1..node.inputs.len()).flat_map(|input| {
                    (0..width(input)).step_by(*part).map(move |start| (input, start))
                });
                let mut sums = vec![float(0.0); count];
                for (index, (input, start)) in parts.enumerate() {
                    let weight = self.get(
                        node.inputs[0],
                        Columns::one(first / *part + index * node.width / part),
                    )[0];
                    let x =
                        self.get(node.inputs[input], columns.moved(first % *part + start, *part));
                    sums = zip(sums, x, &|sum, x| x.mul_add(weight, sum));
                }
                sums
            }
            Op::Sinkhorn(op) => {
                let weights = self.once(index, |own| {
                    let logits = (0..node.width)
                        .flat_map(|at| own.get(node.inputs[0], Columns::one(word(at))));
                    sinkhorn(*op, &logits.collect::<Vec<F>>())
                });
                (0..count).map(|at| pick(first + at, &weights)).collect()
            }
            Op::Angles(frequencies) => {
                let (turns, len) =
                    (self.setting.constants.find(frequencies).words(), frequencies.len());
                let number = |column: U| {
                    let turns = [0, 1].map(|half| (turns + (column % len * 2 + half)).word());
                    let angle = angle(self.facts.position, turns);
                    column.is_below(len).float(angle.cos(), angle.sin())
                };
                (0..count).map(|at| number(first + at)).collect()
            }
            Op::Rope(rope) => self.turn(node, *rope, columns)?,
            Op::Convolve { taps, history } => self.convolve(node, taps, *history, columns),
            Op::Recall(register) => self.register(*register, columns),
            Op::Pool(pool) => self.pool(node.width, pool, columns),
            _ => unreachable!("the others have kernels of their own"),
        })
    }

    fn once(&mut self, index: usize, compute: impl FnOnce(&mut Self) -> Vec<F>) -> Vec<F> {
        let numbers = self.known.whole.get(&index).cloned().unwrap_or_else(|| compute(self));
        self.known.whole.insert(index, numbers.clone());
        numbers
    }

    /// A product's input, with zeros after each slot up to a whole number of strips.
    fn padded(
        &mut self,
        node: &Node,
        Encoding { slots, inputs, .. }: Encoding,
        columns: Columns,
    ) -> Vec<F> {
        let padded = node.width / slots;
        if padded == inputs {
            return self.get(node.inputs[0], columns);
        }
        let (start, within) = (columns.first / padded * inputs, columns.first % padded);
        let numbers = match columns.straddle(inputs) {
            false => {
                self.get(node.inputs[0], columns.moved(start + within % inputs, inputs | padded))
            }
            true => (0..PIECE)
                .flat_map(|at| {
                    self.get(node.inputs[0], Columns::one(start + (within + at) % inputs))
                })
                .collect(),
        };
        numbers
            .into_iter()
            .enumerate()
            .map(|(at, x)| (within + at).is_below(inputs).float(x, 0.0))
            .collect()
    }
}
