//! A mixture of experts. Rows are grouped by expert, so each expert is read once in a step.

use std::ops::Range;

use plait_plan::Experts;

use super::{
    elementwise,
    products::{Encoded, Shares},
    row_tasks,
};
use crate::{
    buffer::{Buffer, Disjoint, nth},
    frame::Frame,
    matmul::Picks,
    simd::Simd,
    workspace::Workers,
};

/// An expert's matrices, in the store's order.
const GATE: usize = 0;
const DOWN: usize = 2;
const MATRICES: usize = 3;

/// The buffers of a mixture. A *visit* is one row going to one expert; visits are in expert order.
#[derive(Default)]
pub struct Scratch {
    starts: Buffer,
    active: Buffer,
    visit_rows: Buffer,
    visit_of_choice: Buffer,
    projected: Buffer,
    gated: Buffer,
}

pub fn run<S: Simd>(
    s: S,
    (frame, op): (&Frame, &Experts),
    (encoded, scratch): (&mut Encoded, &mut Scratch),
    workers: &mut Workers<S>,
) {
    let (index, node) = (frame.job.start, frame.node(frame.job.start));
    let (routes, count) = (frame.input(node, 1), frame.plan.width(node.inputs[1]) / 2);
    let (first, visits) = (&op.experts[0], frame.rows.len() * count);
    let (inner, width) = (first.gate.rows(), node.width);

    // A counting sort of the choices by expert.
    let expert_of = |choice: usize| routes[choice / count * 2 * count + choice % count] as usize;
    let starts = scratch.starts.take::<usize>(op.experts.len() + 1);
    starts.fill(0);
    (0..visits).for_each(|choice| starts[expert_of(choice)] += 1);
    let (active, mut used) = (scratch.active.take::<usize>(op.experts.len()), 0);
    for expert in 0..op.experts.len() {
        active[used] = expert;
        used += usize::from(starts[expert] > 0);
    }
    (1..starts.len()).for_each(|expert| starts[expert] += starts[expert - 1]);
    let visit_rows = scratch.visit_rows.take::<u32>(visits);
    let visit_of_choice = scratch.visit_of_choice.take::<usize>(visits);
    for choice in (0..visits).rev() {
        let visit = &mut starts[expert_of(choice)];
        *visit -= 1;
        (visit_of_choice[choice], visit_rows[*visit]) = (*visit, (choice / count) as u32);
    }
    let active = &active[..used];
    let visits_to = |expert: usize| starts[expert]..starts[expert + 1];
    let weights = |expert: usize, which| frame.store.weights(index, expert * MATRICES + which);
    let shares_of = |which| Shares::new(s, weights(0, which), visits / active.len());
    let forms = |matrices: Range<usize>| {
        let each = move |&expert| matrices.clone().map(move |i| weights(expert, i).tiled.form);
        active.iter().flat_map(each)
    };

    encoded.fill(s, (frame.input(node, 0), first.gate.columns()), forms(GATE..DOWN), workers);
    let projected = scratch.projected.take::<f32>(visits * width.max(2 * inner));
    let (out, shares) = (Disjoint::new(projected), shares_of(GATE));
    let tasks = shares.count();
    workers.run(active.len() * 2 * tasks, &|task, workspace| {
        let (expert, which) = (active[task / tasks / 2], task / tasks % 2);
        let (visits, blocks) =
            (visits_to(expert), (weights(expert, which), shares.nth(task % tasks)));
        let picks = Picks::Listed(&visit_rows[visits.clone()]);
        encoded.multiply(s, blocks, picks, &mut workspace.matmul, |pick, columns| {
            let start = (2 * (visits.start + pick) + which) * inner;
            // SAFETY: this task alone writes these blocks' columns for this expert's visits.
            unsafe { out.part_mut(start + columns.start..start + columns.end) }
        });
    });

    let gated = scratch.gated.take::<f32>(visits * inner);
    let (out, (tasks, rows)) = (Disjoint::new(gated), row_tasks(visits, inner));
    workers.run(tasks, &|task, _| {
        for visit in rows(task) {
            let (gate, up) = projected[nth(visit, 2 * inner)].split_at(inner);
            // SAFETY: this task alone gates this visit.
            let out = unsafe { out.part_mut(nth(visit, inner)) };
            s.vectorize(
                #[inline(always)]
                || elementwise::gate::<S>(op.gating, gate, up, out),
            );
        }
    });

    encoded.fill(s, (gated, inner), forms(DOWN..MATRICES), workers);
    let (out, shares) = (Disjoint::new(projected), shares_of(DOWN));
    let tasks = shares.count();
    workers.run(active.len() * tasks, &|task, workspace| {
        let expert = active[task / tasks];
        let (visits, blocks) =
            (visits_to(expert), (weights(expert, DOWN), shares.nth(task % tasks)));
        let picks = Picks::Stepped { first: visits.start, step: 1, count: visits.len() };
        encoded.multiply(s, blocks, picks, &mut workspace.matmul, |pick, columns| {
            let start = (visits.start + pick) * width;
            // SAFETY: as for the gate.
            unsafe { out.part_mut(start + columns.start..start + columns.end) }
        });
    });

    let (tasks, rows) = row_tasks(frame.rows.len(), count * width);
    workers.run(tasks, &|task, _| {
        for row in rows(task) {
            // SAFETY: this task alone sums this row.
            let out = unsafe { frame.output(index, row, 0..width) };
            out.fill(0.0);
            let shares = &routes[nth(2 * row + 1, count)];
            for (&visit, &share) in visit_of_choice[nth(row, count)].iter().zip(shares) {
                s.vectorize(
                    #[inline(always)]
                    || elementwise::add_scaled::<S>(share, &projected[nth(visit, width)], out),
                );
            }
        }
    });
}
