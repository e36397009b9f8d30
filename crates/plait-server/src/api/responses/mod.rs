//! OpenAI's `/v1/responses`.

mod input;

use std::{collections::HashMap, time::SystemTime};

use plait_engine::{Delta, End, FunctionCall};
use serde::Deserialize;
use serde_json::{Value, json};

use self::input::Origin;
use crate::{
    ask::{Ask, Input},
    event::{Event, Usage},
    exchange::{Adapter, Frames},
    fields,
    problem::Result,
};

#[derive(Deserialize)]
struct Settings {
    max_output_tokens: Option<usize>,
    #[serde(default)]
    stream: bool,
}

pub struct Responses {
    /// The response without its output, which heartbeats leave out.
    response: Value,
    origins: HashMap<String, Origin>,
    output: Vec<Value>,
    open: Option<Open>,
    is_cut: bool,
    sequence_number: usize,
}

/// The item that is being written.
struct Open {
    item: Value,
    kind: Kind,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl Kind {
    /// What the events of its text are named after, and the field that has the whole text.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Reasoning => ("reasoning_text", "text"),
            Self::Message => ("output_text", "text"),
            Self::Function => ("function_call_arguments", "arguments"),
            Self::Custom => ("custom_tool_call_input", "input"),
        }
    }

    /// The part that holds its text, unless it is a call.
    fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(json!({"type": "output_text", "text": text, "annotations": []})),
            Self::Function | Self::Custom => None,
        }
    }
}

impl Adapter for Responses {
    /// Codex takes a 400 for a bad request, and only this for a full window.
    const STREAMS_OVERFLOW: bool = true;

    fn read(body: &Value, model: String) -> Result<(Ask, Self)> {
        let Settings { max_output_tokens, stream } = fields::read(body)?;
        let (conversation, origins) = input::read(body)?;
        let response = json!({
            "id": fields::new_id("resp_"),
            "object": "response",
            "created_at": fields::unix_seconds(SystemTime::now()),
            "model": model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "parallel_tool_calls": !conversation.single_call,
            "tool_choice": body.get("tool_choice").unwrap_or(&json!("auto")),
            "tools": body.get("tools").unwrap_or(&json!([])),
            "store": false,
        });
        let ask = Ask::new(Input::Chat(Box::new(conversation)), fields::read(body)?);
        let output = Vec::new();
        let adapter =
            Self { response, origins, output, open: None, is_cut: false, sequence_number: 0 };
        Ok((Ask { max_tokens: max_output_tokens, stream, ..ask }, adapter))
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        match event {
            Event::Opened { .. } => {
                self.report("created", out);
                self.report("in_progress", out);
            }
            Event::Started { .. } => {}
            // Codex does not count comments as signs of life.
            Event::Heartbeat => self.report("in_progress", out),
            Event::Grew { deltas, .. } => deltas.into_iter().for_each(|delta| self.add(delta, out)),
            Event::Ended { end, .. } => {
                self.is_cut = matches!(end, End::Cut);
                self.close_text(out);
            }
            Event::Finished(Usage { prompt, cached, generated, reasoning, .. }) => {
                self.response["usage"] = json!({
                    "input_tokens": prompt,
                    "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                    "output_tokens": generated,
                    "output_tokens_details": {"reasoning_tokens": reasoning},
                    "total_tokens": prompt + generated,
                });
                if self.is_cut {
                    self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
                }
                self.end(self.status(), out);
            }
            Event::Failed(problem) => {
                self.response["error"] =
                    json!({"code": problem.code(), "message": problem.to_string()});
                self.end("failed", out);
            }
        }
    }

    fn whole(self) -> Value {
        self.response
    }
}

