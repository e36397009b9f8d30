//! Activations, in the form that a matrix's kernel reads.
//!
//! They are stored strip by strip, and within a strip row by row, so that a strip of weights meets
//! all its rows in one run of memory. No scale spans rows.

use bytemuck::{Pod, Zeroable};
use half::bf16;
use plait_weights::{Format, Strip};

use super::layout::{Arithmetic, Layout, SPAN, SPANS};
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

    pub fn strip_bytes(self) -> usize {
        match self {
            Self::Floats => size_of::<FloatStrip>(),
            Self::Bf16 => size_of::<Bf16Strip>(),
            Self::Bytes(_) => size_of::<ByteStrip>(),
        }
    }

    /// Writes up to a strip of `values` to `out`, padded with zeros.
    #[inline(always)]
    pub fn encode(self, values: &[f32], out: &mut [u8]) {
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
            Self::Bytes(arithmetic) => quantize(arithmetic, values, bytemuck::from_bytes_mut(out)),
        }
    }
}

/// The largest magnitude. Magnitudes order as their bits do, with NaN last, so none is lost.
#[inline(always)]
fn peak(values: &[f32]) -> f32 {
    let mut peak = 0;
    for value in values {
        peak = value.abs().to_bits().max(peak);
    }
    f32::from_bits(peak)
}

#[inline(always)]
fn quantize(arithmetic: Arithmetic, values: &[f32], out: &mut ByteStrip) {
    let spans = values.as_chunks::<SPAN>().0;
    let mut peaks = [0.0; SPANS];
    if arithmetic.strip_scale {
        peaks = [peak(values); SPANS];
    } else {
        for (largest, span) in peaks.iter_mut().zip(spans) {
            *largest = peak(span);
        }
    }
    // Below this, the inverse would overflow; such values round to zero.
    let inverses = peaks.map(|peak| if peak > 1e-30 { 127.0 / peak } else { 0.0 });
    out.scales = peaks.map(|peak| peak / 127.0);
    let bytes: &mut [[i8; SPAN]; SPANS] = bytemuck::cast_mut(&mut out.quads);
    for ((bytes, span), inverse) in bytes.iter_mut().zip(spans).zip(inverses) {
        for i in 0..SPAN {
            bytes[i] = (span[i] * inverse + ROUNDER).to_bits() as i8;
        }
    }

    let mut sums = [0; 2 * SPANS];
    for (sum, half) in sums.iter_mut().zip(bytes.as_flattened().as_chunks::<16>().0) {
        // Unsigned bytes have an instruction for their sum.
        *sum = half.iter().map(|&byte| i32::from(byte as u8 ^ 128)).sum::<i32>() - 16 * 128;
    }
    if arithmetic.group == SPAN {
        for span in 0..SPANS {
            sums[span] = sums[2 * span] + sums[2 * span + 1];
        }
    }
    match (arithmetic.has_offsets, arithmetic.strip_scale) {
        (false, _) => out.terms = sums.map(|sum| -sum * i32::from(arithmetic.zero)),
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
