//! Grouped-query attention.

use plait_plan::{Activation, Attention, Log, Op, Source, Value, Visible};

use super::{norm::RmsNorm, rotary::Rotary};
use crate::{Result, loader::Scope};

/// The sizes of attention's heads.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub kv_count: usize,
    pub width: usize,
}

impl Heads {
    pub fn new(model: Scope) -> Result<Self> {
        let config = model.config();
        let count = config.size("num_attention_heads")?;
        let kv_count = config.size_or("num_key_value_heads", count)?;
        let width = config.size_or("head_dim", config.size("hidden_size")? / count)?;
        Ok(Self { count, kv_count, width })
    }

    /// Attention over `sources`, with the usual scale of one over the root of the width.
    pub fn over(self, sources: &[Source]) -> Attention {
        Attention {
            heads: self.count,
            kv_heads: self.kv_count,
            value_width: self.width,
            scale: (self.width as f32).sqrt().recip(),
            sinks: None,
            sources: sources.to_vec(),
        }
    }
}

/// Logs each token's keys and values, keeping a `window` of them or all.
pub fn remember(layer: Scope, key: Value, value: Value, window: Option<usize>) -> Result<Source> {
    let log = |entry| layer.log(Log { window, ..Log::of_width(layer.width(entry)) }, entry);
    Ok(Source { keys: log(key)?, values: log(value)?, visible: Visible::All })
}

/// The attention layer of Llama and its descendants.
pub struct SelfAttention {
    pub heads: Heads,
    pub rotary: Rotary,
    /// Normalises each query and key head before it is turned.
    pub norm: Option<RmsNorm>,
    /// Whether each query head is followed by a gate for its output.
    pub gated: bool,
}

impl SelfAttention {
    pub fn apply(&self, layer: Scope, x: Value) -> Result<Value> {
        let Heads { count, kv_count, width } = self.heads;
        let query_width = if self.gated { 2 * width } else { width };
        let [projected, key, value] = layer.linears(
            [
                ("self_attn.q_proj", count * query_width),
                ("self_attn.k_proj", kv_count * width),
                ("self_attn.v_proj", kv_count * width),
            ],
            x,
        )?;
        let prepare = |name, x| {
            let x = self.norm.map_or(Ok(x), |norm| norm.heads(layer, name, width, x))?;
            self.rotary.apply(layer, x)
        };
        let source = remember(layer, prepare("self_attn.k_norm", key)?, value, None)?;
        let query =
            if self.gated { layer.slice(projected, query_width, 0..width)? } else { projected };
        let query = prepare("self_attn.q_norm", query)?;
        let mut output = layer.op(Op::Attention(self.heads.over(&[source])), &[query])?;
        if self.gated {
            let gate = layer.slice(projected, query_width, width..query_width)?;
            output = layer.gate(Activation::Sigmoid, gate, output)?;
        }
        layer.linear("self_attn.o_proj", layer.width(x), output)
    }
}
