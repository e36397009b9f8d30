//! Integer weights against inputs rounded to bytes.
//!
//! Each group's products are summed exactly, and groups are added in column order by the one
//! function [`add_span`]. A row's result is therefore the same in any tile.

use std::array::{from_fn, from_mut};

use bytemuck::cast;
use plait_weights::{Format, Strip};

use super::{
    Ahead, FEW_TILE_ROWS, Pair, STREAMS,
    codes::{Codes, Packed, Scales, Unpacked, is_paired},
    for_each_tile,
    input::{ByteStrip, Picks},
    layout::{PANELS, QUADS_PER_SPAN, SPAN, SPANS, with_format},
    paired, tile_of,
};
use crate::simd::Simd;

/// The constants that shape the loops.
trait Shape {
    const STRIP_SCALE: bool;
    const GROUP: usize;
    const OFFSETS: bool;
    const BITS: usize;
}

impl<const F: usize> Shape for Packed<'_, F> {
    const STRIP_SCALE: bool = Self::LAYOUT.has_strip_scale();
    const GROUP: usize = Self::LAYOUT.scheme.group;
    const OFFSETS: bool = Self::LAYOUT.scheme.has_offsets;
    const BITS: usize = Self::LAYOUT.level_bits;
}

/// The dot products of one group, the quads from `first` on, for each row of a tile.
#[inline(always)]
fn group_dots<'a, S: Simd, K: Shape, C: Codes<S> + 'a, const T: usize>(
    s: S,
    codes: C::Span<'a>,
    first: usize,
    inputs: &[&[i32; QUADS_PER_SPAN]; T],
    dots: &mut [Pair<S::I>; T],
) {
    let short = S::SHORT_SUMS && K::BITS <= 6;
    // A half gains two products a quad, and holds 2^15.
    let run = if short { (K::GROUP / 4).min(128 >> K::BITS) } else { K::GROUP / 4 };
    for start in 0..K::GROUP / 4 / run {
        let mut halves = [[s.splat_int(0); PANELS]; T];
        for quad in 0..run {
            let quad = first + start * run + quad;
            let codes = C::quad(s, codes, quad);
            for row in 0..T {
                let input = s.splat_int(inputs[row][quad]);
                for panel in 0..PANELS {
                    if short {
                        halves[row][panel] = s.dot_short(halves[row][panel], codes[panel], input);
                    } else {
                        dots[row][panel] = s.dot(dots[row][panel], codes[panel], input);
                    }
                }
            }
        }
        if short {
            for (dot, &half) in dots.as_flattened_mut().iter_mut().zip(halves.as_flattened()) {
                *dot = s.dot_halves(*dot, half, s.splat_int(0x0001_0001));
            }
        }
    }
}

/// The sums of a tile of `T` rows.
type Sums<S, const T: usize> = [Pair<<S as Simd>::F>; T];

/// What a strip's totals start from.
#[inline(always)]
fn begin<S: Simd, K: Shape, const T: usize>(
    s: S,
    scales: &Scales<S>,
    inputs: [&ByteStrip; T],
    sums: &Sums<S, T>,
) -> Sums<S, T> {
    let mut totals = if K::STRIP_SCALE { [[s.splat(0.0); PANELS]; T] } else { *sums };
    if K::STRIP_SCALE && K::OFFSETS {
        for row in 0..T {
            for panel in 0..PANELS {
                let mut dot = s.splat_int(0);
                for pair in 0..Strip::LEN / K::GROUP / 2 {
                    let terms = s.splat_int(inputs[row].terms[pair]);
                    dot = s.dot_halves(dot, scales.offset_multipliers[pair][panel], terms);
                }
                totals[row][panel] = s.mul(s.to_float(dot), scales.offsets[0][panel]);
            }
        }
    }
    totals
}

#[inline(always)]
fn add_span<S: Simd, K: Shape, C: Codes<S>, const T: usize>(
    s: S,
    (codes, paired, scales): (&C, Option<&Unpacked<S>>, &Scales<S>),
    span: usize,
    inputs: [&ByteStrip; T],
    totals: &mut Sums<S, T>,
) {
    let codes = codes.span(s, span);
    let mut quads = [&[0; QUADS_PER_SPAN]; T];
    for row in 0..T {
        quads[row] = &inputs[row].quads.as_chunks().0[span];
    }
    for part in 0..SPAN / K::GROUP {
        let group = span * (SPAN / K::GROUP) + part;
        let mut dots = [[s.splat_int(0); PANELS]; T];
        if let Some(weights) = paired {
            for row in 0..T {
                for panel in 0..PANELS {
                    let term = s.splat_int(inputs[row].paired_terms[span]);
                    dots[row][panel] = s.add_int(term, weights.paired_terms[span][panel]);
                }
            }
            paired::add_products(s, &weights.codes[span], &quads, &mut dots);
        } else {
            if !(K::OFFSETS || (S::SIGNED_CODES && K::BITS == 8)) {
                for row in 0..T {
                    dots[row] = [s.splat_int(inputs[row].terms[group]); PANELS];
                }
            }
            group_dots::<S, K, C, T>(s, codes, part * K::GROUP / 4, &quads, &mut dots);
        }
        for row in 0..T {
            for panel in 0..PANELS {
                let (mut scale, total) = (scales.groups[group][panel], &mut totals[row][panel]);
                if !K::STRIP_SCALE {
                    scale = s.mul(scale, s.splat(inputs[row].scales[span]));
                }
                *total = s.mul_add(s.to_float(dots[row][panel]), scale, *total);
                if K::OFFSETS && !K::STRIP_SCALE {
                    let sum = cast(s.splat_int(inputs[row].terms[span]));
                    *total = s.mul_add(scales.offsets[span][panel], sum, *total);
                }
            }
        }
    }
}

