//! A block's running softmax.

use std::array;

use plait_plan::{Attention, Visible};

use super::{
    partials::{Partials, reciprocal},
    reach::{Lines, Reach, is_within},
};
use crate::{
    graph::Node,
    kernels::{
        Rows, Setting,
        scores::{Scorer, THREADS, Tiling},
        sums::{Factors, Sums, Tile},
        work,
    },
    trace::{
        B, Element, F, Piece, Role, Shared, U, Var, barrier, float, reduce, repeat, thread, when,
        word,
    },
};

/// Sums are rescaled only when a score passes their reference by this much, which halves can bear.
const SLACK: f32 = 5.5;

pub struct Block<'a> {
    op: &'a Attention,
    lines: Lines,
    queries: Rows,
    scorer: Scorer,
    weights: Tile,
    /// Which entries of the tile exist, if they are selected.
    flags: Shared<1>,
    /// What each line's sums are to be multiplied by; then the last tile that had any such change.
    factors: Shared<1>,
    /// The sums for each chunk of the values.
    sums: Vec<Sums>,
    /// For the thread's line, the score that weights are relative to, and its part of their total.
    peak: Var<f32>,
    total: Var<f32>,
}

impl<'a> Block<'a> {
    pub fn new(
        setting: Setting,
        node: &Node,
        op: &'a Attention,
        tiling: Tiling,
        lines: Lines,
        share: U,
    ) -> Self {
        let scorer = Scorer::new(tiling);
        let chunks = tiling.chunks(op.value_width).into_iter();
        let block = Self {
            op,
            lines,
            queries: setting.input(node, 0),
            weights: Tile::new(tiling.unit, tiling.lines, tiling.entries),
            flags: Shared::new(Element::Word, tiling.entries),
            factors: Shared::new(Element::Word, tiling.lines + 1),
            sums: chunks
                .map(|chunk| Sums::new(tiling.unit, [tiling.lines, chunk.len()], scorer.scores))
                .collect(),
            peak: Var::new(float(F::LOWEST)),
            total: Var::new(float(0.0)),
            scorer,
        };
        if let Some(sinks) = &op.sinks {
            let (line, member, _) = block.role();
            when(share.is(0), || {
                block
                    .peak
                    .set((setting.constants.find(sinks).words() + lines.find(line).1).float());
                block.total.set(member.is(0).float(1.0, 0.0));
            });
        }
        when(thread().is(0), || block.factors.at(tiling.lines).store([word(0)]));
        block.scorer.hold_queries(&|line| block.query(line));
        block
    }

    fn query(&self, line: U) -> U {
        let (row, head, _) = self.lines.find(line);
        self.queries.row(self.lines.first_row + row) + head * self.scorer.tiling.width
    }

    /// The threads that share a line's softmax.
    fn group(&self) -> usize {
        let tiling = self.scorer.tiling;
        (THREADS / tiling.lines).min(tiling.entries / Piece::LEN)
    }

    /// The thread's line, its place in that line's group, and whether it only repeats another.
    fn role(&self) -> (U, U, B) {
        let (line, lines) = (thread() / self.group(), self.scorer.tiling.lines);
        (line % lines, thread() % self.group(), line.is_below(lines))
    }

    /// Takes in some tiles of a source, which has `earlier` tiles of other sources before it.
    pub fn attend(&self, reach: &Reach, start: U, end: U, earlier: U) {
        let (scorer, tiling) = (&self.scorer, self.scorer.tiling);
        let (key_chunk, chunks) =
            (&tiling.chunks(tiling.width)[0], tiling.chunks(self.op.value_width));
        let fetch_keys =
            |tile| scorer.fetch(reach.keys, &reach.entries(tiling, tile, end), key_chunk);
        let ahead: Vec<_> = fetch_keys(start).into_iter().map(Var::new).collect();
        repeat(start, end, 1, |tile| {
            let entries = reach.entries(tiling, tile, end);
            let fetch_values = |chunk: usize| scorer.fetch(reach.values, &entries, &chunks[chunk]);
            let next = || {
                if matches!(reach.visible, Visible::Selected(_)) {
                    for (place, entry) in tiling.places().into_iter().zip(&entries) {
                        when((thread() % 8).is(0), || {
                            self.flags.at(place).store([entry.1.word(1, 0)])
                        });
                    }
                }
                fetch_values(0)
            };
            let keys = ahead.iter().map(Var::get).collect();
            let mut fetched =
                scorer.score(&|line| self.query(line), (reach.keys, &entries), keys, next);
            let stamp = earlier + tile + 1;
            self.weigh(reach, tile, stamp);
            for (index, chunk) in chunks.iter().enumerate() {
                if index > 0 {
                    barrier();
                }
                scorer.put(reach.values, &entries, chunk, &fetched);
                fetched = if index + 1 < chunks.len() {
                    fetch_values(index + 1)
                } else {
                    fetch_keys(tile + 1)
                };
                barrier();
                if index == 0 {
                    when(self.factors.at(tiling.lines).word().is(stamp), || self.rescale());
                }
                let right = (&scorer.operand, Role::RightByStep);
                self.sums[index].add(Factors {
                    left: (&self.weights, 0),
                    right,
                    steps: tiling.entries,
                });
            }
            ahead.iter().zip(fetched).for_each(|(held, word)| held.set(word));
        });
    }

