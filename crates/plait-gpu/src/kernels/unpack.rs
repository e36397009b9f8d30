//! Weights as plain numbers: a token's embedding, or a whole matrix for NVIDIA's library.

use std::array;

use super::{
    Job, Rows,
    share::{PIECES, Reader},
    store_piece, work,
};
use crate::{
    tables::Row,
    trace::{Piece, await_inputs, block, parameter, thread, when},
    weights::{
        Stack,
        layout::{SHARE, STRIP, TILE, WARP, interleave},
    },
};

const THREADS: usize = 128;

/// Each row's token's row of the `table`.
pub fn embed<'a>(table: Stack, output: Rows) -> Job<'a> {
    let shares = table.inputs.div_ceil(SHARE);
    let body = move || {
        let reader = Reader::new(table.layout, table.buffer);
        let (row, index) = (block()[1], block()[0] * WARP + thread());
        let (token, own) = (Row::load(row).token, index.min(shares - 1));
        let strip = token / TILE * table.strips() + own / 4;
        let address = parameter(table.address) + strip * reader.strip_size();
        let share = reader.load(address, token % 8 * 4 + own % 4);
        await_inputs();
        for piece in 0..PIECES {
            let [low, high] = [0, 1].map(|half| share.piece(half, piece, true).floats());
            let own = array::from_fn(|at| (token % TILE).is_below(8).float(low[at], high[at]));
            let column = index * SHARE + piece * Piece::LEN;
            when(column.is_below(table.inputs), || {
                store_piece(work(output.row(row) + column), interleave(own));
            });
        }
    };
    Job::new("embed", WARP, move |shape| [shares.div_ceil(WARP), shape.rows, 1], body)
}

/// The words that [`to_brain_floats`] writes.
pub fn brain_words(stack: &Stack) -> usize {
    stack.members * stack.tiles() * TILE * stack.strips() * STRIP / 2
}

/// A whole stack in bfloat16 from word `start` of the work on, with inputs in their encoded order.
pub fn to_brain_floats<'a>(stack: Stack, start: usize) -> Job<'a> {
    let (strips, all) = (stack.strips(), stack.members * stack.tiles() * stack.strips());
    let body = move || {
        let reader = Reader::new(stack.layout, stack.buffer);
        await_inputs();
        let (strip, lane) = (block()[0] * (THREADS / WARP) + thread() / WARP, thread() % WARP);
        when(strip.is_below(parameter(all)), || {
            let share = reader.load(parameter(stack.address) + strip * reader.strip_size(), lane);
            for half in 0..2 {
                let output = strip / strips * TILE + lane / 4 + 8 * half;
                let first =
                    work(parameter(start)) + ((output * strips + strip % strips) * WARP + lane % 4);
                for piece in 0..PIECES {
                    first.skip(4 * piece).store(share.piece(half, piece, true).brain_words());
                }
            }
        });
    };
    Job::new("unpack", THREADS, move |_| [all.div_ceil(THREADS / WARP), 1, 1], body)
}
