//! What GGUF calls the settings and tensors that several families share.

/// Pairs of a name in the original release and in GGUF, for settings and tensors alike.
pub type Names = &'static [(&'static str, &'static str)];

const SHARED: Names = &[
    ("max_position_embeddings", "context_length"),
    ("num_hidden_layers", "block_count"),
    ("hidden_size", "embedding_length"),
    ("hidden_act", "hidden_activation"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("qk_rope_head_dim", "rope.dimension_count"),
    ("rope_theta", "rope.freq_base"),
    ("rope_type", "rope.scaling.type"),
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
    ("mscale", "rope.scaling.attn_factor"),
    ("mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("enorm", "nextn.enorm"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
];

/// A family's own names come first. A name that is in neither list is the same in GGUF.
pub fn translate(family: Names, name: &str) -> String {
    match (family.iter().chain(SHARED).find(|pair| pair.0 == name), name.strip_suffix(".bias")) {
        (Some(pair), _) => pair.1.to_owned(),
        (None, Some(stem)) => translate(family, stem) + ".bias",
        (None, None) => name.to_owned(),
    }
}
