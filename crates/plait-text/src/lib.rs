//! Text on both sides of a model: [`ChatTemplate`] turns messages into a prompt, [`Tokenizer`]
//! turns text into tokens and tokens into bytes, and [`TextStream`] turns those bytes into a reply.

mod chat;
mod error;
mod sampling;
mod settings;
mod stream;
mod tokenizer;

pub use chat::{ChatOptions, ChatTemplate, FunctionCall, Message, Prompt, ToolCall, shared_prefix};
pub use error::{Error, Result};
pub use sampling::SamplingDefaults;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
