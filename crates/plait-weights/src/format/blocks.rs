//! Formats with 32 weights in a block; a strip holds up to eight blocks.

use super::Strip;
use super::floats::{e8m0_halved, f16_to_f32};
use super::words::{ONES, eight_times, field, nibbles, set_run, spread_bits, u16_at};

/// Scale, nibbles. IQ4_NL is laid out the same.
#[inline(always)]
pub fn q4_0(bytes: &[u8], out: &mut Strip) {
    unpack::<18>(
        bytes,
        out,
        Head::Scale,
        #[inline(always)]
        |block| nibbles(block, 2),
    );
}

/// Scale, offset, nibbles.
#[inline(always)]
pub fn q4_1(bytes: &[u8], out: &mut Strip) {
    unpack::<20>(
        bytes,
        out,
        Head::ScaleAndOffset,
        #[inline(always)]
        |block| nibbles(block, 4),
    );
}

/// Scale, fifth bits, nibbles.
#[inline(always)]
pub fn q5_0(bytes: &[u8], out: &mut Strip) {
    unpack::<22>(
        bytes,
        out,
        Head::Scale,
        #[inline(always)]
        |block| five_bits(block, 2),
    );
}

/// Scale, offset, fifth bits, nibbles.
#[inline(always)]
pub fn q5_1(bytes: &[u8], out: &mut Strip) {
    unpack::<24>(
        bytes,
        out,
        Head::ScaleAndOffset,
        #[inline(always)]
        |block| five_bits(block, 4),
    );
}

/// Scale, signed bytes.
#[inline(always)]
pub fn q8_0(bytes: &[u8], out: &mut Strip) {
    unpack::<34>(bytes, out, Head::Scale, unsigned_bytes);
}

/// Exponent, nibbles.
#[inline(always)]
pub fn mxfp4(bytes: &[u8], out: &mut Strip) {
    unpack::<17>(
        bytes,
        out,
        Head::Exponent,
        #[inline(always)]
        |block| nibbles(block, 1),
    );
}

/// What a block starts with.
#[derive(Clone, Copy)]
enum Head {
    Scale,
    ScaleAndOffset,
    Exponent,
}

#[inline(always)]
fn unpack<const SIZE: usize>(
    bytes: &[u8],
    out: &mut Strip,
    head: Head,
    codes: impl Fn(&[u8]) -> [u64; 4],
) {
    // A short strip is padded, so that there is one straight path.
    let mut padded;
    let blocks = match bytes.as_chunks::<SIZE>().0.first_chunk::<8>() {
        Some(blocks) => blocks,
        None => {
            padded = [[0; SIZE]; 8];
            padded.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
            &padded
        }
    };
    let (mut first, mut second) = ([0; 8], [0; 8]);
    eight_times!(|run| {
        (first[run], second[run]) = (u16_at(&blocks[run], 0), u16_at(&blocks[run], 2));
        set_run(out, run, codes(&blocks[run]));
    });
    for run in 0..8 {
        out.scales[run] = match head {
            Head::Exponent => e8m0_halved(first[run] as u8),
            _ => f16_to_f32(first[run]),
        };
        if let Head::ScaleAndOffset = head {
            out.offsets[run] = f16_to_f32(second[run]);
        }
    }
    (out.multipliers, out.offset_multipliers) = ([1; 16], [1; 16]);
}

#[inline(always)]
fn five_bits(block: &[u8], offset: usize) -> [u64; 4] {
    let mut words = nibbles(block, offset + 4);
    for i in 0..4 {
        words[i] |= spread_bits(block[offset + i]) << 4;
    }
    words
}

#[inline(always)]
fn unsigned_bytes(block: &[u8]) -> [u64; 4] {
    let mut words = field(block, 2, 0, 8);
    for word in &mut words {
        *word ^= 128 * ONES;
    }
    words
}
