//! What sparse attention needs besides attention: pooled entries, and a choice among them.

use std::ops::Range;

use plait_plan::{LogId, Pool, Ranking, Select};

use super::{
    elementwise::add_scaled,
    tiles::{TILE, Tile, cut},
};
use crate::{
    buffer::{Buffer, Disjoint, nth},
    frame::Frame,
    simd::{
        Simd,
        math::{exp, mul_add},
    },
    workspace::Workers,
};

/// Averages each column with an online softmax over the tokens.
#[inline(always)]
pub fn pool<S: Simd>(frame: &Frame, op: &Pool, row: usize, buffer: &mut Buffer, out: &mut [f32]) {
    let width = out.len();
    let (values, rest) = buffer.take::<f32>(4 * width).split_at_mut(width);
    let (scores, rest) = rest.split_at_mut(width);
    let (peaks, totals) = rest.split_at_mut(width);
    out.fill(0.0);
    let entries = op.entries(frame.rows[row].position);
    if entries.clone().next().is_none() {
        return;
    }
    peaks.fill(f32::MIN);
    totals.fill(0.0);
    scores.fill(0.0);
    for (index, part) in entries {
        let read = |id: LogId, out: &mut [f32]| {
            let (log, format) = frame.layout.log(id);
            // SAFETY: the schedule keeps a pool out of any job that appends.
            format.decode(unsafe { frame.entry(row, id, index) }, log.width, nth(part, width), out);
        };
        read(op.values, values);
        if let Some(weighting) = &op.scores {
            read(weighting.log, scores);
            add_scaled::<S>(
                1.0,
                &weighting.bias[nth(index % op.stride * op.blocks + part, width)],
                scores,
            );
        }
        let columns = out.iter_mut().zip(&mut *peaks).zip(&mut *totals);
        for (((sum, peak), total), (&score, &value)) in columns.zip(scores.iter().zip(&*values)) {
            let highest = score.max(*peak);
            let (kept, weight) = (exp::<S>(*peak - highest), exp::<S>(score - highest));
            *sum = mul_add::<S>(value, weight, *sum * kept);
            (*peak, *total) = (highest, mul_add::<S>(*total, kept, weight));
        }
    }
    for (sum, total) in out.iter_mut().zip(totals) {
        *sum /= *total;
    }
}

/// Rows whose candidates are scored together, which bounds the memory for scores.
const ROWS_AT_ONCE: usize = 8;
const ENTRIES_PER_TASK: usize = 8 * TILE;

pub fn select<S: Simd>(
    s: S,
    frame: &Frame,
    op: &Select,
    buffer: &mut Buffer,
    workers: &mut Workers<S>,
) {
    let (index, log) = (frame.job.start, frame.layout.log(op.keys).0);
    let candidates = |row: usize| op.candidates(&log, frame.rows[row].position).end;
    for rows in cut(0..frame.rows.len(), ROWS_AT_ONCE) {
        let most = rows.clone().map(candidates).max().unwrap_or(0);
        let scores = buffer.take::<f32>(rows.len() * most);
        // While all candidates win, their scores do not matter.
        let parts = if most > op.count { most.div_ceil(ENTRIES_PER_TASK) } else { 0 };
        let shared = Disjoint::new(scores);
        workers.run(parts * rows.len(), &|task, workspace| {
            let (part, offset) = (task / rows.len(), task % rows.len());
            let end = candidates(rows.start + offset).min((part + 1) * ENTRIES_PER_TASK);
            let entries = (part * ENTRIES_PER_TASK).min(end)..end;
            // SAFETY: each task has its own entries of its own row.
            let out =
                unsafe { shared.part_mut(offset * most + entries.start..offset * most + end) };
            score(s, frame, op, (rows.start + offset, entries), &mut workspace.buffers, out);
        });
        workers.run(rows.len(), &|offset, workspace| {
            let row = rows.start + offset;
            let scores = &scores[offset * most..][..candidates(row)];
            // SAFETY: each task has its own row.
            let out = unsafe { frame.output(index, row, 0..frame.node(index).width) };
            op.choose(scores, workspace.buffers[0].take(scores.len()), out);
        });
    }
}

fn score<S: Simd>(
    s: S,
    frame: &Frame,
    op: &Select,
    (row, entries): (usize, Range<usize>),
    [columns, dots, ..]: &mut [Buffer; 6],
    out: &mut [f32],
) {
    let (node, width) = (frame.node(frame.job.start), frame.layout.log(op.keys).0.width);
    let input =
        |index: usize| &frame.input(node, index)[nth(row, frame.plan.width(node.inputs[index]))];
    let dots = dots.take::<[f32; TILE]>(input(0).len() / width);
    let tile = |entries| Tile::of_run(frame, (row, op.keys), entries, 0..width);
    let mut tiles = cut(entries, TILE).map(tile);
    let mut next = tiles.next();
    for out in out.chunks_mut(TILE) {
        let Some(keys) = std::mem::replace(&mut next, tiles.next()) else { break };
        keys.score(s, input(0), next.as_ref(), columns, dots);
        s.vectorize(
            #[inline(always)]
            || match op.ranking {
                Ranking::Chunks => out.copy_from_slice(&dots[0][..out.len()]),
                Ranking::Indexer => {
                    let mut sums = [0.0; TILE];
                    for (dots, &weight) in dots.iter().zip(input(1)) {
                        for (sum, &dot) in sums.iter_mut().zip(dots) {
                            *sum = mul_add::<S>(weight, dot.max(0.0), *sum);
                        }
                    }
                    out.copy_from_slice(&sums[..out.len()]);
                }
            },
        );
    }
}
