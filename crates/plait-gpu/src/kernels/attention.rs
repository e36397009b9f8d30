//! Softmax attention, a tile of entries at a time.
//!
//! In a pass of many rows, a block takes several rows. In a pass of few, each row's entries are
//! shared among several blocks in a way that depends on its position alone, and merged afterwards.

use std::array;

use plait_plan::{Attention, CacheFormat, Source, StateLayout, Visible};

use super::{
    Job, Rows, Setting, load_padded,
    logs::LogView,
    scores::{Columns, Entries, Scorer, THREADS, Tiling},
    sums::{Factors, Sums, Tile},
    work,
};
use crate::{
    device::{Traits, Unit},
    graph::Node,
    tables::{Row, Run, Shape},
    trace::{
        B, Element, F, Piece, Role, Shared, U, Var, await_inputs, barrier, block, blocks, float,
        keep_loads_in_place, reduce, repeat, thread, vars, when, word,
    },
};

/// About as many blocks as a large device runs at once.
const BUSY_BLOCKS: usize = 264;
const MOST_SHARES: usize = 64;
const MERGED_TOGETHER: usize = 16;
/// Sums are rescaled only when a score passes their reference by this much, which halves can bear.
const SLACK: f32 = 5.5;

/// How a row's partial results lie: their number, then for each head the peak and total of each
/// share, then for each head each share's sums.
#[derive(Clone, Copy, Debug)]
pub struct Partials {
    pub heads: usize,
    pub shares: usize,
    pub width: usize,
}

impl Partials {
    fn peak(self, head: U, share: U) -> U {
        (head * self.shares + share) * 2 + Piece::LEN
    }

    fn first_sum(self) -> usize {
        Piece::LEN + (2 * self.heads * self.shares).next_multiple_of(Piece::LEN)
    }

    fn sums(self, head: U, share: U) -> U {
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
fn reciprocal(total: F) -> F {
    float(1.0) / total.max(f32::MIN_POSITIVE)
}

/// How blocks are laid over an attention.
#[derive(Clone, Copy)]
pub struct Division {
    tiling: Tiling,
    /// A block's heads and rows.
    heads: usize,
    rows: usize,
    /// The blocks for the query heads of one key head.
    parts: usize,
    pub partials: Option<Partials>,
}

impl Division {
    /// For queries and a selection of these `widths`.
    pub fn new(
        op: &Attention,
        widths: &[usize],
        layout: &StateLayout,
        traits: Traits,
        is_few: bool,
    ) -> Self {
        let formats = op.sources.iter().map(|source| layout.log(source.keys).1);
        let is_exact =
            layout.settings().exact || formats.into_iter().any(|format| format == CacheFormat::F32);
        let unit = if is_exact { Unit::None } else { traits.unit };
        let (group, is_alone) = (op.heads / op.kv_heads, is_few || widths.len() > 1);
        let lines = if is_few {
            16
        } else if is_alone {
            group
        } else {
            64
        };
        let tiling =
            Tiling::new(unit, traits.shared_bytes, lines, [widths[0] / op.heads, op.value_width]);
        let heads = group.min(tiling.lines);
        let (rows, parts) =
            (if is_alone { 1 } else { tiling.lines / heads }, group.div_ceil(heads));
        let tiles = op.sources.iter().map(|source| {
            let (log, _) = layout.log(source.keys);
            let most = match source.visible {
                Visible::Selected(run) => widths[1].saturating_mul(run),
                _ => log.window.unwrap_or(usize::MAX),
            };
            most.div_ceil(tiling.entries).min(MOST_SHARES)
        });
        let shares = (BUSY_BLOCKS / (op.kv_heads * parts)).clamp(4, MOST_SHARES).min(tiles.sum());
        let partials =
            is_few.then_some(Partials { heads: op.heads, shares, width: op.value_width });
        Self { tiling, heads, rows, parts, partials }
    }
}

pub fn job<'a>(
    setting: Setting<'a>,
    node: &'a Node,
    op: &'a Attention,
    division: Division,
) -> Job<'a> {
    let (height, Division { rows, partials, .. }) = (op.kv_heads * division.parts, division);
    let grid = move |shape: Shape| match partials {
        Some(partials) => [partials.shares, height, shape.rows],
        None => [height, shape.longest.div_ceil(rows), shape.runs],
    };
    Job::new("attend", THREADS, grid, move || {
        let [x, y, z] = block();
        let (first_row, rows, part) = match partials {
            Some(_) => (z, word(1), y),
            None => {
                // The last rows have the most to do, so they start first.
                let (run, skipped) = (Run::load(z), (blocks()[1] - y - 1) * rows);
                (run.row(skipped.min(run.len - 1)), run.len.saturating_sub(skipped).min(rows), x)
            }
        };
        let row = Row::load(first_row);
        let (kv_head, group) = (part / division.parts, op.heads / op.kv_heads);
        let skipped = part % division.parts * division.heads;
        let lines = Lines {
            first_row,
            rows,
            first_head: kv_head * group + skipped,
            heads: (word(group) - skipped).min(division.heads),
            per_row: division.heads,
        };
        let selection =
            node.inputs.get(1).map(|_| (setting.input(node, 1), setting.input_width(node, 1)));
        let reach =
            |source| Reach::new(setting, op, source, division, (row, lines, kv_head), selection);
        let reaches: Vec<Reach> = op.sources.iter().map(reach).collect();
        let tiles = reaches.iter().fold(word(0), |tiles, reach| tiles + reach.tiles);
        let (per_share, share) = match partials {
            Some(partials) => (tiles.div_ceil(partials.shares).max(1), x),
            None => (tiles.max(1), word(0)),
        };
        let used = tiles.div_ceil(per_share).max(1);
        await_inputs();
        when(share.is_below(used) & word(0).is_below(rows), || {
            let block = Block::new(setting, node, op, division.tiling, lines, share);
            let mut first = word(0);
            for reach in &reaches {
                let bound = |share: U| (share * per_share).saturating_sub(first).min(reach.tiles);
                block.attend(reach, bound(share), bound(share + 1), first);
                first = first + reach.tiles;
            }
            block.finish(node.rows(), partials, share, used);
        });
    })
}

