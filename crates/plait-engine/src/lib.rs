//! Runs language models.
//!
//! A [`Model`] is a checkpoint that has been opened but not read. A [`Setup`] fits it to this
//! machine, and an [`Engine`] packs its weights and computes. Each [`Sequence`] holds what the
//! model remembers of one text, and a [`Reply`] extends one, a step at a time.
//!
//! ```no_run
#![doc = include_str!("../examples/reply.rs")]
//! ```

pub mod disk;
pub mod draft;
mod engine;
mod error;
mod host;
mod logits;
mod model;
mod quality;
mod reply;
mod sampler;
mod setup;
mod work;

pub use draft::Speculation;
pub use engine::{Engine, Sequence};
pub use error::{Error, Result};
pub use model::Model;
pub use plait_cpu::Instructions;
pub use plait_models::Recipe;
pub use plait_plan::{CacheFormat, Stage, StageTimes};
pub use plait_text::{ChatOptions, ChatTemplate, Message, Tokenizer};
pub use plait_weights::{Checkpoint, Format, hub};
pub use quality::Quality;
pub use reply::{Finish, Reply, Request, Usage};
pub use sampler::{Sampler, Sampling};
pub use setup::{Device, Options, Setup};
pub use work::Work;
