//! Products whose weights go from memory straight to the registers that multiply them.
//!
//! A block's warps share out tiles, and the strips of each. How a sum is shared out depends only on
//! the matrix, so a row's result does not depend on how many rows there are.

use std::array;

use super::{
    Job, Team, load_piece,
    products::{Assignment, Class, Operands, Visit},
    share::{PIECES, Reader, Share},
    work,
};
use crate::{
    device::{Traits, Unit},
    knob,
    trace::{
        Element, F, Halves, Shared, U, Var, await_inputs, barrier, block, each, float,
        keep_loads_in_place, limit_registers, multiply_fragments, reduce, repeat, thread, traits,
        vars, when, word,
    },
    weights::layout::{TILE, WARP, interleave},
};

/// The rows that a matrix instruction takes.
const GROUP: usize = 8;
/// Blocks that share one expert's visits.
const SORTED_BLOCKS: usize = 4;

/// How a block is laid over a product.
#[derive(Clone, Copy)]
struct Tiling {
    /// The warps that share a tile's strips, and how many such sets there are.
    along: usize,
    across: usize,
    /// Each warp's tiles and rows.
    tiles: usize,
    rows: usize,
    has_unit: bool,
    is_few: bool,
}

/// The warps that share each sum, in a launch that has this many `tiles` for a row. Fewer and longer
/// streams of weights are faster, as long as there are enough of them to fill the device.
fn warps_along(product: &Operands, tiles: usize) -> usize {
    let most = product.product.stack.strips().min(knob("ALONG", 8));
    1 << (knob("BUSY", 2200) / tiles).clamp(1, most).ilog2()
}

impl Tiling {
    fn new(
        product: &Operands,
        traits: Traits,
        rows: Option<usize>,
        [along, warps]: [usize; 2],
    ) -> Self {
        let has_unit = traits.unit == Unit::Open && !product.is_exact();
        let is_few = rows.is_some();
        let rows = match rows.unwrap_or(knob("MANY_ROWS", 64)) {
            _ if product.is_routed() => 1,
            rows if has_unit => rows.max(GROUP).min(knob("MOST_ROWS", 64)),
            rows => rows.min(GROUP),
        };
        let tiles = if rows > GROUP { knob("TILES", 2) } else { 1 };
        Self { along, across: warps / along, tiles, rows, has_unit, is_few }
    }
}

/// One launch for independent products. A pass of few rows has at most `rows`, a power of two.
pub fn job<'a>(products: Vec<Operands>, traits: Traits, rows: Option<usize>) -> Job<'a> {
    let least =
        if rows.is_none_or(|rows| rows > GROUP) { knob("WIDE_WARPS", 8) } else { knob("WARPS", 4) };
    let tiles = products.iter().map(|own| own.product.slots * own.product.stack.tiles()).sum();
    let along = move |product: &Operands| rows.map_or(1, |_| warps_along(product, tiles));
    let warps = products.iter().map(along).fold(least, usize::max);
    let tiling =
        move |product: &Operands| Tiling::new(product, traits, rows, [along(product), warps]);
    let steps: Vec<Option<usize>> =
        products.iter().map(|own| (!own.is_sorted).then(|| tiling(own).rows)).collect();
    let classes = Class::of(products, |product| tiling(product).across * tiling(product).tiles);
    let teams = classes.into_iter().map(|class| {
        let tiling = tiling(&class.all[0]);
        Team::new(class.blocks(), move |index| multiply(&class.assign(index), tiling))
    });
    Team::join("multiply", warps * WARP, teams.collect(), move |shape| {
        let height =
            |step: &Option<usize>| step.map_or(SORTED_BLOCKS, |step| shape.rows.div_ceil(step));
        steps.iter().map(height).fold(1, usize::max)
    })
}

