//! Look-ups in the small files and metadata that describe a model.

use plait_weights::{Checkpoint, Container};
use serde_json::Value;

use crate::Result;

pub fn is_gguf(checkpoint: &Checkpoint) -> bool {
    matches!(checkpoint.container(), Container::Gguf)
}

/// A JSON file beside the weights, or null. A GGUF describes itself, and its neighbours may belong
/// to another model.
pub fn sidecar(checkpoint: &Checkpoint, file_name: &str) -> Result<Value> {
    if is_gguf(checkpoint) {
        return Ok(Value::Null);
    }
    Ok(checkpoint.sibling_json(file_name)?.unwrap_or_default())
}

/// The name of the architecture, as the model's own format spells it.
pub fn architecture(checkpoint: &Checkpoint) -> &str {
    let key = if is_gguf(checkpoint) { "general.architecture" } else { "model_type" };
    checkpoint.config()[key].as_str().unwrap_or_default()
}

/// RWKV releases often come without a config, so their tensors are asked too.
pub fn is_rwkv(checkpoint: &Checkpoint) -> bool {
    architecture(checkpoint).starts_with("rwkv")
        || ["blocks.0.att.r_k", "rwkv.blocks.0.att.r_k"]
            .iter()
            .any(|name| checkpoint.tensor(name).is_some())
}

pub fn token_id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