#[inline(always)]
fn end<S: Simd, K: Shape, const T: usize>(
    s: S,
    mut totals: Sums<S, T>,
    inputs: [&ByteStrip; T],
    sums: &mut Sums<S, T>,
) {
    if K::STRIP_SCALE {
        for row in 0..T {
            for panel in 0..PANELS {
                let scale = s.splat(inputs[row].scales[0]);
                totals[row][panel] = s.mul_add(totals[row][panel], scale, sums[row][panel]);
            }
        }
    }
    *sums = totals;
}

/// Adds one strip's products to the sums of a tile of `T` rows.
#[inline(always)]
fn accumulate<S: Simd, K: Shape, C: Codes<S>, const T: usize>(
    s: S,
    (codes, paired): (&C, Option<&Unpacked<S>>),
    scales: &Scales<S>,
    spans: usize,
    inputs: [&ByteStrip; T],
    sums: &mut Sums<S, T>,
    ahead: &mut Ahead,
) {
    let mut totals = begin::<S, K, T>(s, scales, inputs, sums);
    for span in 0..spans.min(SPANS) {
        ahead.step();
        add_span::<S, K, C, T>(s, (codes, paired, scales), span, inputs, &mut totals);
    }
    end::<S, K, T>(s, totals, inputs, sums);
}

/// Multiplies one row by a strip of each of several blocks, a span of each in turn.
pub fn multiply_streams<S: Simd>(
    s: S,
    format: Format,
    (strips, spans): ([&[u8]; STREAMS], usize),
    input: &ByteStrip,
    scales: &mut [Scales<S>; STREAMS],
    sums: &mut [Pair<S::F>; STREAMS],
) {
    with_format!(format, integers, |F| s.vectorize(
        #[inline(always)]
        || {
            let packed: [_; STREAMS] = from_fn(|i| Packed::<F>::new::<S>(strips[i], spans));
            let mut aheads = strips.map(|strip| Ahead::along(strip, spans));
            let mut totals = [[sums[0]]; STREAMS];
            for i in 0..STREAMS {
                packed[i].read_scales(s, &mut scales[i]);
                totals[i] = begin::<S, Packed<F>, 1>(s, &scales[i], [input], &[sums[i]]);
            }
            for span in 0..spans.min(SPANS) {
                for i in 0..STREAMS {
                    aheads[i].step();
                    add_span::<S, Packed<F>, _, 1>(
                        s,
                        (&packed[i], None, &scales[i]),
                        span,
                        [input],
                        &mut totals[i],
                    );
                }
            }
            for i in 0..STREAMS {
                end::<S, Packed<F>, 1>(s, totals[i], [input], from_mut(&mut sums[i]));
            }
        }
    ))
}

/// Multiplies a packed strip by a few rows, unpacking codes as they are needed.
pub fn multiply_few<S: Simd>(
    s: S,
    format: Format,
    (bytes, spans): (&[u8], usize),
    (inputs, picks): (&[ByteStrip], Picks),
    scratch: &mut Unpacked<S>,
    sums: &mut [Pair<S::F>],
    ahead: &mut Ahead,
) {
    with_format!(format, integers, |F| s.vectorize(
        #[inline(always)]
        || {
            let packed = Packed::<F>::new::<S>(bytes, spans);
            packed.read_scales(s, &mut scratch.scales);
            for_each_tile!(
                if S::TILE_ROWS < FEW_TILE_ROWS { S::TILE_ROWS } else { FEW_TILE_ROWS },
                picks.len(),
                |first, T| {
                    let (inputs, sums) = (picks.tile::<_, T>(inputs, first), tile_of(sums, first));
                    accumulate::<S, Packed<F>, _, T>(
                        s,
                        (&packed, None),
                        &scratch.scales,
                        spans,
                        inputs,
                        sums,
                        ahead,
                    );
                }
            )
        }
    ))
}

/// Multiplies an unpacked strip by any number of rows.
pub fn multiply_many<S: Simd>(
    s: S,
    format: Format,
    (weights, spans): (&Unpacked<S>, usize),
    (inputs, picks): (&[ByteStrip], Picks),
    sums: &mut [Pair<S::F>],
    ahead: &mut Ahead,
) {
    if is_paired(s, format) {
        return with_format!(format, [Q4_0 Q4_1 Q4K], |F| s.vectorize(
            #[inline(always)]
            || for_each_tile!(S::TILE_ROWS, picks.len(), |first, T| {
                let (inputs, sums) = (picks.tile::<_, T>(inputs, first), tile_of(sums, first));
                accumulate::<S, Packed<F>, _, T>(s, (weights, Some(weights)), &weights.scales, spans, inputs, sums, ahead);
            })
        ));
    }
    // Unpacked, formats differ only in their shape, so several share a kernel.
    let like = match format {
        Format::Iq4Nl => Format::Q8_0,
        Format::Mxfp4 => Format::Q5_0,
        Format::Iq1S | Format::Iq2Xxs | Format::Iq3Xxs | Format::Iq3S => Format::Iq4Xs,
        Format::Iq1M | Format::Iq2S => Format::Iq2Xs,
        other => other,
    };
    with_format!(like, [Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K Iq2Xs Iq4Xs], |F| s.vectorize(
        #[inline(always)]
        || for_each_tile!(S::TILE_ROWS, picks.len(), |first, T| {
            let (inputs, sums) = (picks.tile::<_, T>(inputs, first), tile_of::<_, T>(sums, first));
            accumulate::<S, Packed<F>, _, T>(s, (weights, None), &weights.scales, spans, inputs, sums, ahead);
        })
    ))
}
