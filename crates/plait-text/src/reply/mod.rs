//! Generated tokens to reasoning, content and tool calls, as they arrive.
//!
//! Tags are found in the tokens' bytes, so the result does not depend on how the model cut them.

mod call;
mod finish;
mod output;

use std::{mem, ops::Range, sync::Arc};

pub(crate) use self::call::ends_name;
use self::call::{Call, Halt};
use self::output::Output;
pub(crate) use self::output::Verbatim;
pub use self::output::{Delta, End, ParsedReply};
use crate::dialect::{Dialect, Found, Opening, Tag, Thought, find, first};
use crate::{FunctionCall, Tokenizer, Tool};

/// What decides how a reply is read.
pub(crate) struct Rules {
    pub tokenizer: Arc<Tokenizer>,
    pub dialect: &'static Dialect,
    pub opening: Opening,
    /// Without any, nothing is read as a call.
    pub tools: Vec<Tool>,
    pub single_call: bool,
    pub stop: Vec<String>,
    /// Text that ends the turn as a stop token does.
    pub turn_ends: Vec<String>,
}

/// What a tag means.
#[derive(Clone, Copy)]
enum Sign {
    TurnEnd,
    Stop(usize),
    ThinkClose,
    Call,
}

/// The tags to look for in one part of a reply.
struct Signs(Vec<Tag>, Vec<Sign>);

impl Signs {
    fn new(rules: &Rules, own: impl IntoIterator<Item = (Tag, Sign)>) -> Self {
        let ends = rules.turn_ends.iter().map(|end| (Tag::exact(end), Sign::TurnEnd));
        let call =
            (!rules.tools.is_empty()).then(|| (Tag::spelled(rules.dialect.begin), Sign::Call));
        let (tags, signs) = ends.chain(own).chain(call).unzip();
        Self(tags, signs)
    }
}

enum State {
    /// In the tag that the prompt left unfinished.
    Tag,
    /// Where the model may open its reasoning.
    Start,
    Reasoning,
    /// In the white space before the answer.
    Gap,
    Content,
    Arguments(Box<Call>),
    AfterArguments(FunctionCall),
    /// Before a call's name.
    Name,
}

/// Reads one reply. [`Chat::parser`](crate::Chat::parser) makes one for a turn.
pub struct ReplyParser {
    rules: Arc<Rules>,
    in_reasoning: Signs,
    in_content: Signs,
    tokens: Vec<u32>,
    /// Where each token ends in `bytes`.
    ends: Vec<usize>,
    bytes: Vec<u8>,
    read: usize,
    state: State,
    thought_end: usize,
    body_start: usize,
    /// Reasoning from its first call on, which waits to see if an answer follows.
    held: Option<Range<usize>>,
    output: Output,
    end: Option<End>,
}

impl ReplyParser {
    /// A parser for text without a chat around it: all is content, up to the first of `stop`.
    pub fn plain(tokenizer: Arc<Tokenizer>, stop: &[String]) -> Self {
        Self::new(Arc::new(Rules {
            tokenizer,
            dialect: Dialect::of("", false),
            opening: Opening { thought: Thought::Past, ..Opening::default() },
            tools: Vec::new(),
            single_call: false,
            stop: stop.to_vec(),
            turn_ends: Vec::new(),
        }))
    }

    pub(crate) fn new(rules: Arc<Rules>) -> Self {
        let stops = rules.stop.iter().enumerate().filter(|(_, stop)| !stop.is_empty());
        let stops = stops.map(|(index, stop)| (Tag::exact(stop), Sign::Stop(index)));
        let close = (Tag::exact(rules.dialect.think_close), Sign::ThinkClose);
        Self {
            in_reasoning: Signs::new(&rules, [close]),
            in_content: Signs::new(&rules, stops),
            rules,
            tokens: Vec::new(),
            ends: Vec::new(),
            bytes: Vec::new(),
            read: 0,
            state: State::Tag,
            thought_end: 0,
            body_start: 0,
            held: None,
            output: Output::default(),
            end: None,
        }
    }

    /// Takes a token, be it a stop token, and gives what it settles. Does nothing once stopped.
    pub fn push(&mut self, token: u32) -> Vec<Delta> {
        if !self.stopped() {
            let Rules { tokenizer, dialect, .. } = &*self.rules;
            let (bytes, is_stop) =
                (tokenizer.token_bytes(token), tokenizer.stop_tokens().contains(&token));
            if !is_stop && (!tokenizer.is_control(token) || dialect.spells(bytes)) {
                self.bytes.extend(bytes);
            }
            self.tokens.push(token);
            self.ends.push(self.bytes.len());
            self.advance(is_stop);
            if is_stop {
                self.end.get_or_insert(End::Stop);
            }
        }
        mem::take(&mut self.output.deltas)
    }

    /// Whether the reply is over, so that generating more is of no use.
    pub fn stopped(&self) -> bool {
        self.end.is_some()
    }

    fn advance(&mut self, last: bool) {
        while !self.stopped() && self.step(last).is_some() {}
    }

