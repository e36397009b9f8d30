//! Winograd's inner product, which trades a multiplication for two additions:
//!
//! ```text
//! w x + v y = (w + y) (v + x) - w v - x y
//! ```
//!
//! The last two terms depend on the weights alone and on the input alone, so they are computed once.
//! It pays where the adders would otherwise be idle, and needs the sums to fit in a byte, as 4-bit
//! codes leave room for. All is in exact integers, so the result is that of the plain products.

use super::{
    Pair,
    layout::{PANELS, QUADS_PER_SPAN, SPAN},
};
use crate::simd::Simd;

pub const LARGEST_INPUT: u8 = 120;
/// These make `w + y` an unsigned byte and `v + x` a signed one.
const SHIFTS: [i8; 2] = [LARGEST_INPUT as i8, -8];
/// Quad `i` pairs with quad `APART + i`. Leaving two plain balances adders and multipliers.
const PAIRS: usize = 3;
const APART: usize = QUADS_PER_SPAN / 2;

type Codes<S> = [Pair<<S as Simd>::I>; QUADS_PER_SPAN];

/// What a span of inputs adds to the paired products to make them the plain ones.
#[inline(always)]
pub fn input_term(inputs: &[i8; SPAN]) -> i32 {
    let mut term = 0;
    for i in 0..4 * APART {
        let [x, y] = [inputs[i], inputs[4 * APART + i]].map(i32::from);
        let surplus = x * y + i32::from(SHIFTS[0]) * x + i32::from(SHIFTS[1]) * y;
        term -= if i < 4 * PAIRS { surplus } else { 0 };
    }
    term
}

/// Shifts a span's codes into range, and returns what they add, as [`input_term`] does for inputs.
#[inline(always)]
pub fn prepare<S: Simd>(s: S, codes: &mut Codes<S>) -> Pair<S::I> {
    let mut terms = [s.splat_int(0); PANELS];
    for panel in 0..PANELS {
        for pair in 0..PAIRS {
            let w = s.add_bytes(codes[pair][panel], s.splat_bytes(SHIFTS[0] as u8));
            let v = s.add_bytes(codes[APART + pair][panel], s.splat_bytes(SHIFTS[1] as u8));
            (codes[pair][panel], codes[APART + pair][panel]) = (w, v);
            let minus_v = s.add_bytes(s.xor(v, s.splat_int(-1)), s.splat_bytes(1));
            terms[panel] = s.dot(terms[panel], w, minus_v);
        }
    }
    terms
}

/// Adds a span's products to the `dots` of a tile of rows.
#[inline(always)]
pub fn add_products<S: Simd, const T: usize>(
    s: S,
    codes: &Codes<S>,
    inputs: &[&[i32; QUADS_PER_SPAN]; T],
    dots: &mut [Pair<S::I>; T],
) {
    for quad in 0..APART {
        let (w, v) = (codes[quad], codes[APART + quad]);
        for row in 0..T {
            let (x, y) = (s.splat_int(inputs[row][quad]), s.splat_int(inputs[row][APART + quad]));
            for (panel, dot) in dots[row].iter_mut().enumerate() {
                *dot = match quad < PAIRS {
                    true => s.dot(*dot, s.add_bytes(w[panel], y), s.add_bytes(v[panel], x)),
                    false => s.dot(s.dot(*dot, w[panel], x), v[panel], y),
                };
            }
        }
    }
}
