//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

mod input;

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
};
use plait_engine::{Delta, End};
use serde::Deserialize;
use serde_json::{Value, json};

use self::input::conversation;
use crate::{
    ask::{Ask, Input},
    event::Event,
    exchange::{self, Adapter, Frames},
    fields,
    problem::{Problem, Result},
    server::Shared,
};

#[derive(Deserialize)]
struct Settings {
    max_tokens: Option<usize>,
    #[serde(default)]
    stream: bool,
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
