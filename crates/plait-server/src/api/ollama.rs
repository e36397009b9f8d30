//! Ollama's `/api/chat` and `/api/generate`.

use std::time::{Duration, SystemTime};

use plait_engine::{Conversation, Delta, End, Message, OutputFormat};
use serde::Deserialize;
use serde_json::{Value, json};

use super::openai::{self, ChatMessage, ChatTool};
use crate::{
    ask::{Ask, Input, PlainPrompt, SamplingFields},
    event::{Event, Logprob},
    exchange::{Adapter, Frames},
    fields::{self, NO_IMAGES, OneOrMany},
    problem::{Problem, Result, require},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    messages: Vec<ChatMessage>,
    tools: Vec<ChatTool>,
    prompt: String,
    system: String,
    raw: bool,
    images: Vec<Value>,
    suffix: String,
    template: String,
    context: Vec<u32>,
    options: Settings,
    logprobs: bool,
    top_logprobs: usize,
    stream: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Settings {
    num_predict: Option<i64>,
    stop: Option<OneOrMany<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sampled {
    options: SamplingFields,
}

/// `/api/chat` if `CHAT`, else `/api/generate`.
pub struct Ollama<const CHAT: bool> {
    model: String,
    whole: Piece,
    /// A request without a prompt only asks for the model to be loaded.
    done_reason: &'static str,
    /// What the last line has besides its piece.
    ending: Value,
}

#[derive(Default)]
struct Piece {
    thinking: String,
    content: String,
    calls: Vec<Value>,
    logprobs: Vec<Logprob>,
}

pub fn error(problem: &Problem) -> Value {
    json!({"error": problem.to_string()})
}

impl<const CHAT: bool> Adapter for Ollama<CHAT> {
    const STREAM_TYPE: &str = "application/x-ndjson";

    fn read(body: &Value, model: String) -> Result<(Ask, Self)> {
        let request: Body = fields::read(body)?;
        require(request.images.is_empty(), NO_IMAGES)?;
        require(request.suffix.is_empty(), "suffix is not supported")?;
        require(request.template.is_empty(), "template is not supported; use raw")?;
        require(request.context.is_empty(), "context is not supported; use /api/chat")?;
        let stop = OneOrMany::listed(request.options.stop);
        let is_empty = if CHAT { request.messages.is_empty() } else { request.prompt.is_empty() };
        let format = output_format(&body["format"])?;
        let input = if is_empty {
            Input::Plain { prompts: Vec::new(), stop }
        } else if request.raw && !CHAT {
            require(matches!(format, OutputFormat::Text), "format is not supported with raw")?;
            Input::Plain { prompts: vec![PlainPrompt::Text(request.prompt)], stop }
        } else {
            let system = (!request.system.is_empty()).then(|| Message::system(request.system));
            Input::Chat(Box::new(Conversation {
                messages: match CHAT {
                    true => openai::messages(request.messages)?,
                    false => system.into_iter().chain([Message::user(request.prompt)]).collect(),
                },
                tools: openai::tools(request.tools),
                format,
                thinking: body["think"].as_bool(),
                effort: body["think"].as_str().map(Into::into),
                stop,
                ..Conversation::default()
            }))
        };
        let ask = Ask {
            // A negative number means no limit.
            max_tokens: request.options.num_predict.and_then(|most| most.try_into().ok()),
            logprobs: request.logprobs.then_some(request.top_logprobs),
            stream: request.stream.unwrap_or(true),
            ..Ask::new(input, fields::read::<Sampled>(body)?.options)
        };
        Ok((ask, Self { model, whole: Piece::default(), done_reason: "load", ending: json!({}) }))
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        match event {
            Event::Opened { .. } | Event::Started { .. } => {}
            Event::Heartbeat => out.line(self.line(&Piece::default(), json!({"done": false}))),
            Event::Grew { deltas, logprobs, .. } => {
                let mut piece = Piece { logprobs, ..Piece::default() };
                deltas.into_iter().for_each(|delta| piece.add(delta, self.whole.calls.len()));
                if !piece.is_empty() {
                    out.line(self.line(&piece, json!({"done": false})));
                }
                self.whole.thinking += &piece.thinking;
                self.whole.content += &piece.content;
                self.whole.calls.extend(piece.calls);
                self.whole.logprobs.extend(piece.logprobs);
            }
            Event::Ended { end: End::Cut, .. } => self.done_reason = "length",
            Event::Ended { .. } => self.done_reason = "stop",
            Event::Finished(usage) => {
                let nanoseconds = |time: Duration| time.as_nanos() as u64;
                self.ending = json!({
                    "done": true,
                    "done_reason": self.done_reason,
                    "total_duration": nanoseconds(usage.total),
                    "load_duration": 0,
                    "prompt_eval_count": usage.prompt,
                    "prompt_eval_cached_count": usage.cached,
                    "prompt_eval_duration": nanoseconds(usage.prefill),
                    "eval_count": usage.generated,
                    "eval_duration": nanoseconds(usage.decode),
                });
                out.line(self.line(&Piece::default(), self.ending.clone()));
            }
            Event::Failed(problem) => out.line(error(&problem)),
        }
    }

    fn whole(self) -> Value {
        self.line(&self.whole, self.ending.clone())
    }
}

impl<const CHAT: bool> Ollama<CHAT> {
    fn line(&self, piece: &Piece, mut line: Value) -> Value {
        line["model"] = json!(self.model);
        line["created_at"] = humantime::format_rfc3339_micros(SystemTime::now()).to_string().into();
        if !piece.logprobs.is_empty() {
            line["logprobs"] = openai::logprobs(&piece.logprobs);
        }
        let message = if CHAT {
            line["message"] = json!({"role": "assistant", "content": piece.content});
            &mut line["message"]
        } else {
            line["response"] = json!(piece.content);
            &mut line
        };
        if !piece.thinking.is_empty() {
            message["thinking"] = json!(piece.thinking);
        }
        if !piece.calls.is_empty() {
            message["tool_calls"] = json!(piece.calls);
        }
        line
    }
}

impl Piece {
    /// A call is sent whole, and comes after `earlier_calls` others.
    fn add(&mut self, delta: Delta, earlier_calls: usize) {
        match delta {
            Delta::Reasoning(text) => self.thinking += &text,
            Delta::Content(text) => self.content += &text,
            Delta::CallBegun(_) | Delta::CallArguments(_) => {}
            Delta::CallComplete(call) => {
                let index = earlier_calls + self.calls.len();
                let function =
                    json!({"index": index, "name": call.name, "arguments": call.arguments});
                self.calls.push(json!({"id": fields::new_id("call_"), "function": function}));
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.thinking.is_empty()
            && self.content.is_empty()
            && self.calls.is_empty()
            && self.logprobs.is_empty()
    }
}

fn output_format(format: &Value) -> Result<OutputFormat> {
    match format {
        Value::Object(_) => Ok(OutputFormat::JsonSchema(format.clone())),
        _ if format == "json" => Ok(OutputFormat::JsonObject),
        _ if format.is_null() || format == "" => Ok(OutputFormat::Text),
        _ => Err(Problem::invalid("format: expected \"json\" or a JSON schema")),
    }
}
