//! DeepSeek V4: attention over a short window and over compressed runs of older tokens, with
//! hyper-connections in place of the residual stream and experts in every layer.

use plait_plan::{
    Attention, Gating, Log, LogId, Op, Pairing, Pool, PoolScores, Rope, Scoring, Source, Value,
    Vector, Visible,
};

use super::Family;
use crate::{
    Result,
    layers::{
        attention::Heads,
        decoder::Decoder,
        feed_forward::{Mixture, Mlp},
        hyper_connection::HyperConnections,
        indexer::Indexer,
        norm::RmsNorm,
        rotary::{self, Rotary},
    },
    loader::{Names, Scope},
};

pub const FAMILY: Family = Family {
    name: "DeepSeek V4",
    model_types: &["deepseek_v4"],
    architectures: &["deepseek4"],
    gguf_names: GGUF_NAMES,
    bare: None,
    build,
};

/// Tokens per compressed entry, in layers that attend to a selection of them and to all of them.
const FINE: usize = 4;
const COARSE: usize = 128;

fn build(model: Scope) -> Result<Value> {
    let config = model.config();
    let decoder = Decoder::named(model, "embed", "head")?;
    let (norm, connections) = (decoder.norm, HyperConnections::new(model)?);
    let turned = config.size("qk_rope_head_dim")?;
    let plain = rotary::frequencies(config.number("rope_theta")?, turned);
    let stretched = rotary::stretched(model, config.number("compress_rope_theta")?, turned)?;
    config.require("attention_factor", &[1.0.into()])?;
    let (plain, stretched) = (Positions::new(model, plain)?, Positions::new(model, stretched)?);

    let block = |layer: Scope, index, ratio, streams| {
        let positions = if ratio == 0 { &plain } else { &stretched };
        let streams = connections.around(layer, "hc_attn", streams, |x| {
            attention(layer, norm, positions, ratio, norm.row(layer, "attn_norm", x)?)
        })?;
        connections.around(layer, "hc_ffn", streams, |x| {
            experts(layer, index, decoder.vocabulary(), norm.row(layer, "ffn_norm", x)?)
        })
    };

    let (mut streams, count) = (connections.spread(model, decoder.embed()?)?, model.layer_count()?);
    for index in 0..count {
        let layer = model.layer("layers", index);
        let ratio = config.within_at("compress_ratios", index, 0..=COARSE)?;
        layer.describe(match ratio {
            0 => "sliding attention",
            FINE => "compressed sparse attention",
            COARSE => "heavily compressed attention",
            _ => return Err(config.unsupported("compress_ratios")),
        });
        streams = block(layer, index, ratio, streams)?;
    }
    if let Some(files) = model.head_files() {
        let (layer, top, final_norm) = match files.is_gguf() {
            true => (files.layer("layers", count), files, "shared_head.norm"),
            false => (files.layer("mtp", 0), files.layer("mtp", 0), "norm"),
        };
        if layer.has("enorm") && (layer.has("e_proj") || layer.has("eh_proj")) {
            let previous = layer.previous(streams)?;
            let streams = block(layer, count, 0, join(layer, &decoder, previous)?)?;
            let x = norm.row(layer, final_norm, connections.collapse(top, "hc_head", streams)?)?;
            layer.declare_head(previous, decoder.project(x)?, streams);
        }
    }
    decoder.logits(connections.collapse(model, "hc_head", streams)?)
}

/// What the multi-token head starts from: each of the previous token's `streams`, projected
/// together with this token's embedding.
fn join(layer: Scope, decoder: &Decoder, streams: Value) -> Result<Value> {
    let token = decoder.norm.row(layer, "enorm", decoder.embed()?)?;
    let (width, all) = (layer.width(token), layer.width(streams));
    let streams = decoder.norm.heads(layer, "hnorm", width, streams)?;
    let own = layer.has("e_proj").then(|| layer.linear("e_proj", width, token)).transpose()?;
    let joined = (0..all).step_by(width).map(|start| {
        let stream = layer.slice(streams, all, start..start + width)?;
        match own {
            Some(own) => layer.add(own, layer.linear("h_proj", width, stream)?),
            None => layer.linear("eh_proj", width, layer.op(Op::Concat(1), &[token, stream])?),
        }
    });
    layer.op(Op::Concat(1), &joined.collect::<Result<Vec<_>>>()?)
}

