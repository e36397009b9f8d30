//! The adapters, one file for each API.

mod anthropic;
mod chat;
mod completions;
mod listing;
mod ollama;
mod openai;
mod responses;

use std::sync::Arc;

use axum::{
    Json, Router,
    http::{HeaderValue, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::{get, post},
};

use crate::{exchange::answer, problem::Problem, server::Shared};

pub fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/v1/chat/completions", post(answer::<chat::ChatCompletions>))
        .route("/v1/completions", post(answer::<completions::Completions>))
        .route("/v1/responses", post(answer::<responses::Responses>))
        .route("/v1/models", get(listing::models))
        .route("/v1/models/{*name}", get(listing::model))
        .route("/v1/messages", post(answer::<anthropic::Messages>))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/api/chat", post(answer::<ollama::Ollama<true>>))
        .route("/api/generate", post(answer::<ollama::Ollama<false>>))
        .route("/api/tags", get(listing::tags))
        .route("/api/ps", get(listing::tags))
        .route("/api/show", post(listing::show))
        .route("/api/version", get(listing::version))
}

/// A problem in the shape that the clients of `route` expect.
pub fn error_response(route: &str, problem: &Problem) -> Response {
    let body = match route {
        _ if route.starts_with("/v1/messages") => anthropic::error(problem),
        _ if route.starts_with("/api/") => ollama::error(problem),
        _ => openai::error(problem),
    };
    let mut response = (problem.status(), Json(body)).into_response();
    if matches!(problem, Problem::Busy(_)) {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1));
    }
    response
}