    /// Turns a tile's scores into weights.
    fn weigh(&self, reach: &Reach, tile: U, stamp: U) {
        let (tiling, group, (line, member, is_own)) =
            (self.scorer.tiling, self.group(), self.role());
        let bounds = reach.logged(self.lines.find(line).0);
        let first = reach.bounds[0] + tile * tiling.entries;
        let pieces: Vec<U> =
            (0..tiling.entries / Piece::LEN).step_by(group).map(|at| member + at).collect();
        let scores = pieces.iter().map(|&piece| -> [(F, B); 8] {
            let pairs: [_; 4] = array::from_fn(|at| {
                self.scorer.scores.at(line * tiling.pitch() + piece * 4 + at).get()
            });
            array::from_fn(|at| {
                let place = piece * Piece::LEN + at;
                let counts = match reach.visible {
                    Visible::Selected(_) => self.flags.at(place).word().is(1),
                    _ => is_within(first + place, bounds),
                };
                (counts.float(pairs[at / 2][at % 2] * self.op.scale, F::LOWEST), counts)
            })
        });
        let scores: Vec<_> = scores.collect();
        let highest =
            scores.as_flattened().iter().fold(float(F::LOWEST), |peak, score| peak.max(score.0));
        let (highest, old) = (reduce(highest, group, F::max), self.peak.get());
        let has_risen = (old + SLACK).is_below(highest);
        let peak = has_risen.float(highest, old);
        let factor = (old - peak).exp();
        let weigh = |(score, counts): (F, B)| counts.float((score - peak).exp(), 0.0);
        let weights: Vec<[F; 8]> = scores.into_iter().map(|piece| piece.map(weigh)).collect();
        self.total.update(|total| {
            weights.as_flattened().iter().fold(total * factor, |sum, &weight| sum + weight)
        });
        self.peak.set(peak);
        when(is_own, || {
            pieces
                .iter()
                .zip(weights)
                .for_each(|(&piece, all)| self.weights.put(line, piece, Piece::Floats(all)));
            when(member.is(0), || {
                self.factors.at(line).set([factor]);
                when(has_risen & float(F::LOWEST).is_below(old), || {
                    self.factors.at(tiling.lines).store([stamp])
                });
            });
        });
    }

    fn rescale(&self) {
        for sums in &self.sums {
            sums.visit(true, |line, _, pair| pair.map(|sum| sum * self.factors.at(line).float()));
        }
    }

    pub fn finish(&self, output: Rows, partials: Option<Partials>, share: U, used: U) {
        let (tiling, width, (line, member, is_own)) =
            (self.scorer.tiling, self.op.value_width, self.role());
        let total = reduce(self.total.get(), self.group(), |a, b| a + b);
        barrier();
        when(is_own & member.is(0), || {
            self.factors.at(line).set([if partials.is_some() {
                float(1.0)
            } else {
                reciprocal(total)
            }]);
            let (_, head, is_real) = self.lines.find(line);
            if let Some(partials) = partials {
                let row = output.row(self.lines.first_row);
                when(is_real, || {
                    work(row + partials.peak(head, share)).set([self.peak.get(), total])
                });
                when((head | share).is(0) & is_real, || work(row).store([used]));
            }
        });
        barrier();
        for (sums, chunk) in self.sums.iter().zip(tiling.chunks(width)) {
            sums.visit(false, |line, column, pair| {
                let ((row, head, is_real), column) = (self.lines.find(line), column + chunk.start);
                let first =
                    partials.map_or_else(|| head * width, |partials| partials.sums(head, share));
                let place = output.row(self.lines.first_row + row) + first + column;
                let scaled = pair.map(|sum| sum * self.factors.at(line).float());
                if width.is_multiple_of(2) {
                    when(is_real & column.is_below(width), || work(place).set(scaled));
                } else {
                    for (at, sum) in scaled.into_iter().enumerate() {
                        when(is_real & (column + at).is_below(width), || {
                            work(place + at).set([sum])
                        });
                    }
                }
                pair
            });
        }
    }
}
