//! Formats that store eight weights as a point of a grid, with signs or a shift.

use super::Strip;
use super::floats::f16_to_f32;
use super::grids::{EVEN_SIGNS, IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, SIGNS};
use super::words::{ONES, f16_at, set_multipliers, spread_nibbles, u16_at, u32_at};

/// Scale, low bytes of the points, then per group their high bits, a multiplier and a shift.
#[inline(always)]
pub fn iq1_s(block: &[u8; 50], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    for group in 0..8 {
        let high = usize::from(u16_at(block, 34 + 2 * group));
        out.multipliers[group] = odd((high >> 12) & 7);
        for i in 0..4 {
            let point = usize::from(block[2 + 4 * group + i]) | ((high >> (3 * i)) & 7) << 8;
            put(out, 4 * group + i, shifted(IQ1[point], high >> 15));
        }
    }
}

/// Low bytes of the points, a nibble each of high bits and shift, then four words that hold four
/// multipliers and a quarter of the scale.
#[inline(always)]
pub fn iq1_m(block: &[u8; 56], out: &mut Strip) {
    let mut scale = 0;
    for quarter in 0..4 {
        let word = u16_at(block, 48 + 2 * quarter);
        scale |= (word >> 12) << (4 * quarter);
        for i in 0..4 {
            out.multipliers[4 * quarter + i] = odd(usize::from(word >> (3 * i)) & 7);
        }
    }
    out.scales[0] = f16_to_f32(scale) / 8.0;
    for i in 0..32 {
        let high = usize::from(block[32 + i / 2] >> (4 * (i % 2)));
        put(out, i, shifted(IQ1[usize::from(block[i]) | (high & 7) << 8], (high >> 3) & 1));
    }
}

/// Scale, then per group four points and a word of signs and multiplier.
#[inline(always)]
pub fn iq2_xxs(block: &[u8; 66], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    for group in 0..8 {
        let word = u32_at(block, 6 + 8 * group) as usize;
        out.multipliers[group] = odd(word >> 28);
        for i in 0..4 {
            let point = IQ2_XXS[usize::from(block[2 + 8 * group + i])];
            put(out, 4 * group + i, signed(point, EVEN_SIGNS[(word >> (7 * i)) & 127]));
        }
    }
}

/// Scale, words of point and signs, multipliers.
#[inline(always)]
pub fn iq2_xs(block: &[u8; 74], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    odd_multipliers(&block[66..], out);
    for i in 0..32 {
        let word = usize::from(u16_at(block, 2 + 2 * i));
        put(out, i, signed(IQ2_XS[word & 511], EVEN_SIGNS[word >> 9]));
    }
}

/// Scale, low bytes of the points, signs, high two bits of the points, multipliers.
#[inline(always)]
pub fn iq2_s(block: &[u8; 82], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 8.0;
    odd_multipliers(&block[74..], out);
    for i in 0..32 {
        let high = usize::from(block[66 + i / 4] >> (2 * (i % 4))) & 3;
        let point = IQ2_S[usize::from(block[2 + i]) | high << 8];
        put(out, i, signed(point, SIGNS[usize::from(block[34 + i])]));
    }
}

/// Scale, points of four weights, then per group a word of signs and multiplier.
#[inline(always)]
pub fn iq3_xxs(block: &[u8; 98], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0) / 4.0;
    for group in 0..8 {
        let word = u32_at(block, 66 + 4 * group) as usize;
        out.multipliers[group] = odd(word >> 28);
        for i in 0..4 {
            let first = 2 + 8 * group + 2 * i;
            let points =
                IQ3_XXS[usize::from(block[first])] | IQ3_XXS[usize::from(block[first + 1])] << 32;
            put(out, 4 * group + i, signed(points, EVEN_SIGNS[(word >> (7 * i)) & 127]));
        }
    }
}

/// Scale, low bytes of points of four weights, their ninth bits, signs, multipliers.
#[inline(always)]
pub fn iq3_s(block: &[u8; 110], out: &mut Strip) {
    out.scales[0] = f16_at(block, 0);
    odd_multipliers(&block[106..], out);
    for i in 0..32 {
        let ninth = usize::from(block[66 + i / 4] >> (2 * (i % 4)));
        let first = IQ3_S[usize::from(block[2 + 2 * i]) | (ninth & 1) << 8];
        let second = IQ3_S[usize::from(block[3 + 2 * i]) | (ninth & 2) << 7];
        put(out, i, signed(first | second << 32, SIGNS[usize::from(block[74 + i])]));
    }
}

#[inline(always)]
fn put(out: &mut Strip, index: usize, codes: u64) {
    out.codes.as_chunks_mut().0[index] = codes.to_le_bytes();
}

/// Negates the masked levels. No level is 0, so nothing carries between bytes.
#[inline(always)]
fn signed(codes: u64, mask: u64) -> u64 {
    (codes ^ mask) + (mask & ONES)
}

/// Turns `8 * value + 1` into `8 * value - 1` when `down` is 1.
#[inline(always)]
fn shifted(codes: u64, down: usize) -> u64 {
    codes - down as u64 * (2 * ONES)
}

#[inline(always)]
fn odd(index: usize) -> i8 {
    (2 * index + 1) as i8
}

/// One odd multiplier for each nibble.
#[inline(always)]
fn odd_multipliers(nibbles: &[u8], out: &mut Strip) {
    for word in 0..nibbles.len() / 4 {
        let odd = 2 * spread_nibbles(u32_at(nibbles, 4 * word)) + ONES;
        set_multipliers(odd, 0, &mut out.multipliers[8 * word..]);
    }
}