impl Responses {
    fn status(&self) -> &'static str {
        if self.is_cut { "incomplete" } else { "completed" }
    }

    fn end(&mut self, status: &str, out: &mut Frames) {
        self.response["status"] = status.into();
        self.response["output"] = std::mem::take(&mut self.output).into();
        self.report(status, out);
    }

    fn add(&mut self, delta: Delta, out: &mut Frames) {
        let kind = self.open.as_ref().map(|open| open.kind);
        match delta {
            Delta::Reasoning(text) => {
                if kind != Some(Kind::Reasoning) {
                    let item = json!({"type": "reasoning", "summary": [], "content": []});
                    self.begin(Kind::Reasoning, "rs_", item, out);
                }
                self.extend(&text, out);
            }
            Delta::Content(text) => {
                if kind != Some(Kind::Message) {
                    let item = json!({"type": "message", "role": "assistant", "content": []});
                    self.begin(Kind::Message, "msg_", item, out);
                }
                self.extend(&text, out);
            }
            Delta::CallBegun(name) => self.begin_call(name, out),
            Delta::CallArguments(text) if kind == Some(Kind::Function) => self.extend(&text, out),
            Delta::CallArguments(_) => {}
            Delta::CallComplete(call) => {
                if kind == Some(Kind::Custom) {
                    self.extend(&raw_input(call), out);
                }
                self.close(out);
            }
        }
    }

    fn begin_call(&mut self, name: String, out: &mut Frames) {
        let origin =
            self.origins.get(&name).cloned().unwrap_or(Origin { name, ..Origin::default() });
        let (kind, id_prefix, mut item) = match origin.is_custom {
            true => (Kind::Custom, "ctc_", json!({"type": "custom_tool_call", "input": ""})),
            false => (Kind::Function, "fc_", json!({"type": "function_call", "arguments": ""})),
        };
        item["call_id"] = fields::new_id("call_").into();
        item["name"] = origin.name.into();
        if let Some(namespace) = origin.namespace {
            item["namespace"] = namespace.into();
        }
        self.begin(kind, id_prefix, item, out);
    }

    fn begin(&mut self, kind: Kind, id_prefix: &str, mut item: Value, out: &mut Frames) {
        self.close_text(out);
        item["id"] = fields::new_id(id_prefix).into();
        item["status"] = "in_progress".into();
        self.emit(
            "output_item.added",
            json!({"output_index": self.output.len(), "item": item}),
            out,
        );
        self.open = Some(Open { item, kind, text: String::new() });
        if let Some(part) = kind.part("") {
            self.emit_within("content_part.added", json!({"part": part}), out);
        }
    }

    fn extend(&mut self, text: &str, out: &mut Frames) {
        let Some(open) = &mut self.open else { return };
        open.text += text;
        let name = format!("{}.delta", open.kind.names().0);
        self.emit_within(&name, json!({"delta": text}), out);
    }

    /// Clients run any call that is done, so one that was cut short never is.
    fn close_text(&mut self, out: &mut Frames) {
        self.open.take_if(|open| matches!(open.kind, Kind::Function | Kind::Custom));
        self.close(out);
    }

    fn close(&mut self, out: &mut Frames) {
        let Some(Open { item, kind, text }) = &self.open else { return };
        let (mut item, (name, field), part) = (item.clone(), kind.names(), kind.part(text));
        let mut done = json!({field: text});
        match &part {
            Some(part) => item["content"] = json!([part]),
            None => (item[field], done["name"]) = (json!(text), item["name"].clone()),
        }
        item["status"] = self.status().into();
        self.emit_within(&format!("{name}.done"), done, out);
        if let Some(part) = part {
            self.emit_within("content_part.done", json!({"part": part}), out);
        }
        self.emit(
            "output_item.done",
            json!({"output_index": self.output.len(), "item": item}),
            out,
        );
        self.output.push(item);
        self.open = None;
    }

    /// Emits an event about the text of the open item.
    fn emit_within(&mut self, name: &str, mut event: Value, out: &mut Frames) {
        let Some(Open { item, kind, .. }) = &self.open else { return };
        event["item_id"] = item["id"].clone();
        event["output_index"] = self.output.len().into();
        if matches!(kind, Kind::Reasoning | Kind::Message) {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        self.emit(name, event, out);
    }

    fn report(&mut self, name: &str, out: &mut Frames) {
        self.emit(name, json!({"response": self.response}), out);
    }

    fn emit(&mut self, name: &str, mut event: Value, out: &mut Frames) {
        event["type"] = format!("response.{name}").into();
        event["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        out.event(event);
    }
}

/// What a custom tool is given. If the model did not write it as asked, the tool can say so.
fn raw_input(call: FunctionCall) -> String {
    match call.arguments.get("input") {
        Some(Value::String(input)) => input.clone(),
        _ => Value::from(call.arguments).to_string(),
    }
}
