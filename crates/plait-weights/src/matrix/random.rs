//! Random weights drawn directly in stored form, for timing and testing without a model.

use half::{bf16, f16};

use super::{Matrix, Source, check_blocks};
use crate::{Format, Strip};

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

impl Matrix {
    /// Finite weights with zero mean and a deviation near `1 / sqrt(columns)`. A row is a function
    /// of `seed` and its index, and is drawn each time it is read.
    ///
    /// # Panics
    /// If `columns` is not a whole number of blocks.
    pub fn random(name: &str, format: Format, rows: usize, columns: usize, seed: u64) -> Matrix {
        if let Err(error) = check_blocks(name, format, columns) {
            panic!("{error}");
        }
        let scale = 1.0 / ((columns as f32).sqrt() * unit_deviation(format));
        Matrix::new(name, format, rows, columns, Source::Random(Random::new(format, seed, scale)))
    }
}

/// Random bits, with the fields that set the size of the weights overwritten.
#[derive(Debug)]
pub(super) struct Random {
    format: Format,
    key: u64,
    /// The scale as the format stores it, followed by the offset if there is one.
    scale: u32,
}

impl Random {
    fn new(format: Format, seed: u64, scale: f32) -> Random {
        let half = |value: f32| u32::from(f16::from_f32(value).to_bits());
        let scale = match (format, format.scheme()) {
            (Format::F32 | Format::Fp8, _) => scale.to_bits(),
            (Format::BF16, _) => u32::from(bf16::from_f32(scale).to_bits()),
            (Format::Mxfp4, _) => (scale.log2().round() + 127.0) as u32,
            (_, Some(scheme)) if scheme.has_offsets => {
                // This centres the levels. Super-blocks store their offset negated.
                let middle = scale * ((1 << scheme.bits) - 1) as f32 / 2.0;
                half(scale) | half(if scheme.block == 32 { -middle } else { middle }) << 16
            }
            _ => half(scale),
        };
        Random { format, key: mix(seed ^ STEP), scale }
    }

    pub fn fill(&self, row: usize, column: usize, out: &mut [u8]) {
        let key = mix(mix(self.key.wrapping_add(row as u64)).wrapping_add(column as u64));
        // A float is its scale with a random sign, raised by up to four octaves.
        let scale = u64::from(self.scale);
        let (mask, base) = match self.format {
            Format::F32 => (0x81ff_ffff_81ff_ffff, scale * 0x1_0000_0001),
            Format::F16 => (0x8fff_8fff_8fff_8fff, scale * 0x1_0001_0001_0001),
            Format::BF16 => (0x81ff_81ff_81ff_81ff, scale * 0x1_0001_0001_0001),
            // Without the top bit of the exponent there is no NaN.
            Format::Fp8 => (0xbfbf_bfbf_bfbf_bfbf, 0),
            _ => (u64::MAX, 0),
        };
        let mut state = key;
        let mut draw = || {
            state = state.wrapping_add(STEP);
            (mix(state) & mask).wrapping_add(base).to_le_bytes()
        };
        let (words, tail) = out.as_chunks_mut();
        words.fill_with(&mut draw);
        tail.copy_from_slice(&draw()[..tail.len()]);
        if self.format.block_len() > 1 {
            for (index, block) in out.chunks_exact_mut(self.format.block_bytes()).enumerate() {
                self.set_scale(block, (key >> index) as u32 & 1);
            }
        }
    }

    /// Flipping whole blocks makes the mean zero even where the levels are lopsided.
    fn set_scale(&self, block: &mut [u8], flip: u32) {
        let halves = (self.scale ^ (flip * 0x8000_8000)).to_le_bytes();
        let len = block.len();
        match self.format {
            Format::Mxfp4 => block[0] = self.scale as u8,
            Format::Fp8 => block[..4].copy_from_slice(&self.scale.to_le_bytes()),
            Format::Q4_1 | Format::Q5_1 | Format::Q4K | Format::Q5K => {
                block[..4].copy_from_slice(&halves);
            }
            Format::Q2K => block[len - 4..].copy_from_slice(&halves),
            Format::Q3K | Format::Q6K => block[len - 2..].copy_from_slice(&halves[..2]),
            Format::Iq1M => {
                for quarter in 0..4 {
                    let byte = &mut block[49 + 2 * quarter];
                    *byte = *byte & 15 | (halves[quarter / 2] >> (4 * (quarter % 2))) << 4;
                }
            }
            _ => block[..2].copy_from_slice(&halves[..2]),
        }
    }
}

/// The deviation of weights drawn with a scale of 1, from a fixed sample.
fn unit_deviation(format: Format) -> f32 {
    let source = Source::Random(Random::new(format, 0, 1.0));
    let sample = Matrix::new("sample", format, 16, Strip::LEN, source).to_f32();
    (sample.iter().map(|weight| weight * weight).sum::<f32>() / sample.len() as f32).sqrt()
}

/// The SplitMix64 finaliser.
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
