//! Attention with an online softmax.
//!
//! A query's entries are numbered by logical position, or by rank if they are selected. They are
//! cut into fixed partitions and those into fixed tiles. Tiles are folded into their partition in
//! order, and partitions are merged in order, whether one thread computes them all or each has
//! its own. An entry that a query cannot see adds an exact zero. So a query's result does not
//! depend on its neighbours or on the number of threads.

use std::ops::Range;

use plait_plan::{Attention, LogId, Source, Visible};

use super::{
    elementwise::map,
    tiles::{TILE, Tile, cut},
};
use crate::{
    buffer::{Buffer, Disjoint, nth},
    frame::Frame,
    matmul::block_rows,
    simd::{
        Simd,
        math::{exp, fold_halves, mul_add},
    },
    workspace::Workers,
};

const PARTITION: usize = 4 * TILE;
/// A task takes about this many queries, over which the decoding of each tile is spread.
const QUERIES_PER_TASK: usize = 192;
/// Enough to keep the threads about equally busy.
const TASKS_PER_THREAD: usize = 2;

/// The most that the partitions' results may take while they wait to be merged.
pub const PARTIALS_BYTES: usize = 64 << 20;

/// The buffers that all threads share.
#[derive(Default)]
pub struct Scratch {
    groups: Buffer,
    partials: Buffer,
}

/// The unfinished softmaxes of some queries.
struct Softmaxes<'a> {
    sums: &'a mut [f32],
    peaks: &'a mut [f32],
    totals: &'a mut [f32],
}

/// One attention operation in one step.
struct Job<'a> {
    frame: &'a Frame<'a>,
    op: &'a Attention,
    /// Query heads for each key head.
    sharing: usize,
    /// A value's width, in whole blocks.
    padded: usize,
}

/// Rows that follow one another, and some key heads. Their queries are ordered by key head first.
struct Group {
    rows: Range<usize>,
    kv_heads: Range<usize>,
}

pub fn run<S: Simd>(
    s: S,
    frame: &Frame,
    op: &Attention,
    scratch: &mut Scratch,
    workers: &mut Workers<S>,
) {
    let (sharing, padded) =
        (op.heads / op.kv_heads, op.value_width.next_multiple_of(block_rows::<S>()));
    let job = Job { frame, op, sharing, padded };
    let selects = op.sources.iter().any(Source::selects);
    let rows_per_task = if selects { 1 } else { QUERIES_PER_TASK.div_ceil(sharing) };
    let (starts, mut count) = (scratch.groups.take::<usize>(frame.rows.len() + 1), 0);
    for row in 0..frame.rows.len() {
        if count == 0 || !frame.follows_previous(row) || row - starts[count - 1] == rows_per_task {
            starts[count] = row;
            count += 1;
        }
    }
    starts[count] = frame.rows.len();
    let rows = |index: usize| starts[index % count]..starts[index % count + 1];
    let partitions =
        (0..count).map(|index| job.partitions(&rows(index)).count()).max().unwrap_or(0);

    // A few queries are bound by memory. Their partitions become tasks, and if that makes enough
    // of them, each task reads whole entries.
    let most_rows = (0..count).map(|index| rows(index).len()).max().unwrap_or(0);
    let waiting = count * partitions * most_rows * op.heads * (padded + 2) * size_of::<f32>();
    let is_few = frame.rows.len() * sharing <= QUERIES_PER_TASK;
    let splits = partitions > 1 && is_few && waiting <= PARTIALS_BYTES;
    let enough = count * partitions >= TASKS_PER_THREAD * workers.threads();
    let heads_per_task = if splits && enough { op.kv_heads } else { 1 };
    let groups = count * op.kv_heads / heads_per_task;
    let group =
        |index: usize| Group { rows: rows(index), kv_heads: nth(index / count, heads_per_task) };
    if !splits {
        return workers.run(groups, &|task, workspace| {
            if !job.compute(s, &group(task), &mut workspace.buffers) {
                job.isolate(s, &group(task), &mut workspace.buffers);
            }
        });
    }

    let size = (0..count).map(|index| job.softmax_len(&group(index))).max().unwrap_or(0);
    let partials = Disjoint::new(scratch.partials.take(groups * partitions * size));
    workers.run(groups * partitions, &|task, workspace| {
        // Heads come last, since their entries lie side by side.
        let (index, rank) = (task % groups, task / groups);
        let (group, [_, _, rest @ ..]) = (group(index), &mut workspace.buffers);
        if let Some(partition) = job.partitions(&group.rows).nth(rank) {
            // SAFETY: each task has its own place.
            let partial = unsafe { partials.part_mut(nth(task, size)) };
            job.attend(s, &group, partition, rest, &mut job.softmaxes(&group, partial));
        }
    });
    workers.run(groups, &|index, workspace| {
        let group = group(index);
        let mut merged = job.begin(&group, &mut workspace.buffers[0]);
        for rank in 0..job.partitions(&group.rows).count() {
            // SAFETY: each group has its own places.
            let partial = unsafe { partials.part_mut(nth(rank * groups + index, size)) };
            merged.merge(s, &job.softmaxes(&group, partial));
        }
        if !job.finish(&group, &merged) {
            job.isolate(s, &group, &mut workspace.buffers);
        }
    });
}

