//! Matrix products that read the same value: encode it once, then share out all their blocks.

use std::ops::Range;

use plait_plan::Op;
use plait_weights::{Format, Strip};

use super::row_tasks;
use crate::{
    buffer::{Buffer, Disjoint, nth},
    frame::Frame,
    matmul::{self, Form, Input, Picks, Scratch, Weights},
    simd::Simd,
    workspace::Workers,
};

/// Rows in each of the forms that their readers need.
pub struct Encoded {
    exact: bool,
    rows: usize,
    forms: Vec<Form>,
    buffers: Vec<Buffer>,
}

impl Encoded {
    pub fn new(exact: bool) -> Self {
        let buffers = Format::ALL.iter().map(|_| Buffer::default()).collect();
        Self { exact, rows: 0, forms: Vec::with_capacity(Format::ALL.len()), buffers }
    }

    /// Encodes `values`, which are rows of `width`, for weights in each of `formats`.
    pub fn fill<S: Simd>(
        &mut self,
        s: S,
        (values, width): (&[f32], usize),
        formats: impl Iterator<Item = Format>,
        workers: &mut Workers<S>,
    ) {
        self.forms.clear();
        for form in formats.map(|format| Form::for_weights(s, format, self.exact)) {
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
                                form.encode(x, unsafe {
                                    out.part_mut(nth(strip * count + row, bytes))
                                });
                            }
                        }
                    },
                )
            });
        }
    }

    /// Multiplies the picked rows by one block, and writes the results where `out` says, given the
    /// number of a pick and the block's rows.
    pub fn multiply<'o, S: Simd>(
        &self,
        s: S,
        (weights, block): (Weights, usize),
        picks: Picks,
        scratch: &mut Scratch<S>,
        out: impl Fn(usize, Range<usize>) -> &'o mut [f32],
    ) {
        let form = Form::for_weights(s, weights.matrix.format(), self.exact);
        let index = self.forms.iter().position(|&known| known == form).expect("an encoded form");
        let input = Input { form, bytes: self.buffers[index].bytes(), rows: self.rows, picks };
        let sums = weights.multiply_block(s, block, input, scratch);
        let rows = matmul::rows_of::<S>(weights.matrix, block..block + 1);
        s.vectorize(
            #[inline(always)]
            || {
                for (pick, sums) in sums.iter().enumerate() {
                    let (out, sums) = (out(pick, rows.clone()), bytemuck::cast_slice(sums));
                    if out.len() == sums.len() {
                        // A copy of known size is two stores, not a call.
                        out.copy_from_slice(sums);
                    } else {
                        out.copy_from_slice(&sums[..out.len()]);
                    }
                }
            },
        );
    }
}

pub fn run<S: Simd>(s: S, frame: &Frame, encoded: &mut Encoded, workers: &mut Workers<S>) {
    let first = frame.node(frame.job.start);
    let Op::Linear { groups, ref weights } = first.op else { unreachable!("a job of products") };
    let matrix = |node| frame.store.weights(node, 0).matrix;
    let formats = frame.job.clone().map(|node| matrix(node).format());
    // Each group's part of a row is encoded as a row of its own.
    encoded.fill(s, (frame.input(first, 0), weights.columns()), formats, workers);

    let blocks = |node| matmul::blocks::<S>(matrix(node));
    let tasks = frame.job.clone().map(|node| groups * blocks(node)).sum();
    workers.run(tasks, &|mut task, workspace| {
        let mut node = frame.job.start;
        while task >= groups * blocks(node) {
            task -= groups * blocks(node);
            node += 1;
        }
        let (group, block) = (task / blocks(node), task % blocks(node));
        let picks = Picks::Stepped { first: group, step: groups, count: frame.rows.len() };
        let (weights, start) = (frame.store.weights(node, group), group * matrix(node).rows());
        encoded.multiply(s, (weights, block), picks, &mut workspace.matmul, |row, columns| {
            // SAFETY: this task alone writes this block's columns.
            unsafe { frame.output(node, row, start + columns.start..start + columns.end) }
        });
    });
}
