//! Where a later prompt is likely to part from this one.

use super::{ChatOptions, ChatTemplate, Message};
use crate::{Result, Tokenizer};

/// Tokens for a model to continue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    /// The whole prompt.
    pub tokens: Vec<u32>,
    /// The lengths of prefixes that later prompts are likely to share, in ascending order.
    pub boundaries: Vec<usize>,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, boundaries: Vec::new() }
    }
}

impl From<&[u32]> for Prompt {
    fn from(tokens: &[u32]) -> Self {
        tokens.to_vec().into()
    }
}

/// The length of the prefix that two runs of tokens share.
pub fn shared_prefix(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

impl ChatTemplate {
    /// What [`encode`](Self::encode) gives, with the boundaries between messages.
    ///
    /// The first boundary ends what another conversation with the same instructions shares. The
    /// last ends what the next turn shares, even if the template then drops this turn's reasoning.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Prompt> {
        let tokens = self.encode(tokenizer, messages, options)?;
        let encode =
            |messages: &[Message], options: &ChatOptions| self.encode(tokenizer, messages, options);
        Ok(with_boundaries(tokens, tokenizer, messages, options, encode))
    }
}

/// Finds the boundaries in the `tokens` that `encode` gave for a conversation.
pub fn with_boundaries(
    tokens: Vec<u32>,
    tokenizer: &Tokenizer,
    messages: &[Message],
    options: &ChatOptions,
    encode: impl Fn(&[Message], &ChatOptions) -> Result<Vec<u32>>,
) -> Prompt {
    // Templates rewrite earlier turns as they please, so only trying shows what stays. A
    // conversation that the template refuses will never come, and needs no boundary.
    let closed = ChatOptions { add_generation_prompt: false, ..options.clone() };
    let shared_with = |start: &[Message], more: &[Message]| {
        encode(&[start, more].concat(), &closed).map_or(0, |other| shared_prefix(&tokens, &other))
    };
    let instructions = messages.iter().take_while(|message| message.role != "user").count();
    let first = shared_with(&messages[..instructions], &[Message::user("?")]);
    let next_turn = shared_with(messages, &[Message::assistant("?"), Message::user("?")]);
    let last = next_turn.max(shared_with(messages, &[]));

    let ends_turn = |&end: &usize| tokenizer.stop_tokens().contains(&tokens[end - 1]);
    let mut boundaries: Vec<usize> = (first + 1..last).filter(ends_turn).collect();
    boundaries.extend([first, next_turn, last].into_iter().filter(|&length| length > 0));
    boundaries.sort_unstable();
    boundaries.dedup();
    Prompt { tokens, boundaries }
}
