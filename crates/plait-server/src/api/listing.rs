//! The served model, as each API lists it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use axum::{Json, extract::State};
use serde_json::{Value, json};

use crate::{Served, fields::unix_seconds, server::Shared};

/// Clients choose features by this, so it is that of an Ollama with all that plait offers.
const OLLAMA_VERSION: &str = "0.13.0";

/// OpenAI and Anthropic share the route, so the list has the fields of both.
pub async fn models(state: State<Arc<Shared>>) -> Json<Value> {
    let Json(model) = model(state).await;
    let id = &model["id"];
    Json(json!({
        "object": "list", "data": [model], "has_more": false, "first_id": id,
        "last_id": id,
    }))
}

pub async fn model(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let served = &shared.served;
    Json(json!({
        "id": served.name,
        "object": "model",
        "created": unix_seconds(served.facts.modified),
        "owned_by": "plait",
        "type": "model",
        "display_name": served.name,
        "created_at": modified(served),
        "lifecycle": "active",
    "max_input_tokens": served.setup.context(),
    "max_model_len": served.setup.context(),
    }))
}

pub async fn tags(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let (served, facts) = (&shared.served, &shared.served.facts);
    // Clients only compare digests, so there is no need to read the weights for one.
    let mut digest = DefaultHasher::new();
    (&served.name, facts.file_bytes, facts.modified).hash(&mut digest);
    Json(json!({"models": [{
        "name": served.name,
        "model": served.name,
        "modified_at": modified(served),
        "size": facts.file_bytes,
        "digest": format!("{:016x}", digest.finish()).repeat(4),
        "details": details(served),
        "context_length": served.setup.context(),
    }]}))
}

pub async fn show(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let (served, family) = (&shared.served, &shared.served.facts.family);
    let chat = served.chat().ok();
    let tools = chat.map(|_| "tools");
    let thinking = chat.filter(|chat| chat.can_think()).map(|_| "thinking");
    Json(json!({
        "modelfile": "",
        "template": "",
        "modified_at": modified(served),
        "details": details(served),
        "capabilities": Vec::from_iter([Some("completion"), tools, thinking].into_iter().flatten()),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": served.facts.parameters,
            format!("{family}.context_length"): served.setup.context(),
        },
    }))
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": OLLAMA_VERSION, "plait": env!("CARGO_PKG_VERSION")}))
}

fn details(served: &Served) -> Value {
    let facts = &served.facts;
    let parameter_size = match facts.parameters as f64 {
        count if count >= 1e9 => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    json!({
        "parent_model": "",
        "format": facts.container,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": parameter_size,
        "quantization_level": facts.format,
    })
}

fn modified(served: &Served) -> String {
    humantime::format_rfc3339_seconds(served.facts.modified).to_string()
}
