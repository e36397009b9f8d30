//! Puts recorded tokens into a rendered prompt.
//!
//! A recorded reply goes through the template as two marks, one for its reasoning and one for the
//! rest. So the template still decides where a turn goes and whether its reasoning stays.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::{History, Record, Replays, reasoning_of};
use crate::dialect::{Dialect, Thought, written};
use crate::tokenizer::Piece;
use crate::{Error, FunctionCall, Message, Result, Tokenizer, ToolCall};

/// A plane for private use, whose characters no filter changes and no token contains.
const PRIVATE: u32 = 0xF0000;

/// What a mark stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Reasoning,
    Body,
    Whole,
}

struct Splice {
    record: Arc<Record>,
    /// If the body's mark is the name of a call, how many calls it replaces, that one included.
    calls: usize,
}

pub struct Splices {
    dialect: &'static Dialect,
    /// Starts each mark. It is random, so that no message can contain it.
    secret: String,
    list: Vec<Splice>,
    /// The splice that a prompt ends in, for the reply to continue.
    begun: Option<usize>,
}

/// Three private characters for a number of up to 45 bits.
fn spell(number: u64) -> impl Iterator<Item = char> {
    (0..3)
        .filter_map(move |digit| char::from_u32(PRIVATE + (number >> (15 * digit) & 0x7FFF) as u32))
}

impl Splices {
    pub fn new(dialect: &'static Dialect) -> Self {
        let secret = (0..2).flat_map(|half| spell(RandomState::new().hash_one(half))).collect();
        Self { dialect, secret, list: Vec::new(), begun: None }
    }

    fn mark(&self, index: usize, part: Part) -> String {
        self.secret.chars().chain(spell(3 * index as u64 + part as u64)).collect()
    }

    /// Splits text at its first mark.
    fn split<'a>(&self, text: &'a str) -> Option<(&'a str, usize, Part, &'a str)> {
        let (before, after) = text.split_once(&self.secret)?;
        let (digits, after) = after.split_at_checked(12)?;
        let digits = digits.chars().rev().map(|digit| (digit as usize) & 0x7FFF);
        let number = digits.fold(0, |number, digit| number << 15 | digit);
        let part = [Part::Reasoning, Part::Body, Part::Whole][number % 3];
        (number / 3 < self.list.len()).then_some((before, number / 3, part, after))
    }

    fn add_tokens(&mut self, tokens: Vec<u32>, calls: usize) -> usize {
        let record = Record { body_head: tokens, ..Record::default() };
        self.list.push(Splice { record: Arc::new(record), calls });
        self.list.len() - 1
    }

    /// Turns the replies that have records into marks, and gives the history of all messages.
    pub fn replay(
        &mut self,
        messages: &mut [Message],
        replays: &Replays,
        tokenizer: &Tokenizer,
    ) -> Result<History> {
        let mut history = History::default();
        for message in messages {
            let key = history.add(message);
            let keeps_calls = self.dialect.has_results_in_turn() && !message.tool_calls.is_empty();
            let index = if let Some(record) = replays.get(key) {
                // Reasoning that the client left out comes back. Reasoning that it changed does not.
                if reasoning_of(message).is_none_or(|own| Some(own) == record.reasoning) {
                    message.reasoning_content = Some(self.mark(self.list.len(), Part::Reasoning));
                }
                message.tool_calls.retain(|_| keeps_calls);
                message.tool_calls.iter_mut().for_each(|call| call.function.arguments.clear());
                let calls = if keeps_calls { message.tool_calls.len() + 1 } else { 0 };
                self.list.push(Splice { record, calls });
                self.list.len() - 1
            } else if keeps_calls && !message.content.trim().is_empty() {
                // The template would move the text behind the results, and end the turn there.
                self.add_tokens(tokenizer.encode_text(message.content.trim())?, 1)
            } else {
                continue;
            };
            message.content = self.mark(index, Part::Body);
            if keeps_calls {
                let name = std::mem::take(&mut message.content);
                let function = FunctionCall { name, ..FunctionCall::default() };
                message.tool_calls.insert(0, ToolCall { id: Some(self.secret.clone()), function });
            }
        }
        Ok(history)
    }

    /// Makes the prompt end in the start of an answer.
    pub fn continue_with(&mut self, tokens: Vec<u32>) {
        self.begun = Some(self.add_tokens(tokens, 0));
    }

    /// Leaves one mark for each reply, without what the template wrote in place of its tokens.
    pub fn rewrite(&self, text: String, opens_reply: bool) -> Result<String> {
        let problem = || Error::Template("it takes a reply apart in an unknown way".into());
        let mut text =
            if self.list.is_empty() { text } else { self.cut(&text).ok_or_else(problem)? };
        if let Some(index) = self.begun.filter(|_| opens_reply) {
            let opening = self.dialect.opening(&text);
            text += opening.unfinished;
            if opening.thought == Thought::Open {
                text += self.dialect.think_close;
            }
            text += &self.mark(index, Part::Body);
        }
        Ok(text)
    }

    fn cut(&self, mut rest: &str) -> Option<String> {
        let Dialect { begin, end, .. } = self.dialect;
        let (begin, end) = (written(begin), written(end));
        let (mut text, mut thought) = (String::with_capacity(rest.len()), None);
        while let Some((before, index, part, after)) = self.split(rest) {
            text += before;
            rest = after;
            if part == Part::Reasoning {
                thought = Some((index, text.len()));
                continue;
            }
            let Splice { record, calls } = &self.list[index];
            if *calls > 0 {
                text.truncate(text.strip_suffix(&begin)?.len());
                rest = rest.splitn(calls + 1, &end).nth(*calls)?;
            }
            let kept = thought.take().filter(|&(own, _)| own == index).map(|(_, start)| start);
            text.truncate(kept.unwrap_or(text.len()));
            // Without reasoning to remove, a template may still write the tags that the prompt had.
            let opening = self.dialect.opening(&text).text;
            let is_same = opening.trim() == record.opening.trim() && record.reasoning.is_none();
            if kept.is_some() || (is_same && !record.tokens.is_empty()) {
                text.truncate(text.len() - opening.len());
                text += &record.opening;
                text += &self.mark(index, Part::Whole);
            } else {
                text += &self.mark(index, Part::Body);
            }
        }
        Some(text + rest)
    }

    /// Cuts rewritten text into the tokens of its marks and the text between them.
    pub fn expand<'a>(&self, mut text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        while let Some((before, index, part, after)) = self.split(text) {
            let Record { tokens, body_head, body_from, .. } = &*self.list[index].record;
            let (head, from) =
                if part == Part::Whole { (&[][..], 0) } else { (&body_head[..], *body_from) };
            pieces.push(Piece::Text(before));
            pieces.extend(head.iter().chain(&tokens[from..]).map(|&token| Piece::Token(token)));
            text = after;
        }
        pieces.push(Piece::Text(text));
        pieces
    }
}
