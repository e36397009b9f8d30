//! Formats with 32 weights in a block; a strip holds up to eight blocks.

use super::Strip;
use super::floats::e8m0_halved;
use super::words::{at, f16_at, split_nibbles, u32_at};

/// Runs the body for each block of `$size` bytes, with its index and its 32 codes.
macro_rules! each_block {
    ($bytes:ident, $size:literal, $out:ident, |$index:ident, $block:ident, $codes:ident| $body:block) => {
        let blocks = $bytes.as_chunks::<$size>().0;
        for $index in 0..blocks.len().min(8) {
            let $block = &blocks[$index];
            let $codes = &mut $out.codes.as_chunks_mut::<32>().0[$index];
            $body
        }
        $out.multipliers = [1; 16];
        $out.offset_multipliers = [1; 16];
    };
}

/// Scale, nibbles. IQ4_NL is laid out the same.
#[inline(always)]
pub fn q4_0(bytes: &[u8], out: &mut Strip) {
    each_block!(bytes, 18, out, |index, block, codes| {
        out.scales[index] = f16_at(block, 0);
        split_nibbles::<16>(at(block, 2), codes);
    });
}

/// Scale, offset, nibbles.
#[inline(always)]
pub fn q4_1(bytes: &[u8], out: &mut Strip) {
    each_block!(bytes, 20, out, |index, block, codes| {
        out.scales[index] = f16_at(block, 0);
        out.offsets[index] = f16_at(block, 2);
        split_nibbles::<16>(at(block, 4), codes);
    });
}

/// Scale, fifth bits, nibbles.
#[inline(always)]
pub fn q5_0(bytes: &[u8], out: &mut Strip) {
    each_block!(bytes, 22, out, |index, block, codes| {
        out.scales[index] = f16_at(block, 0);
        five_bits(at(block, 2), codes);
    });
}

/// Scale, offset, fifth bits, nibbles.
#[inline(always)]
pub fn q5_1(bytes: &[u8], out: &mut Strip) {
    each_block!(bytes, 24, out, |index, block, codes| {
        out.scales[index] = f16_at(block, 0);
        out.offsets[index] = f16_at(block, 2);
        five_bits(at(block, 4), codes);
    });
}

/// Scale, signed bytes.
#[inline(always)]
pub fn q8_0(bytes: &[u8], out: &mut Strip) {
    each_block!(bytes, 34, out, |index, block, codes| {
        out.scales[index] = f16_at(block, 0);
        for i in 0..32 {
            codes[i] = block[2 + i] ^ 128;
        }
    });
}

/// Exponent, nibbles.
#[inline(always)]
pub fn mxfp4(bytes: &[u8], out: &mut Strip) {
    each_block!(bytes, 17, out, |index, block, codes| {
        out.scales[index] = e8m0_halved(block[0]);
        split_nibbles::<16>(at(block, 1), codes);
    });
}

#[inline(always)]
fn five_bits(packed: &[u8; 20], codes: &mut [u8; 32]) {
    let fifth = u32_at(packed, 0).to_le_bytes();
    split_nibbles::<16>(at(packed, 4), codes);
    for i in 0..32 {
        codes[i] |= u8::from(fifth[i / 8] & 1 << (i % 8) != 0) << 4;
    }
}
