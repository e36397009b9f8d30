//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
};
use plait_engine::{Conversation, Delta, End, Message, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::openai::{self, FunctionTool, Role};
use crate::{
    ask::{Ask, Input},
    event::Event,
    exchange::{self, Adapter, Frames},
    fields::{self, Text},
    problem::{Problem, Result},
    server::Shared,
};

/// Starts a line that Claude Code varies between conversations, which would spoil every cache hit.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Body {
    messages: Vec<Turn>,
    #[serde(default)]
    system: Text,
    #[serde(default)]
    tools: Vec<Value>,
    tool_choice: Option<Choice>,
    #[serde(default)]
    stop_sequences: Vec<String>,
}

#[derive(Deserialize)]
struct Settings {
    max_tokens: Option<usize>,
    #[serde(default)]
    stream: bool,
}

#[derive(Deserialize)]
struct Turn {
    role: Role,
    content: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Thinking {
        thinking: String,
    },
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        #[serde(default)]
        content: Text,
    },
    #[serde(other)]
    Part,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Choice {
    Auto,
    Any,
    None,
    Tool { name: String },
}

fn conversation(body: &Value) -> Result<Conversation> {
    let Body { messages: turns, system, tools, tool_choice, stop_sequences } = fields::read(body)?;
    let system = system.0.into_iter().filter_map(|text| match text.starts_with(BILLING_HEADER) {
        true => text.split_once('\n').map(|(_, rest)| rest.to_owned()),
        false => Some(text),
    });
    let system = Text(system.filter(|text| !text.is_empty()).collect()).joined();
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::system(system)));
    for (index, turn) in turns.into_iter().enumerate() {
        let in_place = |problem| Problem::Invalid(format!("messages[{index}].content: {problem}"));
        turn.add_to(&mut messages).map_err(in_place)?;
    }
    // A tool with a type of its own, such as web search, is one that Anthropic's servers define.
    let tools =
        tools.iter().filter(|tool| tool["type"].as_str().is_none_or(|kind| kind == "custom"));
    let format = body["output_config"].get("format").unwrap_or(&body["output_format"]);
    Ok(Conversation {
        messages,
        tools: tools
            .map(|tool| fields::read::<FunctionTool>(tool).map(Into::into))
            .collect::<Result<_>>()?,
        tool_choice: match tool_choice {
            None | Some(Choice::Auto) => ToolChoice::Auto,
            Some(Choice::Any) => ToolChoice::Required,
            Some(Choice::None) => ToolChoice::None,
            Some(Choice::Tool { name }) => ToolChoice::Named(name),
        },
        single_call: body["tool_choice"]["disable_parallel_tool_use"] == true,
        format: openai::output_format(format)?,
        thinking: Some(body["thinking"]["type"].as_str().is_some_and(|kind| kind != "disabled")),
        effort: body["output_config"]["effort"].as_str().map(Into::into),
        stop: stop_sequences,
        ..Conversation::default()
    })
}

impl Turn {
    fn add_to(self, messages: &mut Vec<Message>) -> Result<()> {
        let blocks = match self.content {
            Value::Array(blocks) => blocks,
            text => vec![text],
        };
        let (mut texts, mut has_results) = (Vec::new(), false);
        for block in blocks {
            match if block.is_string() { Block::Part } else { fields::read(&block)? } {
                Block::Part => texts.push(fields::part_text(block).map_err(Problem::Invalid)?),
                Block::RedactedThinking => {}
                Block::Thinking { thinking } => {
                    *fields::open_reply(messages).reasoning_content.get_or_insert_default() +=
                        &thinking;
                }
                Block::ToolUse { id, name, input } => {
                    fields::open_reply(messages).tool_calls.push(fields::past_call(
                        Some(id),
                        name,
                        input,
                    ));
                }
                Block::ToolResult { tool_use_id, content } => {
                    has_results = true;
                    messages.push(fields::tool_result(tool_use_id, content));
                }
            }
        }
        // As a user's turn, a reminder would make templates drop the reasoning before it.
        let are_reminders =
            texts.iter().all(|text| text.trim_start().starts_with("<system-reminder>"));
        match self.role {
            Role::Assistant => fields::open_reply(messages).content += &texts.concat(),
            _ if has_results && texts.is_empty() => {}
            _ if has_results && are_reminders => {
                messages.push(Message::system(Text(texts).joined()))
            }
            role => messages.push(role.says(Text(texts).joined())),
        }
        Ok(())
    }
}

pub async fn count_tokens(
    State(shared): State<Arc<Shared>>,
    request: Request,
) -> Result<Json<Value>> {
    exchange::compute(&shared, request, |served, body| {
        Ok(json!({"input_tokens": served.turn(conversation(body)?)?.prompt.tokens.len()}))
    })
    .await
}

pub fn error(problem: &Problem) -> Value {
    let kind = match problem.status().as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": problem.to_string()}})
}