/// Angles for adjacent pairs at the end of a head.
struct Positions {
    frequencies: Vec<f64>,
    forward: Value,
    backward: Value,
}

impl Positions {
    fn new(model: Scope, frequencies: Vec<f64>) -> Result<Self> {
        let angles =
            |sign: f64| model.op(Op::Angles(frequencies.iter().map(|x| sign * x).collect()), &[]);
        Ok(Self { forward: angles(1.0)?, backward: angles(-1.0)?, frequencies })
    }

    fn rotary(&self, angles: Value, head: usize) -> Rotary {
        let start = head.saturating_sub(2 * self.frequencies.len());
        Rotary { angles, rope: Rope { head, start, pairing: Pairing::Adjacent } }
    }

    /// The angles of some `tokens` ago: the present ones, turned back by a constant.
    fn earlier(&self, layer: Scope, tokens: usize) -> Result<Value> {
        let (pairs, back) =
            (self.frequencies.len(), self.frequencies.iter().map(|x| -x * tokens as f64));
        let back: Vector =
            back.clone().map(f64::cos).chain(back.map(f64::sin)).map(|x| x as f32).collect();
        let angles = layer.affine(self.forward, [0.0], back)?;
        let rope = Rope { head: 2 * pairs, start: 0, pairing: Pairing::Apart(pairs) };
        Rotary { angles, rope }.apply(layer, self.forward)
    }
}

/// One vector per entry is both key and value, so the output must be turned back.
fn attention(
    layer: Scope,
    norm: RmsNorm,
    positions: &Positions,
    ratio: usize,
    x: Value,
) -> Result<Value> {
    let (config, heads) = (layer.config(), Heads::new(layer)?);
    let (head, rotary) = (heads.width, positions.rotary(positions.forward, heads.width));
    let source = |log, visible| Source { keys: log, values: log, visible };

    let [low, kv] =
        layer.linears([("attn.wq_a", config.size("q_lora_rank")?), ("attn.wkv", head)], x)?;
    let low = norm.row(layer, "attn.q_norm", low)?;
    let kv = rotary.apply(layer, norm.row(layer, "attn.kv_norm", kv)?)?;
    let window = Log { window: Some(config.size("sliding_window")?), ..Log::of_width(head) };
    let mut sources = vec![source(layer.log(window, kv)?, Visible::All)];
    let mut selection = None;
    if ratio > 0 {
        let compress = |stem, width| compress(layer, stem, norm, positions, ratio, width, x);
        let visible = if ratio == FINE { Visible::Selected(1) } else { Visible::All };
        sources.push(source(compress("attn.compressor", head)?, visible));
        if ratio == FINE {
            let indexer = Indexer::new(layer)?;
            let keys = compress("attn.indexer.compressor", indexer.width)?;
            let rotary = positions.rotary(positions.forward, indexer.width);
            selection = Some(indexer.select(layer, "attn.indexer", keys, rotary, low, x)?);
        }
    }

    let query = layer.linear("attn.wq_b", heads.count * head, low)?;
    let query = rotary.apply(layer, norm.with_gain(layer, None, head, query)?)?;
    let sinks = Some(layer.vector("attn.attn_sink", heads.count)?);
    let inputs: Vec<Value> = [query].into_iter().chain(selection).collect();
    let output = layer.op(Op::Attention(Attention { sinks, ..heads.over(&sources) }), &inputs)?;
    let output = positions.rotary(positions.backward, head).apply(layer, output)?;

    let (groups, rank) = (config.size("o_groups")?, config.size("o_lora_rank")?);
    let weights = layer.matrix("attn.wo_a", groups * rank, heads.count * head / groups)?;
    layer.linear("attn.wo_b", layer.width(x), layer.op(Op::Linear { weights, groups }, &[output])?)
}

