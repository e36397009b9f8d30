//! A run of cheap operations, applied to one row at a time.

use plait_plan::{Op, RegisterId, Value};

use super::{elementwise as each, row_tasks, sparse};
use crate::{
    buffer::nth,
    frame::{Frame, Row},
    schedule::Place,
    simd::{Simd, math::sum_of},
    workspace::{Workers, Workspace},
};

pub fn run<S: Simd>(s: S, frame: &Frame, workers: &mut Workers<S>) {
    let elements = frame.job.clone().map(|node| frame.node(node).width).sum();
    let (tasks, rows) = row_tasks(frame.rows.len(), elements);
    // Of an accepted draft's convolution, only the history is needed.
    let is_needed = !frame.replaying || matches!(frame.node(frame.job.start).op, Op::Append(_));
    workers.run(if is_needed { tasks } else { 0 }, &|task, workspace| {
        for row in rows(task) {
            for node in frame.job.clone() {
                s.vectorize(
                    #[inline(always)]
                    || apply(s, frame, node, row, workspace),
                );
            }
        }
    });
    for node in frame.job.clone().map(|node| frame.node(node)) {
        if let Op::Convolve { history, .. } | Op::Keep(history) = node.op {
            remember(frame, history, frame.input(node, 0), frame.plan.width(node.inputs[0]));
        }
    }
}

#[inline(always)]
fn apply<S: Simd>(s: S, frame: &Frame, index: usize, row: usize, workspace: &mut Workspace<S>) {
    let (node, Row { span, index: in_span, position, token, .. }) =
        (frame.node(index), frame.rows[row]);
    let [local, spare, ..] = &mut workspace.buffers;
    let local = local.take::<f32>(frame.schedule.local_width);
    // A job's local values lie in the order that they are written.
    let (earlier, out) = match frame.schedule.places[index] {
        Place::Local(offset) => {
            let (earlier, rest) = local.split_at_mut(offset);
            (&*earlier, &mut rest[..node.width])
        }
        // SAFETY: this task alone works on this row.
        Place::Shared(_) => (&*local, unsafe { frame.output(index, row, 0..node.width) }),
    };
    let read = |value: Value| {
        let width = frame.plan.width(value);
        match frame.schedule.places[value.0] {
            Place::Local(offset) => &earlier[offset..][..width],
            Place::Shared(_) => {
                let start = frame.extent(value).start + row * width;
                // SAFETY: if this job writes this row at all, this task already has.
                unsafe { frame.values.part(start..start + width) }
            }
        }
    };
    let input = |index: usize| read(node.inputs[index]);
    match &node.op {
        Op::Embed(_) => {
            frame.store.weights(index, 0).read_row(s, token as usize, &mut workspace.matmul, out);
        }
        Op::Norm(norm) => each::norm(norm, input(0), out),
        Op::Activate(activation) => each::activate::<S>(*activation, input(0), out),
        Op::Gate(gating) => each::gate::<S>(*gating, input(0), input(1), out),
        Op::Add => each::combine(input(0), input(1), out, |a, b| a + b),
        Op::Multiply => each::multiply(input(0), input(1), out),
        Op::Affine { scale, bias } => each::affine(scale, bias, input(0), out),
        Op::Slice { part, columns } => {
            for (x, out) in input(0).chunks_exact(*part).zip(out.chunks_exact_mut(columns.len())) {
                out.copy_from_slice(&x[columns.clone()]);
            }
        }
        Op::Concat(parts) => {
            let mut done = 0;
            for part in 0..*parts {
                for x in node.inputs.iter().map(|&value| read(value)) {
                    let x = &x[nth(part, x.len() / parts)];
                    out[done..][..x.len()].copy_from_slice(x);
                    done += x.len();
                }
            }
        }
        Op::Angles(frequencies) => {
            for (i, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                (out[i], out[frequencies.len() + i]) = (cos as f32, sin as f32);
            }
        }
        Op::Rope(rope) => each::rope(rope, input(0), input(1), out),
        Op::Convolve { taps, history } => {
            let (width, x) = (node.width, frame.input(node, 0));
            let history = frame.register(span, *history, 0..taps.len() - width);
            // SAFETY: histories are written only once every task is done.
            let history: &[f32] = bytemuck::cast_slice(unsafe { frame.block(history) });
            let (kept, in_step) = (history.len() / width, position - frame.state(row).position());
            let tap = |tap: usize| match kept - tap {
                back if back <= in_step => (
                    &taps[nth(tap, width)],
                    &x[nth(row - in_span + frame.ancestor(row, back), width)],
                ),
                _ => (&taps[nth(tap, width)], &history[nth(tap + in_step, width)]),
            };
            match kept {
                1 => each::add_products::<S, 2>(s, [0, 1].map(tap), true, out),
                3 => each::add_products::<S, 4>(s, [0, 1, 2, 3].map(tap), true, out),
                _ => {
                    for i in 0..=kept {
                        each::add_products::<S, 1>(s, [tap(i)], i == 0, out);
                    }
                }
            }
        }
        Op::Keep(_) => {}
        Op::Recall(_) => out.copy_from_slice(frame.recalled),
        Op::Append(id) => {
            let (log, format) = frame.layout.log(*id);
            if let Some(entry) = log.written_by(position) {
                // SAFETY: this task alone has this row, and a job that appends has no pool.
                format.encode(input(0), unsafe { frame.entry_mut(row, *id, entry) });
            }
        }
        Op::Route(route) => route.apply(token, input(0), spare.take(input(0).len()), out),
        Op::Sum(part) => {
            for (out, x) in out.iter_mut().zip(input(0).chunks_exact(*part)) {
                *out = sum_of(x, |x| x);
            }
        }
        Op::Mix(part) => {
            out.fill(0.0);
            let parts = node.inputs[1..].iter().flat_map(|&value| read(value).chunks_exact(*part));
            for (x, weights) in parts.zip(input(0).chunks_exact(node.width / part)) {
                for (out, &weight) in out.chunks_exact_mut(*part).zip(weights) {
                    each::add_scaled::<S>(weight, x, out);
                }
            }
        }
        Op::Sinkhorn(sinkhorn) => sinkhorn.apply(input(0), out),
        Op::Pool(pool) => sparse::pool::<S>(frame, pool, row, spare, out),
        Op::Linear { .. }
        | Op::DeltaRule(_)
        | Op::Wkv(_)
        | Op::Select(_)
        | Op::Attention(_)
        | Op::Experts(_) => {
            unreachable!("not scheduled row by row")
        }
    }
}

/// Moves each span's last inputs into a register.
fn remember(frame: &Frame, history: RegisterId, x: &[f32], width: usize) {
    for span in (0..frame.spans.len()).filter(|&span| frame.spans[span].parents.is_none()) {
        let (rows, kept) = (frame.rows_of(span), frame.layout.register(history).len());
        // SAFETY: no other thread is running.
        let history = unsafe { frame.block_mut(frame.register(span, history, 0..kept)) };
        let history: &mut [f32] = bytemuck::cast_slice_mut(history);
        let new = kept.min(rows.len() * width);
        history.copy_within(new.., 0);
        history[kept - new..].copy_from_slice(&x[rows.end * width - new..rows.end * width]);
    }
}
