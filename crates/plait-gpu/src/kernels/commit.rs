//! Moving finished rows to where they stay.

use super::{Job, work};
use crate::{
    constants::Constant,
    tables::{Move, NOWHERE, Run},
    trace::{Buffer, await_inputs, block, blocks, repeat, thread, when},
};

const THREADS: usize = 256;

/// A register that holds a value's latest rows, oldest first.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct History {
    /// The value's place in the work.
    pub start: u32,
    pub stride: u32,
    /// The register's first word.
    pub register: u32,
    pub width: u32,
    pub depth: u32,
}

/// Shifts each run's rows into `count` histories, none of which is wider than `widest`.
pub fn histories<'a>(list: Constant, count: usize, widest: usize) -> Job<'a> {
    let body = move || {
        let (run, column) = (Run::load(block()[2]), block()[0] * THREADS + thread());
        let fields = list.words() + block()[1] * (size_of::<History>() / 4);
        let [start, stride, register, width, depth] =
            [0, 1, 2, 3, 4].map(|at| fields.skip(at).word());
        await_inputs();
        when(column.is_below(width) & !run.target.is(NOWHERE), || {
            let held = |age| Buffer::State.far::<1>(run.target) + (register + age * width + column);
            let kept = depth.saturating_sub(run.len);
            repeat(0, kept, 1, |index| held(index).store(held(index + run.len).load()));
            repeat(kept, depth, 1, |index| {
                held(index)
                    .store(work(start + run.row(run.len + index - depth) * stride + column).load());
            });
        });
    };
    Job::new("remember", THREADS, move |shape| [widest.div_ceil(THREADS), count, shape.runs], body)
}

/// Carries out the pass's moves within a buffer.
pub fn moves<'a>(buffer: Buffer) -> Job<'a> {
    const SHARES: usize = 4;
    let body = move || {
        await_inputs();
        Move::each(block()[0], blocks()[0], |Move { from, to, words }| {
            let [from, to] = [from, to].map(|[address, word]| buffer.far::<1>(address) + word);
            repeat(block()[1] * THREADS + thread(), words, SHARES * THREADS, |at| {
                (to + at).store((from + at).load())
            });
        });
    };
    Job::new("move_rows", THREADS, |_| [128, SHARES, 1], body)
}