impl<'a> Job<'a> {
    fn queries(&self, group: &Group) -> usize {
        group.kv_heads.len() * group.rows.len() * self.sharing
    }

    /// The row and the query head of each of a group's queries.
    fn places(&self, group: &Group) -> impl Iterator<Item = (usize, usize)> {
        group.kv_heads.clone().flat_map(move |kv_head| {
            group
                .rows
                .clone()
                .flat_map(move |row| nth(kv_head, self.sharing).map(move |head| (row, head)))
        })
    }

    fn softmax_len(&self, group: &Group) -> usize {
        (self.queries(group) * (self.padded + 2)).next_multiple_of(TILE)
    }

    fn softmaxes<'m>(&self, group: &Group, memory: &'m mut [f32]) -> Softmaxes<'m> {
        let queries = self.queries(group);
        let (sums, rest) = memory.split_at_mut(queries * self.padded);
        let (peaks, totals) = rest[..2 * queries].split_at_mut(queries);
        Softmaxes { sums, peaks, totals }
    }

    /// Softmaxes that have seen only their sinks.
    fn begin<'m>(&self, group: &Group, buffer: &'m mut Buffer) -> Softmaxes<'m> {
        let mut softmaxes = self.softmaxes(group, buffer.take(self.softmax_len(group)));
        softmaxes.clear();
        if let Some(sinks) = &self.op.sinks {
            for (peak, (_, head)) in softmaxes.peaks.iter_mut().zip(self.places(group)) {
                *peak = sinks[head];
            }
            softmaxes.totals.fill(1.0);
        }
        softmaxes
    }

    /// Computes a group's partitions in turn, and returns as [`Self::finish`] does.
    fn compute<S: Simd>(&self, s: S, group: &Group, buffers: &mut [Buffer; 6]) -> bool {
        let [merged, partial, rest @ ..] = buffers;
        let mut merged = self.begin(group, merged);
        for partition in self.partitions(&group.rows) {
            let mut partial = self.softmaxes(group, partial.take(self.softmax_len(group)));
            self.attend(s, group, partition, rest, &mut partial);
            merged.merge(s, &partial);
        }
        self.finish(group, &merged)
    }

    /// Computes each row alone. A value that is not finite survives its zero weight, and would
    /// otherwise spoil the rows that cannot see it.
    fn isolate<S: Simd>(&self, s: S, group: &Group, buffers: &mut [Buffer; 6]) {
        for row in group.rows.clone() {
            self.compute(
                s,
                &Group { rows: row..row + 1, kv_heads: group.kv_heads.clone() },
                buffers,
            );
        }
    }

    /// Writes a group's outputs, and returns whether they are finite.
    fn finish(&self, group: &Group, softmaxes: &Softmaxes) -> bool {
        let (width, sums) = (self.op.value_width, softmaxes.sums.chunks(self.padded));
        for ((sums, &total), (row, head)) in sums.zip(&*softmaxes.totals).zip(self.places(group)) {
            let columns = nth(head, width);
            // SAFETY: one task finishes each group, and groups share no query.
            let out = unsafe { self.frame.output(self.frame.job.start, row, columns) };
            let inverse = if total == 0.0 { 0.0 } else { 1.0 / total };
            map(sums, out, |sum| sum * inverse);
        }
        softmaxes.sums.iter().fold(true, |all, sum| all & sum.is_finite())
    }

    /// The runs that a row has selected.
    fn selection(&self, row: usize) -> &'a [f32] {
        let node = self.frame.node(self.frame.job.start);
        let all = &self.frame.input(node, 1)[nth(row, self.frame.plan.width(node.inputs[1]))];
        &all[..all.partition_point(|&run| run >= 0.0)]
    }

    /// The numbers of the entries that a row attends to in a source.
    fn visible(&self, source: &Source, row: usize) -> Range<usize> {
        let logged =
            source.logged(&self.frame.layout.log(source.keys).0, self.frame.rows[row].position);
        let Visible::Selected(run) = source.visible else { return logged };
        let selection = self.selection(row);
        // Runs ascend, so the entries below any index are the first few.
        let below = |index: usize| {
            let whole = selection.partition_point(|&number| (number as usize + 1) * run <= index);
            let cut = selection
                .get(whole)
                .map_or(0, |&number| index.saturating_sub(number as usize * run));
            whole * run + cut
        };
        below(logged.start)..below(logged.end)
    }

    fn partitions(
        &self,
        rows: &Range<usize>,
    ) -> impl Iterator<Item = (&'a Source, Range<usize>)> + use<'a, '_> {
        let (first, last) = (rows.start, rows.end - 1);
        self.op.sources.iter().flat_map(move |source| {
            let numbers = self.visible(source, first).start..self.visible(source, last).end;
            cut(numbers, PARTITION).map(move |numbers| (source, numbers))
        })
    }

    /// Some entries of a log, with the columns of the group's first head.
    fn tile(&self, group: &Group, source: &Source, id: LogId, numbers: Range<usize>) -> Tile<'a> {
        // The other rows are the last one's ancestors, so it sees all that they do.
        let row = group.rows.end - 1;
        let columns =
            nth(group.kv_heads.start, self.frame.layout.log(id).0.width / self.op.kv_heads);
        match source.visible {
            Visible::All | Visible::Earlier => {
                Tile::of_run(self.frame, (row, id), numbers, columns)
            }
            Visible::Selected(run) => {
                let runs = self.selection(row);
                let entry = |number: usize| runs[number / run] as usize * run + number % run;
                Tile::of_picks(self.frame, (row, id), numbers, columns, entry)
            }
        }
    }

    /// Computes the softmaxes of one partition.
    fn attend<S: Simd>(
        &self,
        s: S,
        group: &Group,
        (source, numbers): (&Source, Range<usize>),
        [queries, scores, kept, columns]: &mut [Buffer; 4],
        softmaxes: &mut Softmaxes,
    ) {
        let node = self.frame.node(self.frame.job.start);
        let Attention { heads, kv_heads, value_width, scale, .. } = *self.op;
        let width = self.frame.plan.width(node.inputs[0]) / heads;
        let queries = queries.take::<f32>(self.queries(group) * width);
        for ((row, head), out) in self.places(group).zip(queries.chunks_mut(width)) {
            map(&self.frame.input(node, 0)[nth(row * heads + head, width)], out, |query| {
                query * scale
            });
        }
        let scores = scores.take::<[f32; TILE]>(self.queries(group));
        let kept = kept.take::<f32>(scores.len());
        softmaxes.clear();

        let per_head = group.rows.len() * self.sharing;
        let value_part = self.frame.layout.log(source.values).0.width / kv_heads;
        let streams = group.kv_heads.len() == kv_heads && !source.selects();
        let mut tiles = cut(numbers, TILE)
            .map(|numbers| (self.tile(group, source, source.keys, numbers.clone()), numbers));
        let mut next = tiles.next();
        while let Some((mut keys, numbers)) = next {
            next = tiles.next();
            let base = numbers.start / TILE * TILE;
            let mut values = self.tile(group, source, source.values, numbers);
            if streams {
                keys.stream();
            }
            for (index, kv_head) in group.kv_heads.clone().enumerate() {
                let (queries, scores) =
                    (&queries[nth(index, per_head * width)], &mut scores[nth(index, per_head)]);
                keys.select(nth(kv_head, width));
                keys.score(s, queries, (!streams).then_some(&values), columns, scores);
            }
            s.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in
                        group.rows.clone().cycle().take(scores.len() / self.sharing).enumerate()
                    {
                        let visible = self.visible(source, row);
                        let slot = |number: usize| number.clamp(base, base + TILE) - base;
                        for query in nth(index, self.sharing) {
                            let slots = slot(visible.start)..slot(visible.end);
                            kept[query] = softmaxes.weigh::<S>(query, slots, &mut scores[query]);
                        }
                    }
                },
            );
            if streams {
                values.stream();
            }
            let next = next.as_ref().filter(|_| !streams).map(|(keys, _)| keys);
            for (index, kv_head) in group.kv_heads.clone().enumerate() {
                let (own, sums) =
                    (nth(index, per_head), &mut softmaxes.sums[nth(index, per_head * self.padded)]);
                values.select(kv_head * value_part..kv_head * value_part + value_width);
                values.mix(
                    s,
                    (&scores[own.clone()], &kept[own]),
                    next,
                    columns,
                    bytemuck::cast_slice_mut(sums),
                );
            }
        }
    }
}

