//! The gated delta rule and RWKV-7's, in their recurrent form for prefill and decode alike.
//!
//! A state's columns do not interact, so a task takes a block of them, two vectors wide, through a
//! whole span while it stays in the first-level cache. One pass over the block finishes a token and
//! starts the next.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use plait_plan::{DRAFT_STEP_ROWS, DeltaRule, RegisterId, Wkv};

use crate::{
    buffer::nth,
    frame::Frame,
    matmul::{PANELS, Pair, block_rows, copy_lanes},
    simd::{CACHE_LINE, Simd, prefetch},
    workspace::Workers,
};

type Lanes<S> = Pair<<S as Simd>::F>;

/// The sizes of a recurrence's state.
struct Shape {
    heads: usize,
    key_width: usize,
    value_width: usize,
    state: RegisterId,
}

/// What one task works on.
struct Task<'a, S: Simd> {
    frame: &'a Frame<'a>,
    head: usize,
    /// Of the values and the output.
    columns: Range<usize>,
    state: &'a mut [Lanes<S>],
    /// The rows that follow one another.
    path: Path<'a>,
}

enum Path<'a> {
    Run(Range<usize>),
    Listed(&'a [usize]),
}

impl Path<'_> {
    #[inline(always)]
    fn get(&self, index: usize) -> Option<usize> {
        match self {
            Self::Run(rows) => rows.clone().nth(index),
            Self::Listed(rows) => rows.get(index).copied(),
        }
    }
}

/// Shares out a recurrence, and gives `advance` each path to take each block of state along.
fn for_each_block<S: Simd>(
    frame: &Frame,
    Shape { heads, key_width, value_width, state }: Shape,
    workers: &mut Workers<S>,
    advance: impl Fn(Task<S>) + Sync,
) {
    let (lanes, blocks) = (block_rows::<S>(), value_width.div_ceil(block_rows::<S>()));
    workers.run(frame.spans.len() * heads * blocks, &|task, workspace| {
        let (span, head) = (task / blocks / heads, task / blocks % heads);
        let first = head * value_width + task % blocks * lanes;
        let columns = first..(first + lanes).min((head + 1) * value_width);
        let (rows, width) = (frame.rows_of(span), columns.len());
        let block = frame.register(span, state, first * key_width..columns.end * key_width);
        let run = |state: &mut [Lanes<S>], path: Path| {
            advance(Task { frame, head, columns: columns.clone(), state, path });
        };
        let copy = workspace.buffers[0].take::<Lanes<S>>(key_width);
        let fill = |copy: &mut [Lanes<S>]| {
            // SAFETY: if these columns are written at all, it is later and by this task.
            let stored: &[f32] = cast_slice(unsafe { frame.block(block) });
            if width == lanes {
                return cast_slice_mut(copy).copy_from_slice(stored);
            }
            for (wide, narrow) in cast_slice_mut(copy).chunks_mut(lanes).zip(stored.chunks(width)) {
                wide.fill(0.0);
                wide[..width].copy_from_slice(narrow);
            }
        };

        if let Some(parents) = frame.spans[span].parents {
            // Each path of a draft starts from a copy. Rows that paths share get the same output.
            for leaf in (0..rows.len()).filter(|token| !parents.contains(token)) {
                let (mut path, mut start) = ([0; DRAFT_STEP_ROWS], DRAFT_STEP_ROWS);
                for token in frame.spans[span].lineage(leaf) {
                    start -= 1;
                    path[start] = rows.start + token;
                }
                fill(copy);
                run(copy, Path::Listed(&path[start..]));
            }
            return;
        }
        // SAFETY: this task alone has these columns of this span's state.
        let stored = || cast_slice_mut::<u8, f32>(unsafe { frame.block_mut(block) });
        match bytemuck::try_cast_slice_mut(stored()) {
            Ok(state) if width == lanes => run(state, Path::Run(rows)),
            _ => {
                fill(copy);
                run(copy, Path::Run(rows));
                for (wide, narrow) in cast_slice(copy).chunks(lanes).zip(stored().chunks_mut(width))
                {
                    narrow.copy_from_slice(&wide[..width]);
                }
            }
        }
    });
}

impl<S: Simd> Task<'_, S> {
    /// The task's columns of one row of `values`.
    #[inline(always)]
    fn value(&self, s: S, values: &[f32], row: usize) -> Lanes<S> {
        let (width, mut lanes) =
            (self.frame.node(self.frame.job.start).width, [s.splat(0.0); PANELS]);
        let value = &values[row * width..][self.columns.clone()];
        prefetch(value, 2 * size_of::<f32>() * width, PANELS);
        copy_lanes::<S>(value, cast_slice_mut(&mut lanes));
        lanes
    }

    #[inline(always)]
    fn write(&self, row: usize, output: Lanes<S>) {
        if !self.frame.replaying {
            // SAFETY: this task alone writes these columns of this span's rows.
            let out = unsafe { self.frame.output(self.frame.job.start, row, self.columns.clone()) };
            copy_lanes::<S>(cast_slice(&output), out);
        }
    }
}

/// One head of one row of an input. Rows are too far apart for the hardware's prefetch, so this
/// also fetches a later row's.
#[inline(always)]
fn head_of(input: &[f32], row: usize, (head, heads): (usize, usize), width: usize) -> &[f32] {
    let part = &input[nth(row * heads + head, width)];
    prefetch(part, 2 * heads * size_of_val(part), size_of_val(part).div_ceil(CACHE_LINE));
    part
}

