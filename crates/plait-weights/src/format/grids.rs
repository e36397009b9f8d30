//! The points that grid formats pick from, expanded at compile time to 4-bit codes.
//!
//! A file under `grids/` holds one little-endian `u16` per point: a digit per weight, lowest first.

use super::Strip;

/// How a grid format's [`Points`] become 4-bit codes. Bit 3 of a code is its sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Each point's codes: the first four in the low nibbles of its bytes, any others in the high.
    pub points: &'static [u32],
    /// Weights in a point: 8 or 4.
    pub width: usize,
    /// Whether each weight has a sign bit of its own.
    pub signed: bool,
    /// The level of each code.
    pub levels: [i8; 16],
    /// What the stored `f16` is divided by, to make the scale of these levels.
    pub divisor: u8,
}

/// A block of a grid format, before its points are looked up. It stands in a [`Strip`]'s codes.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Points {
    /// The low byte of each point's index.
    pub low: [u8; 64],
    /// The bits above it.
    pub high: [u8; 64],
    /// A bit per weight, if the grid is signed.
    pub signs: [u8; 32],
    unused: [u8; 96],
}

impl Grid {
    /// The width of [`Points::high`].
    #[inline(always)]
    pub const fn high_bits(&self) -> usize {
        self.points.len().ilog2() as usize - 8
    }

    /// Replaces the [`Points`] in a strip with their codes, and divides its scale.
    pub fn look_up(&self, strip: &mut Strip) {
        strip.scales[0] /= f32::from(self.divisor);
        let Points { low, high, signs, .. } = bytemuck::cast(strip.codes);
        for (point, codes) in strip.codes.chunks_exact_mut(self.width).enumerate() {
            let index = usize::from(u16::from_le_bytes([low[point], high[point]]));
            let word = self.points[index % self.points.len()];
            for (i, code) in codes.iter_mut().enumerate() {
                let weight = point * self.width + i;
                let sign = if self.signed { (signs[weight / 8] >> (weight % 8)) & 1 } else { 0 };
                *code = (word >> nibble(i)) as u8 & 15 | sign << 3;
            }
        }
    }
}

/// Where a point keeps the code of its weight number `i`.
const fn nibble(i: usize) -> usize {
    i % 4 * 8 + i / 4 * 4
}

/// The levels are `8 * value ± 1`. The top bit of an index picks the minus, for the whole point.
pub const IQ1: Grid = {
    const POINTS: [u32; 4096] = {
        let plus: [u32; 2048] = expand(include_bytes!("grids/iq1.bin"), 8);
        let (mut all, mut i) = ([0; _], 0);
        while i < plus.len() {
            (all[i], all[plus.len() + i]) = (plus[i], plus[i] | 0x8888_8888);
            i += 1;
        }
        all
    };
    let levels = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
    Grid { points: &POINTS, width: 8, signed: false, levels, divisor: 8 }
};

/// A grid whose digits stand for `magnitudes`.
macro_rules! signed_grid {
    ($file:literal, $count:literal of $width:literal, $magnitudes:expr, $divisor:literal) => {
        Grid {
            points: &expand::<$count>(include_bytes!($file), $width),
            width: $width,
            signed: true,
            levels: with_negatives(&$magnitudes),
            divisor: $divisor,
        }
    };
}

pub const IQ2_XXS: Grid = signed_grid!("grids/iq2_xxs.bin", 256 of 8, [8, 25, 43], 8);
pub const IQ2_XS: Grid = signed_grid!("grids/iq2_xs.bin", 512 of 8, [8, 25, 43], 8);
pub const IQ2_S: Grid = signed_grid!("grids/iq2_s.bin", 1024 of 8, [8, 25, 43], 8);
pub const IQ3_XXS: Grid =
    signed_grid!("grids/iq3_xxs.bin", 256 of 4, [4, 12, 20, 28, 36, 44, 52, 62], 4);
pub const IQ3_S: Grid = signed_grid!("grids/iq3_s.bin", 512 of 4, [1, 3, 5, 7, 9, 11, 13, 15], 1);

const fn with_negatives(magnitudes: &[i8]) -> [i8; 16] {
    let (mut levels, mut i) = ([0; 16], 0);
    while i < magnitudes.len() {
        (levels[i], levels[8 + i]) = (magnitudes[i], -magnitudes[i]);
        i += 1;
    }
    levels
}

const fn expand<const N: usize>(digits: &[u8], width: usize) -> [u32; N] {
    assert!(digits.len() == 2 * N);
    let (mut points, bits, mut i) = ([0; N], 16 / width, 0);
    while i < N * width {
        let (point, weight) = (i / width, i % width);
        let word = u16::from_le_bytes([digits[2 * point], digits[2 * point + 1]]) as u32;
        points[point] |= ((word >> (bits * weight)) % (1 << bits)) << nibble(weight);
        i += 1;
    }
    points
}