    /// Reads a little, or gives `None` if only more bytes would help.
    fn step(&mut self, last: bool) -> Option<()> {
        let rules = self.rules.clone();
        let Rules { dialect, opening, tools, .. } = &*rules;
        match &mut self.state {
            State::Tag => {
                self.skip(Tag::exact(opening.unfinished), last)?;
                self.state = match opening.thought {
                    Thought::Unopened => State::Start,
                    Thought::Open => State::Reasoning,
                    Thought::Closed => State::Gap,
                    Thought::Past => State::Content,
                };
            }
            State::Start => {
                let opens = self.skip(Tag::spelled(&format!("\t{}", dialect.think_open)), last)?;
                self.state = match opens {
                    true => State::Reasoning,
                    false if rules.turn_ends.is_empty() => State::Content,
                    false => State::Gap,
                };
            }
            State::Gap => {
                self.body_start = self.read;
                let rest = &self.bytes[self.read..];
                let spaces: &[u8] = if rules.turn_ends.is_empty() { b"\n" } else { b"\n " };
                match first(&self.in_content.0[..rules.turn_ends.len()], rest, last) {
                    Found::Unsure => return None,
                    Found::Nothing if spaces.contains(rest.first()?) => self.read += 1,
                    _ => self.state = State::Content,
                }
            }
            State::Reasoning => self.reasoning(last)?,
            State::Content => self.content(last)?,
            State::Arguments(call) => {
                let result = call.read(tools, &self.bytes, &mut self.read);
                self.output.argue(call.take_json());
                match result {
                    Ok(call) => self.state = State::AfterArguments(call),
                    Err(Halt::NeedsMore) => return None,
                    Err(Halt::Malformed) => self.end = Some(End::Cut),
                }
            }
            State::AfterArguments(call) => {
                let tags = [dialect.end, dialect.between].map(Tag::spelled);
                let (index, length) = match first(&tags, &self.bytes[self.read..], false) {
                    Found::Tag { index, length } => (index, length),
                    Found::Unsure => return None,
                    Found::Nothing => (0, 0),
                };
                self.output.complete(mem::take(call));
                self.read += length;
                self.state = if index == 1 { State::Name } else { State::Content };
                self.end = rules.single_call.then_some(End::Stop);
            }
            State::Name => match Call::begin(dialect, tools, &self.bytes[self.read..]) {
                Ok(call) => self.enter(call),
                Err(Halt::NeedsMore) => return None,
                Err(Halt::Malformed) => self.end = Some(End::Cut),
            },
        }
        Some(())
    }

    /// Passes over `tag` if it is next, and says if it was.
    fn skip(&mut self, tag: Tag, last: bool) -> Option<bool> {
        match first(&[tag], &self.bytes[self.read..], last) {
            Found::Tag { length, .. } => self.read += length,
            Found::Unsure => return None,
            Found::Nothing => return Some(false),
        }
        Some(true)
    }

    fn reasoning(&mut self, last: bool) -> Option<()> {
        let (plain, found) = find(&self.in_reasoning.0, &self.bytes[self.read..], last);
        let text = self.read..self.read + plain;
        self.read = text.end;
        match &mut self.held {
            Some(held) => held.end = text.end,
            None => self.output.reason(&self.bytes[text], matches!(found, Found::Tag { .. })),
        }
        let Found::Tag { index, length } = found else { return None };
        match self.in_reasoning.1[index] {
            Sign::Call => {
                self.held.get_or_insert(self.read..self.read);
                self.read += length;
            }
            Sign::ThinkClose => {
                self.read += length;
                (self.thought_end, self.state) = (self.read, State::Gap);
            }
            Sign::TurnEnd | Sign::Stop(_) => self.end = Some(End::Stop),
        }
        Some(())
    }

    fn content(&mut self, last: bool) -> Option<()> {
        let (plain, found) = find(&self.in_content.0, &self.bytes[self.read..], last);
        self.say(plain);
        let Found::Tag { index, length } = found else { return None };
        let Rules { dialect, tools, stop, .. } = &*self.rules;
        match self.in_content.1[index] {
            Sign::Stop(index) => self.end = Some(End::StopString(stop[index].clone())),
            Sign::TurnEnd | Sign::ThinkClose => self.end = Some(End::Stop),
            Sign::Call => match Call::begin(dialect, tools, &self.bytes[self.read + length..]) {
                Ok(call) => {
                    self.read += length;
                    self.enter(call);
                }
                Err(Halt::NeedsMore) if last => self.end = Some(End::Cut),
                Err(Halt::NeedsMore) => return None,
                Err(Halt::Malformed) => self.say(1),
            },
        }
        Some(())
    }

    /// Takes some bytes as content.
    fn say(&mut self, length: usize) {
        let text = self.read..self.read + length;
        if !self.bytes[text.clone()].trim_ascii().is_empty() {
            self.release_reasoning();
        }
        self.read = text.end;
        self.output.say(&self.bytes[text], false, self.rules.tools.is_empty());
    }

    fn enter(&mut self, (call, length): (Call, usize)) {
        self.release_reasoning();
        self.output.say(&[], true, false);
        self.output.deltas.push(Delta::CallBegun(call.name.clone()));
        self.read += length;
        self.state = State::Arguments(Box::new(call));
    }

    fn release_reasoning(&mut self) {
        self.output.reason(&self.bytes[self.held.take().unwrap_or_default()], true);
    }
}