impl Softmaxes<'_> {
    fn clear(&mut self) {
        self.sums.fill(0.0);
        self.peaks.fill(f32::MIN);
        self.totals.fill(0.0);
    }

    /// Turns a query's scores into weights, zero outside `slots`. Returns the factor by which its
    /// earlier sums shrink.
    #[inline(always)]
    fn weigh<S: Simd>(
        &mut self,
        query: usize,
        slots: Range<usize>,
        scores: &mut [f32; TILE],
    ) -> f32 {
        if slots.len() < TILE {
            scores[..slots.start].fill(f32::NEG_INFINITY);
            scores[slots.end..].fill(f32::NEG_INFINITY);
        }
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let peak = larger(fold_halves(*scores, larger), self.peaks[query]);
        for score in scores.iter_mut() {
            *score = exp::<S>(*score - peak);
        }
        let kept = exp::<S>(self.peaks[query] - peak);
        let added = fold_halves(*scores, |a, b| a + b);
        (self.peaks[query], self.totals[query]) =
            (peak, mul_add::<S>(self.totals[query], kept, added));
        kept
    }

    fn merge<S: Simd>(&mut self, s: S, other: &Softmaxes) {
        let width = self.sums.len() / self.peaks.len();
        s.vectorize(
            #[inline(always)]
            || {
                for (query, sums) in self.sums.chunks_exact_mut(width).enumerate() {
                    let peak = self.peaks[query].max(other.peaks[query]);
                    let mine = exp::<S>(self.peaks[query] - peak);
                    let theirs = exp::<S>(other.peaks[query] - peak);
                    for (sum, &other) in sums.iter_mut().zip(&other.sums[nth(query, width)]) {
                        *sum = mul_add::<S>(other, theirs, *sum * mine);
                    }
                    self.peaks[query] = peak;
                    self.totals[query] = self.totals[query] * mine + other.totals[query] * theirs;
                }
            },
        );
    }
}
