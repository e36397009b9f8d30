//! Formats that store eight weights as a point of a grid, with signs or a shift.
//!
//! These are limited by the number of instructions per point, so what can be is looked up.

use std::sync::atomic::{Ordering, compiler_fence};

use super::Strip;
use super::floats::f16_to_f32;
use super::grids::{
    EVEN_SIGNS, IQ1, IQ1_PAGES, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, SHIFTS, SIGNS,
};
use super::words::{
    ONES, eight_times, f16_at, set_multipliers, spread_nibbles, u16_at, u32_at, u64_at,
};

/// Scale, low bytes of the points, then per group their high bits, a multiplier and a shift.
#[inline(always)]
pub fn iq1_s(block: &[u8; 50], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    eight_times!(|run| {
        let high = usize::from(u16_at(block, 34 + 2 * run));
        out.multipliers[run] = odd((high >> 12) & 7);
        for i in 0..4 {
            let point = usize::from(block[2 + 4 * run + i]) | ((high >> (3 * i)) & 7) << 8;
            put(out, 4 * run + i, IQ1[point] - SHIFTS[high >> 15]);
        }
    });
}

/// Low bytes of the points, a nibble each of high bits and shift, then four words that hold four
/// multipliers and a quarter of the scale.
#[inline(always)]
pub fn iq1_m(block: &[u8; 56], out: &mut Strip) {
    let words = u64_at(block, 48);
    let quarters = (words >> 12) & 0x000f_000f_000f_000f;
    let halves = quarters | quarters >> 12;
    out.scales[0] = f16_to_f32((halves & 0xff | (halves >> 24) & 0xff00) as u16) / 8.0;
    for half in 0..2 {
        let sixes = (words >> (32 * half)) as u32;
        let sixes = sixes & 0x003f_003f | (sixes << 2) & 0x3f00_3f00;
        let threes = sixes & 0x0707_0707 | (sixes << 1) & 0x7070_7070;
        set_odd_multipliers(threes, &mut out.multipliers[8 * half..]);
    }
    eight_times!(|run| {
        let high = usize::from(u16_at(block, 32 + 2 * run));
        for i in 0..4 {
            let (page, shift) = IQ1_PAGES[(high >> (4 * i)) & 15];
            put(out, 4 * run + i, page[usize::from(block[4 * run + i])] - shift);
        }
    });
}

/// Scale, then per group four points and a word of signs and multiplier.
#[inline(always)]
pub fn iq2_xxs(block: &[u8; 66], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    eight_times!(|run| {
        let word = u32_at(block, 6 + 8 * run) as usize;
        out.multipliers[run] = odd(word >> 28);
        for i in 0..4 {
            let point = IQ2_XXS[usize::from(block[2 + 8 * run + i])];
            put(out, 4 * run + i, EVEN_SIGNS.apply((word >> (7 * i)) & 127, point));
        }
    });
}

/// Scale, words of point and signs, multipliers.
#[inline(always)]
pub fn iq2_xs(block: &[u8; 74], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    set_odd_multipliers(u32_at(block, 66), &mut out.multipliers);
    set_odd_multipliers(u32_at(block, 70), &mut out.multipliers[8..]);
    eight_times!(|run| {
        for i in 4 * run..4 * run + 4 {
            let word = usize::from(u16_at(block, 2 + 2 * i));
            put(out, i, EVEN_SIGNS.apply(word >> 9, IQ2_XS[word & 511]));
        }
    });
}

/// Scale, low bytes of the points, signs, high two bits of the points, multipliers.
#[inline(always)]
pub fn iq2_s(block: &[u8; 82], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    set_odd_multipliers(u32_at(block, 74), &mut out.multipliers);
    set_odd_multipliers(u32_at(block, 78), &mut out.multipliers[8..]);
    eight_times!(|run| {
        let high = usize::from(block[66 + run]);
        for i in 0..4 {
            let point = IQ2_S[usize::from(block[2 + 4 * run + i]) | (high << (8 - 2 * i)) & 0x300];
            put(out, 4 * run + i, SIGNS.apply(block[34 + 4 * run + i].into(), point));
        }
    });
}

/// Scale, points of four weights, then per group a word of signs and multiplier.
#[inline(always)]
pub fn iq3_xxs(block: &[u8; 98], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 4.0;
    eight_times!(|run| {
        let word = u32_at(block, 66 + 4 * run) as usize;
        out.multipliers[run] = odd(word >> 28);
        for i in 0..4 {
            let first = 2 + 8 * run + 2 * i;
            let points =
                IQ3_XXS[0][usize::from(block[first])] | IQ3_XXS[1][usize::from(block[first + 1])];
            put(out, 4 * run + i, EVEN_SIGNS.apply((word >> (7 * i)) & 127, points));
        }
    });
}

/// Scale, low bytes of points of four weights, their ninth bits, signs, multipliers.
#[inline(always)]
pub fn iq3_s(block: &[u8; 110], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    set_odd_multipliers(u32_at(block, 106), &mut out.multipliers);
    eight_times!(|run| {
        let ninths = usize::from(block[66 + run]);
        for i in 0..4 {
            let (first, pages) = (2 + 8 * run + 2 * i, &IQ3_S[(ninths >> (2 * i)) & 3]);
            let points =
                pages[0][usize::from(block[first])] | pages[1][usize::from(block[first + 1])];
            put(out, 4 * run + i, SIGNS.apply(block[74 + 4 * run + i].into(), points));
        }
    });
}

#[inline(always)]
fn put(out: &mut Strip, index: usize, codes: u64) {
    out.codes.as_chunks_mut().0[index] = codes.to_le_bytes();
    // This emits nothing, but keeps the look-ups from being merged into much slower gathers.
    compiler_fence(Ordering::SeqCst);
}

#[inline(always)]
fn odd(index: usize) -> i8 {
    (2 * index + 1) as i8
}

/// One odd multiplier for each of eight nibbles.
#[inline(always)]
fn set_odd_multipliers(nibbles: u32, multipliers: &mut [i8]) {
    set_multipliers(2 * spread_nibbles(nibbles) + ONES, 0, multipliers);
}
