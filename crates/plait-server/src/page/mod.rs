//! The chat page.

mod markdown;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    routing::{get, post},
};

use crate::{exchange, problem::Problem, server::Shared};

/// The browser loads nothing from elsewhere, and refuses to turn any string into markup.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css", include_str!("style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/page/chat.js", "text/javascript", include_str!("chat.js")),
    ("/page/figures.js", "text/javascript", include_str!("figures.js")),
    ("/page/markdown.js", "text/javascript", include_str!("markdown.js")),
    ("/page/server.js", "text/javascript", include_str!("server.js")),
];

/// The page's files, which hold no secret and need no key.
pub fn files() -> Router<Arc<Shared>> {
    FILES.into_iter().fold(Router::new(), |router, (route, kind, content)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(route, get((headers, content)))
    })
}

pub fn markdown_route() -> Router<Arc<Shared>> {
    let outline = async |State(shared): State<Arc<Shared>>, request: Request| {
        exchange::compute(&shared, request, |_, body| match body["text"].as_str() {
            Some(text) => Ok(markdown::outline(text).into()),
            None => Err(Problem::invalid("text: expected a string")),
        })
        .await
    };
    Router::new().route("/page/markdown", post(outline))
}
