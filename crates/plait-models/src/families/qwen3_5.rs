//! Qwen 3.5: gated DeltaNet with gated attention in every few layers, dense or with experts.

use plait_plan::{Activation, Scoring, Value};

use super::Family;
use crate::{
    Result,
    layers::{
        attention::{Heads, SelfAttention},
        decoder::{Decoder, EXTRA_LAYER},
        delta_net::DeltaNet,
        feed_forward::{Mixture, Mlp},
        rotary::Rotary,
    },
    loader::{Config, Names, Scope},
};

pub const FAMILY: Family = Family {
    name: "Qwen 3.5",
    model_types: &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
    architectures: &["qwen35", "qwen35moe"],
    gguf_names: GGUF_NAMES,
    bare: None,
    build,
};

fn build(model: Scope) -> Result<Value> {
    model.config().require("attn_output_gate", &[true.into()])?;
    if !model.config().is_gguf() {
        // Without this setting, the whole head would turn.
        model.config().number("partial_rotary_factor")?;
    }
    let mut decoder = Decoder::new(model)?;
    // Gains are stored less one, except in GGUF and inside DeltaNet.
    decoder.norm.offset = if model.is_gguf() { 0.0 } else { 1.0 };
    let heads = Heads::new(model)?;
    let rotary = Rotary::new(model, heads.width, false)?;
    let attention = SelfAttention { heads, rotary, norm: Some(decoder.norm), gated: true };
    let delta_net = DeltaNet::new(model)?;

    let mut x = decoder.embed()?;
    for index in 0..model.layer_count()? {
        let layer = model.layer("layers", index);
        let recurrent = is_recurrent(model.config(), index)?;
        layer.describe(if recurrent { "DeltaNet" } else { "attention" });
        let mixer =
            |x| if recurrent { delta_net.apply(layer, x) } else { attention.apply(layer, x) };
        x = decoder.block(layer, x, mixer, |x| feed_forward(layer, x))?;
    }
    let hidden = decoder.hidden(x)?;
    if let Some(files) = model.head_files().filter(|files| files.is_gguf() == model.is_gguf()) {
        let (layer, scope, names) = match files.is_gguf() {
            true => {
                let layer = files.layer("layers", model.layer_count()?);
                (layer, layer, EXTRA_LAYER)
            }
            false => (files.layer("mtp.layers", 0), files, HEAD_NAMES),
        };
        decoder.predict_further(scope, names, hidden, |x| {
            decoder.block(layer, x, |x| attention.apply(layer, x), |x| feed_forward(layer, x))
        })?;
    }
    decoder.project(hidden)
}

fn is_recurrent(config: &Config, index: usize) -> Result<bool> {
    if config.get("layer_types").is_some() {
        return config.layer_is("layer_types", index, ["linear_attention", "full_attention"]);
    }
    Ok(!(index + 1).is_multiple_of(config.size_or("full_attention_interval", 4)?))
}

fn feed_forward(layer: Scope, x: Value) -> Result<Value> {
    if layer.config().get("num_experts").is_none() {
        return Mlp::swiglu(layer, "intermediate_size")?.apply(layer, "mlp", x);
    }
    let each = Mlp::swiglu(layer, "moe_intermediate_size")?;
    let mixture =
        Mixture::new(layer, each, ["num_experts", "num_experts_per_tok"], Scoring::Softmax)?;
    let shared = Mlp::swiglu(layer, "shared_expert_intermediate_size")?;

    let logits = mixture.score(layer, "mlp.gate", x)?;
    let gate = layer.feed_forward().linear("mlp.shared_expert_gate", 1, x)?;
    let shared = shared.apply(layer, "mlp.shared_expert", x)?;
    let routed = mixture.apply(layer, "mlp.experts", logits, x)?;
    layer.add(routed, layer.multiply(shared, layer.activate(Activation::Sigmoid, gate)?)?)
}

const HEAD_NAMES: [&str; 4] =
    ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"];

const GGUF_NAMES: Names = &[
    ("layer_types", "attention.recurrent_layers"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];
