//! Llama, and Qwen 3, which adds a norm to each query and key head.

use plait_plan::Value;

use super::Family;
use crate::{
    Result,
    layers::{
        attention::{Heads, SelfAttention},
        decoder::Decoder,
        feed_forward::Mlp,
        norm::RmsNorm,
        rotary::Rotary,
    },
    loader::Scope,
};

pub const LLAMA: Family = Family {
    name: "Llama",
    model_types: &["llama"],
    architectures: &["llama"],
    gguf_names: &[],
    bare: None,
    // The converter reorders Llama's query and key rows so that the pairs are adjacent.
    build: |model| build(model, None, model.is_gguf()),
};

pub const QWEN3: Family = Family {
    name: "Qwen 3",
    model_types: &["qwen3"],
    architectures: &["qwen3"],
    gguf_names: &[],
    bare: None,
    build: |model| build(model, Some(RmsNorm::new(model)?), false),
};

fn build(model: Scope, head_norm: Option<RmsNorm>, adjacent_pairs: bool) -> Result<Value> {
    model.config().require("use_sliding_window", &[false.into()])?;
    let decoder = Decoder::new(model)?;
    let heads = Heads::new(model)?;
    let rotary = Rotary::new(model, heads.width, adjacent_pairs)?;
    let attention = SelfAttention { heads, rotary, norm: head_norm, gated: false };
    let mlp = Mlp::swiglu(model, "intermediate_size")?;

    let mut x = decoder.embed()?;
    for index in 0..model.layer_count()? {
        let layer = model.layer("layers", index);
        layer.describe("attention");
        x = decoder.block(
            layer,
            x,
            |x| attention.apply(layer, x),
            |x| mlp.apply(layer, "mlp", x),
        )?;
    }
    decoder.logits(x)
}