fn multiply(assignment: &Assignment, tiling: Tiling) {
    let (stack, Tiling { along, tiles, rows, .. }) = (assignment.stack(), tiling);
    let (lane, warp) = (thread() % WARP, thread() / WARP);
    let (first_strip, first_tile) = (warp % along, warp / along * tiles);
    limit_registers(if rows > GROUP { knob("WIDE_REGS", 255) } else { knob("REGS", 255) });
    let reader = Reader::new(stack.layout, stack.buffer);
    let is_routed = assignment.like.is_routed();
    if is_routed {
        await_inputs();
    }
    let member = assignment.member();
    let addresses: Vec<U> = (0..tiles)
        .map(|tile| assignment.address(member, assignment.first_tile + first_tile + tile))
        .collect();
    let ahead = (knob("AHEAD", 8192) / (tiles * stack.layout.strip_bytes())).clamp(0, 8);
    // The blocks for later rows find the weights in the cache anyway.
    let is_scout = if is_routed { lane.is(0) } else { (lane | block()[1]).is(0) };
    let prefetch = |strip: U| {
        for &address in &addresses {
            let place = stack.buffer.far(address + strip * reader.strip_size());
            place.prefetch(is_scout & strip.is_below(stack.strips()), stack.layout.strip_bytes());
        }
    };
    let fetch = |strip: U| -> Vec<Vec<U>> {
        let fetch = |&address: &U| reader.fetch(address + strip * reader.strip_size(), lane);
        addresses.iter().map(fetch).collect()
    };
    let is_held = tiling.is_few
        && tiles * stack.layout.strip_bytes()
            <= knob("HELD", if traits().target.overlaps_kernels() { 0 } else { 5000 });
    let held: Vec<Vec<Var<u32>>> = match is_held {
        true => fetch(first_strip)
            .into_iter()
            .map(|all| all.into_iter().map(Var::new).collect())
            .collect(),
        false => Vec::new(),
    };
    if !assignment.like.is_sorted {
        (usize::from(is_held)..ahead.min(stack.strips().div_ceil(along)))
            .for_each(|turn| prefetch(first_strip + turn * along));
    }
    if !is_routed {
        await_inputs();
    }

    assignment.batches(rows, |count, visit| {
        let sums: Box<dyn Sums> = match tiling.has_unit {
            true => Box::new(UnitSums::new(tiling, lane, visit)),
            false => Box::new(PlainSums::new(rows, lane, visit, assignment.like.is_exact())),
        };
        repeat(first_strip, stack.strips(), along, |strip| {
            if ahead > 0 && stack.strips() > ahead * along {
                prefetch(strip + ahead * along);
            }
            let words = match is_held {
                true => held.iter().map(|all| all.iter().map(Var::get).collect()).collect(),
                false => fetch(strip),
            };
            if is_held && stack.strips() > along {
                when((strip + along).is_below(stack.strips()), || {
                    held.iter()
                        .flatten()
                        .zip(fetch(strip + along).concat())
                        .for_each(|(held, new)| held.set(new));
                });
            }
            let shares: Vec<_> = words.into_iter().map(|words| reader.decode(words)).collect();
            sums.add_strip(strip, &shares);
        });

        let store = |row: U, output: U, sum: F| {
            let output = assignment.first_tile * TILE + output;
            when(row.is_below(count) & output.is_below(assignment.outputs), || {
                work(visit(row).output + output).set([sum]);
            });
        };
        if along == 1 {
            return sums.finish(&|row, output, sum| store(row, first_tile * TILE + output, sum));
        }
        let width = tiling.across * tiles * TILE;
        // The padding spreads a warp's rows over the banks.
        let pitch = width + 4;
        let parts = Shared::<1>::new(Element::Float, along * rows * pitch);
        sums.finish(&|row, output, sum| {
            let place = parts.at((first_strip * rows + row) * pitch + first_tile * TILE + output);
            when(row.is_below(rows), || place.set([sum]));
        });
        barrier();
        each(rows * width, |index| {
            let first = parts.at(index / width * pitch + index % width);
            let sum = (0..along).map(|part| first.skip(part * rows * pitch).float());
            store(index / width, index % width, sum.reduce(|a, b| a + b).expect("there are parts"));
        });
        if assignment.like.is_sorted {
            barrier();
        }
    });
}

/// A warp's running sums.
trait Sums {
    /// Takes the thread's share of each tile.
    fn add_strip(&self, strip: U, shares: &[Share]);
    /// Gives each of the warp's sums once, with its row and its output.
    fn finish(&self, give: &dyn Fn(U, U, F));
}

/// Sums in the layout of NVIDIA's matrix instruction, in units of the last strip's scale.
struct UnitSums {
    lane: U,
    /// For each group of rows, the one that the thread reads and the two that it has sums of.
    visits: Vec<[Visit; 3]>,
    scales: Vec<Var<f32>>,
    sums: Vec<Var<f32>>,
}

impl UnitSums {
    fn new(Tiling { tiles, rows, .. }: Tiling, lane: U, visit: &dyn Fn(U) -> Visit) -> Self {
        let own = [lane / 4, lane % 4 * 2, lane % 4 * 2 + 1];
        let groups = rows.div_ceil(GROUP);
        Self {
            lane,
            visits: (0..groups).map(|group| own.map(|row| visit(row + group * GROUP))).collect(),
            scales: vars(2 * groups, float(1.0)),
            sums: vars(4 * groups * tiles, float(0.0)),
        }
    }
}

