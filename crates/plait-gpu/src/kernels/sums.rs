//! A block's product of two matrices in shared memory, on whatever matrix unit the device has.

use std::array;

use crate::{
    device::Unit,
    trace::{
        B, Cooperative, Element, F, Piece, Role, Shared, U, Var, barrier, each, float,
        load_fragment, multiply_fragments, repeat, subgroup, thread, threads, vars, when,
    },
    weights::layout::WARP,
};

/// An operand: lines of numbers, padded so that neighbouring lines start in different banks.
pub struct Tile {
    array: Array,
    pitch: usize,
}

enum Array {
    Floats(Shared<2>),
    Open(Shared<4>),
    Closed(Shared<2>),
}

impl Tile {
    pub fn bytes(unit: Unit, lines: usize, columns: usize) -> usize {
        lines * if unit == Unit::None { 4 * columns + 8 } else { 2 * columns + 16 }
    }

    pub fn new(unit: Unit, lines: usize, columns: usize) -> Self {
        let pitch = Self::bytes(unit, 1, columns) / if unit == Unit::Open { 16 } else { 8 };
        let array = match unit {
            Unit::None => Array::Floats(Shared::new(Element::Float, lines * pitch)),
            Unit::Open => Array::Open(Shared::new(Element::Word, lines * pitch)),
            Unit::Closed { .. } => Array::Closed(Shared::new(Element::Half, lines * pitch)),
        };
        Self { array, pitch }
    }

    /// Writes piece number `index` of a line.
    pub fn put(&self, line: U, index: U, piece: Piece) {
        let first = line * self.pitch;
        let (place, words) = match &self.array {
            Array::Open(array) => return array.at(first + index).store(piece.words()),
            Array::Closed(array) => (array.at(first + index * 2), piece.words().to_vec()),
            Array::Floats(array) => {
                (array.at(first + index * 4), piece.floats().map(F::bits).to_vec())
            }
        };
        words.as_chunks().0.iter().enumerate().for_each(|(at, &pair)| place.skip(at).store(pair));
    }
}

/// `left`, from one of its columns on, times `right`, over some `steps`.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    pub left: (&'a Tile, usize),
    pub right: (&'a Tile, Role),
    pub steps: usize,
}

/// A matrix of sums, cut into fragments that the block's warps hold.
pub struct Sums {
    /// A fragment's lines, columns and steps.
    size: [usize; 3],
    /// The warps down and across, and the fragments that each has that way.
    warps: [usize; 2],
    counts: [usize; 2],
    warp: U,
    held: Held,
}

enum Held {
    /// Eight numbers of each fragment, as [`Unit::Open`] lays them out.
    Open(Vec<Var<f32>>),
    /// With room to look at one fragment of each warp.
    Closed(Vec<Cooperative>, Shared<2>),
}

impl Sums {
    /// The runs of room that [`Self::new`] needs, for a block of this many threads.
    pub fn room(unit: Unit, threads: usize) -> usize {
        let Unit::Closed { size, width } = unit else { return 0 };
        threads / width * size[0] * size[1] / 2
    }

    /// Zeros. Both sides are multiples of 16.
    pub fn new(unit: Unit, sides: [usize; 2], room: Shared<2>) -> Self {
        let (size, width, warp) = match unit {
            Unit::Closed { size, width } => (size, width, subgroup()),
            Unit::Open => ([16, 16, 16], WARP, thread() / WARP),
            Unit::None => ([16, 16, 2], WARP, thread() / WARP),
        };
        let all = [sides[0] / size[0], sides[1] / size[1]];
        let shares = |side: usize| (1..=all[side]).filter(move |&n| all[side].is_multiple_of(n));
        let warps = shares(0).flat_map(|down| shares(1).map(move |across| [down, across]));
        // The least work for each warp, and then the fewest loads.
        let cost = |&[down, across]: &[usize; 2]| {
            (all[0] / down * (all[1] / across), all[0] / down + all[1] / across)
        };
        let warps =
            warps.filter(|[down, across]| down * across <= threads() / width).min_by_key(cost);
        let warps = warps.unwrap_or([1, 1]);
        let counts = [all[0] / warps[0], all[1] / warps[1]];
        let held = match unit {
            Unit::Closed { .. } => {
                let fragments =
                    (0..counts[0] * counts[1]).map(|_| Cooperative::new(Role::Sums, size));
                Held::Closed(fragments.inspect(|fragment| fragment.clear()).collect(), room)
            }
            _ => Held::Open(vars(8 * counts[0] * counts[1], float(0.0))),
        };
        Self { size, warps, counts, warp, held }
    }

