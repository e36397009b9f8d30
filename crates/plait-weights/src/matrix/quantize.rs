//! Rounding to Q8_0 and Q4_0 as rows are read.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Matrix, Source, check_blocks};
use crate::{Error, Format, Result, Strip};

impl Matrix {
    /// The same weights rounded to Q8_0 or Q4_0. Nothing is computed until rows are read.
    pub fn quantized(&self, format: Format) -> Result<Matrix> {
        if format == self.format {
            return Ok(self.clone());
        }
        if !matches!(format, Format::Q8_0 | Format::Q4_0) {
            let problem = format!("weights can be rounded to Q8_0 or Q4_0 at load, not {format}");
            return Err(Error::tensor(&self.name, problem));
        }
        check_blocks(&self.name, format, self.columns)?;
        let source = Source::Quantized(self.clone());
        Ok(Matrix::new(&self.name, format, self.rows(), self.columns, source))
    }
}

pub(super) fn fill(original: &Matrix, format: Format, row: usize, column: usize, out: &mut [u8]) {
    let mut values = [0.0; Strip::LEN];
    let values = &mut values[..out.len() / format.block_bytes() * 32];
    original.decode_from(row, column, values);
    let blocks = values.as_chunks().0;
    // The extreme value takes the extreme level. Finding all scales first lets that work overlap.
    let mut scales = [0.0; 8];
    for (scale, values) in scales.iter_mut().zip(blocks) {
        let extreme = extreme(values);
        *scale = if format == Format::Q8_0 { extreme.abs() / 127.0 } else { extreme / -8.0 };
    }
    let mut stored = [f16::ZERO; 8];
    stored.convert_from_f32_slice(&scales);
    stored.convert_to_f32_slice(&mut scales);
    let inverses = scales.map(|scale| if scale == 0.0 { 0.0 } else { 1.0 / scale });
    for (index, block) in out.chunks_mut(format.block_bytes()).enumerate() {
        let (values, inverse) = (&blocks[index], inverses[index]);
        match format {
            Format::Q8_0 => q8_0(values, inverse, &mut block[2..]),
            _ => scales[index] = q4_0(values, inverse, &mut block[2..]),
        }
    }
    stored.convert_from_f32_slice(&scales);
    for (block, scale) in out.chunks_mut(format.block_bytes()).zip(stored) {
        block[..2].copy_from_slice(&scale.to_le_bytes());
    }
}

fn q8_0(values: &[f32; 32], inverse: f32, codes: &mut [u8]) {
    for (code, value) in codes[..32].iter_mut().zip(values) {
        *code = low_byte(clamp(value * inverse, -127.0, 127.0));
    }
}

/// Writes the codes, and returns the scale that fits them best by least squares.
fn q4_0(values: &[f32; 32], inverse: f32, codes: &mut [u8]) -> f32 {
    let mut levels = *values;
    for level in &mut levels {
        *level = (clamp(*level * inverse, -8.0, 7.0) + ROUNDER) - ROUNDER;
    }
    for (i, code) in codes[..16].iter_mut().enumerate() {
        *code = low_byte(levels[i] + 8.0 + 16.0 * (levels[16 + i] + 8.0));
    }
    dot(values, &levels) / dot(&levels, &levels).max(1.0)
}

/// Adding this leaves a small float's nearest integer in the low bits, on any instruction set.
const ROUNDER: f32 = (3 << 22) as f32;

fn low_byte(level: f32) -> u8 {
    (level + ROUNDER).to_bits() as u8
}

fn clamp(value: f32, lowest: f32, highest: f32) -> f32 {
    lower(higher(value, lowest), highest)
}

/// Unlike `f32::max`, one instruction everywhere.
fn higher(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn lower(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// The value furthest from zero.
fn extreme(values: &[f32; 32]) -> f32 {
    let (highest, lowest) = (reduce(*values, higher), reduce(*values, lower));
    if highest > -lowest { highest } else { lowest }
}

fn dot(a: &[f32; 32], b: &[f32; 32]) -> f32 {
    reduce(std::array::from_fn(|i| a[i] * b[i]), |a, b| a + b)
}

/// Combines four lanes at a time, an order that vectorises.
#[inline(always)]
fn reduce(values: [f32; 32], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let quads = values.as_chunks::<4>().0;
    let mut lanes = quads[0];
    for quad in &quads[1..] {
        for i in 0..4 {
            lanes[i] = combine(lanes[i], quad[i]);
        }
    }
    combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]))
}