pub struct Messages {
    /// The message so far, with its complete blocks.
    message: Value,
    blocks: Vec<Value>,
    /// The block that is being written, and its text.
    open: Option<(Value, String)>,
    blocks_begun: usize,
    prompt_tokens: usize,
    has_started: bool,
}

impl Adapter for Messages {
    fn read(body: &Value, model: String) -> Result<(Ask, Self)> {
        let Settings { max_tokens, stream } = fields::read(body)?;
        let ask = Ask::new(Input::Chat(Box::new(conversation(body)?)), fields::read(body)?);
        let message = json!({
            "id": fields::new_id("msg_"), "type": "message", "role": "assistant", "model": model,
            "content": [], "stop_reason": null, "stop_sequence": null,
        });
        let adapter = Self {
            message,
            blocks: Vec::new(),
            open: None,
            blocks_begun: 0,
            prompt_tokens: 0,
            has_started: false,
        };
        Ok((Ask { max_tokens, stream, ..ask }, adapter))
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        match event {
            Event::Opened { prompt_tokens } => self.prompt_tokens = prompt_tokens,
            Event::Started { cached_tokens } => self.start(cached_tokens, out),
            Event::Heartbeat => {
                // Nothing may come before the start. The end corrects its usage.
                self.start(0, out);
                out.event(json!({"type": "ping"}));
            }
            Event::Grew { deltas, .. } => deltas.into_iter().for_each(|delta| self.add(delta, out)),
            Event::Ended { end, .. } => {
                self.close(out);
                self.message["stop_reason"] = json!(match end {
                    End::Stop => "end_turn",
                    End::ToolCalls => "tool_use",
                    End::Cut => "max_tokens",
                    End::StopString(text) => {
                        self.message["stop_sequence"] = text.into();
                        "stop_sequence"
                    }
                });
            }
            Event::Finished(usage) => {
                self.count(usage.cached, usage.generated);
                let [reason, sequence, usage] =
                    ["stop_reason", "stop_sequence", "usage"].map(|key| &self.message[key]);
                let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
                out.event(json!({"type": "message_delta", "delta": delta, "usage": usage}));
                out.event(json!({"type": "message_stop"}));
            }
            Event::Failed(problem) => out.event(error(&problem)),
        }
    }

    fn whole(mut self) -> Value {
        self.message["content"] = self.blocks.into();
        self.message
    }
}

impl Messages {
    fn start(&mut self, cached: usize, out: &mut Frames) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.count(cached, 0);
            out.event(json!({"type": "message_start", "message": self.message}));
        }
    }

    fn count(&mut self, cached: usize, generated: usize) {
        self.message["usage"] = json!({
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        });
    }

    fn add(&mut self, delta: Delta, out: &mut Frames) {
        match delta {
            Delta::Reasoning(text) => self.add_text("thinking", text, out),
            Delta::Content(text) => self.add_text("text", text, out),
            Delta::CallBegun(name) => {
                let id = fields::new_id("toolu_");
                self.begin(json!({"type": "tool_use", "id": id, "name": name, "input": {}}), out);
            }
            Delta::CallArguments(text) => {
                self.delta(json!({"type": "input_json_delta", "partial_json": text}), out);
            }
            Delta::CallComplete(call) => {
                if let Some((mut block, _)) = self.open.clone() {
                    self.close(out);
                    block["input"] = call.arguments.into();
                    self.blocks.push(block);
                }
            }
        }
    }

    /// `kind` is both the type of the block and the field that has its text.
    fn add_text(&mut self, kind: &str, text: String, out: &mut Frames) {
        if self.open.as_ref().is_none_or(|(block, _)| block["type"] != kind) {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.begin(block, out);
        }
        self.delta(json!({"type": format!("{kind}_delta"), kind: text}), out);
        self.open.iter_mut().for_each(|(_, whole)| *whole += &text);
    }

    fn begin(&mut self, block: Value, out: &mut Frames) {
        self.close(out);
        let index = self.blocks_begun;
        out.event(json!({"type": "content_block_start", "index": index, "content_block": block}));
        self.open = Some((block, String::new()));
        self.blocks_begun += 1;
    }

    fn delta(&self, delta: Value, out: &mut Frames) {
        let index = self.blocks_begun - 1;
        out.event(json!({"type": "content_block_delta", "index": index, "delta": delta}));
    }

    /// Ends the open block. A call joins the message only once it is complete.
    fn close(&mut self, out: &mut Frames) {
        let Some((mut block, text)) = self.open.take() else { return };
        if block["type"] == "thinking" {
            self.delta(json!({"type": "signature_delta", "signature": ""}), out);
        }
        out.event(json!({"type": "content_block_stop", "index": self.blocks_begun - 1}));
        if let Some(kind) = ["thinking", "text"].into_iter().find(|&kind| block["type"] == kind) {
            block[kind] = text.into();
            self.blocks.push(block);
        }
    }
}
