//! RWKV-7's time mix: a generalised delta rule, steered through low-rank projections.

use plait_plan::{
    Activation::{Exp, Sigmoid, Tanh},
    Op, Value, Vector, Wkv,
};
use plait_weights::Matrix;

use super::norm::{layer_norm, to_length};
use crate::{Result, loader::Scope};

/// Blends each token with the one before, of which it takes `shares`.
pub fn shift(layer: Scope, shares: &[f32], x: Value) -> Result<Value> {
    let own = shares.iter().map(|share| 1.0 - share);
    layer.convolve(shares.iter().copied().chain(own).collect(), x)
}

pub struct TimeMix {
    pub head: usize,
    /// Whether the low-rank matrices are stored with a row per input.
    pub transposed: bool,
    /// The first layer's value, which the later ones blend in.
    pub first_value: Option<Value>,
}

impl TimeMix {
    pub fn apply(&mut self, layer: Scope, x: Value) -> Result<Value> {
        let (head, width) = (self.head, layer.width(x));
        let mut inputs = [x; 6];
        for (input, shares) in inputs.iter_mut().zip(shift_shares(layer, width)?.chunks(width)) {
            *input = shift(layer, shares, x)?;
        }
        let [for_r, for_w, for_k, for_v, for_a, for_g] = inputs;

        // Operations of a kind stay together, so that backends can run them as one job.
        let query = layer.linear("att.receptance", width, for_r)?;
        let key = layer.linear("att.key", width, for_k)?;
        let mut value = layer.linear("att.value", width, for_v)?;
        let (w, w2) = self.low_rank(layer, 'w', "decay_low_rank_dim", for_w)?;
        let (a, a2) = self.low_rank(layer, 'a', "a_low_rank_dim", for_a)?;
        let (g, g2) = self.low_rank(layer, 'g', "gate_low_rank_dim", for_g)?;
        let v = self
            .first_value
            .map(|_| self.low_rank(layer, 'v', "v_low_rank_dim", for_v))
            .transpose()?;
        let (w, g) = (layer.activate(Tanh, w)?, layer.activate(Sigmoid, g)?);
        let (w, a, gate) = (layer.product(w2, w)?, layer.product(a2, a)?, layer.product(g2, g)?);

        if let Some((first, (v, v2))) = self.first_value.zip(v) {
            let blend = layer.add_bias("att.v0", layer.product(v2, v)?)?;
            let difference = layer.add(first, layer.scale(value, -1.0)?)?;
            value = layer.add(value, layer.gate(Sigmoid, blend, difference)?)?;
        }
        self.first_value.get_or_insert(value);
        let w = layer.activate(Sigmoid, layer.add_bias("att.w0", w)?)?;
        let decay = layer.activate(Exp, layer.scale(w, -(-0.5_f32).exp())?)?;
        let rate = layer.activate(Sigmoid, layer.add_bias("att.a0", a)?)?;
        let probe = layer.affine(key, layer.vector("att.k_k", width)?, [0.0])?;
        let probe = to_length(layer, 1.0, head, 1e-24, probe)?;
        let erase = layer.multiply(probe, rate)?;
        let pull = layer.vector("att.k_a", width)?;
        let rest: Vector = pull.iter().map(|pull| 1.0 - pull).collect();
        let key = layer.multiply(key, layer.affine(rate, pull, rest)?)?;

        let wkv = Wkv { head, state: layer.register(width * head) };
        let output = layer.op(Op::Wkv(wkv), &[query, key, value, decay, probe, erase])?;
        let output = layer_norm(layer, "att.ln_x", head, 64e-5, output)?;
        let affinity =
            layer.affine(layer.multiply(query, key)?, layer.vector("att.r_k", width)?, [0.0])?;
        let bonus = layer.multiply(value, layer.op(Op::Sum(head), &[affinity])?)?;
        layer.linear("att.output", width, layer.multiply(layer.add(output, bonus)?, gate)?)
    }

    /// Projects `x` by the first matrix of a pair, and returns that with the second matrix.
    fn low_rank(
        &self,
        layer: Scope,
        letter: char,
        rank_key: &str,
        x: Value,
    ) -> Result<(Value, Matrix)> {
        let [first, second] = [1, 2].map(|half| format!("att.{letter}{half}"));
        let rank = layer.size_or_axis(rank_key, &first, usize::from(self.transposed))?;
        let matrix = |name, rows, columns| match self.transposed {
            true => layer.matrix(name, columns, rows).map(|matrix| matrix.transposed()),
            false => layer.matrix(name, rows, columns),
        };
        let width = layer.width(x);
        Ok((layer.product(matrix(&first, rank, width)?, x)?, matrix(&second, width, rank)?))
    }
}

/// The previous token's share of each of the six inputs, which some files hold as one tensor.
fn shift_shares(layer: Scope, width: usize) -> Result<Vector> {
    if layer.is_gguf() || layer.has("att.x_x") {
        return layer.vector("att.x_x", 6 * width);
    }
    let each = "rwkvag".chars().map(|letter| layer.vector(&format!("att.x_{letter}"), width));
    Ok(each.collect::<Result<Vec<_>>>()?.concat().into())
}
