//! Fixed-size fields of a block. Offsets are constants after inlining, so no check survives.

use super::Strip;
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

/// The same bit field of `8 * N` bytes, moved to the bottom of each. Working on whole words is
/// quick on any processor, and the words of one call fit a vector.
#[inline(always)]
pub(super) fn field<const N: usize>(
    bytes: &[u8],
    offset: usize,
    shift: usize,
    bits: usize,
) -> [u64; N] {
    let mut words = [0; N];
    for (i, word) in words.iter_mut().enumerate() {
        *word = (u64_at(bytes, offset + 8 * i) >> shift) & (((1 << bits) - 1) * ONES);
    }
    words
}

/// Sets `high` above the `bits` bits of `low`.
#[inline(always)]
pub(super) fn stack<const N: usize>(mut low: [u64; N], bits: usize, high: [u64; N]) -> [u64; N] {
    for i in 0..N {
        low[i] |= high[i] << bits;
    }
    low
}

/// The low nibbles of 16 bytes, then their high nibbles.
#[inline(always)]
pub(super) fn nibbles(bytes: &[u8], offset: usize) -> [u64; 4] {
    let ([a, b], [c, d]) = (field(bytes, offset, 0, 4), field(bytes, offset, 4, 4));
    [a, b, c, d]
}

/// Writes one of the eight runs of 32 codes.
#[inline(always)]
pub(super) fn set_run(out: &mut Strip, run: usize, words: [u64; 4]) {
    for (i, word) in words.into_iter().enumerate() {
        out.codes.as_chunks_mut().0[4 * run + i] = word.to_le_bytes();
    }
}

/// Repeats a block for indices 0 to 7, so that each copy's offsets and shifts are constants.
macro_rules! eight_times {
    (|$index:ident| $body:block) => {
        eight_times!($index $body 0 1 2 3 4 5 6 7)
    };
    ($index:ident $body:block $($value:literal)*) => {
        $({ let $index: usize = $value; $body })*
    };
}
pub(super) use eight_times;

/// Spreads the eight nibbles of a word over the bytes of a wider one, lowest first.
#[inline(always)]
pub(super) fn spread_nibbles(nibbles: u32) -> u64 {
    let word = u64::from(nibbles);
    let word = (word | word << 16) & 0x0000_ffff_0000_ffff;
    let word = (word | word << 8) & 0x00ff_00ff_00ff_00ff;
    (word | word << 4) & (15 * ONES)
}

/// Spreads the bits of a byte over the bytes of a word, lowest first.
#[inline(always)]
pub(super) fn spread_bits(bits: u8) -> u64 {
    let each_in_place = (u64::from(bits) * ONES) & 0x8040_2010_0804_0201;
    ((each_in_place + 127 * ONES) >> 7) & ONES
}

/// Writes the bytes of `word`, which are below 128, as eight multipliers, each less `bias`.
#[inline(always)]
pub(super) fn set_multipliers(word: u64, bias: u64, multipliers: &mut [i8]) {
    let signed = ((word | (128 * ONES)) - bias * ONES) ^ (128 * ONES);
    bytemuck::cast_slice_mut(&mut multipliers[..8]).copy_from_slice(&signed.to_le_bytes());
}
