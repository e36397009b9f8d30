//! GLM 5: latent attention over the tokens that an indexer selects, and a mixture of experts.

use plait_plan::{Attention, Log, Op, Rope, Scoring, Source, Value, Visible};
use plait_weights::Matrix;

use super::Family;
use crate::{
    Result,
    layers::{
        attention::Heads,
        decoder::{Decoder, EXTRA_LAYER},
        feed_forward::{Mixture, Mlp},
        indexer::Indexer,
        norm::{RmsNorm, layer_norm},
        rotary::Rotary,
    },
    loader::{Config, Names, Scope},
};

pub const FAMILY: Family = Family {
    name: "GLM 5",
    model_types: &["glm_moe_dsa"],
    architectures: &["glm-dsa"],
    gguf_names: GGUF_NAMES,
    bare: None,
    build,
};

/// The norms inside attention ignore the model's epsilon.
const INNER_NORM: RmsNorm = RmsNorm { epsilon: 1e-6, offset: 0.0 };

fn build(model: Scope) -> Result<Value> {
    let config = model.config();
    let decoder = Decoder::new(model)?;
    let mut attention = LatentAttention::new(model)?;

    let mut x = decoder.embed()?;
    for index in 0..model.layer_count()? {
        let layer = model.layer("layers", index);
        let indexes = has_indexer(config, index)?;
        if index == 0 && !indexes {
            return Err(layer.error("the first layer has no indexer"));
        }
        layer.describe(if indexes {
            "latent attention"
        } else {
            "latent attention, shared selection"
        });
        let mixer = |x| attention.apply(layer, indexes, x);
        x = decoder.block(layer, x, mixer, |x| feed_forward(layer, index, x))?;
    }
    let hidden = decoder.hidden(x)?;
    if let Some(files) = model.head_files() {
        let layer = files.layer("layers", model.layer_count()?);
        let indexes = layer.has("self_attn.indexer.wk");
        attention.selection = None;
        decoder.predict_further(layer, EXTRA_LAYER, hidden, |x| {
            decoder.block(layer, x, |x| attention.apply(layer, indexes, x), |x| experts(layer, x))
        })?;
    }
    decoder.project(hidden)
}

fn has_indexer(config: &Config, index: usize) -> Result<bool> {
    if config.get("indexer_types").is_some() {
        return config.layer_is("indexer_types", index, ["full", "shared"]);
    }
    config.require("index_topk_pattern", &[])?;
    // Early GGUF files of GLM 5.2 lack the list, and only their context tells them from GLM 5.1.
    let is_5_2 = config.is_gguf() && config.number("max_position_embeddings")? >= 1_048_576.0;
    let period = config.size_or("index_topk_freq", if is_5_2 { 4 } else { 1 })?;
    let leading = config.size_or("index_skip_topk_offset", if is_5_2 { 3 } else { 2 })?;
    Ok((index + 1).saturating_sub(leading).is_multiple_of(period))
}

/// Caches one compact vector per token. The projections that would expand it into keys and values
/// are applied to the query and the output instead.
struct LatentAttention {
    heads: usize,
    /// Widths: of the latent, of the unturned and turned parts of a query head, and of a value.
    latent: usize,
    plain: usize,
    turned: usize,
    value: usize,
    rotary: Rotary,
    indexer: Indexer,
    /// The latest indexer's choice. A head with no indexer of its own attends to every token.
    selection: Option<Value>,
}