impl Sums for UnitSums {
    fn add_strip(&self, strip: U, shares: &[Share]) {
        let (groups, tiles) = (self.visits.len(), shares.len());
        let inputs: Vec<_> =
            self.visits.iter().map(|own| own[0].input + (strip * WARP + self.lane % 4)).collect();
        let fetch =
            |piece: usize| inputs.iter().map(|first| first.skip(4 * piece).load()).collect();
        let ahead = (knob("LOADS", 8) / groups).clamp(1, PIECES);
        let mut fetched: Vec<Vec<[U; 4]>> = (0..ahead).map(fetch).collect();
        let mut sums = Vec::new();
        for (group, [_, visits @ ..]) in self.visits.iter().enumerate() {
            // Scales are powers of two, so changing from one to another is exact.
            let changes: [F; 2] = array::from_fn(|row| {
                let ([scale], last) =
                    ((visits[row].scales + strip).get(), &self.scales[2 * group + row]);
                let change = (last.get().bits() + 1_f32.to_bits() - scale.bits()).to_float_bits();
                last.set(scale);
                change
            });
            sums.extend((0..tiles).map(|tile| -> [F; 4] {
                array::from_fn(|at| {
                    self.sums[(group * tiles + tile) * 4 + at].get() * changes[at % 2]
                })
            }));
        }
        for piece in 0..PIECES {
            if piece + ahead < PIECES {
                fetched.push(fetch(piece + ahead));
            }
            if (piece == 0 || piece + ahead < PIECES) && knob("FENCE", 1) == 1 {
                keep_loads_in_place();
            }
            let unpack = |share: &Share| [0, 1].map(|half| share.piece(half, piece, false).words());
            let words: Vec<[[U; 4]; 2]> = shares.iter().map(unpack).collect();
            for group in 0..groups {
                let x = fetched[piece][group];
                for (tile, [low, high]) in words.iter().enumerate() {
                    let sums = &mut sums[group * tiles + tile];
                    for at in [0, 2] {
                        let a = [low[at], high[at], low[at + 1], high[at + 1]];
                        *sums = multiply_fragments(a, [x[at], x[at + 1]], *sums);
                    }
                }
            }
        }
        self.sums.iter().zip(sums.into_flattened()).for_each(|(held, sum)| held.set(sum));
    }

    fn finish(&self, give: &dyn Fn(U, U, F)) {
        let tiles = self.sums.len() / self.visits.len() / 4;
        for (index, sum) in self.sums.iter().enumerate() {
            let (group, tile, at) = (index / 4 / tiles, index / 4 % tiles, index % 4);
            let row = self.lane % 4 * 2 + (group * GROUP + at % 2);
            let output = self.lane / 4 + (tile * TILE + at / 2 * 8);
            give(row, output, sum.get() * self.scales[2 * group + at % 2].get());
        }
    }
}

/// Each thread's sums over its own inputs, for two outputs of each row.
struct PlainSums {
    lane: U,
    exact: bool,
    visits: Vec<Visit>,
    sums: Vec<Var<f32>>,
}

impl PlainSums {
    fn new(rows: usize, lane: U, visit: &dyn Fn(U) -> Visit, exact: bool) -> Self {
        let visits = (0..rows).map(|row| visit(word(row))).collect();
        Self { lane, exact, visits, sums: vars(2 * rows, float(0.0)) }
    }

    fn add_exactly(&self, strip: U, shares: &[Share]) {
        for piece in 0..PIECES {
            let weights = [0, 1].map(|half| shares[0].piece(half, piece, true).floats());
            for (visit, sums) in self.visits.iter().zip(self.sums.chunks(2)) {
                let first = visit.input + (strip * 64 + self.lane % 4 * 16);
                let x = interleave(load_piece(first.skip(2 * piece)));
                for (sum, weights) in sums.iter().zip(&weights) {
                    sum.update(|sum| (0..8).fold(sum, |sum, at| weights[at].mul_add(x[at], sum)));
                }
            }
        }
    }
}

impl Sums for PlainSums {
    fn add_strip(&self, strip: U, shares: &[Share]) {
        if self.exact {
            return self.add_exactly(strip, shares);
        }
        let scales: Vec<F> = self.visits.iter().map(|own| (own.scales + strip).float()).collect();
        // Eight products at a time are summed in halves, which loses about as much as rounding did.
        for piece in (0..PIECES).step_by(2) {
            let pairs = |half, next| shares[0].piece(half, piece + next, false).halves();
            let weights = [0, 1].map(|half| [pairs(half, 0), pairs(half, 1)].concat());
            for ((visit, sums), &scale) in self.visits.iter().zip(self.sums.chunks(2)).zip(&scales)
            {
                let first = visit.input + (strip * WARP + self.lane % 4);
                let x =
                    [0, 1].map(|next| first.skip(4 * (piece + next)).load().map(Halves)).concat();
                for (sum, weights) in sums.iter().zip(&weights) {
                    let both = (1..8)
                        .fold(weights[0].times(x[0]), |both, at| weights[at].mul_add(x[at], both));
                    let [low, high] = both.floats();
                    sum.update(|sum| (low + high).mul_add(scale, sum));
                }
            }
        }
    }

    fn finish(&self, give: &dyn Fn(U, U, F)) {
        let sums: Vec<F> = self.sums.iter().map(|sum| reduce(sum.get(), 4, |a, b| a + b)).collect();
        when((self.lane % 4).is(0), || {
            for (index, sum) in sums.into_iter().enumerate() {
                give(word(index / 2), self.lane / 4 + index % 2 * 8, sum);
            }
        });
    }
}
