//! Parts of requests and replies that several APIs share.

use std::time::SystemTime;

use plait_engine::{FunctionCall, Message, ToolCall};
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::problem::{Problem, Result};

/// Reads a body. A field that is `null` counts as left out.
pub fn parse_body(bytes: &[u8]) -> Result<Value> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut body: Map<String, Value> =
        serde_json::from_slice(bytes).map_err(|error| match error.to_string() {
            cause if cause.starts_with("recursion limit") => Problem::TooDeep,
            cause => Problem::Invalid(format!("the body is not a JSON object: {cause}")),
        })?;
    body.retain(|_, value| !value.is_null());
    Ok(body.into())
}

/// Takes the fields that `T` has from a body, and ignores the rest. An error names the field.
pub fn read<T: DeserializeOwned>(body: &Value) -> Result<T> {
    serde_path_to_error::deserialize(body).map_err(Problem::invalid)
}

/// Content, which may be a string, a list of parts or `null`.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Text(pub Vec<String>);

impl Text {
    pub fn joined(self) -> String {
        self.0.join("\n")
    }
}

impl TryFrom<Value> for Text {
    type Error = String;

    fn try_from(content: Value) -> Result<Self, String> {
        match content {
            Value::Null => Ok(Self::default()),
            Value::Array(parts) => {
                parts.into_iter().map(part_text).collect::<Result<_, _>>().map(Self)
            }
            part => Ok(Self(vec![part_text(part)?])),
        }
    }
}

/// The text in a part of any API's content.
pub fn part_text(mut part: Value) -> Result<String, String> {
    let place = match part["type"].as_str() {
        None if part.is_string() => "",
        None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
            "/text"
        }
        Some("refusal") => "/refusal",
        Some("tool_reference") => "/tool_name",
        Some("document") if part["source"]["type"] == "text" => "/source/data",
        Some("image" | "image_url" | "input_image") => return Err(NO_IMAGES.into()),
        Some(kind) => {
            return Err(format!("plait reads text only, and this part is of type {kind:?}"));
        }
    };
    match part.pointer_mut(place).map(Value::take) {
        Some(Value::String(text)) => Ok(text),
        _ => Err("expected a string or a list of text parts".into()),
    }
}

pub const NO_IMAGES: &str = "images are not supported: plait reads text only";

/// A value that may also be given as a list of them.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value or a list of them, all of the right type")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn listed(field: Option<Self>) -> Vec<T> {
        match field {
            None => Vec::new(),
            Some(Self::One(value)) => vec![value],
            Some(Self::Many(values)) => values,
        }
    }
}

/// A call in the history, whose `arguments` are an object or the text of one.
pub fn past_call(id: Option<String>, name: String, arguments: Value) -> ToolCall {
    // A call that was cut short comes back as it is, and refusing it would end the conversation.
    let as_it_is = |arguments| Map::from_iter([("arguments".to_owned(), arguments)]);
    let arguments = match arguments {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        Value::String(text) if text.trim().is_empty() => Map::new(),
        Value::String(text) => {
            serde_json::from_str(&text).unwrap_or_else(|_| as_it_is(json!(text)))
        }
        other => as_it_is(other),
    };
    ToolCall { id, function: FunctionCall { name, arguments } }
}

pub fn tool_result(call_id: String, text: Text) -> Message {
    Message { tool_call_id: Some(call_id), ..Message::new("tool", text.joined()) }
}

/// The message that collects a reply which comes back in pieces.
pub fn open_reply(messages: &mut Vec<Message>) -> &mut Message {
    let reply = messages.pop_if(|last| last.role == "assistant");
    let index = messages.len();
    messages.push(reply.unwrap_or_else(|| Message::assistant("")));
    &mut messages[index]
}

/// An id that no other has, in this conversation or after a restart.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), 24))
}

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}
