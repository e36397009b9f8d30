//! Text on both sides of a model: [`ChatTemplate`] turns messages into a prompt, [`Tokenizer`]
//! turns text into tokens and tokens into bytes, and [`TextStream`] turns those bytes into a reply.
//! [`Chat`] adds what a server needs: reasoning, tool calls, grammars and exact replay.

mod chat;
mod dialect;
mod error;
mod grammar;
mod replay;
mod reply;
mod sampling;
mod settings;
mod stream;
mod tokenizer;

pub use chat::{
    Chat, ChatOptions, ChatTemplate, Conversation, FunctionCall, Message, OutputFormat, Prompt,
    Tool, ToolCall, ToolChoice, Turn, shared_prefix,
};
pub use error::{Error, Result};
pub use grammar::Grammar;
pub use replay::Replays;
pub use reply::{Delta, End, ParsedReply, ReplyParser};
pub use sampling::SamplingDefaults;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
