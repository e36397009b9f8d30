//! Rounding to Q8_0 and Q4_0 as rows are read.

use half::f16;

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
    for (values, block) in values.as_chunks().0.iter().zip(out.chunks_mut(format.block_bytes())) {
        let (scale_bytes, codes) = block.split_at_mut(2);
        let scale = if format == Format::Q8_0 { q8_0(values, codes) } else { q4_0(values, codes) };
        scale_bytes.copy_from_slice(&scale.to_le_bytes());
    }
}

fn q8_0(values: &[f32; 32], codes: &mut [u8]) -> f16 {
    let scale = f16::from_f32(extreme(values).abs() / 127.0);
    for (code, level) in codes.iter_mut().zip(levels(values, scale, -127.0, 127.0)) {
        *code = low_byte(level);
    }
    scale
}

/// The extreme value takes level -8, and the scale is then fitted to the levels by least squares.
fn q4_0(values: &[f32; 32], codes: &mut [u8]) -> f16 {
    let levels = levels(values, f16::from_f32(extreme(values) / -8.0), -8.0, 7.0);
    for (i, code) in codes[..16].iter_mut().enumerate() {
        *code = low_byte(levels[i] + 8.0 + 16.0 * (levels[16 + i] + 8.0));
    }
    f16::from_f32(dot(values, &levels) / dot(&levels, &levels).max(1.0))
}

/// Adding this leaves a small float's nearest integer in the low bits, on any instruction set.
const ROUNDER: f32 = (3 << 22) as f32;

fn low_byte(level: f32) -> u8 {
    (level + ROUNDER).to_bits() as u8
}

/// The nearest levels under the scale as it will be stored.
fn levels(values: &[f32; 32], scale: f16, lowest: f32, highest: f32) -> [f32; 32] {
    let scale = scale.to_f32();
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    values.map(|value| ((value * inverse).clamp(lowest, highest) + ROUNDER) - ROUNDER)
}

/// The value furthest from zero.
fn extreme(values: &[f32; 32]) -> f32 {
    let highest = reduce(*values, |a, b| if a > b { a } else { b });
    let lowest = reduce(*values, |a, b| if a < b { a } else { b });
    if highest > -lowest { highest } else { lowest }
}

fn dot(a: &[f32; 32], b: &[f32; 32]) -> f32 {
    reduce(std::array::from_fn(|i| a[i] * b[i]), |a, b| a + b)
}

/// Folds in halves, an order that vectorises.
#[inline(always)]
fn reduce(mut values: [f32; 32], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            values[i] = combine(values[i], values[half + i]);
        }
    }
    values[0]
}
