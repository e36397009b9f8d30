//! Operations on a few numbers that one thread has at hand.

use std::f32::consts::{FRAC_2_PI, TAU};

use plait_plan::{Activation, Gating, Sinkhorn};

use crate::trace::{F, U, Var, float, repeat};

fn sigmoid(x: F) -> F {
    // The limit keeps the divisor finite, and lets NaN through.
    float(1.0) / (x.is_below(-80.0).float(80.0, -x).exp() + 1.0)
}

pub fn activate(activation: Activation, x: F) -> F {
    match activation {
        Activation::Sigmoid => sigmoid(x),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => {
            x * sigmoid((x * x).mul_add(0.044715, 1.0) * x * (2.0 * FRAC_2_PI.sqrt()))
        }
        Activation::Tanh => sigmoid(x * 2.0).mul_add(2.0, -1.0),
        Activation::ReluSquared => x.is_below(0.0).float(0.0, x * x),
        Activation::Exp => x.exp(),
        Activation::Softplus => {
            // Near zero, the series keeps the digits that adding one would lose.
            let small = (-x.abs()).exp();
            let terms = [1.0 / 5.0, -1.0 / 4.0, 1.0 / 3.0, -0.5, 1.0];
            let series =
                terms.into_iter().fold(float(-1.0 / 6.0), |sum, term| sum.mul_add(small, term));
            x.max(0.0) + small.is_below(0.05).float(series * small, (small + 1.0).ln())
        }
    }
}

pub fn gate(Gating { activation, limit }: Gating, gate: F, x: F) -> F {
    let Some(limit) = limit.map(float) else { return activate(activation, gate) * x };
    let cap = |x: F| limit.is_below(x).float(limit, x);
    activate(activation, cap(gate)) * -cap(-cap(x))
}

/// The angle of a `position`, given the turns per token as 64 bits after the point. A float could
/// not hold the product of the two.
pub fn angle(position: U, [low, high]: [U; 2]) -> F {
    let carried = (position.to_float() * (low.to_float() * 2_f32.powi(-32))).to_word();
    (position * high + carried).signed_to_float() * (TAU * 2_f32.powi(-32))
}

pub fn sinkhorn(Sinkhorn { size, rounds, epsilon }: Sinkhorn, logits: &[F]) -> Vec<F> {
    let sum =
        |cells: &mut dyn Iterator<Item = F>| cells.reduce(|a, b| a + b).expect("a line has cells");
    let rows = logits.chunks(size).flat_map(|row| {
        let peak = row.iter().copied().reduce(F::max).expect("a line has cells");
        let weights: Vec<F> = row.iter().map(|&logit| (logit - peak).exp()).collect();
        let share = float(1.0) / sum(&mut weights.iter().copied());
        weights.into_iter().map(move |weight| Var::new(weight.mul_add(share, epsilon)))
    });
    let cells: Vec<Var<f32>> = rows.collect();
    let balance = |apart: usize, step: usize| {
        for line in 0..size {
            let own = (0..size).map(|cell| &cells[line * apart + cell * step]);
            let share = float(1.0) / (sum(&mut own.clone().map(Var::get)) + epsilon);
            own.for_each(|cell| cell.update(|weight| weight * share));
        }
    };
    if rounds > 0 {
        balance(1, size);
        repeat(1, rounds, 1, |_| {
            balance(size, 1);
            balance(1, size);
        });
    }
    cells.iter().map(Var::get).collect()
}
