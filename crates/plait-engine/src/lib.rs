//! Runs language models.
//!
//! A [`Model`] is a checkpoint that has been opened but not read. A [`Setup`] fits it to this
//! machine, and an [`Engine`] packs its weights and computes. It answers a [`Request`] as a
//! streamed [`Reply`], or many at once as [`Event`]s, and keeps checkpoints so that it need not read
//! a text twice. A [`Sequence`] is state that the caller holds, to fork, rewind, save and restore.
//!
//! ```no_run
#![doc = include_str!("../examples/reply.rs")]
//! ```

mod checkpoints;
mod device;
pub mod disk;
pub mod draft;
mod engine;
mod error;
mod host;
mod job;
mod logits;
mod model;
mod quality;
mod reply;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod setup;
mod work;

pub use checkpoints::Miss;
pub use device::{Device, Gpu, Survey};
pub use disk::DiskOptions;
pub use draft::Speculation;
pub use engine::{Engine, MemoryUse};
pub use error::{Error, Result};
pub use model::Model;
pub use plait_cpu::Instructions;
pub use plait_models::Recipe;
pub use plait_plan::{CacheFormat, Stage, StageTimes};
pub use plait_text::{
    Chat, ChatOptions, ChatTemplate, Conversation, Delta, End, FunctionCall, Grammar, Message,
    OutputFormat, ParsedReply, Prompt, ReplyParser, SamplingDefaults, Tokenizer, Tool, ToolCall,
    ToolChoice, Turn,
};
pub use plait_weights::{Checkpoint, Format, hub};
pub use quality::Quality;
pub use reply::Reply;
pub use request::{Event, Finish, Logprobs, Request, RequestId, Usage};
pub use sampler::{Sampler, Sampling};
pub use sequence::Sequence;
pub use setup::{Options, Setup};
pub use work::Work;
