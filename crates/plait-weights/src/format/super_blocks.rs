//! Formats with 256 weights in a block and an integer multiplier per group.

use super::Strip;
use super::words::{
    ONES, at, eight_times, f16_at, field, nibbles, set_multipliers, set_run, spread_nibbles, stack,
    u16_at, u32_at, u64_at,
};

/// 16 multiplier pairs, 2-bit codes, scale, negated offset.
#[inline(always)]
pub fn q2_k(block: &[u8; 84], out: &mut Strip) {
    out.scales[0] = f16_at(block, 80);
    out.offsets[0] = -f16_at(block, 82);
    let (low, high) = (field::<2>(block, 0, 0, 4), field::<2>(block, 0, 4, 4));
    out.multipliers = bytemuck::cast([low[0].to_le(), low[1].to_le()]);
    out.offset_multipliers = bytemuck::cast([high[0].to_le(), high[1].to_le()]);
    eight_times!(|run| {
        set_run(out, run, two_bits(block, 16, run));
    });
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
    eight_times!(|run| {
        set_run(out, run, stack(two_bits(block, 32, run), 2, field(block, 0, run, 1)));
    });
}

/// Scales, nibbles.
#[inline(always)]
pub fn q4_k(block: &[u8; 144], out: &mut Strip) {
    scales_and_offsets(at(block, 0), out);
    eight_times!(|run| {
        set_run(out, run, field(block, 16 + 32 * (run / 2), 4 * (run % 2), 4));
    });
}

/// Scales, fifth bits, nibbles.
#[inline(always)]
pub fn q5_k(block: &[u8; 176], out: &mut Strip) {
    scales_and_offsets(at(block, 0), out);
    eight_times!(|run| {
        let low = field(block, 48 + 32 * (run / 2), 4 * (run % 2), 4);
        set_run(out, run, stack(low, 4, field(block, 16, run, 1)));
    });
}

/// Nibbles, high two bits, signed multipliers, scale.
#[inline(always)]
pub fn q6_k(block: &[u8; 210], out: &mut Strip) {
    out.scales[0] = f16_at(block, 208);
    for group in 0..16 {
        out.multipliers[group] = block[192 + group] as i8;
    }
    eight_times!(|run| {
        let low = field(block, 64 * (run / 4) + 32 * (run % 2), 2 * (run & 2), 4);
        set_run(out, run, stack(low, 4, two_bits(block, 128, run)));
    });
}

/// Scale, high two bits of the multipliers, their low nibbles, nibbles.
#[inline(always)]
pub fn iq4_xs(block: &[u8; 136], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    let high = u32::from(u16_at(block, 2));
    let high = (high | high << 8) & 0x00ff_00ff;
    let high = (high | high << 4) & 0x0f0f_0f0f;
    let high = (high | high << 2) & 0x3333_3333;
    let biased = spread_nibbles(u32_at(block, 4)) | spread_nibbles(high) << 4;
    set_multipliers(biased, 32, &mut out.multipliers);
    eight_times!(|run| {
        set_run(out, run, nibbles(block, 8 + 16 * run));
    });
}

/// A run of 2-bit fields, where four runs share 32 bytes.
#[inline(always)]
fn two_bits(block: &[u8], offset: usize, run: usize) -> [u64; 4] {
    field(block, offset + 32 * (run / 4), 2 * (run % 4), 2)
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
