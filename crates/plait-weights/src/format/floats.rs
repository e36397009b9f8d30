//! Small floats widened to `f32`, without branches or feature detection so that loops vectorise.

use std::hint::select_unpredictable as select;

use super::Format;
use super::words::at;

#[inline(always)]
pub(super) fn f16_to_f32(bits: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    let magnitude = u32::from(bits & 0x7fff);
    let normal = (magnitude << 13) + select(magnitude >= 0x7c00, 2 * REBIAS, REBIAS);
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    f32::from_bits(select(magnitude < 0x400, subnormal, normal) | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
fn e4m3_to_f32(bits: u8) -> f32 {
    const REBIAS: u32 = (127 - 7) << 23;
    let magnitude = u32::from(bits & 0x7f);
    let normal = select(magnitude == 0x7f, f32::NAN.to_bits(), (magnitude << 20) + REBIAS);
    let subnormal = (magnitude as i32 as f32 / (1 << 9) as f32).to_bits();
    f32::from_bits(select(magnitude < 8, subnormal, normal) | u32::from(bits & 0x80) << 24)
}

/// `2^(exponent - 127)`.
#[inline(always)]
pub(crate) fn e8m0_to_f32(exponent: u8) -> f32 {
    2.0 * e8m0_halved(exponent)
}

/// `2^(exponent - 128)`, which is subnormal for the two lowest exponents.
#[inline(always)]
pub(super) fn e8m0_halved(exponent: u8) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(select(exponent < 2, (exponent + 1) << 21, exponent.wrapping_sub(1) << 23))
}

impl Format {
    /// [`decode`](Self::decode) for the formats without a scheme, inlined so that it takes on the
    /// instruction set of its caller.
    ///
    /// # Panics
    /// If the format has a [`scheme`](Self::scheme).
    #[inline(always)]
    pub fn decode_floats(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Format::F32 => {
                for (weight, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *weight = f32::from_le_bytes(*bytes);
                }
            }
            Format::F16 => {
                for (weight, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *weight = f16_to_f32(u16::from_le_bytes(*bytes));
                }
            }
            Format::BF16 => {
                for (weight, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *weight = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
                }
            }
            Format::Fp8 => {
                let blocks = bytes.as_chunks::<36>().0;
                for (out, block) in out.as_chunks_mut::<32>().0.iter_mut().zip(blocks) {
                    let scale = f32::from_le_bytes(*at(block, 0));
                    for i in 0..32 {
                        out[i] = scale * e4m3_to_f32(block[4 + i]);
                    }
                }
            }
            _ => panic!("block formats are decoded through a strip"),
        }
    }
}
