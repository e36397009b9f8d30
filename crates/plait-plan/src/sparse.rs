//! Sparse attention's helpers: summarising runs of tokens, and choosing among the summaries.

use std::ops::Range;

use crate::{Log, LogId, Vector};

/// Averages the latest entries of a log, column by column, at each token that ends a stride.
/// Other tokens get zeros.
#[derive(Clone, Debug)]
pub struct Pool {
    /// One entry per token, of `blocks` equal parts.
    pub values: LogId,
    /// Tokens in a block.
    pub stride: usize,
    /// How many of the latest blocks count. The oldest gives the first part of its entries, and
    /// the newest the last.
    pub blocks: usize,
    /// Weights each column by a softmax over the tokens. Without it they count equally.
    pub scores: Option<PoolScores>,
}

/// The scores of a [`Pool`]'s values.
#[derive(Clone, Debug)]
pub struct PoolScores {
    /// Shaped like the values.
    pub log: LogId,
    /// Added to them: one row for each position in a block.
    pub bias: Vector,
}

impl Pool {
    /// The entries that the token at `position` averages, each with the part that it gives.
    pub fn entries(&self, position: usize) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let (stride, blocks, end) = (self.stride, self.blocks, position + 1);
        let start =
            if end.is_multiple_of(stride) { end.saturating_sub(blocks * stride) } else { end };
        (start..end).map(move |entry| (entry, blocks - 1 - (position - entry) / stride))
    }
}

/// How a [`Select`] scores an entry, and what it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    /// `query`, `weights`: the sum over the query's heads of `weight * max(head · entry, 0)`.
    Indexer,
    /// `query`: `query · entry`. Only strides before the token's own compete, and its own is
    /// chosen besides.
    Chunks,
}

/// Numbers the best entries of a log, in the form that [`crate::Visible::Selected`] reads.
#[derive(Clone, Copy, Debug)]
pub struct Select {
    /// The entries. The log has no window.
    pub keys: LogId,
    /// How many win.
    pub count: usize,
    /// How they are scored.
    pub ranking: Ranking,
}

impl Select {
    /// The entries of `keys` that the token at `position` scores.
    pub fn candidates(&self, keys: &Log, position: usize) -> Range<usize> {
        match self.ranking {
            Ranking::Indexer => keys.visible(position),
            Ranking::Chunks => 0..position / keys.stride,
        }
    }

    /// Writes one token's selection from its candidates' scores. Ties go to the lower index.
    /// `scratch` is as long as `scores`.
    pub fn choose(&self, scores: &[f32], scratch: &mut [f32], selection: &mut [f32]) {
        // Adding zero makes the two zeros equal.
        let order = |a: &f32, b: &f32| (b + 0.0).total_cmp(&(a + 0.0));
        let count = self.count.min(scores.len());
        selection.fill(-1.0);
        if count == scores.len() {
            (0..count).for_each(|entry| selection[entry] = entry as f32);
        } else if count > 0 {
            scratch.copy_from_slice(scores);
            let (better, &mut last, _) = scratch.select_nth_unstable_by(count - 1, order);
            let mut ties = 0..count - better.iter().filter(|x| order(x, &last).is_lt()).count();
            let winners = (0..scores.len()).filter(|&entry| {
                let rank = order(&scores[entry], &last);
                rank.is_lt() || (rank.is_eq() && ties.next().is_some())
            });
            selection.iter_mut().zip(winners).for_each(|(slot, entry)| *slot = entry as f32);
        }
        if self.ranking == Ranking::Chunks {
            selection[count] = scores.len() as f32;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn choosing_agrees_with_a_stable_sort(
            scores in vec(select(&[-1.0_f32, -0.0, 0.0, 0.5, 2.0, f32::INFINITY][..]), 0..40),
            count in 1..20_usize,
        ) {
            let mut order: Vec<usize> = (0..scores.len()).collect();
            order.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
            order.truncate(count);
            order.sort();
            let mut expected: Vec<f32> = order.into_iter().map(|entry| entry as f32).collect();
            expected.resize(count, -1.0);

            let mut selection = vec![0.0; count];
            let select = Select { keys: LogId(0), count, ranking: Ranking::Indexer };
            select.choose(&scores, &mut scores.clone(), &mut selection);
            prop_assert_eq!(selection, expected);
        }
    }
}