/// The queries of a block.
#[derive(Clone, Copy)]
struct Lines {
    first_row: U,
    rows: U,
    first_head: U,
    heads: U,
    per_row: usize,
}

impl Lines {
    /// A line's row among the block's, its head, and whether it is real or repeats another.
    fn find(self, line: U) -> (U, U, B) {
        let (row, head) = (line / self.per_row, line % self.per_row);
        let is_real = row.is_below(self.rows) & head.is_below(self.heads);
        (row.min(self.rows - 1), self.first_head + head.min(self.heads - 1), is_real)
    }
}

/// The entries of one source that a block's rows see.
struct Reach {
    visible: Visible,
    keys: Columns,
    values: Columns,
    position: U,
    /// From the first row's first entry to the last row's end.
    bounds: [U; 2],
    /// Where the row's selection starts, and its width.
    selection: Option<(U, usize)>,
    tiles: U,
}

impl Reach {
    fn new(
        setting: Setting,
        op: &Attention,
        source: &Source,
        division: Division,
        (row, lines, kv_head): (Row, Lines, U),
        selection: Option<(Rows, usize)>,
    ) -> Self {
        let columns = |log, width: usize| {
            let view = LogView::new(setting.layout, log, row, division.partials.is_some());
            let apart = view.log.width / op.kv_heads;
            let is_aligned = (apart | width).is_multiple_of(Piece::LEN);
            Columns { view, first: kv_head * apart, width, is_aligned }
        };
        let mut reach = Self {
            visible: source.visible,
            keys: columns(source.keys, division.tiling.width),
            values: columns(source.values, op.value_width),
            position: row.position,
            bounds: [word(0); 2],
            selection: selection.map(|(rows, width)| (rows.row(lines.first_row), width)),
            tiles: word(0),
        };
        reach.bounds = [reach.logged(word(0))[0], reach.logged(lines.rows.max(1) - 1)[1]];
        let count = match (source.visible, selection) {
            (Visible::Selected(run), Some((_, width))) => {
                (reach.bounds[1].div_ceil(run) + 1).min(width) * run
            }
            _ => reach.bounds[1].saturating_sub(reach.bounds[0]),
        };
        Self { tiles: count.div_ceil(division.tiling.entries), ..reach }
    }

    /// The entries that one of the block's rows sees, before any selection.
    fn logged(&self, row: U) -> [U; 2] {
        let (view, position) = (self.keys.view, self.position + row);
        let [start, end] = view.visible(position);
        [start, if self.visible == Visible::Earlier { position / view.log.stride } else { end }]
    }

    /// What this thread loads of a tile, if that is below `end`.
    fn entries(&self, tiling: Tiling, tile: U, end: U) -> Entries {
        let entries = tiling.places().into_iter().map(|place| {
            let slot = tile * tiling.entries + place;
            let (index, is_chosen) = match (self.visible, self.selection) {
                (Visible::Selected(run), Some((first, width))) => {
                    let [chosen] = work(first + (slot / run).min(width - 1)).get();
                    let is_chosen = (slot / run).is_below(width) & !chosen.is_below(0.0);
                    (chosen.to_word() * run + slot % run, is_chosen & tile.is_below(end))
                }
                _ => (self.bounds[0] + slot, tile.is_below(end)),
            };
            (index, is_chosen & is_within(index, self.bounds))
        });
        entries.collect()
    }
}

fn is_within(index: U, [start, end]: [U; 2]) -> B {
    index.is_below(end) & !index.is_below(start)
}

/// A block's running softmax.
struct Block<'a> {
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
    fn new(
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
    fn attend(&self, reach: &Reach, start: U, end: U, earlier: U) {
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

    fn finish(&self, output: Rows, partials: Option<Partials>, share: U, used: U) {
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