/// Logs a weighted average of every `ratio` tokens, at the position of the first.
/// A fine entry also takes in the run before its own.
fn compress(
    layer: Scope,
    stem: &str,
    norm: RmsNorm,
    positions: &Positions,
    ratio: usize,
    width: usize,
    x: Value,
) -> Result<LogId> {
    let blocks = if ratio == FINE { 2 } else { 1 };
    let [wkv, wgate, ape, gain] =
        ["wkv", "wgate", "ape", "norm"].map(|name| format!("{stem}.{name}"));
    let [values, scores] = layer.linears([(&wkv, blocks * width), (&wgate, blocks * width)], x)?;
    let recent = Log { window: Some(blocks * ratio), exact: true, ..Log::of_width(blocks * width) };
    let bias = layer.vector(&ape, ratio * blocks * width)?;
    let (values, scores) =
        (layer.log(recent, values)?, PoolScores { log: layer.log(recent, scores)?, bias });
    let entry =
        layer.op(Op::Pool(Pool { values, stride: ratio, blocks, scores: Some(scores) }), &[])?;
    let rotary = positions.rotary(positions.earlier(layer, ratio - 1)?, width);
    let entry = rotary.apply(layer, norm.row(layer, &gain, entry)?)?;
    layer.log(Log { stride: ratio, ..Log::of_width(width) }, entry)
}

/// The first layers choose experts by the token's id.
fn experts(layer: Scope, index: usize, vocabulary: usize, x: Value) -> Result<Value> {
    let config = layer.config();
    config.require("swiglu_clamp_shexp", config.get("swiglu_limit").cloned().as_slice())?;
    let plain = Mlp::swiglu(layer, "moe_intermediate_size")?;
    let gating =
        Gating { limit: Some(config.number_at("swiglu_limit", index)? as f32), ..plain.gating };
    let each = Mlp { names: ["w1", "w3", "w2"], gating, ..plain };
    let mut mixture = Mixture::new(
        layer,
        each,
        ["n_routed_experts", "num_experts_per_tok"],
        Scoring::SqrtSoftplus,
    )?;
    let (experts, route) = (mixture.experts(), &mut mixture.route);
    if index < config.within("num_hash_layers", 0..=1 << 20)? {
        route.by_token =
            Some(layer.indices("ffn.gate.tid2eid", vocabulary * route.count, experts)?);
    } else {
        route.bias = Some(layer.vector("ffn.gate.bias", experts)?);
    }
    mixture.with_shared_experts(layer, "ffn", x)
}

const GGUF_NAMES: Names = &[
    ("compress_ratios", "attention.compress_ratios"),
    ("compress_rope_theta", "attention.compress_rope_freq_base"),
    ("o_groups", "attention.output_group_count"),
    ("o_lora_rank", "attention.output_lora_rank"),
    ("hc_mult", "hyper_connection.count"),
    ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
    ("hc_eps", "hyper_connection.epsilon"),
    ("num_hash_layers", "hash_layer_count"),
    ("swiglu_limit", "swiglu_clamp_exp"),
    ("embed", "token_embd"),
    ("head", "output"),
    ("hc_head_fn", "output_hc_fn"),
    ("hc_head_base", "output_hc_base"),
    ("hc_head_scale", "output_hc_scale"),
    ("attn.wq_a", "attn_q_a"),
    ("attn.q_norm", "attn_q_a_norm"),
    ("attn.wq_b", "attn_q_b"),
    ("attn.wkv", "attn_kv"),
    ("attn.kv_norm", "attn_kv_a_norm"),
    ("attn.attn_sink", "attn_sinks"),
    ("attn.wo_a", "attn_output_a"),
    ("attn.wo_b", "attn_output_b"),
    ("attn.compressor.wkv", "attn_compressor_kv"),
    ("attn.compressor.wgate", "attn_compressor_gate"),
    ("attn.compressor.", "attn_compressor_"),
    ("attn.indexer.wq_b", "indexer.attn_q_b"),
    ("attn.indexer.weights_proj", "indexer.proj"),
    ("attn.indexer.compressor.wkv", "indexer_compressor_kv"),
    ("attn.indexer.compressor.wgate", "indexer_compressor_gate"),
    ("attn.indexer.compressor.", "indexer_compressor_"),
    ("ffn.gate", "ffn_gate_inp"),
    ("ffn.gate.bias", "exp_probs_b.bias"),
    ("ffn.gate.tid2eid", "ffn_gate_tid2eid"),
    ("ffn.experts.w1", "ffn_gate_exps"),
    ("ffn.experts.w3", "ffn_up_exps"),
    ("ffn.experts.w2", "ffn_down_exps"),
    ("ffn.shared_experts.w1", "ffn_gate_shexp"),
    ("ffn.shared_experts.w3", "ffn_up_shexp"),
    ("ffn.shared_experts.w2", "ffn_down_shexp"),
];
