//! FP4 and FP8 matrices whose codes and scales are separate tensors, presented as blocks.

use std::ops::Range;

use super::{Matrix, Source, check_blocks, scale};
use crate::bytes::Bytes;
use crate::format::e8m0_to_f32;
use crate::tensor::Element;
use crate::{Format, Result, Tensor};

/// The side of the square of FP8 weights that share a scale.
const TILE: usize = 128;

impl Matrix {
    /// Presents FP4 E2M1 weights as [`Format::Mxfp4`], without loss or a copy.
    ///
    /// `codes` is `[rows, columns / 2]` bytes with the even column in the low nibble, and `scales`
    /// is `[rows, columns / 32]` E8M0 bytes.
    pub fn from_fp4(codes: &Tensor, scales: &Tensor) -> Result<Matrix> {
        let codes_per_element = match codes.element {
            Element::I8 | Element::U8 => 2,
            Element::E2m1 => 1,
            _ => return Err(codes.wrong_type("FP4 codes")),
        };
        let (rows, elements) = codes.rows_and_columns();
        let columns = codes_per_element * elements;
        check_blocks(codes.name(), Format::Mxfp4, columns)?;
        if !matches!(scales.element, Element::E8m0 | Element::U8) {
            return Err(scales.wrong_type("E8M0 scales"));
        }
        check_scales(codes, scales, rows, columns / 32)?;
        let fp4 = Fp4 { codes: codes.bytes.clone(), scales: scales.bytes.clone(), columns };
        Ok(Matrix::new(codes.name(), Format::Mxfp4, rows, columns, Source::Fp4(fp4)))
    }

    /// Presents FP8 E4M3 weights as [`Format::Fp8`], without loss or a copy.
    ///
    /// `scales` has one multiplier for each tile of 128 x 128, as a float or an E8M0 byte.
    pub fn from_fp8(codes: &Tensor, scales: &Tensor) -> Result<Matrix> {
        if codes.element != Element::E4m3 {
            return Err(codes.wrong_type("FP8 E4M3 codes"));
        }
        let (rows, columns) = codes.rows_and_columns();
        check_blocks(codes.name(), Format::Fp8, columns)?;
        check_scales(codes, scales, rows.div_ceil(TILE), columns.div_ceil(TILE))?;
        let scales = match scales.element {
            Element::E8m0 | Element::U8 => scales.bytes.iter().copied().map(e8m0_to_f32).collect(),
            _ => scales.to_f32()?,
        };
        let fp8 = Fp8 { codes: codes.bytes.clone(), scales, columns };
        Ok(Matrix::new(codes.name(), Format::Fp8, rows, columns, Source::Fp8(fp8)))
    }
}

fn check_scales(codes: &Tensor, scales: &Tensor, rows: usize, columns: usize) -> Result<()> {
    if scales.rows_and_columns() == (rows, columns) {
        return Ok(());
    }
    let (shape, name) = (scales.shape(), codes.name());
    Err(scales.error(format!("has shape {shape:?}, but {name} needs [{rows}, {columns}] scales")))
}

pub(super) struct Fp4 {
    pub codes: Bytes,
    scales: Bytes,
    columns: usize,
}

impl Fp4 {
    pub fn fill(&self, row: usize, column: usize, out: &mut [u8]) {
        let first = (row * self.columns + column) / 32;
        let sources = self.codes.as_chunks::<16>().0[first..].iter().zip(&self.scales[first..]);
        for (block, (pairs, &scale)) in out.as_chunks_mut::<17>().0.iter_mut().zip(sources) {
            block[0] = scale;
            // MXFP4 pairs column `i` with `i + 16` rather than with its neighbour.
            let mut swapped = [[0; 2]; 8];
            for i in 0..8 {
                let word = u16::from_le_bytes([pairs[i], pairs[8 + i]]);
                let difference = (word ^ word >> 4) & 0xf0;
                swapped[i] = (word ^ difference ^ difference << 4).to_le_bytes();
            }
            block[1..].copy_from_slice(swapped.as_flattened());
        }
    }

    pub fn release(&self, rows: Range<usize>) {
        self.codes.release(scale(&rows, self.columns / 2));
        self.scales.release(scale(&rows, self.columns / 32));
    }
}

pub(super) struct Fp8 {
    pub codes: Bytes,
    scales: Vec<f32>,
    columns: usize,
}

impl Fp8 {
    pub fn fill(&self, row: usize, column: usize, out: &mut [u8]) {
        let codes = self.codes[row * self.columns + column..].as_chunks::<32>().0;
        let scales = &self.scales[row / TILE * self.columns.div_ceil(TILE)..];
        for (index, block) in out.as_chunks_mut::<36>().0.iter_mut().enumerate() {
            block[..4].copy_from_slice(&scales[(column + 32 * index) / TILE].to_le_bytes());
            block[4..].copy_from_slice(&codes[index]);
        }
    }

    pub fn release(&self, rows: Range<usize>) {
        self.codes.release(scale(&rows, self.columns));
    }
}
