//! Matrix products that read the same value: encode it once, then share out all their blocks.

use std::ops::Range;

use plait_plan::{Op, Value};
use plait_weights::{Format, Strip};

use super::row_tasks;
use crate::{
    buffer::{Buffer, Disjoint, nth},
    frame::Frame,
    matmul::{Form, Input, Picks, STREAMS, Scratch, Tiled, Weights, copy_lanes},
    simd::Simd,
    workspace::Workers,
};

/// Rows in each of the forms that their readers need.
pub struct Encoded {
    rows: usize,
    forms: Vec<Form>,
    buffers: Vec<Buffer>,
}

impl Default for Encoded {
    fn default() -> Self {
        let buffers = Format::ALL.iter().map(|_| Buffer::default()).collect();
        Self { rows: 0, forms: Vec::with_capacity(Format::ALL.len()), buffers }
    }
}

impl Encoded {
    /// Encodes `values`, which are rows of `width`, once in each of `forms`.
    pub fn fill<S: Simd>(
        &mut self,
        s: S,
        (values, width): (&[f32], usize),
        forms: impl Iterator<Item = Form>,
        workers: &mut Workers<S>,
    ) {
        self.forms.clear();
        for form in forms {
            if !self.forms.contains(&form) {
                self.forms.push(form);
            }
        }
        self.rows = values.len() / width;
        let (count, (tasks, rows)) = (self.rows, row_tasks(self.rows, width));
        for (form, buffer) in self.forms.iter().zip(&mut self.buffers) {
            let bytes = form.strip_bytes();
            let out = Disjoint::new(buffer.take(width.div_ceil(Strip::LEN) * count * bytes));
            workers.run(tasks, &|task, _| {
                s.vectorize(
                    #[inline(always)]
                    || {
                        for row in rows(task) {
                            for (strip, x) in values[nth(row, width)].chunks(Strip::LEN).enumerate()
                            {
                                // SAFETY: this task alone encodes this row.
                                form.encode(s, x, unsafe {
                                    out.part_mut(nth(strip * count + row, bytes))
                                });
                            }
                        }
                    },
                )
            });
        }
    }

    /// Multiplies the picked rows by some blocks, and writes the results where `out` says, given
    /// the number of a pick and some of the matrix's rows.
    pub fn multiply<'o, S: Simd>(
        &self,
        s: S,
        (weights, blocks): (Weights, Range<usize>),
        picks: Picks,
        scratch: &mut Scratch<S>,
        out: impl Fn(usize, Range<usize>) -> &'o mut [f32],
    ) {
        let form = self.forms.iter().position(|&form| form == weights.tiled.form);
        let bytes = self.buffers[form.expect("an encoded form")].bytes();
        let input = Input { bytes, rows: self.rows, picks };
        let length = if weights.wants_streams(s, picks.len()) { blocks.len() / STREAMS } else { 0 };
        for first in blocks.start..blocks.start + length {
            let blocks = std::array::from_fn(|stream| first + stream * length);
            for (block, sums) in
                blocks.into_iter().zip(weights.multiply_streams(s, blocks, input, scratch))
            {
                copy_lanes::<S>(
                    bytemuck::cast_slice(&sums),
                    out(0, weights.tiled.rows_of(block..block + 1)),
                );
            }
        }
        for block in blocks.start + STREAMS * length..blocks.end {
            let rows = weights.tiled.rows_of(block..block + 1);
            weights.multiply_block(
                s,
                block,
                input,
                scratch,
                #[inline(always)]
                |pick, sums| copy_lanes::<S>(sums, out(pick, rows.clone())),
            );
        }
    }
}

/// A matrix's blocks, cut into tasks.
#[derive(Clone, Copy)]
pub struct Shares {
    blocks: usize,
    step: usize,
}

impl Shares {
    /// A task should stream about this many bytes for one row, or it spends its time starting.
    const BYTES: usize = 128 << 10;

    /// For a product with about `rows` rows.
    pub fn new<S: Simd>(s: S, weights: Weights, rows: usize) -> Self {
        let Tiled { blocks, block_bytes, .. } = *weights.tiled;
        let step = match weights.wants_streams(s, rows) {
            true => STREAMS * (Self::BYTES / 2 / block_bytes).max(1),
            false => (Self::BYTES / (block_bytes * rows)).max(1),
        };
        Self { blocks, step }
    }

    pub fn count(self) -> usize {
        self.blocks.div_ceil(self.step)
    }

    pub fn nth(self, task: usize) -> Range<usize> {
        task * self.step..self.blocks.min((task + 1) * self.step)
    }
}

pub fn run<S: Simd>(s: S, frame: &Frame, encoded: &mut Encoded, workers: &mut Workers<S>) {
    let first = frame.node(frame.job.start);
    let Op::Linear { groups, ref weights } = first.op else { unreachable!("a job of products") };
    let tiled = |node| frame.store.weights(node, 0).tiled;
    let forms = frame.job.clone().map(|node| tiled(node).form);
    // Each group's part of a row is encoded as a row of its own.
    encoded.fill(s, (frame.input(first, 0), weights.columns()), forms, workers);

    let shares = |node| Shares::new(s, frame.store.weights(node, 0), frame.rows.len());
    let tasks = frame.job.clone().map(|node| groups * shares(node).count()).sum();
    workers.run(tasks, &|mut task, workspace| {
        let mut node = frame.job.start;
        while let Some(later) = task.checked_sub(groups * shares(node).count()) {
            (task, node) = (later, node + 1);
        }
        let shares = shares(node);
        let (group, blocks) = (task / shares.count(), shares.nth(task % shares.count()));
        let picks = Picks::Stepped { first: group, step: groups, count: frame.rows.len() };
        let (weights, start) =
            (frame.store.weights(node, group), group * tiled(node).matrix.rows());
        let (first, width) = (frame.extent(Value(node)).start + start, frame.node(node).width);
        encoded.multiply(s, (weights, blocks), picks, &mut workspace.matmul, |row, columns| {
            let start = first + row * width;
            // SAFETY: these columns of this job's output belong to this task's blocks alone.
            unsafe { frame.values.part_mut(start + columns.start..start + columns.end) }
        });
    });
}