    fn is_active(&self) -> B {
        self.warp.is_below(self.warps[0] * self.warps[1])
    }

    /// The first line, for `side` 0, or column of a warp's fragment number `index` along that side.
    fn edge(&self, warp: U, side: usize, index: usize) -> U {
        let place = if side == 0 { warp / self.warps[1] } else { warp % self.warps[1] };
        (place * self.counts[side] + index) * self.size[side]
    }

    fn corner(&self, warp: U, fragment: usize) -> [U; 2] {
        [
            self.edge(warp, 0, fragment / self.counts[1]),
            self.edge(warp, 1, fragment % self.counts[1]),
        ]
    }

    fn edges(&self, side: usize) -> impl Iterator<Item = U> {
        (0..self.counts[side]).map(move |index| self.edge(self.warp, side, index))
    }

    pub fn add(&self, factors: Factors) {
        let turns = factors.steps / self.size[2];
        let unrolled = if self.size[2] == 2 { 1 } else { 1 << turns.trailing_zeros().min(2) };
        when(self.is_active(), || {
            repeat(0, factors.steps, unrolled * self.size[2], |first| {
                let steps = (0..unrolled).map(|turn| first + turn * self.size[2]);
                match &self.held {
                    Held::Closed(sums, _) => {
                        steps.for_each(|step| self.add_closed(sums, factors, step))
                    }
                    Held::Open(held) => {
                        let mut sums: Vec<F> = held.iter().map(Var::get).collect();
                        steps.for_each(|step| self.add_open(sums.as_chunks_mut().0, factors, step));
                        held.iter().zip(sums).for_each(|(held, sum)| held.set(sum));
                    }
                }
            });
        });
    }

    fn add_closed(&self, sums: &[Cooperative], Factors { left, right, .. }: Factors, step: U) {
        let load = |tile: &Tile, role: Role, line: U, column: U| {
            let Array::Closed(array) = &tile.array else { unreachable!("tiles suit their unit") };
            let fragment = Cooperative::new(role, self.size);
            fragment.load(array.at(line * tile.pitch + column / 4), tile.pitch);
            fragment
        };
        let lefts: Vec<_> =
            self.edges(0).map(|line| load(left.0, Role::Left, line, step + left.1)).collect();
        for (across, edge) in self.edges(1).enumerate() {
            let (line, column) = if right.1 == Role::Right { (edge, step) } else { (step, edge) };
            let right = load(right.0, right.1, line, column);
            for (down, &left) in lefts.iter().enumerate() {
                sums[down * self.counts[1] + across].add_product(left, right);
            }
        }
    }

