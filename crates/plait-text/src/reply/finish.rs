//! What is left to decide once a reply is over.

use std::mem;

use super::{Delta, End, ParsedReply, ReplyParser, Rules, Signs, State, Verbatim};

impl ReplyParser {
    /// Ends the reply, and gives what was held back and the whole.
    pub fn finish(mut self) -> (Vec<Delta>, ParsedReply) {
        self.advance(true);
        let is_in_answer = matches!(self.state, State::Content | State::Gap);
        let mut is_replayable = is_in_answer && self.end != Some(End::Cut);
        let mut end = self.end.take().unwrap_or(End::Cut);
        match mem::replace(&mut self.state, State::Name) {
            State::Name if self.rules.single_call => {}
            State::AfterArguments(call) if end == End::Stop => self.output.complete(call),
            State::Arguments(_) | State::AfterArguments(_) | State::Name => end = End::Cut,
            State::Reasoning => self.thought_end = self.read,
            _ => {}
        }
        if end == End::Stop && self.held.is_some() {
            self.rescue_calls();
            is_replayable = false;
        }
        self.release_reasoning();
        self.output.say(&[], true, is_replayable && !self.output.has_calls());
        if end == End::Stop && self.output.has_calls() {
            end = End::ToolCalls;
        }
        let verbatim = is_replayable.then(|| {
            Some(Verbatim { whole: self.tokens_from(0)?, body: self.tokens_from(self.body_start)? })
        });
        let reply = ParsedReply {
            message: self.output.message(),
            end,
            reasoning_tokens: match self.thought_end {
                0 => 0,
                thought_end => self.ends.partition_point(|&end| end < thought_end) + 1,
            },
            tokens: self.tokens,
            verbatim: verbatim.flatten(),
        };
        (self.output.deltas, reply)
    }

    /// A turn that ends without an answer means the last calls in its reasoning.
    fn rescue_calls(&mut self) {
        let mut inner = Self::new(self.rules.clone());
        inner.bytes = self.bytes[self.held.clone().unwrap_or_default()].to_vec();
        (inner.state, inner.in_content) = (State::Content, Signs::new(&self.rules, []));
        inner.advance(true);
        inner.end.get_or_insert(End::Stop);
        let (mut prose, mut calls, mut is_interrupted) = (String::new(), Vec::new(), false);
        for delta in inner.finish().0 {
            match delta {
                Delta::Content(text) => (prose, is_interrupted) = (prose + &text, true),
                Delta::CallComplete(call) if mem::take(&mut is_interrupted) => calls = vec![call],
                Delta::CallComplete(call) => calls.push(call),
                _ => {}
            }
        }
        if !calls.is_empty() {
            self.held = None;
            self.output.reason(prose.as_bytes(), true);
        }
        for call in calls {
            self.output.deltas.push(Delta::CallBegun(call.name.clone()));
            self.output.argue(serde_json::Value::from(call.arguments.clone()).to_string());
            self.output.complete(call);
        }
    }

    /// The tokens of the bytes from `start` that were read. Parts of tokens are encoded anew.
    fn tokens_from(&self, start: usize) -> Option<Vec<u32>> {
        let Rules { tokenizer, .. } = &*self.rules;
        let (mut tokens, mut begin) = (Vec::new(), 0);
        for (&token, &end) in self.tokens.iter().zip(&self.ends) {
            let whole = mem::replace(&mut begin, end)..end;
            let part = whole.start.max(start)..whole.end.min(self.read);
            if part == whole && !tokenizer.stop_tokens().contains(&token) {
                tokens.push(token);
            } else if !part.is_empty() {
                tokens.extend(tokenizer.encode_text(str::from_utf8(&self.bytes[part]).ok()?).ok()?);
            }
        }
        Some(tokens)
    }
}
