//! What callers ask for, and what they are told.

use std::{sync::Arc, time::Duration};

use crate::{Error, Grammar, Miss, Prompt, Sampling, Tokenizer};

/// A prompt, and the kind of reply that is wanted.
#[derive(Clone)]
pub struct Request {
    /// The whole conversation. What the engine has computed of it before is not computed again.
    pub prompt: Prompt,
    /// How the reply's tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens to generate. With zero, the prompt is only read.
    pub max_tokens: Option<usize>,
    /// Turns tokens into text, and names the stop tokens. Without one, a reply is only token ids
    /// and runs to its limit.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Texts that end the reply, and are left out of it. They need a tokenizer.
    pub stop: Vec<String>,
    /// The reply's first tokens, which take the place of those sampled. Each still takes a step of
    /// its own, as in any reply.
    pub forced: Vec<u32>,
    /// Which tokens the reply may have, forced ones too. It needs a tokenizer.
    pub grammar: Option<Grammar>,
    /// Tokens, and what is added to their logits: from -100, which bans one, to 100.
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for each token's [`Logprobs`], with this many of the likeliest, at most 20.
    pub logprobs: Option<usize>,
    /// Whether the caller reads the logits of [`Event::Token`]. If not, they may be empty, which
    /// saves a device from sending them.
    pub wants_logits: bool,
}

impl Request {
    /// The most alternatives that a token comes with.
    pub const MOST_LOGPROBS: usize = 20;

    /// Asks for the likeliest token ids until the context is full.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            sampling: Sampling::GREEDY,
            max_tokens: None,
            tokenizer: None,
            stop: Vec::new(),
            forced: Vec::new(),
            grammar: None,
            logit_bias: Vec::new(),
            logprobs: None,
            wants_logits: true,
        }
    }
}

/// Tells an engine's requests apart. Later requests have higher ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// What happened to a request in a step. Its last event is `Finished` or `Failed`, unless it is
/// cancelled.
#[derive(Debug)]
pub enum Event<'a> {
    /// It has left the queue, and its usage says how much of the prompt was cached.
    Started(Usage),
    /// Part of its prompt has been read, and this many tokens remain.
    Reading(usize),
    /// A token was chosen, be it a stop token.
    Token {
        /// The token.
        id: u32,
        /// The logits that it was chosen from, before any penalty.
        logits: &'a [f32],
        /// Given if the request asked for them.
        logprobs: Option<Logprobs<'a>>,
    },
    /// More of the reply: whole characters, without control tokens or stop texts.
    Text(&'a str),
    /// The reply is complete.
    Finished(Finish, Usage),
    /// The reply cannot go on. Other requests do.
    Failed(Error),
}

/// Natural logarithms of the model's own probabilities, before any bias, penalty or filter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logprobs<'a> {
    /// That of the token that was chosen.
    pub chosen: f32,
    /// The likeliest tokens with theirs, the likeliest first.
    pub top: &'a [(u32, f32)],
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model wrote a stop token or a stop text.
    Stop,
    /// It reached [`Request::max_tokens`].
    MaxTokens,
    /// It and its prompt filled the context.
    ContextFull,
}

/// What a request has taken so far.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens of the prompt that did not have to be computed.
    pub cached: usize,
    /// Why they were not more, unless the rest of the prompt simply continues an earlier text.
    pub miss: Option<Miss>,
    /// Tokens of the prompt that were computed.
    pub read: usize,
    /// Tokens chosen, a stop token included.
    pub generated: usize,
    /// Tokens guessed ahead.
    pub drafted: usize,
    /// Guesses that were right, each of which saved a step.
    pub accepted: usize,
    /// How often it had to give its memory to older requests.
    pub pauses: usize,
    /// The time from its submission to its first token.
    pub prefill: Duration,
    /// The time from its first token to its latest.
    pub decode: Duration,
}
