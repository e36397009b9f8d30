//! Scalar functions without branches or calls, so that loops over them vectorise. An element gets
//! the same result in a loop's body as in its tail.

use super::Simd;

/// Adding this leaves a small number's nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// `exp(x)` within two units in the last place. It saturates above, and is zero below -80 so that
/// its products stay clear of slow subnormal numbers.
#[inline(always)]
pub fn exp<S: Simd>(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let capped = if x > 88.0 { 88.0 } else { x };
    let rounded = mul_add::<S>(capped, std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = mul_add::<S>(twos, -LN_2_LOW, mul_add::<S>(twos, -LN_2_HIGH, capped));
    let mut series = 1.0 / 720.0;
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = mul_add::<S>(series, rest, term);
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -80.0 { 0.0 } else { series * power }
}

/// The sum of `term(x)`, added in an order that depends on nothing but the length.
#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut sums = [0.0; 32];
    let (chunks, tail) = values.as_chunks::<32>();
    for chunk in chunks {
        for i in 0..32 {
            sums[i] += term(chunk[i]);
        }
    }
    let mut total = fold_halves(sums, |a, b| a + b);
    for &value in tail {
        total += term(value);
    }
    total
}

/// Combines a power-of-two number of values as a tree, which takes few vector steps.
#[inline(always)]
pub fn fold_halves<const N: usize>(mut values: [f32; N], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for level in (0..N.ilog2()).rev() {
        let half = 1 << level;
        for i in 0..half {
            values[i] = combine(values[i], values[half + i]);
        }
    }
    values[0]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn exp_is_accurate_and_keeps_its_edges() {
        for x in (-7900..8800).map(|step| step as f32 / 100.0) {
            let error = f64::from(exp::<Portable>(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 4e-7, "exp({x}) is off by {error}");
        }
        assert_eq!(exp::<Portable>(0.0), 1.0);
        assert_eq!(exp::<Portable>(f32::NEG_INFINITY), 0.0);
        assert!(exp::<Portable>(1e30).is_finite() && exp::<Portable>(f32::NAN).is_nan());
    }
}
