//! Scoring a log's entries for each row, and numbering the best.

use plait_plan::{CacheFormat, DRAFT_STEP_ROWS, Ranking, Select, StateLayout};

use super::{
    Job, Rows, Setting,
    logs::LogView,
    pick, rank_of,
    scores::{Columns, Entries, Scorer, THREADS, Tiling},
    work,
};
use crate::{
    device::Unit,
    graph::Node,
    tables::{Pass, Row, Shape},
    trace::{
        B, Element, F, Piece, Shared, U, Var, await_inputs, barrier, block, blocks, each, float,
        parameter, prefix_sum, reduce, repeat, thread, vars, when, word,
    },
};

/// Rows are scored in batches whose scores take about this many words.
const BATCH_WORDS: usize = 64 << 20;
/// Blocks that share a row's entries in a pass of few rows.
const SHARES: usize = 128;
/// The winning score is found a digit at a time.
const DIGIT_BITS: usize = 4;
const DIGITS: usize = 1 << DIGIT_BITS;

/// The rows in a batch, and the words between their scores.
pub fn batch(op: &Select, layout: &StateLayout, rows: usize) -> (usize, usize) {
    let most = layout.settings().context / layout.log(op.keys).0.stride;
    let stride = (most + 1).next_multiple_of(Piece::LEN);
    ((BATCH_WORDS / stride).max(DRAFT_STEP_ROWS).min(rows), stride)
}

/// Two launches for each batch, with the scores from word `scratch` on.
pub fn jobs<'a>(setting: Setting<'a>, node: &'a Node, op: Select, scratch: usize) -> Vec<Job<'a>> {
    let (len, stride) = batch(&op, setting.layout, setting.graph.capacity);
    let shares = if setting.graph.is_few() { SHARES } else { 2 };
    let batches = (0..setting.graph.capacity).step_by(len).flat_map(|first| {
        let height = move |shape: Shape| shape.rows.saturating_sub(first).clamp(1, len);
        let start = move |body: &dyn Fn(&Candidates)| {
            let index = parameter(first) + block()[1];
            let (is_real, row) =
                (index.is_below(Pass::rows()), Row::load(index.min(Pass::rows() - 1)));
            let view = LogView::new(setting.layout, op.keys, row, setting.graph.is_few());
            let count =
                (row.position + usize::from(op.ranking == Ranking::Indexer)) / view.log.stride;
            let scores = parameter(scratch) + block()[1] * parameter(stride);
            await_inputs();
            when(is_real, || body(&Candidates { op, view, row: index, count, scores }));
        };
        [
            Job::new(
                "score",
                THREADS,
                move |shape| [shares, height(shape), 1],
                move || {
                    start(&|candidates| candidates.score(setting, node));
                },
            ),
            Job::new(
                "choose",
                THREADS,
                move |shape| [1, height(shape), 1],
                move || {
                    start(&|candidates| candidates.choose(node.rows(), node.width));
                },
            ),
        ]
    });
    batches.collect()
}

/// The entries that one row ranks.
struct Candidates {
    op: Select,
    view: LogView,
    row: U,
    count: U,
    /// The word at which their scores start.
    scores: U,
}

impl Candidates {
    fn are_too_many(&self) -> B {
        word(self.op.count).is_below(self.count)
    }

    fn score(&self, setting: Setting, node: &Node) {
        let (view, width) = (self.view, self.view.log.width);
        let is_exact = setting.layout.settings().exact || view.format == CacheFormat::F32;
        let unit = if is_exact { Unit::None } else { setting.traits.unit };
        let heads = setting.input_width(node, 0) / width;
        let mut tiling = Tiling::new(unit, setting.traits.shared_bytes, heads, [width, 0]);
        tiling.holds_queries &= heads <= tiling.lines;
        let tiles = self.count.div_ceil(tiling.entries);
        when(self.are_too_many() & block()[0].is_below(tiles), || {
            let scorer = Scorer::new(tiling);
            let keys = Columns {
                view,
                first: word(0),
                width,
                is_aligned: width.is_multiple_of(Piece::LEN),
            };
            let query =
                |head: U| setting.input(node, 0).row(self.row) + head.min(heads - 1) * width;
            scorer.hold_queries(&query);
            repeat(block()[0], tiles, blocks()[0], |tile| {
                let first = tile * tiling.entries;
                let entry = |place: U| (first + place, (first + place).is_below(self.count));
                let entries: Entries = tiling.places().into_iter().map(entry).collect();
                let (group, total) = (THREADS / tiling.entries, Var::new(float(0.0)));
                let (place, member) = (thread() / group, thread() % group);
                repeat(0, heads, tiling.lines, |first_head| {
                    let fetched = scorer.fetch(keys, &entries, &tiling.chunks(width)[0]);
                    scorer.score(
                        &|line| query(first_head + line),
                        (keys, &entries),
                        fetched,
                        Vec::new,
                    );
                    for line in (0..tiling.lines).step_by(group).map(|line| member + line) {
                        let pair = scorer.scores.at(line * tiling.pitch() + place / 2).get();
                        let (score, head) = (pick(place % 2, &pair), first_head + line);
                        let term = match self.op.ranking {
                            Ranking::Chunks => score,
                            Ranking::Indexer => {
                                let weight =
                                    setting.input(node, 1).row(self.row) + head.min(heads - 1);
                                work(weight).float() * score.max(0.0)
                            }
                        };
                        total.update(|total| total + head.is_below(heads).float(term, 0.0));
                    }
                });
                let total: F = reduce(total.get(), group, |a, b| a + b);
                when(member.is(0) & entry(place).1, || {
                    work(self.scores + first + place).set([total])
                });
            });
        });
    }

