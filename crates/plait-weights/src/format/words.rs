//! Fixed-size fields of a block. Offsets are constants after inlining, so no check survives.

use super::floats::f16_to_f32;

/// 1 in each byte of a word.
pub(super) const ONES: u64 = 0x0101_0101_0101_0101;

#[inline(always)]
pub(super) fn at<const N: usize>(bytes: &[u8], offset: usize) -> &[u8; N] {
    bytes[offset..].first_chunk().expect("a whole block")
}

#[inline(always)]
pub(super) fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes(*at(bytes, offset))
}

#[inline(always)]
pub(super) fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*at(bytes, offset))
}

#[inline(always)]
pub(super) fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(*at(bytes, offset))
}

#[inline(always)]
pub(super) fn f16_at(bytes: &[u8], offset: usize) -> f32 {
    f16_to_f32(u16_at(bytes, offset))
}

/// Writes the low nibbles of `packed`, then its high nibbles.
#[inline(always)]
pub(super) fn split_nibbles<const N: usize>(packed: &[u8; N], codes: &mut [u8]) {
    let packed = *packed;
    for i in 0..N {
        codes[i] = packed[i] & 15;
    }
    for i in 0..N {
        codes[N + i] = packed[i] >> 4;
    }
}

/// Spreads the eight nibbles of a word over the bytes of a wider one, lowest first.
#[inline(always)]
pub(super) fn spread_nibbles(nibbles: u32) -> u64 {
    let word = u64::from(nibbles);
    let word = (word | word << 16) & 0x0000_ffff_0000_ffff;
    let word = (word | word << 8) & 0x00ff_00ff_00ff_00ff;
    (word | word << 4) & (15 * ONES)
}

/// Writes the bytes of `word` as eight multipliers, each less `bias`.
#[inline(always)]
pub(super) fn set_multipliers(word: u64, bias: u8, multipliers: &mut [i8]) {
    let bytes = word.to_le_bytes();
    for i in 0..8 {
        multipliers[i] = bytes[i].wrapping_sub(bias) as i8;
    }
}
