//! Gemma 4: sliding-window attention with a global layer after every few.
//!
//! The small models add an embedding for each layer, and their later layers share the keys and
//! values of earlier ones. One model has experts beside each dense network.

use plait_plan::{
    Activation::{Gelu, Tanh},
    Attention, Op, Pairing, Rope, Scoring, Source, Value, Visible,
};

use super::Family;
use crate::{
    Result,
    layers::{
        attention::{Heads, remember},
        decoder::Decoder,
        feed_forward::{Mixture, Mlp},
        norm::RmsNorm,
        rotary::{self, Rotary},
    },
    loader::{Config, Names, Scope},
};

pub const FAMILY: Family = Family {
    name: "Gemma 4",
    model_types: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    architectures: &["gemma4"],
    gguf_names: GGUF_NAMES,
    bare: None,
    build,
};

fn build(model: Scope) -> Result<Value> {
    let config = model.config();
    config.require("hidden_activation", &["gelu_pytorch_tanh".into()])?;
    config.require("use_bidirectional_attention", &["vision".into()])?;
    let decoder = Decoder::new(model)?;
    let (norm, count) = (decoder.norm, model.layer_count()?);
    let first_sharing = count - config.optional("num_kv_shared_layers", 0..=count)?.unwrap_or(0);
    let mut mixers = Mixer::both(model)?;

    let embedded = decoder.embed()?;
    let embedded = model.scale(embedded, (model.width(embedded) as f32).sqrt())?;
    let (mut x, layer_inputs) = (embedded, layer_inputs(model, norm, count, embedded)?);
    for index in 0..count {
        let (layer, shares) = (model.layer("layers", index), index >= first_sharing);
        let sliding = is_sliding(config, index)?;
        layer.describe(match (sliding, shares) {
            (true, false) => "sliding attention",
            (false, false) => "attention",
            (true, true) => "sliding attention, shared cache",
            (false, true) => "attention, shared cache",
        });
        x = mixers[usize::from(sliding)].block(layer, index, norm, shares, x)?;
        if let Some(inputs) = layer_inputs {
            let width = model.width(inputs) / count;
            let gate = layer.linear("per_layer_input_gate", width, x)?;
            let own = layer.slice(inputs, count * width, index * width..(index + 1) * width)?;
            let gated = layer.gate(Gelu, gate, own)?;
            let change = layer.linear("per_layer_projection", model.width(x), gated)?;
            x = layer.add(x, norm.row(layer, "post_per_layer_input_norm", change)?)?;
        }
        x = scale_output(layer, x)?;
    }

    let hidden = decoder.hidden(x)?;
    if let Some(files) = model.head_files().filter(|files| files.has("pre_projection")) {
        assistant(files, &mixers, embedded, hidden)?;
    }
    let logits = decoder.project(hidden)?;
    if config.get("final_logit_softcapping").is_none() {
        return Ok(logits);
    }
    let cap = config.number("final_logit_softcapping")? as f32;
    model.scale(model.activate(Tanh, model.scale(logits, cap.recip())?)?, cap)
}

fn is_sliding(config: &Config, index: usize) -> Result<bool> {
    config.layer_is("layer_types", index, ["sliding_attention", "full_attention"])
}

fn scale_output(layer: Scope, x: Value) -> Result<Value> {
    layer.affine(x, layer.vector("layer_scalar", 1)?, [0.0])
}

/// A multi-token head that is published apart: a few slim layers that read the model's last caches.
/// Every token gets a logit, where upstream may first narrow them down by clusters.
fn assistant(files: Scope, theirs: &[Mixer; 2], embedded: Value, hidden: Value) -> Result<()> {
    let (decoder, width) = (Decoder::new(files)?, files.width(hidden));
    let register = files.register(width);
    files.op(Op::Keep(register), &[hidden])?;
    let previous = files.op(Op::Recall(register), &[])?;
    let mut mixers = Mixer::both(files)?;
    for (ours, theirs) in mixers.iter_mut().zip(theirs) {
        ours.cache = theirs.cache.map(|cache| Source { visible: Visible::Earlier, ..cache });
    }

    let both = files.op(Op::Concat(1), &[embedded, previous])?;
    let mut x = files.linear("pre_projection", files.config().size("hidden_size")?, both)?;
    for index in 0..files.layer_count()? {
        let layer = files.layer("layers", index);
        let mixer = &mut mixers[usize::from(is_sliding(files.config(), index)?)];
        x = scale_output(layer, mixer.block(layer, index, decoder.norm, true, x)?)?;
    }
    let x = decoder.hidden(x)?;
    let hidden = files.linear("post_projection", width, x)?;
    files.declare_head(previous, decoder.project(x)?, hidden);
    Ok(())
}

