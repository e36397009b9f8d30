//! Operations that read one token's rows and nothing else.

use std::f64::consts::FRAC_2_PI;

use plait_weights::Matrix;

use super::{add_scaled, dot, repeated, widen};
use crate::{Activation, Experts, Gating, Norm, NormKind, Pairing, Rope};

pub fn matrix_row(matrix: &Matrix, index: usize) -> Vec<f64> {
    let mut row = vec![0.0; matrix.columns()];
    matrix.decode_row(index, &mut row);
    widen(&row)
}

pub fn linear(weights: &Matrix, groups: usize, x: &[f64]) -> Vec<f64> {
    let part = |row| &x[row / (weights.rows() / groups) * weights.columns()..];
    (0..weights.rows()).map(|row| dot(&matrix_row(weights, row), part(row))).collect()
}

pub fn norm(norm: &Norm, x: &[f64]) -> Vec<f64> {
    let count = if norm.kind == NormKind::Unit { 1.0 } else { norm.part as f64 };
    let normalised = x.chunks(norm.part).flat_map(|part| {
        let mean =
            if norm.kind == NormKind::Layer { part.iter().sum::<f64>() / count } else { 0.0 };
        let squares: f64 = part.iter().map(|x| (x - mean).powi(2)).sum();
        let divisor = (squares / count + f64::from(norm.epsilon)).sqrt();
        part.iter().map(move |x| (x - mean) / divisor)
    });
    let gain = norm.gain.as_deref().unwrap_or(&[1.0]);
    normalised.enumerate().map(|(i, x)| x * repeated(gain, i)).collect()
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => {
            0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Tanh => x.tanh(),
        Activation::ReluSquared => x.max(0.0).powi(2),
        Activation::Exp => x.exp(),
        Activation::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
    }
}

pub fn gate(gating: Gating, gate: &[f64], x: &[f64]) -> Vec<f64> {
    let limit = gating.limit.map_or(f64::INFINITY, f64::from);
    let gated = |(gate, x): (&f64, &f64)| {
        activate(gating.activation, gate.min(limit)) * x.clamp(-limit, limit)
    };
    gate.iter().zip(x).map(gated).collect()
}

pub fn concat(parts: usize, inputs: &[&[f64]]) -> Vec<f64> {
    let pieces = |part| inputs.iter().filter_map(move |x| x.chunks(x.len() / parts).nth(part));
    (0..parts).flat_map(pieces).flatten().copied().collect()
}

pub fn mix(part: usize, weights: &[f64], x: &[f64]) -> Vec<f64> {
    let outputs = weights.len() / (x.len() / part);
    let mut mixed = vec![0.0; outputs * part];
    for (input, weights) in x.chunks(part).zip(weights.chunks(outputs)) {
        for (output, &weight) in mixed.chunks_mut(part).zip(weights) {
            add_scaled(output, weight, input);
        }
    }
    mixed
}

pub fn rope(rope: Rope, x: &[f64], angles: &[f64]) -> Vec<f64> {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let mut turned = x.to_vec();
    for head in turned.chunks_mut(rope.head) {
        let head = &mut head[rope.start..];
        for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
            let (a, b) = match rope.pairing {
                Pairing::Adjacent => (2 * pair, 2 * pair + 1),
                Pairing::Apart(distance) => (pair, pair + distance),
            };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
    turned
}

pub fn experts(all: &Experts, x: &[f64], route: &[f64]) -> Vec<f64> {
    let (chosen, weights) = route.split_at(route.len() / 2);
    let mut total = vec![0.0; all.experts[0].down.rows()];
    for (&index, &weight) in chosen.iter().zip(weights) {
        let expert = &all.experts[index as usize];
        let inner = gate(all.gating, &linear(&expert.gate, 1, x), &linear(&expert.up, 1, x));
        add_scaled(&mut total, weight, &linear(&expert.down, 1, &inner));
    }
    total
}
