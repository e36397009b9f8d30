//! Activations, in the form that a matrix's kernel reads.
//!
//! They are stored strip by strip, and within a strip row by row, so that a strip of weights meets
//! all its rows in one run of memory. No scale spans rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};
use half::bf16;
use plait_weights::{Format, Strip};

use super::{
    layout::{Arithmetic, Layout, SPAN, SPANS},
    paired,
};
use crate::simd::{Simd, math::ROUNDER};

/// A strip of one row, rounded to signed bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ByteStrip {
    pub quads: [i32; Strip::LEN / 4],
    /// One per span, or only the first for the whole strip.
    pub scales: [f32; SPANS],
    /// What the weights' zero or offsets add, from each group's sum of bytes. Without offsets, it
    /// is where the group's dot product starts. With them, it is the scaled sum as an `f32`, or
    /// under one scale the sums of groups 0 and 2, 1 and 3, 4 and 6... as the halves of a word.
    pub terms: [i32; 2 * SPANS],
    /// Where each span's dot product starts if it is [`paired`].
    pub paired_terms: [i32; SPANS],
}

/// A strip of one row, as it is.
pub type FloatStrip = [f32; Strip::LEN];
/// A strip of one row, as pairs of BF16.
pub type Bf16Strip = [i32; Strip::LEN / 2];

/// A form of activations. Matrices that read one value in the same form share a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Floats,
    Bf16,
    Bytes(Arithmetic),
}

impl Form {
    pub fn for_weights<S: Simd>(s: S, format: Format, exact: bool) -> Self {
        match format.scheme() {
            _ if exact => Self::Floats,
            Some(_) => Self::Bytes(Layout::of(format).arithmetic::<S>()),
            None if format == Format::BF16 && s.has_bf16() => Self::Bf16,
            None => Self::Floats,
        }
    }

    #[inline]
    pub fn strip_bytes(self) -> usize {
        match self {
            Self::Floats => size_of::<FloatStrip>(),
            Self::Bf16 => size_of::<Bf16Strip>(),
            Self::Bytes(_) => size_of::<ByteStrip>(),
        }
    }

    /// Writes up to a strip of `values` to `out`, padded with zeros.
    #[inline(always)]
    pub fn encode<S: Simd>(self, s: S, values: &[f32], out: &mut [u8]) {
        match self {
            Self::Floats => {
                let (used, rest) = bytemuck::cast_slice_mut(out).split_at_mut(values.len());
                used.copy_from_slice(values);
                rest.fill(0.0);
            }
            Self::Bf16 => {
                let (used, rest) = bytemuck::cast_slice_mut(out).split_at_mut(values.len());
                for (half, &value) in used.iter_mut().zip(values) {
                    *half = bf16::from_f32(value);
                }
                rest.fill(bf16::ZERO);
            }
            Self::Bytes(arithmetic) => {
                quantize(s, arithmetic, values, bytemuck::from_bytes_mut(out))
            }
        }
    }
}

/// The largest magnitude. Magnitudes order as their bits do, with NaN last, so none is lost.
#[inline(always)]
fn peak<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut peaks = s.splat_int(0);
    for values in values.chunks_exact(S::LANES) {
        peaks = s.max_int(peaks, s.and(cast(s.load(values)), s.splat_int(i32::MAX)));
    }
    f32::from_bits(s.reduce(peaks, i32::max) as u32)
}

/// Writes `values` times `factor` as bytes, and returns their sum.
#[inline(always)]
fn round<S: Simd, const N: usize>(s: S, values: &[f32; N], factor: f32, bytes: &mut [i8]) -> i32 {
    let mut sums = s.splat_int(0);
    for lane in (0..N).step_by(S::LANES) {
        let shifted = s.mul_add(s.load(&values[lane..]), s.splat(factor), s.splat(ROUNDER));
        let rounded = s.add_int(cast(shifted), s.splat_int(-(ROUNDER.to_bits() as i32)));
        s.store_i8(rounded, &mut bytes[lane..]);
        sums = s.add_int(sums, rounded);
    }
    s.reduce(sums, i32::wrapping_add)
}

#[inline(always)]
fn quantize<S: Simd>(s: S, arithmetic: Arithmetic, values: &[f32], out: &mut ByteStrip) {
    let spans = values.as_chunks::<SPAN>().0;
    let mut peaks = [0.0; SPANS];
    if arithmetic.strip_scale {
        peaks = [peak(s, values); SPANS];
    } else {
        for (largest, span) in peaks.iter_mut().zip(spans) {
            *largest = peak(s, span);
        }
    }
    let largest = f32::from(if arithmetic.pairable { paired::LARGEST_INPUT } else { 127 });
    // Below this, the factor would overflow; such values round to zero.
    let factors = peaks.map(|peak| if peak > 1e-30 { largest / peak } else { 0.0 });
    out.scales = peaks.map(|peak| peak / largest);
    let bytes: &mut [[i8; SPAN]; SPANS] = bytemuck::cast_mut(&mut out.quads);
    let mut sums = [0; 2 * SPANS];
    for (index, (bytes, span)) in bytes.iter_mut().zip(spans).enumerate() {
        if arithmetic.group == SPAN {
            sums[index] = round(s, span, factors[index], bytes);
        } else {
            for (half, values) in span.as_chunks::<{ SPAN / 2 }>().0.iter().enumerate() {
                sums[2 * index + half] =
                    round(s, values, factors[index], &mut bytes[half * SPAN / 2..]);
            }
        }
    }
    if arithmetic.pairable && s.has_spare_adders() {
        for span in 0..spans.len() {
            out.paired_terms[span] =
                paired::input_term(&bytes[span]) - sums[span] * i32::from(arithmetic.zero);
        }
    }
    match (arithmetic.has_offsets, arithmetic.strip_scale) {
        (false, _) => out.terms = sums.map(|sum| sum.wrapping_mul(-i32::from(arithmetic.zero))),
        (true, false) => {
            for span in 0..SPANS {
                out.terms[span] = (sums[span] as f32 * out.scales[span]).to_bits() as i32;
            }
        }
        (true, true) => {
            for pair in 0..SPANS {
                let group = pair / 2 * 4 + pair % 2;
                out.terms[pair] = (sums[group] & 0xffff) | (sums[group + 2] << 16);
            }
        }
    }
}

/// Which of the encoded rows a product reads.
#[derive(Clone, Copy)]
pub enum Picks<'a> {
    Stepped { first: usize, step: usize, count: usize },
    Listed(&'a [u32]),
}

impl Picks<'_> {
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Stepped { count, .. } => count,
            Self::Listed(rows) => rows.len(),
        }
    }

    #[inline(always)]
    pub fn part(self, picks: Range<usize>) -> Self {
        match self {
            Self::Stepped { first, step, .. } => {
                Self::Stepped { first: first + picks.start * step, step, count: picks.len() }
            }
            Self::Listed(rows) => Self::Listed(&rows[picks]),
        }
    }

    /// The strips of `T` picked rows, starting with pick number `from`.
    #[inline(always)]
    pub fn tile<X, const T: usize>(self, strips: &[X], from: usize) -> [&X; T] {
        let mut tile = [&strips[0]; T];
        for (i, strip) in tile.iter_mut().enumerate() {
            *strip = match self {
                Self::Stepped { first, step, .. } => &strips[first + (from + i) * step],
                Self::Listed(rows) => &strips[rows[from + i] as usize],
            };
        }
        tile
    }
}