    /// `sums` has two sets of four for each fragment: one for each eight columns.
    fn add_open(&self, sums: &mut [[F; 4]], factors: Factors, step: U) {
        let (Factors { left: (left, skipped), right: (right, role), .. }, lane) =
            (factors, thread() % WARP);
        let slot =
            |down: usize, across: usize, half: usize| (down * self.counts[1] + across) * 2 + half;
        match (&left.array, &right.array) {
            (Array::Open(lefts), Array::Open(rights)) => {
                let square = |line: U, pitch: usize, column: U| {
                    (line + lane % 16) * pitch + column / 8 + lane / 16
                };
                let load =
                    |line| load_fragment(lefts.at(square(line, left.pitch, step + skipped)), false);
                let lefts: Vec<[U; 4]> = self.edges(0).map(load).collect();
                for (across, edge) in self.edges(1).enumerate() {
                    let b = if role == Role::Right {
                        let [b0, b2, b1, b3] =
                            load_fragment(rights.at(square(edge, right.pitch, step)), false);
                        [[b0, b1], [b2, b3]]
                    } else {
                        let [b0, b1, b2, b3] =
                            load_fragment(rights.at(square(step, right.pitch, edge)), true);
                        [[b0, b1], [b2, b3]]
                    };
                    for (down, half) in (0..lefts.len()).flat_map(|down| [(down, 0), (down, 1)]) {
                        let sums = &mut sums[slot(down, across, half)];
                        *sums = multiply_fragments(lefts[down], b[half], *sums);
                    }
                }
            }
            (Array::Floats(lefts), Array::Floats(rights)) => {
                let load =
                    |line: U| lefts.at((line + lane / 4) * left.pitch + (step + skipped) / 2).get();
                let lefts: Vec<_> =
                    self.edges(0).map(|line| [load(line), load(line + 8)]).collect();
                let halves = self.edges(1).enumerate().flat_map(|edge| [(edge, 0), (edge, 1)]);
                for ((across, edge), half) in halves {
                    let column = edge + lane % 4 * 2 + 8 * half;
                    let (line, pair) =
                        if role == Role::Right { (column, step) } else { (step, column) };
                    let b =
                        [0, 1].map(|next| rights.at((line + next) * right.pitch + pair / 2).get());
                    let b = |column: usize, step: usize| {
                        if role == Role::Right { b[column][step] } else { b[step][column] }
                    };
                    for (down, a) in lefts.iter().enumerate() {
                        let sums = &mut sums[slot(down, across, half)];
                        *sums = array::from_fn(|at| {
                            (0..2).fold(sums[at], |sum, step| {
                                a[at / 2][step].mul_add(b(at % 2, step), sum)
                            })
                        });
                    }
                }
            }
            _ => unreachable!("tiles suit their unit"),
        }
    }

    /// Shows each two neighbouring sums, with their line and first column, to one thread, which may
    /// give others to replace them. Every thread of the block must take part.
    pub fn visit(&self, replaces: bool, visit: impl Fn(U, U, [F; 2]) -> [F; 2]) {
        match &self.held {
            Held::Open(held) => when(self.is_active(), || {
                let lane = thread() % WARP;
                for (index, pair) in held.as_chunks::<2>().0.iter().enumerate() {
                    let [line, column] = self.corner(self.warp, index / 4);
                    let (line, column) = (
                        line + lane / 4 + index % 2 * 8,
                        column + lane % 4 * 2 + index / 2 % 2 * 8,
                    );
                    let new = visit(line, column, pair.each_ref().map(Var::get));
                    pair.iter().zip(new).filter(|_| replaces).for_each(|(held, sum)| held.set(sum));
                }
            }),
            Held::Closed(fragments, room) => {
                let (pitch, len) = (self.size[1] / 2, self.size[0] * self.size[1] / 2);
                for (index, fragment) in fragments.iter().enumerate() {
                    when(self.is_active(), || fragment.store(room.at(self.warp * len), pitch));
                    barrier();
                    each(self.warps[0] * self.warps[1] * len, |pair| {
                        let [line, column] = self.corner(pair / len, index);
                        let new = visit(
                            line + pair % len / pitch,
                            column + pair % pitch * 2,
                            room.at(pair).get(),
                        );
                        if replaces {
                            room.at(pair).set(new);
                        }
                    });
                    barrier();
                    if replaces {
                        when(self.is_active(), || fragment.load(room.at(self.warp * len), pitch));
                    }
                }
            }
        }
    }

    /// Writes all sums to lines that are `pitch` runs apart.
    pub fn store(&self, array: Shared<2>, pitch: usize) {
        let place = |line: U, column: U| array.at(line * pitch + column / 2);
        let Held::Closed(fragments, _) = &self.held else {
            return self.visit(false, |line, column, pair| {
                place(line, column).set(pair);
                pair
            });
        };
        when(self.is_active(), || {
            for (index, fragment) in fragments.iter().enumerate() {
                let [line, column] = self.corner(self.warp, index);
                fragment.store(place(line, column), pitch);
            }
        });
    }
}
