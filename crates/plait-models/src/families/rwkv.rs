//! RWKV-7, and RWKV-X, which adds a block of sparse attention after every few of its blocks.
//!
//! Releases come without settings, so sizes fall back on the shapes of tensors.

use plait_plan::{Activation, Log, Op, Pool, Ranking, Select, Source, Value, Visible};

use super::{Bare, Family};
use crate::{
    Result,
    layers::{
        attention::{Heads, remember},
        norm::layer_norm,
        time_mix::{TimeMix, shift},
    },
    loader::{Names, Scope},
};

/// Neither model has positions to run out of.
const CONTEXT: usize = 1 << 20;
const SPARSE_HEAD: usize = 64;

pub const RWKV7: Family = Family {
    name: "RWKV-7",
    model_types: &["rwkv7"],
    architectures: &["rwkv7"],
    gguf_names: GGUF_NAMES,
    bare: Some(Bare { marker: "blocks.0.att.r_k", context: CONTEXT }),
    build: |model| build(model, None),
};

pub const RWKV_X: Family = Family {
    name: "RWKV-X",
    model_types: &["rwkv_x"],
    architectures: &[],
    gguf_names: GGUF_NAMES,
    bare: Some(Bare { marker: "moba.0.ln1.weight", context: CONTEXT }),
    build: |model| build(model, Some(model.length_of("moba", "n_moba_layer", "ln1")?)),
};

fn build(model: Scope, sparse_blocks: Option<usize>) -> Result<Value> {
    let ported = !model.is_gguf() && model.has("embeddings");
    let model = if ported { model.renamed(FLA_NAMES) } else { model };
    let blocks = model.length_of("blocks", "num_hidden_layers", "ln1")?;
    if let Some(sparse) = sparse_blocks.filter(|&sparse| !blocks.is_multiple_of(sparse)) {
        return Err(model.error(format!("{sparse} sparse blocks do not divide {blocks} blocks")));
    }
    let first = model.layer("blocks", 0);
    let vocabulary = model.size_or_axis("vocab_size", "emb", 0)?;
    let table = model.matrix("emb", vocabulary, model.size_or_axis("hidden_size", "emb", 1)?)?;
    let head = first.size_or_axis("head_dim", "att.r_k", 1)?;
    let mut time_mix = TimeMix { head, transposed: !model.is_gguf() && !ported, first_value: None };

    let mut x = norm(model, "blocks.0.ln0", model.op(Op::Embed(table), &[])?)?;
    for index in 0..blocks {
        let layer = model.layer("blocks", index);
        layer.describe("RWKV-7");
        x = block(layer, x, |x| time_mix.apply(layer, x))?;
        let interval = sparse_blocks.map(|sparse| blocks / sparse);
        if let Some(interval) = interval.filter(|&interval| (index + 1).is_multiple_of(interval)) {
            let layer = model.layer("moba", index / interval);
            layer.describe("sparse attention");
            x = block(layer, x, |x| chunk_attention(layer, x))?;
        }
    }
    model.linear("head", vocabulary, norm(model, "ln_out", x)?)
}

fn norm(scope: Scope, name: &str, x: Value) -> Result<Value> {
    layer_norm(scope, name, scope.width(x), scope.config().number_or("norm_eps", 1e-5)? as f32, x)
}

fn block(layer: Scope, x: Value, mixer: impl FnOnce(Value) -> Result<Value>) -> Result<Value> {
    let x = layer.add(x, mixer(norm(layer, "ln1", x)?)?)?;
    layer.add(x, channel_mix(layer.feed_forward(), norm(layer, "ln2", x)?)?)
}

fn channel_mix(layer: Scope, x: Value) -> Result<Value> {
    let (width, inner) = (layer.width(x), layer.size_or_axis("intermediate_size", "ffn.key", 0)?);
    let key = layer.linear("ffn.key", inner, shift(layer, &layer.vector("ffn.x_k", width)?, x)?)?;
    layer.linear("ffn.value", width, layer.activate(Activation::ReluSquared, key)?)
}

/// Attends to the token's own chunk, and to the earlier ones whose mean keys suit its query best.
fn chunk_attention(layer: Scope, x: Value) -> Result<Value> {
    let (config, width) = (layer.config(), layer.width(x));
    let (chunk, count) =
        (config.size_or("moba_chunk_size", 2048)?, config.size_or("moba_topk", 3)?);
    let [query, key, value] =
        layer.linears(["att.receptance", "att.key", "att.value"].map(|name| (name, width)), x)?;
    let source = Source { visible: Visible::Selected(chunk), ..remember(layer, key, value, None)? };
    let mean = Pool { values: source.keys, stride: chunk, blocks: 1, scores: None };
    let mean = layer.op(Op::Pool(mean), &[])?;
    let keys = layer.log(Log { stride: chunk, exact: true, ..Log::of_width(width) }, mean)?;

    let selection =
        layer.op(Op::Select(Select { keys, count, ranking: Ranking::Chunks }), &[query])?;
    let heads =
        Heads { count: width / SPARSE_HEAD, kv_count: width / SPARSE_HEAD, width: SPARSE_HEAD };
    let output = layer.op(Op::Attention(heads.over(&[source])), &[query, selection])?;
    layer.linear("att.output", width, output)
}

const GGUF_NAMES: Names = &[
    ("head_dim", "wkv.head_size"),
    ("norm_eps", "attention.layer_norm_epsilon"),
    ("emb", "token_embd"),
    ("blocks.0.ln0", "token_embd_norm"),
    ("ln_out", "output_norm"),
    ("head", "output"),
    ("ln1", "attn_norm"),
    ("ln2", "attn_norm_2"),
    ("att.x_x", "time_mix_lerp_fused"),
    ("att.ln_x", "time_mix_ln"),
    ("att.", "time_mix_"),
    ("ffn.x_k", "channel_mix_lerp_k"),
    ("ffn.", "channel_mix_"),
];

/// The names in the port to flash-linear-attention, which most safetensors releases use.
const FLA_NAMES: Names = &[
    ("blocks", "layers"),
    ("emb", "embeddings"),
    ("blocks.0.ln0", "layers.0.pre_norm"),
    ("ln_out", "norm"),
    ("head", "lm_head"),
    ("ln1", "attn_norm"),
    ("ln2", "ffn_norm"),
    ("att.receptance", "attn.r_proj"),
    ("att.key", "attn.k_proj"),
    ("att.value", "attn.v_proj"),
    ("att.output", "attn.o_proj"),
    ("att.ln_x", "attn.g_norm"),
    ("att.w0", "attn.w_lora.lora.2.bias"),
    ("att.w1", "attn.w_lora.lora.0"),
    ("att.w2", "attn.w_lora.lora.2"),
    ("att.a0", "attn.a_lora.lora.2.bias"),
    ("att.a1", "attn.a_lora.lora.0"),
    ("att.a2", "attn.a_lora.lora.2"),
    ("att.v0", "attn.v_lora.lora.2.bias"),
    ("att.v1", "attn.v_lora.lora.0"),
    ("att.v2", "attn.v_lora.lora.2"),
    ("att.g1", "attn.g_lora.lora.0"),
    ("att.g2", "attn.g_lora.lora.2"),
    ("att.", "attn."),
];