    /// Shows the ranks of the scores from `start` to `end`, four in every `step`, with their indices.
    fn scan(&self, [start, end]: [U; 2], step: usize, visit: impl Fn(U, U, B)) {
        repeat(start, end, step, |first| {
            for (at, score) in work::<4>(self.scores + first).get().into_iter().enumerate() {
                visit(rank_of(score), first + at, (first + at).is_below(end));
            }
        });
    }

    /// The rank of the last winner, and how many of the winners have just that rank.
    fn threshold(&self) -> (U, U) {
        let (found, left) = (Var::new(word(0)), Var::new(word(self.op.count)));
        let counts = Shared::<1>::new(Element::Word, DIGITS * THREADS);
        let totals = Shared::<1>::new(Element::Word, DIGITS);
        repeat(0, 32, DIGIT_BITS, |known| {
            let (shift, own) = (word(32 - DIGIT_BITS) - known, counts.at(thread()));
            (0..DIGITS).for_each(|digit| own.skip(digit * THREADS).store([word(0)]));
            self.scan([thread() * 4, self.count], 4 * THREADS, |rank, _, exists| {
                let digit = (rank - found.get()) >> shift;
                let place = own + digit % DIGITS * THREADS;
                place.store([place.word() + (exists & digit.is_below(DIGITS)).word(1, 0)]);
            });
            barrier();
            let group = THREADS / DIGITS;
            let first = counts.at(thread() / group * THREADS + thread() % group);
            let part = (0..DIGITS).fold(word(0), |sum, at| sum + first.skip(at * group).word());
            let add = |a: F, b: F| (a.bits() + b.bits()).to_float_bits();
            let total = reduce(part.to_float_bits(), group, add).bits();
            when((thread() % group).is(0), || totals.at(thread() / group).store([total]));
            barrier();
            let (mut above, mut digit, mut taken) = (word(0), word(0), word(0));
            for candidate in (0..DIGITS).rev() {
                let is_reached = above.is_below(left.get());
                (digit, taken) = (is_reached.word(candidate, digit), is_reached.word(above, taken));
                above = above + totals.at(candidate).word();
            }
            found.update(|found| found | (digit << shift));
            left.update(|left| left - taken);
        });
        (found.get(), left.get())
    }

    fn choose(&self, output: Rows, width: usize) {
        let write = |slot: U, entry: F| work(output.row(self.row) + slot).set([entry]);
        let (winners, has_own) =
            (self.count.min(self.op.count), self.op.ranking == Ranking::Chunks);
        each(width, |slot| {
            let own = if has_own {
                slot.is(winners).float(self.count.to_float(), -1.0)
            } else {
                float(-1.0)
            };
            when(!(self.are_too_many() & slot.is_below(winners)), || {
                write(slot, slot.is_below(winners).float(slot.to_float(), own));
            });
        });
        when(self.are_too_many(), || {
            let (last, ties) = self.threshold();
            let len = self.count.div_ceil(4 * THREADS) * 4;
            let own = [thread() * len, (thread() * len + len).min(self.count)];
            let counts = vars(2, word(0));
            let count = |rank: U, exists: B| {
                for (count, is) in counts.iter().zip([last.is_below(rank), rank.is(last)]) {
                    count.update(|count| count + (exists & is).word(1, 0));
                }
            };
            self.scan(own, 4, |rank, _, exists| count(rank, exists));
            counts.iter().for_each(|count| count.update(|own| prefix_sum(own).0));
            self.scan(own, 4, |rank, index, exists| {
                let (better, tied) = (counts[0].get(), counts[1].get());
                let wins = last.is_below(rank) | (rank.is(last) & tied.is_below(ties));
                when(exists & wins, || write(better + tied.min(ties), index.to_float()));
                count(rank, exists);
            });
        });
    }
}
