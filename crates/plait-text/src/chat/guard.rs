//! Keeps the caller's text from becoming control tokens.
//!
//! Searching messages for control tokens would miss those that a template assembles by joining,
//! trimming or cutting them. So the conversation is rendered a second time, with a separator after
//! every character that can open a marker and before every one that can close it. The markers that
//! survive are the template's own, and the separators are dropped from the text between them.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::python::ascii_escape;
use crate::tokenizer::Piece;
use crate::{Error, Result, Tokenizer};

/// Templates may spell a control token from one of these, as in `<|{{ role }}|>`.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Rare Chinese characters, which no filter trims or changes the case of.
const SEPARATORS: std::ops::RangeInclusive<char> = '\u{20000}'..='\u{2A6D6}';

pub struct Guard<'a> {
    tokenizer: &'a Tokenizer,
    separator: char,
    openers: BTreeSet<char>,
    closers: BTreeSet<char>,
    /// For each byte, whether an opener or a closer starts with it.
    suspects: [bool; 256],
}

impl<'a> Guard<'a> {
    /// Picks a separator that the unguarded `prompt` does not contain.
    pub fn new(tokenizer: &'a Tokenizer, prompt: &str) -> Result<Self> {
        let taken: BTreeSet<char> =
            prompt.chars().filter(|character| SEPARATORS.contains(character)).collect();
        let separator = SEPARATORS.into_iter().find(|character| !taken.contains(character));
        let edges = |edge: fn(&str) -> Option<char>| -> BTreeSet<char> {
            tokenizer.marker_spellings().filter_map(edge).collect()
        };
        let openers = edges(|marker| marker.chars().next());
        let closers = edges(|marker| marker.chars().next_back());
        let mut suspects = [false; 256];
        for edge in openers.union(&closers) {
            suspects[usize::from(edge.encode_utf8(&mut [0; 4]).as_bytes()[0])] = true;
        }
        let separator =
            separator.ok_or_else(|| Error::Text("it uses all of U+20000 to U+2A6D6".into()))?;
        Ok(Self { tokenizer, separator, openers, closers, suspects })
    }

    /// Guards every string in a template's input.
    pub fn protect(&self, input: &Map<String, Value>) -> Map<String, Value> {
        let mut guarded = self.protect_map(input);
        let messages = input["messages"].as_array().into_iter().flatten();
        for (message, entry) in
            messages.zip(guarded["messages"].as_array_mut().into_iter().flatten())
        {
            let role = message["role"].as_str().unwrap_or_default();
            if role == "assistant" {
                for key in ["content", "reasoning_content"] {
                    if let Some(reply) = message[key].as_str() {
                        entry[key] = self.protect_reply(reply).into();
                    }
                }
            } else if !ROLES.contains(&role) && self.is_inside_marker(role) {
                entry["role"] = format!("{}{}", self.separator, self.protect_text(role)).into();
            }
        }
        guarded
    }

    fn is_inside_marker(&self, text: &str) -> bool {
        self.tokenizer.marker_spellings().any(|marker| marker.contains(text))
    }

    fn protect_map(&self, map: &Map<String, Value>) -> Map<String, Value> {
        map.iter().map(|(key, value)| (self.protect_text(key), self.protect_value(value))).collect()
    }

    fn protect_value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.protect_text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.protect_value(item)).collect(),
            Value::Object(map) => self.protect_map(map).into(),
            other => other.clone(),
        }
    }

    fn protect_text(&self, mut text: &str) -> String {
        let mut guarded = String::with_capacity(text.len());
        while let Some(start) = text.bytes().position(|byte| self.suspects[usize::from(byte)])
            && let Some(character) = text[start..].chars().next()
        {
            guarded.push_str(&text[..start]);
            text = &text[start + character.len_utf8()..];
            guarded.extend(self.closers.contains(&character).then_some(self.separator));
            guarded.push(character);
            guarded.extend(self.openers.contains(&character).then_some(self.separator));
        }
        guarded + text
    }

    /// The model wrote the markup in its own reply as tokens, and templates look for it there.
    fn protect_reply(&self, reply: &str) -> String {
        let guard = |piece| match piece {
            Piece::Text(text) => self.protect_text(text),
            Piece::Token(token) => {
                let spelled = String::from_utf8_lossy(self.tokenizer.token_bytes(token));
                if self.tokenizer.is_control(token) {
                    self.protect_text(&spelled)
                } else {
                    spelled.into_owned()
                }
            }
        };
        // Templates cut reasoning off at this tag even where it is not a token.
        let parts = reply.split("</think>");
        let parts = parts
            .map(|part| self.tokenizer.split_at_markers(part).into_iter().map(guard).collect());
        parts.collect::<Vec<String>>().join("</think>")
    }

    /// Whether the prompt has markers that are not the template's own.
    pub fn is_needed(&self, prompt: &str, guarded_prompt: &str) -> bool {
        let markers = |text| {
            let pieces = self.tokenizer.split_at_markers(text).into_iter();
            pieces.filter(|piece| matches!(piece, Piece::Token(_)))
        };
        markers(prompt).ne(markers(guarded_prompt))
    }

    /// The text between two markers of a guarded prompt, without its separators.
    pub fn clean(&self, text: &str) -> String {
        text.replace(self.separator, "").replace(&ascii_escape(self.separator), "")
    }
}