/// Every layer's own view of the token: a table's row plus a projection of the embedding.
fn layer_inputs(model: Scope, norm: RmsNorm, layers: usize, x: Value) -> Result<Option<Value>> {
    let Some(width @ 1..) = model.config().optional("hidden_size_per_layer_input", 0..=1 << 20)?
    else {
        return Ok(None);
    };
    let projected = model.linear("per_layer_model_projection", layers * width, x)?;
    let projected = model.scale(projected, (model.width(x) as f32).sqrt().recip())?;
    let projected = norm.heads(model, "per_layer_projection_norm", width, projected)?;
    let rows = model.size_or_axis("vocab_size_per_layer_input", "embed_tokens_per_layer", 0)?;
    let table = model.matrix("embed_tokens_per_layer", rows, layers * width)?;
    let looked_up = model.scale(model.op(Op::Embed(table), &[])?, (width as f32).sqrt())?;
    model.scale(model.add(projected, looked_up)?, 0.5_f32.sqrt()).map(Some)
}

/// One of the two kinds of attention layer.
struct Mixer {
    rotary: Rotary,
    window: Option<usize>,
    /// The cache of the latest layer of this kind that has one.
    cache: Option<Source>,
}

impl Mixer {
    /// The global one and the local one.
    fn both(model: Scope) -> Result<[Self; 2]> {
        let local = Self::local(model)?;
        Ok([Self::global(model)?, local])
    }

    fn local(model: Scope) -> Result<Self> {
        let config = model.config();
        config.require("sliding_attention.rope_type", &["default".into()])?;
        config.require("sliding_attention.partial_rotary_factor", &[1.0.into()])?;
        let head = config.size("head_dim")?;
        let frequencies = rotary::frequencies(config.number("sliding_attention.rope_theta")?, head);
        Self::new(model, head, frequencies, Some(config.size("sliding_window")?))
    }

    /// Only the first few pairs turn, at the frequencies that they would have if all did.
    fn global(model: Scope) -> Result<Self> {
        let config = model.config();
        config.require("full_attention.rope_type", &["proportional".into()])?;
        config.require("full_attention.factor", &[1.0.into()])?;
        let head = config.size(&global_key(config, "head_dim", "global_head_dim")?)?;
        let frequencies = rotary::frequencies(config.number("full_attention.rope_theta")?, head);
        let mut frequencies = rotary::with_stored_divisors(model, frequencies)?;
        let share = config.number_or("full_attention.partial_rotary_factor", 1.0)?;
        let turning = frequencies.iter().rposition(|&x| x > 1e-25).map_or(0, |last| last + 1);
        frequencies.truncate(turning.min((share * head as f64) as usize / 2));
        Self::new(model, head, frequencies, None)
    }

    fn new(
        model: Scope,
        head: usize,
        frequencies: Vec<f64>,
        window: Option<usize>,
    ) -> Result<Self> {
        let rope = Rope { head, start: 0, pairing: Pairing::Apart(head / 2) };
        Ok(Self { rotary: Rotary::with(model, frequencies, rope)?, window, cache: None })
    }

    /// Attention and a feed-forward network, each between two norms.
    fn block(
        &mut self,
        layer: Scope,
        index: usize,
        norm: RmsNorm,
        shares: bool,
        x: Value,
    ) -> Result<Value> {
        let config = layer.config();
        let add = |x, name, change| layer.add(x, norm.row(layer, name, change)?);
        let mixed =
            self.apply(layer, index, norm, shares, norm.row(layer, "input_layernorm", x)?)?;
        let x = add(x, "post_attention_layernorm", mixed)?;
        let widening = if shares && config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        let mlp = Mlp::new(Gelu, widening * config.size_at("intermediate_size", index)?);
        add(x, "post_feedforward_layernorm", feed_forward(layer, norm, mlp, x)?)
    }

