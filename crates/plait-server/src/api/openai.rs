//! What OpenAI's APIs share, and Ollama's borrows.

use std::{collections::BTreeMap, time::SystemTime};

use plait_engine::{End, Message, OutputFormat, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ask::{Ask, Input},
    event::{Candidate, Event, Logprob, Usage},
    exchange::Frames,
    fields::{self, NO_IMAGES, OneOrMany, Text},
    problem::{Problem, Result, require},
};

pub fn error(problem: &Problem) -> Value {
    let kind = match problem {
        Problem::Busy(_) => "rate_limit_error",
        _ if problem.status().is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    let (message, code) = (problem.to_string(), problem.code());
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}

#[derive(Deserialize)]
pub struct ChatMessage {
    role: Role,
    #[serde(default)]
    content: Text,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<Call>>,
    tool_call_id: Option<String>,
    name: Option<String>,
    tool_name: Option<String>,
    images: Option<Vec<Value>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn says(self, text: String) -> Message {
        let role = match self {
            Self::System | Self::Developer => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        };
        Message::new(role, text)
    }
}

#[derive(Deserialize)]
struct Call {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub fn messages(messages: Vec<ChatMessage>) -> Result<Vec<Message>> {
    let convert = |message: ChatMessage| {
        require(message.images.is_none_or(|images| images.is_empty()), NO_IMAGES)?;
        let calls = message.tool_calls.into_iter().flatten();
        let reasoning = [message.reasoning_content, message.reasoning, message.thinking];
        Ok(Message {
            reasoning_content: reasoning.into_iter().flatten().find(|text| !text.is_empty()),
            tool_calls: calls
                .map(|Call { id, function }| {
                    fields::past_call(id, function.name, function.arguments)
                })
                .collect(),
            tool_call_id: message.tool_call_id,
            name: message.tool_name.or(message.name),
            ..message.role.says(message.content.joined())
        })
    };
    messages.into_iter().map(convert).collect()
}

#[derive(Deserialize)]
pub struct ChatTool {
    function: FunctionTool,
}

/// Any API's description of a function.
#[derive(Deserialize)]
pub struct FunctionTool {
    name: String,
    description: Option<String>,
    #[serde(default, alias = "input_schema")]
    parameters: Value,
}

impl From<FunctionTool> for Tool {
    fn from(FunctionTool { name, description, parameters }: FunctionTool) -> Self {
        Self { name, description: description.unwrap_or_default(), parameters }
    }
}

pub fn tools(tools: Vec<ChatTool>) -> Vec<Tool> {
    tools.into_iter().map(|tool| tool.function.into()).collect()
}

/// Reads `tool_choice`, which Responses does not nest as Chat Completions does.
pub fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    let name = choice["function"]["name"].as_str().or(choice["name"].as_str());
    match (choice.as_str(), name) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => Err(Problem::invalid("tool_choice: expected auto, none, required or a named tool")),
    }
}

/// Reads the format of the output, whose schema may be nested or not.
pub fn output_format(format: &Value) -> Result<OutputFormat> {
    let schema = format["json_schema"].get("schema").or(format.get("schema"));
    match (format["type"].as_str(), schema) {
        _ if format.is_null() => Ok(OutputFormat::Text),
        (Some("text"), _) => Ok(OutputFormat::Text),
        (Some("json_schema" | "json_object"), Some(schema)) => {
            Ok(OutputFormat::JsonSchema(schema.clone()))
        }
        (Some("json_object"), None) => Ok(OutputFormat::JsonObject),
        _ => Err(Problem::invalid(
            "the format must be text, json_object, or json_schema with a schema",
        )),
    }
}

pub fn finish_reason(end: &End) -> &'static str {
    match end {
        End::Stop | End::StopString(_) => "stop",
        End::ToolCalls => "tool_calls",
        End::Cut => "length",
    }
}

pub fn logprobs(logprobs: &[Logprob]) -> Value {
    let describe = |candidate: &Candidate| {
        json!({
            "token": candidate.text(), "logprob": candidate.logprob, "bytes": candidate.bytes,
        })
    };
    let with_rivals = |Logprob { chosen, top }: &Logprob| {
        let mut entry = describe(chosen);
        entry["top_logprobs"] = top.iter().map(describe).collect();
        entry
    };
    logprobs.iter().map(with_rivals).collect()
}

/// The fields that completions have with or without a chat.
#[derive(Default, Deserialize)]
#[serde(default)]
struct CompletionFields {
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    n: Option<usize>,
    stop: Option<OneOrMany<String>>,
    logit_bias: BTreeMap<u32, f32>,
    stream: bool,
}

/// What surrounds the choices of a completion, and of each of its chunks.
pub struct Envelope {
    head: Value,
    streams_usage: bool,
    usage: Value,
}

impl Envelope {
    /// Reads the fields that completions share. `input` is given the stop strings.
    pub fn read(
        body: &Value,
        model: String,
        (id_prefix, object): (&str, &str),
        input: impl FnOnce(Vec<String>) -> Input,
    ) -> Result<(Ask, Self)> {
        let common: CompletionFields = fields::read(body)?;
        let max_tokens = common.max_completion_tokens.or(common.max_tokens);
        require(max_tokens.is_none_or(|most| most >= -1), "max_tokens must not be negative")?;
        let ask = Ask {
            // Clients of llama.cpp write -1 for no limit.
            max_tokens: max_tokens.and_then(|most| most.try_into().ok()),
            n: common.n.unwrap_or(1),
            logit_bias: common.logit_bias.into_iter().collect(),
            stream: common.stream,
            ..Ask::new(input(OneOrMany::listed(common.stop)), fields::read(body)?)
        };
        let (id, created) = (fields::new_id(id_prefix), fields::unix_seconds(SystemTime::now()));
        let head = json!({"id": id, "object": object, "created": created, "model": model});
        let streams_usage = body["stream_options"]["include_usage"] == true;
        Ok((ask, Self { head, streams_usage, usage: Value::Null }))
    }

    pub fn chunk(&self, choice: Value, out: &mut Frames) {
        let mut chunk = self.head.clone();
        chunk["choices"] = vec![choice].into();
        out.data(chunk);
    }

    /// Writes an event that concerns no choice.
    pub fn write(&mut self, event: Event, out: &mut Frames) {
        match event {
            Event::Heartbeat => out.line(": working\n"),
            Event::Finished(Usage { prompt, cached, generated, reasoning, .. }) => {
                self.usage = json!({
                    "prompt_tokens": prompt,
                    "completion_tokens": generated,
                    "total_tokens": prompt + generated,
                    "prompt_tokens_details": {"cached_tokens": cached},
                    "completion_tokens_details": {"reasoning_tokens": reasoning},
                });
                if self.streams_usage {
                    out.data(self.around(Vec::new()));
                }
                out.data("[DONE]");
            }
            Event::Failed(problem) => out.data(error(&problem)),
            _ => {}
        }
    }

    pub fn around(&self, choices: Vec<Value>) -> Value {
        let mut whole = self.head.clone();
        whole["choices"] = choices.into();
        whole["usage"] = self.usage.clone();
        whole
    }
}
