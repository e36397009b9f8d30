//! A warp's running sums of products with strips of weights.

use std::array;

use super::{
    load_piece,
    products::Visit,
    share::{PIECES, Share},
};
use crate::{
    trace::{
        F, Halves, U, Var, float, keep_loads_in_place, multiply_fragments, reduce, vars, when, word,
    },
    weights::layout::{TILE, WARP, interleave},
};

/// The rows that a matrix instruction takes.
pub const GROUP: usize = 8;

pub trait WarpSums {
    /// Takes the thread's share of each tile.
    fn add_strip(&self, strip: U, shares: &[Share]);
    /// Gives each of the warp's sums once, with its row and its output.
    fn finish(&self, give: &dyn Fn(U, U, F));
}

/// Sums in the layout of NVIDIA's matrix instruction, in units of the last strip's scale.
pub struct UnitSums {
    lane: U,
    /// For each group of rows, the one that the thread reads and the two that it has sums of.
    visits: Vec<[Visit; 3]>,
    scales: Vec<Var<f32>>,
    sums: Vec<Var<f32>>,
}

impl UnitSums {
    pub fn new(tiles: usize, groups: usize, lane: U, visit: &dyn Fn(U) -> Visit) -> Self {
        let own = [lane / 4, lane % 4 * 2, lane % 4 * 2 + 1];
        Self {
            lane,
            visits: (0..groups).map(|group| own.map(|row| visit(row + group * GROUP))).collect(),
            scales: vars(2 * groups, float(1.0)),
            sums: vars(4 * groups * tiles, float(0.0)),
        }
    }

    /// Takes a strip, given the `scale` of each group's two rows, and each piece of the `inputs`.
    pub fn add(
        &self,
        shares: &[Share],
        scale: &dyn Fn(usize, usize) -> F,
        inputs: &mut dyn FnMut(usize) -> Vec<[U; 4]>,
    ) {
        let (tiles, mut sums) = (shares.len(), Vec::new());
        for (group, last) in self.scales.chunks(2).enumerate() {
            // Scales are powers of two, so changing from one to another is exact.
            let changes: [F; 2] = array::from_fn(|row| {
                let (old, new) = (last[row].get(), scale(group, row));
                last[row].set(new);
                (old.bits() + 1_f32.to_bits() - new.bits()).to_float_bits()
            });
            let held = self.sums[4 * group * tiles..][..4 * tiles].chunks(4);
            sums.extend(held.map(|held| array::from_fn(|at| held[at].get() * changes[at % 2])));
        }
        for piece in 0..PIECES {
            let inputs = inputs(piece);
            let unpack = |share: &Share| [0, 1].map(|half| share.piece(half, piece, false).words());
            let words: Vec<[[U; 4]; 2]> = shares.iter().map(unpack).collect();
            for (x, sums) in inputs.iter().zip(sums.chunks_mut(tiles)) {
                for ([low, high], sums) in words.iter().zip(sums) {
                    for at in [0, 2] {
                        let a = [low[at], high[at], low[at + 1], high[at + 1]];
                        *sums = multiply_fragments(a, [x[at], x[at + 1]], *sums);
                    }
                }
            }
        }
        self.sums.iter().zip(sums.into_flattened()).for_each(|(held, sum)| held.set(sum));
    }
}

impl WarpSums for UnitSums {
    fn add_strip(&self, strip: U, shares: &[Share]) {
        let firsts: Vec<_> =
            self.visits.iter().map(|own| own[0].input + (strip * WARP + self.lane % 4)).collect();
        let fetch =
            |piece: usize| firsts.iter().map(|first| first.skip(4 * piece).load()).collect();
        // Eight loads are under way at a time.
        let ahead = PIECES / self.visits.len();
        let mut fetched: Vec<Vec<[U; 4]>> = (0..ahead).map(fetch).collect();
        let scale = |group: usize, row: usize| (self.visits[group][1 + row].scales + strip).float();
        self.add(shares, &scale, &mut |piece| {
            fetched.extend((piece + ahead < PIECES).then(|| fetch(piece + ahead)));
            if piece == 0 || piece + ahead < PIECES {
                keep_loads_in_place();
            }
            fetched[piece].clone()
        });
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
pub struct PlainSums {
    lane: U,
    exact: bool,
    visits: Vec<Visit>,
    sums: Vec<Var<f32>>,
}

impl PlainSums {
    pub fn new(rows: usize, lane: U, visit: &dyn Fn(U) -> Visit, exact: bool) -> Self {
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

impl WarpSums for PlainSums {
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
