//! A conversation as tokens, and where a later prompt is likely to part from it.

use super::guard::Guard;
use super::jinja::Variables;
use super::{ChatOptions, ChatTemplate, Message};
use crate::replay::Splices;
use crate::tokenizer::Piece;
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
        Ok(Encoding::new(self, tokenizer, messages, options, None)?.with_boundaries(messages))
    }
}

/// A conversation's prompt, and what it takes to encode how it might go on.
pub struct Encoding<'a> {
    /// The prompt as the template wrote it, with a mark for each splice.
    pub text: String,
    pub tokens: Vec<u32>,
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    splices: Option<&'a Splices>,
    variables: Variables,
    /// What the variables went through, if they contain markers.
    guard: Option<Guard<'a>>,
}

impl<'a> Encoding<'a> {
    pub fn new(
        template: &'a ChatTemplate,
        tokenizer: &'a Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        splices: Option<&'a Splices>,
    ) -> Result<Self> {
        let (input, opens_reply) =
            (template.input(messages, options), options.add_generation_prompt);
        let (text, tokens, variables) = (String::new(), Vec::new(), template.variables(&input));
        let mut own = Self { text, tokens, template, tokenizer, splices, variables, guard: None };
        own.text = own.render(&own.variables, opens_reply)?;
        let guard = Guard::new(tokenizer, &own.text)?;
        let guarded = template.variables(&guard.protect(&input));
        let guarded_text = own.render(&guarded, opens_reply)?;
        // If nothing was typed, separators need not get the chance to disturb the text.
        if guard.is_needed(&own.text, &guarded_text) {
            (own.variables, own.guard) = (guarded, Some(guard));
        }
        own.tokens = own.encode(if own.guard.is_some() { &guarded_text } else { &own.text })?;
        Ok(own)
    }

    fn render(&self, variables: &Variables, opens_reply: bool) -> Result<String> {
        let text = self.template.render_variables(variables)?;
        match self.splices {
            Some(splices) => splices.rewrite(text, opens_reply),
            None => Ok(text),
        }
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for piece in self.tokenizer.split_at_markers(text) {
            let Piece::Text(text) = piece else {
                self.tokenizer.encode_recurring(piece, &mut tokens)?;
                continue;
            };
            let cleaned = self.guard.as_ref().map(|guard| guard.clean(text));
            let text = cleaned.as_deref().unwrap_or(text);
            for piece in
                self.splices.map_or_else(|| vec![Piece::Text(text)], |all| all.expand(text))
            {
                self.tokenizer.encode_recurring(piece, &mut tokens)?;
            }
        }
        Ok(tokens)
    }

    /// The prompt for the `messages` that this was made from.
    pub fn with_boundaries(self, messages: &[Message]) -> Prompt {
        // Templates rewrite earlier turns as they please, so only trying shows what stays. A
        // conversation that the template refuses will never come, and needs no boundary.
        let shared_with = |count: usize, more: &[Message]| {
            let text = self.render(&self.variables.closed(count, more), false);
            let other = text.and_then(|text| self.encode(&text));
            other.map_or(0, |other| shared_prefix(&self.tokens, &other))
        };
        let instructions = messages.iter().take_while(|message| message.role != "user").count();
        let first = shared_with(instructions, &[Message::user("?")]);
        let next_turn = shared_with(messages.len(), &[Message::assistant("?"), Message::user("?")]);
        let last = next_turn.max(shared_with(messages.len(), &[]));

        let ends_turn = |&end: &usize| self.tokenizer.stop_tokens().contains(&self.tokens[end - 1]);
        let mut boundaries: Vec<usize> = (first + 1..last).filter(ends_turn).collect();
        boundaries.extend([first, next_turn, last].into_iter().filter(|&length| length > 0));
        boundaries.sort_unstable();
        boundaries.dedup();
        Prompt { tokens: self.tokens, boundaries }
    }
}
