//! Formats with 256 weights in a block and an integer multiplier per group.

use super::Strip;
use super::words::{
    ONES, at, f16_at, set_multipliers, split_nibbles, spread_nibbles, u16_at, u32_at, u64_at,
};

/// 16 multiplier pairs, 2-bit codes, scale, negated offset.
#[inline(always)]
pub fn q2_k(block: &[u8; 84], out: &mut Strip) {
    out.scales[0] = f16_at(block, 80);
    out.offsets[0] = -f16_at(block, 82);
    for (group, pair) in at::<16>(block, 0).iter().enumerate() {
        out.multipliers[group] = (pair & 15) as i8;
        out.offset_multipliers[group] = pair >> 4;
    }
    for (run, codes) in runs(out) {
        for (i, code) in codes.iter_mut().enumerate() {
            *code = two_bits(at(block, 16), run, i);
        }
    }
}

/// Third bits, low two bits, 6-bit multipliers, scale.
#[inline(always)]
pub fn q3_k(block: &[u8; 110], out: &mut Strip) {
    out.scales[0] = f16_at(block, 108);
    let (low, high) = (u64_at(block, 96), u64::from(u32_at(block, 104)));
    let high = high | (high >> 2) << 32;
    for half in 0..2 {
        let biased = (low >> (4 * half)) & (15 * ONES) | ((high >> (4 * half)) & (3 * ONES)) << 4;
        set_multipliers(biased, 32, &mut out.multipliers[8 * half..]);
    }
    for (run, codes) in runs(out) {
        for (i, code) in codes.iter_mut().enumerate() {
            *code = two_bits(at(block, 32), run, i) | ((block[i] >> run) & 1) << 2;
        }
    }
}

/// Scales, nibbles.
#[inline(always)]
pub fn q4_k(block: &[u8; 144], out: &mut Strip) {
    scales_and_offsets(at(block, 0), out);
    for pair in 0..4 {
        split_nibbles::<32>(at(block, 16 + 32 * pair), &mut out.codes[64 * pair..]);
    }
}

/// Scales, fifth bits, nibbles.
#[inline(always)]
pub fn q5_k(block: &[u8; 176], out: &mut Strip) {
    scales_and_offsets(at(block, 0), out);
    for (run, codes) in runs(out) {
        for (i, code) in codes.iter_mut().enumerate() {
            let low = (block[48 + 32 * (run / 2) + i] >> (4 * (run % 2))) & 15;
            *code = low | ((block[16 + i] >> run) & 1) << 4;
        }
    }
}

/// Nibbles, high two bits, signed multipliers, scale.
#[inline(always)]
pub fn q6_k(block: &[u8; 210], out: &mut Strip) {
    out.scales[0] = f16_at(block, 208);
    for group in 0..16 {
        out.multipliers[group] = block[192 + group] as i8;
    }
    for (run, codes) in runs(out) {
        for (i, code) in codes.iter_mut().enumerate() {
            let low = (block[64 * (run / 4) + 32 * (run % 2) + i] >> (2 * (run & 2))) & 15;
            *code = low | two_bits(at(block, 128), run, i) << 4;
        }
    }
}

/// Scale, high two bits of the multipliers, their low nibbles, nibbles.
#[inline(always)]
pub fn iq4_xs(block: &[u8; 136], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    let (high, low) = (u16_at(block, 2), spread_nibbles(u32_at(block, 4)).to_le_bytes());
    for (group, low) in low.into_iter().enumerate() {
        out.multipliers[group] = (low | ((high >> (2 * group)) as u8 & 3) << 4) as i8 - 32;
    }
    for (run, codes) in runs(out) {
        split_nibbles::<16>(at(block, 8 + 16 * run), codes);
    }
}

/// The strip's codes in eight runs of 32.
#[inline(always)]
fn runs(out: &mut Strip) -> impl Iterator<Item = (usize, &mut [u8; 32])> {
    out.codes.as_chunks_mut().0.iter_mut().enumerate()
}

/// Weight `i` of a run, where four runs share 32 bytes.
#[inline(always)]
fn two_bits(packed: &[u8; 64], run: usize, i: usize) -> u8 {
    (packed[32 * (run / 4) + i] >> (2 * (run % 4))) & 3
}

/// The head of Q4_K and Q5_K: scale, negated offset, then eight 6-bit multipliers for each.
#[inline(always)]
fn scales_and_offsets(head: &[u8; 16], out: &mut Strip) {
    out.scales[0] = f16_at(head, 0);
    out.offsets[0] = -f16_at(head, 2);
    let nibbles = u32_at(head, 12);
    set_multipliers(six_bits(u32_at(head, 4), nibbles), 0, &mut out.multipliers);
    let offset_multipliers = six_bits(u32_at(head, 8), nibbles >> 4);
    out.offset_multipliers[..8].copy_from_slice(&offset_multipliers.to_le_bytes());
}

/// Four values in the low bits of `first`, then four whose top bits ride above those.
#[inline(always)]
fn six_bits(first: u32, nibbles: u32) -> u64 {
    let last = nibbles & 0x0f0f_0f0f | (first >> 2) & 0x3030_3030;
    u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32
}