#[inline(always)]
fn add_scaled<S: Simd>(s: S, factor: f32, x: Lanes<S>, sums: Lanes<S>) -> Lanes<S> {
    [s.mul_add(s.splat(factor), x[0], sums[0]), s.mul_add(s.splat(factor), x[1], sums[1])]
}

#[inline(always)]
fn scaled<S: Simd>(s: S, factor: f32, x: Lanes<S>) -> Lanes<S> {
    [s.mul(s.splat(factor), x[0]), s.mul(s.splat(factor), x[1])]
}

pub fn delta_rule<S: Simd>(s: S, frame: &Frame, rule: &DeltaRule, workers: &mut Workers<S>) {
    let inputs = [0, 1, 2, 3, 4].map(|i| frame.input(frame.node(frame.job.start), i));
    let DeltaRule { value_heads: heads, key_width, value_width, state, .. } = *rule;
    let per_channel = inputs[3].len() > inputs[4].len();
    for_each_block(frame, Shape { heads, key_width, value_width, state }, workers, |task| {
        s.vectorize(
            #[inline(always)]
            || match per_channel {
                true => advance_delta_rule::<S, true>(s, task, rule, inputs),
                false => advance_delta_rule::<S, false>(s, task, rule, inputs),
            },
        )
    });
}

#[inline(always)]
fn advance_delta_rule<S: Simd, const PER_CHANNEL: bool>(
    s: S,
    task: Task<S>,
    rule: &DeltaRule,
    [queries, keys, values, decays, rates]: [&[f32]; 5],
) {
    let (len, zero) = (task.state.len(), [s.splat(0.0); PANELS]);
    let (head, key_head) =
        ((task.head, rule.value_heads), (rule.key_head(task.head), rule.key_heads));
    let decay = |row| head_of(decays, row, head, if PER_CHANNEL { len } else { 1 });
    let at = |decay: &[f32], i: usize| decay[if PER_CHANNEL { i } else { 0 }];

    let Some(mut row) = task.path.get(0) else { return };
    let (mut key, first_decay, mut recalled) =
        (head_of(keys, row, key_head, len), decay(row), zero);
    for i in 0..len {
        task.state[i] = scaled(s, at(first_decay, i), task.state[i]);
        recalled = add_scaled(s, key[i], task.state[i], recalled);
    }
    for index in 1.. {
        let error = add_scaled(s, -1.0, recalled, task.value(s, values, row));
        let change = scaled(s, rates[row * head.1 + head.0], error);
        let (query, mut output) = (head_of(queries, row, key_head, len), zero);
        let (state, this_key) = (&mut task.state[..len], &key[..len]);
        let Some(next) = task.path.get(index) else {
            for i in 0..len {
                state[i] = add_scaled(s, this_key[i], change, state[i]);
                output = add_scaled(s, query[i], state[i], output);
            }
            return task.write(row, output);
        };
        let decay = decay(next);
        (key, recalled) = (head_of(keys, next, key_head, len), zero);
        for i in 0..len {
            let updated = add_scaled(s, this_key[i], change, state[i]);
            output = add_scaled(s, query[i], updated, output);
            let decayed = scaled(s, at(decay, i), updated);
            recalled = add_scaled(s, key[i], decayed, recalled);
            state[i] = decayed;
        }
        task.write(row, output);
        row = next;
    }
}

pub fn wkv<S: Simd>(s: S, frame: &Frame, op: &Wkv, workers: &mut Workers<S>) {
    let node = frame.node(frame.job.start);
    let inputs = [0, 1, 2, 3, 4, 5].map(|i| frame.input(node, i));
    let (heads, width) = (node.width / op.head, op.head);
    let shape = Shape { heads, key_width: width, value_width: width, state: op.state };
    for_each_block(frame, shape, workers, |task| {
        s.vectorize(
            #[inline(always)]
            || advance_wkv(s, task, heads, inputs),
        )
    });
}

#[inline(always)]
fn advance_wkv<S: Simd>(
    s: S,
    task: Task<S>,
    heads: usize,
    [queries, keys, values, decays, probes, erasers]: [&[f32]; 6],
) {
    let (len, zero) = (task.state.len(), [s.splat(0.0); PANELS]);
    let head = |input, row| head_of(input, row, (task.head, heads), len);
    let Some(mut row) = task.path.get(0) else { return };
    let mut probed = zero;
    for (&probe, &state) in head(probes, row).iter().zip(&*task.state) {
        probed = add_scaled(s, probe, state, probed);
    }
    for index in 1.. {
        let next = task.path.get(index);
        let (query, key, decay) = (head(queries, row), head(keys, row), head(decays, row));
        // After the last token, the probe's result goes unused.
        let (erase, probe) = (head(erasers, row), head(probes, next.unwrap_or(row)));
        let (value, erased) = (task.value(s, values, row), scaled(s, -1.0, probed));
        let (state, mut output) = (&mut task.state[..len], zero);
        probed = zero;
        for i in 0..len {
            let kept = add_scaled(s, erase[i], erased, scaled(s, decay[i], state[i]));
            let updated = add_scaled(s, key[i], value, kept);
            output = add_scaled(s, query[i], updated, output);
            probed = add_scaled(s, probe[i], updated, probed);
            state[i] = updated;
        }
        task.write(row, output);
        let Some(next) = next else { return };
        row = next;
    }
}
