//! Gated DeltaNet: linear attention whose state is a matrix per head.

use std::ops::Range;

use plait_plan::{Activation, DeltaRule, HeadOrder, Op, Value, Vector};

use super::norm::{RmsNorm, to_length};
use crate::{Result, loader::Scope};

pub struct DeltaNet {
    key_heads: usize,
    value_heads: usize,
    key_width: usize,
    value_width: usize,
    /// Tokens that the convolution covers.
    reach: usize,
    norm: RmsNorm,
}

impl DeltaNet {
    pub fn new(model: Scope) -> Result<Self> {
        let config = model.config();
        let value_heads = config.size("linear_num_value_heads")?;
        Ok(Self {
            key_heads: config.size("linear_num_key_heads")?,
            value_heads,
            key_width: config.size("linear_key_head_dim")?,
            value_width: match config.is_gguf() {
                true => config.within("ssm.inner_size", value_heads..=1 << 20)? / value_heads,
                false => config.size("linear_value_head_dim")?,
            },
            reach: config.size("linear_conv_kernel_dim")?,
            norm: RmsNorm::new(model)?,
        })
    }

    pub fn apply(&self, layer: Scope, x: Value) -> Result<Value> {
        let Self { key_heads, value_heads, key_width, value_width, reach, norm } = *self;
        let (keys, values) = (key_heads * key_width, value_heads * value_width);
        let channels = 2 * keys + values;
        let parts = [0..keys, keys..2 * keys, 2 * keys..channels];

        let weights = layer.matrix("linear_attn.in_proj_qkv", channels, layer.width(x))?;
        let [query, key, value] =
            parts.clone().map(|part| layer.product(weights.slice_rows(part), x));
        let [gate, step, rate] = layer.linears(
            [
                ("linear_attn.in_proj_z", values),
                ("linear_attn.in_proj_a", value_heads),
                ("linear_attn.in_proj_b", value_heads),
            ],
            x,
        )?;

        let taps = layer.vector("linear_attn.conv1d", channels * reach)?;
        let convolve = |part, x| layer.convolve(taps_by_token(&taps, reach, &parts[part]), x);
        let convolved = [convolve(0, query?)?, convolve(1, key?)?, convolve(2, value?)?];
        let [query, key, value] = convolved.map(|x| layer.activate(Activation::Silu, x));
        let query = to_length(layer, (key_width as f32).sqrt().recip(), key_width, 1e-6, query?)?;
        let key = to_length(layer, 1.0, key_width, 1e-6, key?)?;
        let (decay, rate) = (decay(layer, step)?, layer.activate(Activation::Sigmoid, rate)?);

        let order = if layer.is_gguf() { HeadOrder::Cyclic } else { HeadOrder::Grouped };
        let state = layer.register(values * key_width);
        let rule = DeltaRule { key_heads, value_heads, key_width, value_width, order, state };
        let output = layer.op(Op::DeltaRule(rule), &[query, key, value?, decay, rate])?;
        let output = norm.heads(layer, "linear_attn.norm", value_width, output)?;
        let output = layer.gate(Activation::Silu, gate, output)?;
        layer.linear("linear_attn.out_proj", layer.width(x), output)
    }
}

/// Files keep each channel's taps together.
fn taps_by_token(taps: &[f32], reach: usize, channels: &Range<usize>) -> Vector {
    (0..reach).flat_map(|token| channels.clone().map(move |c| taps[c * reach + token])).collect()
}

/// `exp(-exp(A_log) * softplus(step + dt_bias))`
fn decay(layer: Scope, step: Value) -> Result<Value> {
    let step =
        layer.activate(Activation::Softplus, layer.add_bias("linear_attn.dt_bias", step)?)?;
    let stored = layer.vector("linear_attn.A_log", layer.width(step))?;
    let slope = if layer.is_gguf() { stored } else { stored.iter().map(|a| -a.exp()).collect() };
    layer.activate(Activation::Exp, layer.affine(step, slope, [0.0])?)
}
