//! Float weights against float inputs. Each output is one chain of multiply-adds in column order,
//! so it is the same in any tile.

use std::{array::from_mut, slice::ChunksExact};

use bytemuck::cast;
use plait_weights::Format;

use super::{
    Ahead, Pair, block_rows, for_each_tile,
    input::{Bf16Strip, FloatStrip, Picks},
    layout::{PANELS, SPAN, SPANS, interleave, with_format},
    tile_of,
};
use crate::{buffer::nth, simd::Simd};

/// Adds `weights` times each row's `input` to that row's sums.
#[inline(always)]
pub fn add_column<S: Simd, const T: usize>(
    s: S,
    weights: Pair<S::F>,
    input: impl Fn(usize) -> f32,
    sums: &mut [Pair<S::F>; T],
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        let input = s.splat(input(row));
        for panel in 0..PANELS {
            sums[panel] = s.mul_add(weights[panel], input, sums[panel]);
        }
    }
}

/// One column of a span of a panel.
#[inline(always)]
fn panel_column<S: Simd>(s: S, format: Format, span: &[u8], column: usize, panel: usize) -> S::F {
    let word = |index| s.load_word(span, interleave(index, panel));
    match format {
        Format::F16 => s.load_f16(&span[interleave(column, panel) * 2 * S::LANES..]),
        Format::BF16 if column.is_multiple_of(2) => cast(s.shift_left(word(column / 2), 16)),
        Format::BF16 => cast(s.and(word(column / 2), s.splat_int(!0xffff))),
        Format::Fp8 => {
            // With its bits moved into place, an E4M3 number is an `f32` 2^120 times too small.
            let top = s.shift_left(word(1 + column / 4), 24 - column % 4 * 8);
            let magnitude = s.and(s.shift_right(top, 4), s.splat_int(0x07f0_0000));
            let tiny = cast(s.xor(magnitude, s.and(top, s.splat_int(i32::MIN))));
            s.mul(s.mul(tiny, s.splat(f32::from_bits(247 << 23))), cast(word(0)))
        }
        _ => cast(word(column)),
    }
}

#[inline(always)]
fn column<S: Simd>(s: S, format: Format, span: &[u8], column: usize) -> Pair<S::F> {
    [panel_column(s, format, span, column, 0), panel_column(s, format, span, column, 1)]
}

#[inline(always)]
fn spans<S: Simd>(format: Format, strip: &[u8]) -> ChunksExact<'_, u8> {
    strip.chunks_exact(block_rows::<S>() * format.bytes_for(SPAN))
}

/// Writes a packed strip as `f32`, a column at a time.
pub fn expand<S: Simd>(
    s: S,
    format: Format,
    bytes: &[u8],
    columns: &mut [Pair<S::F>],
    ahead: &mut Ahead,
) {
    with_format!(format, floats, |F| s.vectorize(
        #[inline(always)]
        || {
            let format = Format::ALL[F];
            for (span, out) in spans::<S>(format, bytes).zip(columns.as_chunks_mut::<SPAN>().0) {
                ahead.step();
                for (k, out) in out.iter_mut().enumerate() {
                    *out = column(s, format, span, k);
                }
            }
        }
    ))
}

/// Multiplies one row by a packed strip of each of `N` blocks, a few columns of each in turn.
pub fn multiply_one<S: Simd, const N: usize>(
    s: S,
    format: Format,
    (strips, spans): ([&[u8]; N], usize),
    input: &FloatStrip,
    sums: &mut [Pair<S::F>; N],
) {
    with_format!(format, floats, |F| s.vectorize(
        #[inline(always)]
        || {
            let (format, mut totals) = (Format::ALL[F], *sums);
            let mut aheads = strips.map(|strip| Ahead::along(strip, spans * SPAN / 4));
            for (span, input) in input.as_chunks::<SPAN>().0[..spans].iter().enumerate() {
                for quad in 0..SPAN / 4 {
                    for i in 0..N {
                        if N > 1 {
                            aheads[i].step();
                        }
                        let bytes =
                            &strips[i][nth(span, block_rows::<S>() * format.bytes_for(SPAN))];
                        for k in [0, 1, 2, 3].map(|k| 4 * quad + k) {
                            add_column(
                                s,
                                column(s, format, bytes, k),
                                |_| input[k],
                                from_mut(&mut totals[i]),
                            );
                        }
                    }
                }
            }
            *sums = totals;
        }
    ))
}

/// Multiplies up to a strip of expanded columns by any number of rows.
pub fn multiply_many<S: Simd>(
    s: S,
    columns: &[Pair<S::F>],
    (inputs, picks): (&[FloatStrip], Picks),
    sums: &mut [Pair<S::F>],
    ahead: &mut Ahead,
) {
    s.vectorize(
        #[inline(always)]
        || {
            for_each_tile!(S::TILE_ROWS, picks.len(), |first, T| {
                let (inputs, sums) =
                    (picks.tile::<_, T>(inputs, first), tile_of::<_, T>(sums, first));
                let mut totals = *sums;
                for (span, columns) in columns.as_chunks::<SPAN>().0.iter().enumerate().take(SPANS)
                {
                    ahead.step();
                    for (k, &weights) in columns.iter().enumerate() {
                        add_column(s, weights, |row| inputs[row][span * SPAN + k], &mut totals);
                    }
                }
                *sums = totals;
            })
        },
    )
}

/// Multiplies a packed strip of BF16 by rows that were rounded to BF16, two columns at a time.
pub fn multiply_bf16<S: Simd>(
    s: S,
    bytes: &[u8],
    (inputs, picks): (&[Bf16Strip], Picks),
    sums: &mut [Pair<S::F>],
    ahead: &mut Ahead,
) {
    s.vectorize(
        #[inline(always)]
        || {
            assert!(s.has_bf16());
            for_each_tile!(S::TILE_ROWS, picks.len(), |first, T| {
                let (inputs, sums) =
                    (picks.tile::<_, T>(inputs, first), tile_of::<_, T>(sums, first));
                let mut totals = *sums;
                for (span, bytes) in spans::<S>(Format::BF16, bytes).enumerate().take(SPANS) {
                    ahead.step();
                    for pair in 0..SPAN / 2 {
                        let weights =
                            [0, 1].map(|panel| s.load_word(bytes, interleave(pair, panel)));
                        for (totals, input) in totals.iter_mut().zip(inputs) {
                            let input = s.splat_int(input[span * SPAN / 2 + pair]);
                            for panel in 0..PANELS {
                                totals[panel] = s.dot_bf16(totals[panel], weights[panel], input);
                            }
                        }
                    }
                }
                *sums = totals;
            })
        },
    )
}
