//! Formats that store four or eight weights as a point of a grid, with signs or a shift.

use super::Strip;
use super::floats::f16_to_f32;
use super::grids::Points;
use super::words::{
    ONES, eight_times, f16_at, set_multipliers, spread_nibbles, u16_at, u32_at, u64_at,
};

#[inline(always)]
fn points(strip: &mut Strip) -> &mut Points {
    bytemuck::cast_mut(&mut strip.codes)
}

/// Scale, low bytes of the points, then per group their high bits, a multiplier and a shift.
#[inline(always)]
pub fn iq1_s(block: &[u8; 50], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    points(out).low[..32].copy_from_slice(&block[2..34]);
    eight_times!(|run| {
        let word = u32::from(u16_at(block, 34 + 2 * run));
        out.multipliers[run] = odd((word >> 12) & 7);
        let shifts = (word >> 15) * 0x0808_0808;
        set_four(&mut points(out).high, run, spread_four(word, 3) | shifts);
    });
}

/// Low bytes of the points, a nibble each of high bits and shift, then four words that hold four
/// multipliers and a quarter of the scale.
#[inline(always)]
pub fn iq1_m(block: &[u8; 56], out: &mut Strip) {
    let words = u64_at(block, 48);
    let quarters = (words >> 12) & 0x000f_000f_000f_000f;
    let halves = quarters | quarters >> 12;
    out.scales[0] = f16_to_f32((halves & 0xff | (halves >> 24) & 0xff00) as u16);
    for half in 0..2 {
        let sixes = (words >> (32 * half)) as u32;
        let sixes = sixes & 0x003f_003f | (sixes << 2) & 0x3f00_3f00;
        let threes = sixes & 0x0707_0707 | (sixes << 1) & 0x7070_7070;
        set_odd_multipliers(threes, &mut out.multipliers[8 * half..]);
    }
    points(out).low[..32].copy_from_slice(&block[..32]);
    eight_times!(|run| {
        set_four(&mut points(out).high, run, spread_four(u16_at(block, 32 + 2 * run).into(), 4));
    });
}

/// Scale, then per group four points and a word of signs and multiplier.
#[inline(always)]
pub fn iq2_xxs(block: &[u8; 66], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    eight_times!(|run| {
        set_four(&mut points(out).low, run, u32_at(block, 2 + 8 * run));
        set_signs_and_multiplier(out, run, u32_at(block, 6 + 8 * run));
    });
}

/// Scale, words of point and signs, multipliers.
#[inline(always)]
pub fn iq2_xs(block: &[u8; 74], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    set_odd_multipliers(u32_at(block, 66), &mut out.multipliers);
    set_odd_multipliers(u32_at(block, 70), &mut out.multipliers[8..]);
    let Points { low, high, signs, .. } = points(out);
    for (point, &[first, second]) in block[2..66].as_chunks().0.iter().enumerate() {
        (low[point], high[point], signs[point]) = (first, second & 1, second >> 1);
    }
    for four in signs.as_chunks_mut().0 {
        *four = with_eighth_signs(u32::from_le_bytes(*four)).to_le_bytes();
    }
}

/// Scale, low bytes of the points, signs, high two bits of the points, multipliers.
#[inline(always)]
pub fn iq2_s(block: &[u8; 82], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    set_odd_multipliers(u32_at(block, 74), &mut out.multipliers);
    set_odd_multipliers(u32_at(block, 78), &mut out.multipliers[8..]);
    let Points { low, high, signs, .. } = points(out);
    low[..32].copy_from_slice(&block[2..34]);
    signs.copy_from_slice(&block[34..66]);
    eight_times!(|run| { set_four(high, run, spread_four(block[66 + run].into(), 2)) });
}

/// Scale, points of four weights, then per group a word of signs and multiplier.
#[inline(always)]
pub fn iq3_xxs(block: &[u8; 98], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    points(out).low.copy_from_slice(&block[2..66]);
    eight_times!(|run| { set_signs_and_multiplier(out, run, u32_at(block, 66 + 4 * run)) });
}

/// Scale, low bytes of points of four weights, their ninth bits, signs, multipliers.
#[inline(always)]
pub fn iq3_s(block: &[u8; 110], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    set_odd_multipliers(u32_at(block, 106), &mut out.multipliers);
    let Points { low, high, signs, .. } = points(out);
    low.copy_from_slice(&block[2..66]);
    signs.copy_from_slice(&block[74..106]);
    eight_times!(|run| {
        let ninths = u32::from(block[66 + run]);
        set_four(high, 2 * run, spread_four(ninths, 1));
        set_four(high, 2 * run + 1, spread_four(ninths >> 4, 1));
    });
}

#[inline(always)]
fn set_four(bytes: &mut [u8], index: usize, word: u32) {
    bytes.as_chunks_mut().0[index] = word.to_le_bytes();
}

/// The lowest four fields of `bits` bits, one in each byte.
#[inline(always)]
fn spread_four(fields: u32, bits: u32) -> u32 {
    let field = |i: u32| ((fields >> (bits * i)) & ((1 << bits) - 1)) << (8 * i);
    field(0) | field(1) | field(2) | field(3)
}

/// Completes bytes of seven signs: the eighth makes the number of negatives even.
#[inline(always)]
fn with_eighth_signs(sevens: u32) -> u32 {
    let fours = sevens ^ (sevens >> 4);
    let twos = fours ^ (fours >> 2);
    sevens | ((twos ^ (twos >> 1)) & 0x0101_0101) << 7
}

/// Reads four times seven signs, and a multiplier above them.
#[inline(always)]
fn set_signs_and_multiplier(out: &mut Strip, run: usize, word: u32) {
    set_four(&mut points(out).signs, run, with_eighth_signs(spread_four(word, 7)));
    out.multipliers[run] = odd(word >> 28);
}

#[inline(always)]
fn odd(index: u32) -> i8 {
    (2 * index + 1) as i8
}

/// One odd multiplier for each of eight nibbles.
#[inline(always)]
fn set_odd_multipliers(nibbles: u32, multipliers: &mut [i8]) {
    set_multipliers(2 * spread_nibbles(nibbles) + ONES, 0, multipliers);
}
