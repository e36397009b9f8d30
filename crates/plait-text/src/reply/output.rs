//! What a parser gives: pieces as they settle, and the whole that they add up to.

use crate::{FunctionCall, Message, TextStream, ToolCall};

/// A piece of a reply. Its text is never empty, and nothing comes within a call but its arguments.
#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// The model has begun to call the tool of this name.
    CallBegun(String),
    /// More of the JSON text of the call's arguments.
    CallArguments(String),
    /// The call is whole. One that is cut short never gets this.
    CallComplete(FunctionCall),
}

/// How a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// The model ended its turn without a call.
    Stop,
    /// The model wrote this one of the caller's stop strings.
    StopString(String),
    /// The model ended its turn after at least one call.
    ToolCalls,
    /// The model had not finished, or left a call unfinished or malformed.
    Cut,
}

/// A whole reply.
#[derive(Clone, Debug, PartialEq)]
pub struct ParsedReply {
    /// The deltas joined, with the complete calls only. They have no ids.
    pub message: Message,
    /// How it ended.
    pub end: End,
    /// Its tokens, up to the one that stopped it.
    pub tokens: Vec<u32>,
    /// How many of them are reasoning.
    pub reasoning_tokens: usize,
    pub(crate) verbatim: Option<Verbatim>,
}

/// The tokens that can stand for a reply in a later prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Verbatim {
    pub whole: Vec<u32>,
    /// Those after the reasoning.
    pub body: Vec<u32>,
}

/// Text whose last white space waits to see if more text follows.
#[derive(Default)]
struct Prose {
    decoder: TextStream,
    text: String,
    released: usize,
}

impl Prose {
    /// Takes bytes, which may be the `last` before a tag, and gives the text that is settled.
    fn push(&mut self, bytes: &[u8], last: bool, keeps_space: bool) -> Option<String> {
        let start = self.text.len();
        self.text += self.decoder.push(bytes);
        if last {
            self.text += self.decoder.finish();
        }
        let end = match self.text[start..].trim_end().len() {
            _ if keeps_space => self.text.len(),
            0 => self.released,
            length => start + length,
        };
        let settled = &self.text[std::mem::replace(&mut self.released, end)..end];
        (!settled.is_empty()).then(|| settled.to_owned())
    }

    fn released(&self) -> &str {
        &self.text[..self.released]
    }
}

#[derive(Default)]
pub struct Output {
    pub deltas: Vec<Delta>,
    reasoning: Prose,
    content: Prose,
    calls: Vec<ToolCall>,
}

impl Output {
    pub fn reason(&mut self, bytes: &[u8], last: bool) {
        let is_first = self.reasoning.released == 0;
        let text = self.reasoning.push(bytes, last, false);
        let text = text.map(|text| if is_first { text.trim_start().into() } else { text });
        self.deltas.extend(text.map(Delta::Reasoning));
    }

    pub fn say(&mut self, bytes: &[u8], last: bool, keeps_space: bool) {
        self.deltas.extend(self.content.push(bytes, last, keeps_space).map(Delta::Content));
    }

    pub fn argue(&mut self, json: String) {
        self.deltas.extend((!json.is_empty()).then_some(Delta::CallArguments(json)));
    }

    pub fn complete(&mut self, function: FunctionCall) {
        self.deltas.push(Delta::CallComplete(function.clone()));
        self.calls.push(ToolCall { id: None, function });
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn message(&self) -> Message {
        let reasoning = self.reasoning.released().trim_start();
        Message {
            reasoning_content: (!reasoning.is_empty()).then(|| reasoning.to_owned()),
            tool_calls: self.calls.clone(),
            ..Message::assistant(self.content.released())
        }
    }
}
