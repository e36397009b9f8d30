//! Why a request gets no reply. Each API words these in its own shape.

use axum::{
    Extension,
    http::StatusCode,
    response::{IntoResponse, Response},
};

/// `serde_json` refuses what is nested deeper.
pub const MOST_NESTING: usize = 127;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Invalid(String),
    /// Clients compact their conversation when they see these words, so no other problem has them.
    #[error("prompt is too long: {tokens} tokens > {context} maximum")]
    Overflow { tokens: usize, context: usize },
    #[error("the API key is missing or wrong; send it as a bearer token or as x-api-key")]
    Unauthorized,
    #[error("the host {0:?} is not this server's; --allow-host lets it in")]
    ForeignHost(String),
    #[error("pages from {0:?} may not call this server; --allow-origin lets them in")]
    ForeignOrigin(String),
    #[error("this server has no such route")]
    NotFound,
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("the body did not arrive in time")]
    TooSlow,
    #[error("the body is larger than {0} bytes; --max-body raises the limit")]
    TooLarge(usize),
    #[error("the body is nested more than {MOST_NESTING} levels deep")]
    TooDeep,
    #[error("the queue of {0} replies is full; try again shortly")]
    Busy(usize),
    #[error("{0}")]
    Failed(String),
    #[error("the server is shutting down")]
    Stopping,
}

pub type Result<T, E = Problem> = std::result::Result<T, E>;

impl Problem {
    pub fn invalid(cause: impl ToString) -> Self {
        Self::Invalid(cause.to_string())
    }

    pub fn status(&self) -> StatusCode {
        self.describe().0
    }

    /// Names the kind. Unlike the message, it never quotes the request, so it can be logged.
    pub fn code(&self) -> &'static str {
        self.describe().1
    }

    fn describe(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::Overflow { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::ForeignHost(_) => (StatusCode::FORBIDDEN, "foreign_host"),
            Self::ForeignOrigin(_) => (StatusCode::FORBIDDEN, "foreign_origin"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, "body_too_slow"),
            Self::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::TooDeep => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_deep"),
            Self::Busy(_) => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
            Self::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
        }
    }
}

/// Refuses a request that is not `valid`.
pub fn require(valid: bool, otherwise: impl ToString) -> Result<()> {
    if valid { Ok(()) } else { Err(Problem::invalid(otherwise)) }
}

/// The guard, which knows the route, writes the body.
impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status(), Extension(self)).into_response()
    }
}
