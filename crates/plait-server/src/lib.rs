//! Serves a model over the OpenAI, Anthropic and Ollama APIs.
//!
//! Each API is an adapter that reads its request into an `Ask` and writes one stream of `Event`s in
//! its own words. An ask is templated and tokenized on a pool of threads, and then becomes a `Task`
//! on the engine's thread, which never waits for a client.

mod agents;
mod api;
mod ask;
mod event;
mod exchange;
mod fields;
mod guard;
mod metrics;
mod options;
mod page;
mod problem;
mod served;
mod server;
mod task;
mod worker;

pub use agents::{Agent, Endpoint, Launch};
pub use options::{Limits, Log, Options, Script};
pub use served::Served;
pub use server::{Error, Server};
