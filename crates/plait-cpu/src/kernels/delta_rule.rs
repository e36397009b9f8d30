//! The gated delta rule, in its recurrent form for prefill and decode alike.
//!
//! The state's columns do not interact, so a task takes a block of them, two vectors wide, through
//! a whole span while it stays in the first-level cache. One pass over the block finishes a token
//! and starts the next.

use plait_plan::DeltaRule;

use crate::{
    buffer::nth,
    frame::Frame,
    matmul::{PANELS, Pair, block_rows},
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
                        bytemuck::cast_slice_mut(&mut change)[..value.len()].copy_from_slice(value);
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
                        out.copy_from_slice(&bytemuck::cast_slice(output)[..out.len()]);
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
    let [mut output, mut recalled] = [[s.splat(0.0); PANELS]; 2];
    let len = state.len();
    let cut = |token: Token<'_>| assert!(token.query.len() == len && token.key.len() == len);
    finish.inspect(|&(token, _)| cut(token));
    start.inspect(|&token| cut(token));
    for (i, stored) in state.iter_mut().enumerate() {
        let mut row = *stored;
        if let Some((token, change)) = finish {
            for panel in 0..PANELS {
                row[panel] = s.mul_add(s.splat(token.key[i]), change[panel], row[panel]);
                output[panel] = s.mul_add(s.splat(token.query[i]), row[panel], output[panel]);
            }
        } else {
            // A span's first pass finds the state in main memory.
            prefetch(
                std::slice::from_ref(stored),
                4096,
                size_of::<Pair<S::F>>().div_ceil(CACHE_LINE),
            );
        }
        if let Some(token) = start {
            let decay = s.splat(token.decay[i.min(token.decay.len() - 1)]);
            for panel in 0..PANELS {
                row[panel] = s.mul(row[panel], decay);
                recalled[panel] = s.mul_add(s.splat(token.key[i]), row[panel], recalled[panel]);
            }
        }
        *stored = row;
    }
    (output, recalled)
}
