//! Other names for settings and tensors than those of the original release.

/// Pairs of an original name and another. An original that ends in a dot stands for a prefix.
pub type Names = &'static [(&'static str, &'static str)];

/// What GGUF calls the things that several families have.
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
    ("q_lora_rank", "attention.q_lora_rank"),
    ("index_n_heads", "attention.indexer.head_count"),
    ("index_head_dim", "attention.indexer.key_length"),
    ("index_topk", "attention.indexer.top_k"),
    ("num_experts", "expert_count"),
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("scoring_func", "expert_gating_func"),
    ("routed_scaling_factor", "expert_weights_scale"),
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
    ("hnorm", "nextn.hnorm"),
    ("eh_proj", "nextn.eh_proj"),
    ("shared_head.norm", "nextn.shared_head_norm"),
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

/// A name in GGUF. The family's own names come before the shared ones.
pub fn in_gguf(family: Names, name: &str) -> String {
    translate(&[family, SHARED], name)
}

/// The first match in `tables` wins. A name that is in none stays as it is.
pub fn translate(tables: &[Names], name: &str) -> String {
    let pairs = || tables.iter().copied().flatten();
    if let Some((_, other)) = pairs().find(|(original, _)| *original == name) {
        return (*other).to_owned();
    } else if let Some(stem) = name.strip_suffix(".bias") {
        return translate(tables, stem) + ".bias";
    }
    let mut prefixes = pairs().filter(|(original, _)| original.ends_with('.'));
    let renamed = prefixes.find_map(|(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?)));
    renamed.unwrap_or_else(|| name.to_owned())
}
