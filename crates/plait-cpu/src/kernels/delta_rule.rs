//! The gated delta rule, in its recurrent form for prefill and decode alike.
//!
//! The state's columns do not interact, so a task takes a block of them, two vectors wide, through
//! a whole span while it stays in the first-level cache. One pass over the block finishes a token
//! and starts the next.

use plait_plan::DeltaRule;

use crate::{
    buffer::nth,
    frame::Frame,
    matmul::{PANELS, Pair, block_rows, copy_lanes},
    simd::{CACHE_LINE, Simd, prefetch},
    workspace::Workers,
};

/// One token's inputs to one head.
#[derive(Clone, Copy)]
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    /// One factor, or one per row of the state.
    decay: &'a [f32],
}

pub fn run<S: Simd>(s: S, frame: &Frame, rule: &DeltaRule, workers: &mut Workers<S>) {
    let (index, node) = (frame.job.start, frame.node(frame.job.start));
    let [queries, keys, values, decays, rates] = [0, 1, 2, 3, 4].map(|i| frame.input(node, i));
    let DeltaRule { key_heads, value_heads, key_width, value_width, .. } = *rule;
    let decay_width = decays.len() / rates.len();
    let (lanes, blocks) = (block_rows::<S>(), value_width.div_ceil(block_rows::<S>()));

    workers.run(frame.spans.len() * value_heads * blocks, &|task, workspace| {
        let (span, head) = (task / blocks / value_heads, task / blocks % value_heads);
        let first = head * value_width + task % blocks * lanes;
        let columns = first..(first + lanes).min((head + 1) * value_width);
        let stored = frame.register(span, rule.state, first * key_width..columns.end * key_width);
        // SAFETY: this task alone has these columns of this span's state.
        let stored: &mut [f32] = bytemuck::cast_slice_mut(unsafe { frame.block_mut(stored) });
        let key_head = rule.key_head(head);
        let token = |row: usize| Token {
            query: &queries[nth(row * key_heads + key_head, key_width)],
            key: &keys[nth(row * key_heads + key_head, key_width)],
            decay: &decays[nth(row * value_heads + head, decay_width)],
        };
        let rows = frame.rows_of(span);
        with_padding::<S>(stored, columns.len(), &mut workspace.buffers[0], |state| {
            s.vectorize(
                #[inline(always)]
                || {
                    let zero = [s.splat(0.0); PANELS];
                    let (_, mut recalled) = pass(s, state, None, Some(token(rows.start)));
                    for row in rows.clone() {
                        let value = &values[row * node.width..][columns.clone()];
                        let (mut change, rate) = (zero, rates[row * value_heads + head]);
                        copy_lanes::<S>(value, bytemuck::cast_slice_mut(&mut change));
                        for (change, recalled) in change.iter_mut().zip(recalled) {
                            let error = s.mul_add(recalled, s.splat(-1.0), *change);
                            *change = s.mul(error, s.splat(rate));
                        }
                        let (finish, output) = (Some((token(row), change)), &mut [zero]);
                        (output[0], recalled) = if row + 1 < rows.end {
                            // Inputs are a whole row apart, which defeats the hardware's prefetch.
                            let (Token { query, key, .. }, lines) =
                                (token(row), 4 * key_width / CACHE_LINE);
                            prefetch(query, 8 * key_heads * key_width, lines);
                            prefetch(key, 8 * key_heads * key_width, lines);
                            prefetch(value, 8 * node.width, PANELS);
                            pass(s, state, finish, Some(token(row + 1)))
                        } else {
                            pass(s, state, finish, None)
                        };
                        // SAFETY: this task alone writes these columns of this span's rows.
                        let out = unsafe { frame.output(index, row, columns.clone()) };
                        copy_lanes::<S>(bytemuck::cast_slice(output), out);
                    }
                },
            )
        });
    });
}

/// Runs `kernel` on a block of state as rows of two vectors, by way of a copy if it is narrower.
pub fn with_padding<S: Simd>(
    stored: &mut [f32],
    width: usize,
    buffer: &mut crate::buffer::Buffer,
    kernel: impl FnOnce(&mut [Pair<S::F>]),
) {
    let lanes = block_rows::<S>();
    if width == lanes
        && let Ok(state) = bytemuck::try_cast_slice_mut(stored)
    {
        return kernel(state);
    }
    let padded = buffer.take::<f32>(stored.len() / width * lanes);
    padded.fill(0.0);
    for (wide, narrow) in padded.chunks_mut(lanes).zip(stored.chunks(width)) {
        wide[..width].copy_from_slice(narrow);
    }
    kernel(bytemuck::cast_slice_mut(padded));
    for (wide, narrow) in padded.chunks(lanes).zip(stored.chunks_mut(width)) {
        narrow.copy_from_slice(&wide[..width]);
    }
}

/// Adds one token's change and reads its output, then decays the state for the next token and
/// recalls that one's key.
#[inline(always)]
fn pass<S: Simd>(
    s: S,
    state: &mut [Pair<S::F>],
    finish: Option<(Token, Pair<S::F>)>,
    start: Option<Token>,
) -> (Pair<S::F>, Pair<S::F>) {
    match start.map_or(&[0.0][..], |token| token.decay) {
        &[decay] => pass_with(s, state, finish, start, |_| decay),
        decays => {
            let decays = &decays[..state.len()];
            pass_with(s, state, finish, start, |i| decays[i])
        }
    }
}

#[inline(always)]
fn pass_with<S: Simd>(
    s: S,
    state: &mut [Pair<S::F>],
    finish: Option<(Token, Pair<S::F>)>,
    start: Option<Token>,
    decay: impl Fn(usize) -> f32,
) -> (Pair<S::F>, Pair<S::F>) {
    let [mut output, mut recalled] = [[s.splat(0.0); PANELS]; 2];
    let len = state.len();
    let finish = finish.map(|(token, change)| (&token.key[..len], &token.query[..len], change));
    let start = start.map(|token| &token.key[..len]);
    for i in 0..len {
        let stored = &mut state[i];
        let mut row = *stored;
        if let Some((key, query, change)) = finish {
            for panel in 0..PANELS {
                row[panel] = s.mul_add(s.splat(key[i]), change[panel], row[panel]);
                output[panel] = s.mul_add(s.splat(query[i]), row[panel], output[panel]);
            }
        }
        if let Some(key) = start {
            let decay = s.splat(decay(i));
            for panel in 0..PANELS {
                row[panel] = s.mul(row[panel], decay);
                recalled[panel] = s.mul_add(s.splat(key[i]), row[panel], recalled[panel]);
            }
        }
        *stored = row;
    }
    (output, recalled)
}
