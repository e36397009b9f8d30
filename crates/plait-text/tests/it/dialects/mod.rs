//! Chats in every dialect. Each check runs on small models, and on the published templates.

mod grammars;
mod models;
mod parsing;
mod prompts;
mod replay;

use plait_text::{Conversation, Delta, FunctionCall, Message, ParsedReply, Tool, ToolCall, Turn};
use serde_json::{Value, json};

use self::models::Model;

/// Makes each function of one model a test on the small models, and one on the published ones.
macro_rules! on_every_model {
    ($($check:ident),* $(,)?) => {$(
        mod $check {
            use crate::dialects::models;

            #[test]
            fn small() {
                models::each(&models::SMALL, super::$check);
            }

            #[test]
            #[ignore = "needs PLAIT_LLAMA_CPP and PLAIT_TRL"]
            fn published() {
                models::each(&models::PUBLISHED, super::$check);
            }
        }
    )*};
}
use on_every_model;

fn tools() -> Vec<Tool> {
    let write = json!({
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "force": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "place": {"$ref": "#/$defs/place"},
        },
        "$defs": {"place": {"type": "object", "properties": {"line": {"type": "number"}}}},
    });
    serde_json::from_value(json!([{"name": "write", "parameters": write}, {"name": "wait"}]))
        .unwrap()
}

fn call(name: &str, arguments: Value) -> ToolCall {
    let arguments = serde_json::from_value(arguments).unwrap();
    ToolCall { id: None, function: FunctionCall { name: name.into(), arguments } }
}

fn answer(reasoning: &str, content: &str, calls: &[ToolCall]) -> Message {
    Message {
        reasoning_content: (!reasoning.is_empty()).then(|| reasoning.into()),
        tool_calls: calls.to_vec(),
        ..Message::assistant(content)
    }
}

fn question(thinking: bool) -> Conversation {
    Conversation {
        messages: vec![Message::system("Be brief."), Message::user("Go on")],
        tools: tools(),
        thinking: Some(thinking),
        ..Conversation::default()
    }
}

impl Model {
    fn turn(&self, conversation: &Conversation) -> Turn {
        self.chat.prepare(conversation.clone()).unwrap()
    }

    fn text(&self, turn: &Turn) -> String {
        crate::decode(self.chat.tokenizer(), &turn.prompt.tokens)
    }

    /// Parses tokens, and checks that the deltas are in order and add up to the whole.
    fn parse(&self, turn: &Turn, tokens: &[u32]) -> ParsedReply {
        let mut parser = self.chat.parser(turn);
        let mut deltas: Vec<Delta> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
        let (last, reply) = parser.finish();
        deltas.extend(last);
        let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
        let mut open: Option<(String, String)> = None;
        for delta in deltas {
            match (delta, &mut open) {
                (Delta::Reasoning(text), None) if !text.is_empty() && content.trim().is_empty() => {
                    reasoning += &text
                }
                (Delta::Content(text), None) if !text.is_empty() => content += &text,
                (Delta::CallBegun(name), None) => open = Some((name, String::new())),
                (Delta::CallArguments(text), Some((_, json))) if !text.is_empty() => *json += &text,
                (Delta::CallComplete(function), Some((name, json))) => {
                    calls.push(call(name, serde_json::from_str(json).unwrap()));
                    assert_eq!(calls.last().unwrap().function, function);
                    open = None;
                }
                unexpected => panic!("{unexpected:?}"),
            }
        }
        assert_eq!(answer(&reasoning, &content, &calls), reply.message);
        assert!(open.is_none() || reply.end == plait_text::End::Cut, "{reply:?}");
        reply
    }

    /// Parses a whole turn, which must read alike in the usual tokens and one byte at a time.
    fn read(&self, turn: &Turn, text: &str) -> ParsedReply {
        let usual = self.parse(turn, &self.tokens(text));
        let bytewise = self.parse(turn, &[self.bytes(text.as_bytes()), vec![self.stop]].concat());
        assert_eq!((&usual.message, &usual.end), (&bytewise.message, &bytewise.end), "{text:?}");
        usual
    }
}
