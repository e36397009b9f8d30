//! The results of the blocks that share a row's entries, and their merge.

use crate::{
    kernels::{load_padded, work},
    trace::{F, Piece, U, Var, float, keep_loads_in_place, repeat, vars},
};

const MERGED_TOGETHER: usize = 16;

/// How a row's partial results lie: their number, then for each head the peak and total of each
/// share, then for each head each share's sums.
#[derive(Clone, Copy, Debug)]
pub struct Partials {
    pub heads: usize,
    pub shares: usize,
    pub width: usize,
}

impl Partials {
    pub fn peak(self, head: U, share: U) -> U {
        (head * self.shares + share) * 2 + Piece::LEN
    }

    fn first_sum(self) -> usize {
        Piece::LEN + (2 * self.heads * self.shares).next_multiple_of(Piece::LEN)
    }

    pub fn sums(self, head: U, share: U) -> U {
        (head * self.shares + share) * self.width + self.first_sum()
    }

    pub fn words(self) -> usize {
        self.first_sum() + self.heads * self.shares * self.width
    }

    /// `count` of the outputs of the row that starts at word `row`, from `column` on.
    pub fn merge(self, row: U, column: U, count: usize) -> Vec<F> {
        let batch = self.shares.min(if count == 1 { 1 } else { MERGED_TOGETHER });
        let ([used], head, column) = (work(row).load(), column / self.width, column % self.width);
        let (peak, total, sums) =
            (Var::new(float(F::LOWEST)), Var::new(float(0.0)), vars(count, float(0.0)));
        repeat(0, used, batch, |first| {
            let parts = (0..batch).map(|at| {
                let share = (first + at).min(used - 1);
                let sums = match count {
                    1 => work::<1>(row + self.sums(head, share) + column).get().to_vec(),
                    _ => load_padded(row + self.sums(head, share), column, self.width).to_vec(),
                };
                (work::<2>(row + self.peak(head, share)).get(), sums, (first + at).is_below(used))
            });
            let parts: Vec<_> = parts.collect();
            keep_loads_in_place();
            let new = parts.iter().fold(peak.get(), |peak, part| peak.max(part.0[0]));
            let kept = (peak.get() - new).exp();
            let weights: Vec<F> =
                parts.iter().map(|part| part.2.float((part.0[0] - new).exp(), 0.0)).collect();
            let add = |old: F, term: &dyn Fn(usize) -> F| {
                (0..batch).fold(old * kept, |sum, at| weights[at].mul_add(term(at), sum))
            };
            total.update(|old| add(old, &|at| parts[at].0[1]));
            for (index, sum) in sums.iter().enumerate() {
                sum.update(|old| add(old, &|at| parts[at].1[index]));
            }
            peak.set(new);
        });
        let factor = reciprocal(total.get());
        sums.iter().map(|sum| sum.get() * factor).collect()
    }
}

/// Attention to nothing gives zeros.
pub fn reciprocal(total: F) -> F {
    float(1.0) / total.max(f32::MIN_POSITIVE)
}
