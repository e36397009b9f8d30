use plait_plan::StateLayout;
use serde_json::json;

use super::*;

#[test]
fn errors_name_the_file_and_the_cause() {
    let cases = [
        (
            "llama",
            "/model_type",
            json!("mamba"),
            "unknown architecture \"mamba\"; the known ones are llama,",
        ),
        (
            "llama",
            "/intermediate_size",
            json!(96),
            "mlp.gate_proj.weight has shape [64, 64], but the settings imply [96, 64]",
        ),
        ("llama", "/num_hidden_layers", json!(3), "tensor layers.2.input_layernorm is missing"),
        ("llama", "/num_hidden_layers", json!(1), "more layers than the 1 stated"),
        (
            "llama",
            "/num_hidden_layers",
            json!(1_u64 << 40),
            "num_hidden_layers is 1099511627776 and must be",
        ),
        ("llama", "/tie_word_embeddings", json!(false), "tensor lm_head is missing"),
        (
            "llama",
            "/rope_scaling/rope_type",
            json!("longrope"),
            "rope_type is \"longrope\", which is not supported",
        ),
        ("qwen3", "/rope_scaling", json!({"type": "dynamic", "factor": 2}), "type is \"dynamic\""),
        (
            "qwen3_5",
            "/layer_types/1",
            json!("mamba"),
            "linear_attention or full_attention for layer 1",
        ),
        (
            "qwen3_5_moe",
            "/num_experts_per_tok",
            json!(5),
            "is 5 and must be a whole number from 1 to 4",
        ),
        ("gemma4_e", "/num_kv_shared_layers", json!(4), "layer 0 has no cache to share"),
        ("gemma4_moe", "/per_layer_config/1", json!({"sliding_window": 4}), "per_layer_config is"),
        ("glm_moe_dsa", "/indexer_types/0", json!("shared"), "the first layer has no indexer"),
        (
            "glm_moe_dsa",
            "/quantization_config/quant_method",
            json!("awq"),
            "\"awq\", which is not supported",
        ),
        ("deepseek_v4", "/compress_ratios/1", json!(8), "compress_ratios is [0,8,128]"),
        ("deepseek_v4", "/n_routed_experts", json!(2), "tid2eid holds"),
    ];
    for (family, pointer, value, cause) in cases {
        let copy = Edited::of(family);
        copy.set(pointer, value);
        let message = load(copy.path()).unwrap_err().to_string();
        assert!(message.starts_with(copy.path().to_str().unwrap()), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn settings_alone_are_not_a_model() {
    let message = load(&fixtures().join("llama/config.json")).unwrap_err().to_string();
    assert!(message.contains("no weights"), "{message}");
}

/// The JSON pointer of every value inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(i, x)| (i.to_string(), x));
    let below = |(key, value): (String, &Value)| {
        pointers(value).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    fields.chain(items).flat_map(below).collect()
}

#[test]
fn any_one_wrong_setting_is_refused_or_runs() {
    let wrong = json!([0, 1, 3, 0.5, -1, 1 << 20, u64::MAX, 1e300, null, "x", [], true]);
    let (mut refused, mut ran) = (0, 0);
    for folder in entries(&fixtures()).iter().filter(|path| path.join("config.json").exists()) {
        let copy = Edited::of(folder.file_name().unwrap());
        for (pointer, value) in pointers(&copy.config)
            .iter()
            .flat_map(|pointer| wrong.as_array().unwrap().iter().map(move |value| (pointer, value)))
        {
            copy.set(pointer, value.clone());
            let Ok(checkpoint) = Checkpoint::open(copy.path()) else { continue };
            if let Ok(model) = plait_models::random(&checkpoint, "q4_k_m".parse().unwrap()) {
                StateLayout::new(&model.plan, &settings(CacheFormat::F16, model.context, 64));
            }
            match plait_models::load(&checkpoint) {
                Ok(model) => ran += logits(&model.plan, CacheFormat::F32, &[5], 1).len().min(1),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 1000 && ran > 100, "{refused} refused and {ran} ran");
}
