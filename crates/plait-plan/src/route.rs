//! Choosing experts. It is cheap and has no use for vectors, so host backends share this code.

use std::sync::Arc;

use crate::Vector;

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// A softmax over the experts.
    Softmax,
    /// Each logit's sigmoid.
    Sigmoid,
    /// The square root of each logit's softplus.
    SqrtSoftplus,
}

/// Picks the best-scoring experts, and weights them by their share of the picked scores.
#[derive(Clone, Debug)]
pub struct Route {
    /// How many to pick.
    pub count: usize,
    /// How to score them.
    pub scoring: Scoring,
    /// Added to the scores for the choice, but not for the weights.
    pub bias: Option<Vector>,
    /// Replaces the choice: `count` experts for each token of the vocabulary.
    pub by_token: Option<Arc<[u32]>>,
    /// Per expert, multiplies its final weight.
    pub scale: Vector,
}

impl Route {
    /// Writes one token's route. `scores` is scratch space as long as `logits`.
    pub fn apply(&self, token: u32, logits: &[f32], scores: &mut [f32], route: &mut [f32]) {
        let peak = logits.iter().copied().fold(f32::MIN, f32::max);
        let score = |expert: usize| match (self.scoring, logits[expert]) {
            (Scoring::Softmax, x) => (x - peak).exp(),
            (Scoring::Sigmoid, x) => 1.0 / (1.0 + (-x).exp()),
            (Scoring::SqrtSoftplus, x) => (x.max(0.0) + (-x.abs()).exp().ln_1p()).sqrt(),
        };
        let (chosen, weights) = route.split_at_mut(self.count);
        if let Some(table) = &self.by_token {
            let listed = &table[token as usize * self.count..];
            chosen.iter_mut().zip(listed).for_each(|(slot, &expert)| *slot = expert as f32);
        } else {
            match &self.bias {
                Some(bias) => (0..logits.len()).for_each(|e| scores[e] = score(e) + bias[e]),
                // Every scoring rises with the logit.
                None => scores.copy_from_slice(logits),
            }
            for slot in chosen.iter_mut() {
                *slot = take_best(scores) as f32;
            }
        }
        chosen.sort_unstable_by(f32::total_cmp);
        let total = chosen.iter().map(|&expert| score(expert as usize)).sum::<f32>() + 1e-20;
        for (weight, &expert) in weights.iter_mut().zip(&*chosen) {
            *weight = score(expert as usize) / total * self.scale[expert as usize];
        }
    }
}

/// Strikes out the highest score and returns its index, the lowest one in a tie.
fn take_best(scores: &mut [f32]) -> usize {
    let best = (1..scores.len()).fold(0, |best, i| if scores[i] > scores[best] { i } else { best });
    scores[best] = f32::NEG_INFINITY;
    best
}
