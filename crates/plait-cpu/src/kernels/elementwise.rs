//! Operations on one row. They are plain loops, which vectorise once inlined into a kernel.

use plait_plan::{Activation, Gating, Norm, NormKind, Pairing, Rope};

use crate::simd::{
    Simd,
    math::{exp, mul_add, sum_of},
};

#[inline(always)]
pub fn map(x: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = function(x);
    }
}

#[inline(always)]
pub fn combine(a: &[f32], b: &[f32], out: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = function(a, b);
    }
}

/// Updates `out` from a `constant` that repeats to fill it.
#[inline(always)]
fn repeat(constant: &[f32], out: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    if let &[constant] = constant {
        for out in out {
            *out = function(*out, constant);
        }
        return;
    }
    for out in out.chunks_exact_mut(constant.len()) {
        for (out, &constant) in out.iter_mut().zip(constant) {
            *out = function(*out, constant);
        }
    }
}

#[inline(always)]
pub fn affine(scale: &[f32], bias: &[f32], x: &[f32], out: &mut [f32]) {
    match *scale {
        [scale] => map(x, out, |x| x * scale),
        _ => {
            for (x, out) in x.chunks_exact(scale.len()).zip(out.chunks_exact_mut(scale.len())) {
                combine(x, scale, out, |x, scale| x * scale);
            }
        }
    }
    if bias != [0.0] {
        repeat(bias, out, |x, bias| x + bias);
    }
}

#[inline(always)]
pub fn multiply(a: &[f32], b: &[f32], out: &mut [f32]) {
    let run = a.len() / b.len();
    if run == 1 {
        return combine(a, b, out, |a, b| a * b);
    }
    for ((a, out), &b) in a.chunks_exact(run).zip(out.chunks_exact_mut(run)).zip(b) {
        map(a, out, |a| a * b);
    }
}

/// `numerator * sigmoid(x)`
#[inline(always)]
fn times_sigmoid<S: Simd>(numerator: f32, x: f32) -> f32 {
    numerator / (1.0 + exp::<S>(-x))
}

/// `out = after(activation(before(a)), b)`, in one pass.
#[inline(always)]
fn activate_between<S: Simd>(
    activation: Activation,
    (a, b, out): (&[f32], &[f32], &mut [f32]),
    before: impl Fn(f32) -> f32,
    after: impl Fn(f32, f32) -> f32,
) {
    /// Twice the `sqrt(2 / pi)` of GELU, since `1 + tanh(x)` is `2 sigmoid(2x)`.
    const GELU: f32 = 1.595_769_2;
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                let $x = before(a);
                *out = after($result, b);
            }
        };
    }
    match activation {
        Activation::Sigmoid => each!(|x| times_sigmoid::<S>(1.0, x)),
        Activation::Silu => each!(|x| times_sigmoid::<S>(x, x)),
        Activation::Gelu => each!(|x| times_sigmoid::<S>(x, x * (GELU + GELU * 0.044_715 * x * x))),
        Activation::Tanh => each!(|x| times_sigmoid::<S>(2.0, 2.0 * x) - 1.0),
        Activation::ReluSquared => each!(|x| if x < 0.0 { 0.0 } else { x * x }),
        Activation::Exp => each!(|x| exp::<S>(x)),
        Activation::Softplus => each!(|x| x.max(0.0) + exp::<S>(-x.abs()).ln_1p()),
    }
}

#[inline(always)]
pub fn activate<S: Simd>(activation: Activation, x: &[f32], out: &mut [f32]) {
    activate_between::<S>(activation, (x, x, out), |x| x, |y, _| y);
}

#[inline(always)]
pub fn gate<S: Simd>(gating: Gating, gate: &[f32], x: &[f32], out: &mut [f32]) {
    // Comparisons rather than `min`, which would swallow a NaN.
    let limit = gating.limit.unwrap_or(f32::INFINITY);
    let below = |x: f32| if x > limit { limit } else { x };
    activate_between::<S>(gating.activation, (gate, x, out), below, |y, x| y * -below(-below(x)));
}

#[inline(always)]
pub fn norm(norm: &Norm, x: &[f32], out: &mut [f32]) {
    let count = norm.part as f32;
    let parts = x.chunks_exact(norm.part).zip(out.chunks_exact_mut(norm.part));
    for (part, (x, out)) in parts.enumerate() {
        let mean = if norm.kind == NormKind::Layer { sum_of(x, |x| x) / count } else { 0.0 };
        let squares = sum_of(x, |x| (x - mean) * (x - mean));
        let spread = if norm.kind == NormKind::Unit { squares } else { squares / count };
        let scale = 1.0 / (spread + norm.epsilon).sqrt();
        match &norm.gain {
            None => map(x, out, |x| (x - mean) * scale),
            Some(gain) => {
                let gain = if gain.len() == x.len() { gain } else { &gain[part * x.len()..] };
                combine(x, gain, out, |x, gain| (x - mean) * scale * gain);
            }
        }
    }
}

#[inline(always)]
pub fn rope(rope: &Rope, x: &[f32], angles: &[f32], out: &mut [f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    out.copy_from_slice(x);
    for head in out.chunks_exact_mut(rope.head) {
        let (head, angles) = (&mut head[rope.start..], cosines.iter().zip(sines));
        match rope.pairing {
            Pairing::Adjacent => {
                for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
            Pairing::Apart(distance) => {
                let (first, second) = head.split_at_mut(distance);
                for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        }
    }
}

/// Adds the products of `N` pairs of rows to `out`, or to zero if they are the `first`.
#[inline(always)]
pub fn add_products<S: Simd, const N: usize>(
    s: S,
    pairs: [(&[f32], &[f32]); N],
    first: bool,
    out: &mut [f32],
) {
    let len = out.len();
    let mut rows = [(&[][..], &[][..]); N];
    for n in 0..N {
        rows[n] = (&pairs[n].0[..len], &pairs[n].1[..len]);
    }
    let whole = len - len % S::LANES;
    for i in (0..whole).step_by(S::LANES) {
        let mut sum = if first { s.splat(0.0) } else { s.load(&out[i..]) };
        for n in 0..N {
            sum = s.mul_add(s.load(&rows[n].0[i..]), s.load(&rows[n].1[i..]), sum);
        }
        out[i..i + S::LANES].copy_from_slice(bytemuck::cast_slice(&[sum]));
    }
    for i in whole..len {
        let start = if first { 0.0 } else { out[i] };
        out[i] = rows.iter().fold(start, |sum, (a, b)| mul_add::<S>(a[i], b[i], sum));
    }
}

/// `out += factor * x`
#[inline(always)]
pub fn add_scaled<S: Simd>(factor: f32, x: &[f32], out: &mut [f32]) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = mul_add::<S>(factor, x, *out);
    }
}