    fn apply(
        &mut self,
        layer: Scope,
        index: usize,
        norm: RmsNorm,
        shares: bool,
        x: Value,
    ) -> Result<Value> {
        let (config, width) = (layer.config(), self.rotary.rope.head);
        let one_projection = self.window.is_none() && config.flag("attention_k_eq_v")?;
        let global_count = global_key(config, "num_key_value_heads", "num_global_key_value_heads")?;
        let kv_count = match config.get(&global_count) {
            Some(_) if one_projection => config.size(&global_count)?,
            _ => config.size_at("num_key_value_heads", index)?,
        };
        let heads = Heads { count: config.size_at("num_attention_heads", index)?, kv_count, width };
        let prepare = |name, x| self.rotary.apply(layer, norm.heads(layer, name, width, x)?);

        let query = layer.linear("self_attn.q_proj", heads.count * width, x)?;
        if !shares {
            let key = layer.linear("self_attn.k_proj", kv_count * width, x)?;
            let left_out =
                self.window.is_none() && config.is_gguf() && !layer.has("self_attn.v_proj");
            let value = match one_projection || left_out {
                true => key,
                false => layer.linear("self_attn.v_proj", kv_count * width, x)?,
            };
            let value = norm.with_gain(layer, None, width, value)?;
            self.cache =
                Some(remember(layer, prepare("self_attn.k_norm", key)?, value, self.window)?);
        }
        let cache = self
            .cache
            .ok_or_else(|| layer.error(format!("layer {index} has no cache to share")))?;
        let attention = Op::Attention(Attention { scale: 1.0, ..heads.over(&[cache]) });
        let output = layer.op(attention, &[prepare("self_attn.q_norm", query)?])?;
        layer.linear("self_attn.o_proj", layer.width(x), output)
    }
}

/// The key of a global layer's setting: as `published`, or as transformers has `saved` it again.
fn global_key(config: &Config, saved: &str, published: &str) -> Result<String> {
    let layers = config.get("per_layer_config").and_then(|layers| layers.as_object());
    let mut keys =
        layers.into_iter().flatten().filter_map(|(_, layer)| layer.as_object()).flatten();
    if keys.any(|(key, _)| key != "head_dim" && key != "num_key_value_heads") {
        return Err(config.unsupported("per_layer_config"));
    }
    let first = layers.and_then(|layers| layers.keys().next());
    Ok(first.map_or(published.into(), |layer| format!("per_layer_config.{layer}.{saved}")))
}

/// The dense network, the router and the experts each read the stream through their own norm.
fn feed_forward(layer: Scope, norm: RmsNorm, mlp: Mlp, x: Value) -> Result<Value> {
    let (config, width) = (layer.config(), layer.width(x));
    let dense = mlp.apply(layer, "mlp", norm.row(layer, "pre_feedforward_layernorm", x)?)?;
    if !config.flag("enable_moe_block")? && !layer.has("router.proj") {
        return Ok(dense);
    }
    let each = Mlp::new(Gelu, config.size("moe_intermediate_size")?);
    let mut mixture =
        Mixture::new(layer, each, ["num_experts", "top_k_experts"], Scoring::Softmax)?;
    mixture.route.scale = layer.vector("router.per_expert_scale", mixture.experts())?;

    let dense = norm.row(layer, "post_feedforward_layernorm_1", dense)?;
    let input = norm.row(layer, "pre_feedforward_layernorm_2", x)?;
    let gain =
        layer.vector("router.scale", width)?.iter().map(|g| g / (width as f32).sqrt()).collect();
    let logits =
        mixture.score(layer, "router.proj", norm.with_gain(layer, Some(gain), width, x)?)?;
    let routed = mixture.apply(layer, "experts", logits, input)?;
    layer.add(dense, norm.row(layer, "post_feedforward_layernorm_2", routed)?)
}

const GGUF_NAMES: Names = &[
    ("layer_types", "attention.sliding_window_pattern"),
    ("head_dim", "attention.key_length_swa"),
    ("global_head_dim", "attention.key_length"),
    ("sliding_attention.rope_theta", "rope.freq_base_swa"),
    ("full_attention.rope_theta", "rope.freq_base"),
    ("full_attention.factor", "rope.scaling.factor"),
    ("num_kv_shared_layers", "attention.shared_kv_layers"),
    ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ("top_k_experts", "expert_used_count"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("pre_projection", "nextn.pre_projection"),
    ("post_projection", "nextn.post_projection"),
    ("layer_scalar", "layer_output_scale"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("experts.gate_up_proj", "ffn_gate_up_exps"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
];