impl LatentAttention {
    fn new(model: Scope) -> Result<Self> {
        let config = model.config();
        config.require("factor", &[1.0.into()])?;
        config.require("rope_interleave", &[true.into()])?;
        config.require("indexer_rope_interleave", &[true.into()])?;
        let turned = config.size("qk_rope_head_dim")?;
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            latent: config.size("kv_lora_rank")?,
            plain: match config.is_gguf() {
                true => config.within("attention.key_length_mla", turned + 1..=1 << 20)? - turned,
                false => config.size("qk_nope_head_dim")?,
            },
            turned,
            value: config.size("v_head_dim")?,
            rotary: Rotary::new(model, turned, true)?,
            indexer: Indexer::new(model)?,
            selection: None,
        })
    }

    fn apply(&mut self, layer: Scope, indexes: bool, x: Value) -> Result<Value> {
        let Self { heads, latent, plain, turned, rotary, .. } = *self;
        let (head, entry) = (plain + turned, latent + turned);
        let rank = layer.config().size("q_lora_rank")?;
        let [low, kv] = layer
            .linears([("self_attn.q_a_proj", rank), ("self_attn.kv_a_proj_with_mqa", entry)], x)?;
        let low = INNER_NORM.row(layer, "self_attn.q_a_layernorm", low)?;
        let compact = INNER_NORM.row(
            layer,
            "self_attn.kv_a_layernorm",
            layer.slice(kv, entry, 0..latent)?,
        )?;
        let position = rotary.apply(layer, layer.slice(kv, entry, latent..entry)?)?;
        let log =
            layer.log(Log::of_width(entry), layer.op(Op::Concat(1), &[compact, position])?)?;
        if indexes {
            self.selection = Some(self.select(layer, low, x)?);
        }

        let (to_latent, to_value) = self.expansions(layer)?;
        let by_head = |weights, x| layer.op(Op::Linear { weights, groups: heads }, &[x]);
        let query = layer.linear("self_attn.q_b_proj", heads * head, low)?;
        let position = rotary.apply(layer, layer.slice(query, head, plain..head)?)?;
        let content = by_head(to_latent, layer.slice(query, head, 0..plain)?)?;
        let query = layer.op(Op::Concat(heads), &[content, position])?;
        let visible = self.selection.map_or(Visible::All, |_| Visible::Selected(1));
        let source = Source { keys: log, values: log, visible };
        let attention = Heads { count: heads, kv_count: 1, width: head }.over(&[source]);
        let attention = Op::Attention(Attention { value_width: latent, ..attention });
        let inputs: Vec<Value> = [query].into_iter().chain(self.selection).collect();
        let output = by_head(to_value, layer.op(attention, &inputs)?)?;
        layer.linear("self_attn.o_proj", layer.width(x), output)
    }

    fn select(&self, layer: Scope, low: Value, x: Value) -> Result<Value> {
        let head = self.indexer.width;
        let rotary = Rotary { rope: Rope { head, ..self.rotary.rope }, ..self.rotary };
        let key = layer.linear("self_attn.indexer.wk", head, x)?;
        let key = layer_norm(layer, "self_attn.indexer.k_norm", head, INNER_NORM.epsilon, key)?;
        let keys = layer.log(Log::of_width(head), rotary.apply(layer, key)?)?;
        self.indexer.select(layer, "self_attn.indexer", keys, rotary, low, x)
    }

    /// Every head's key projection, transposed, and every head's value projection.
    fn expansions(&self, layer: Scope) -> Result<(Matrix, Matrix)> {
        let Self { heads, latent, plain, value, .. } = *self;
        if layer.is_gguf() {
            let keys = layer.matrix("attn_k_b", heads * latent, plain)?;
            return Ok((keys, layer.matrix("attn_v_b", heads * value, latent)?));
        }
        let both = layer.matrix("self_attn.kv_b_proj", heads * (plain + value), latent)?;
        let starts = (0..heads).map(|head| head * (plain + value));
        let keys = starts.clone().map(|start| both.slice_rows(start..start + plain).transposed());
        let values = starts.map(|start| both.slice_rows(start + plain..start + plain + value));
        Ok((stack(keys.collect())?, stack(values.collect())?))
    }
}

/// Copies matrices of one shape and format into one.
fn stack(parts: Vec<Matrix>) -> Result<Matrix> {
    let (first, mut bytes) = (&parts[0], Vec::new());
    for part in &parts {
        bytes.extend_from_slice(part.read_rows(0..part.rows(), &mut Vec::new()));
    }
    let rows = parts.len() * first.rows();
    Ok(Matrix::from_bytes(first.name(), first.format(), rows, first.columns(), bytes)?)
}

fn feed_forward(layer: Scope, index: usize, x: Value) -> Result<Value> {
    let config = layer.config();
    let dense = match config.get("mlp_layer_types") {
        Some(_) => config.layer_is("mlp_layer_types", index, ["dense", "sparse"])?,
        None => index < config.within("first_k_dense_replace", 0..=1 << 20)?,
    };
    if dense {
        return Mlp::swiglu(layer, "intermediate_size")?.apply(layer, "mlp", x);
    }
    experts(layer, x)
}

fn experts(layer: Scope, x: Value) -> Result<Value> {
    let each = Mlp::swiglu(layer, "moe_intermediate_size")?;
    let mut mixture =
        Mixture::new(layer, each, ["n_routed_experts", "num_experts_per_tok"], Scoring::Sigmoid)?;
    mixture.route.bias = Some(layer.vector("mlp.gate.e_score_correction_bias", mixture.experts())?);
    mixture.with_shared_experts(layer, "mlp", x)
}

const GGUF_NAMES: Names = &[
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("v_head_dim", "attention.value_length_mla"),
    ("indexer_types", "attention.indexer.types"),
    ("first_k_dense_replace", "leading_dense_block_count"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];
