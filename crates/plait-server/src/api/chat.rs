//! OpenAI's `/v1/chat/completions`.

use std::collections::BTreeMap;

use plait_engine::{Conversation, Delta};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::openai::{self, ChatMessage, ChatTool, Envelope};
use crate::{
    ask::{Ask, Input},
    event::{Event, Logprob},
    exchange::{Adapter, Frames},
    fields,
    problem::{Result, require},
};

#[derive(Deserialize)]
struct Body {
    messages: Vec<ChatMessage>,
    #[serde(default)]
    tools: Vec<ChatTool>,
    parallel_tool_calls: Option<bool>,
    reasoning_effort: Option<String>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    #[serde(default)]
    logprobs: bool,
    #[serde(default)]
    top_logprobs: usize,
}

pub struct ChatCompletions {
    envelope: Envelope,
    n: usize,
    has_logprobs: bool,
    choices: BTreeMap<usize, Choice>,
}

#[derive(Default)]
struct Choice {
    reasoning: String,
    content: String,
    /// The complete calls, and the id of the latest that began.
    calls: Vec<Value>,
    call_id: String,
    calls_begun: usize,
    logprobs: Vec<Logprob>,
    finish_reason: &'static str,
}

impl Adapter for ChatCompletions {
    fn read(body: &Value, model: String) -> Result<(Ask, Self)> {
        let chat: Body = fields::read(body)?;
        require(body.get("functions").is_none(), "functions: send these as `tools`")?;
        let conversation = Conversation {
            messages: openai::messages(chat.messages)?,
            tools: openai::tools(chat.tools),
            tool_choice: openai::tool_choice(&body["tool_choice"])?,
            single_call: chat.parallel_tool_calls == Some(false),
            format: openai::output_format(&body["response_format"])?,
            thinking: chat.chat_template_kwargs.get("enable_thinking").and_then(Value::as_bool),
            effort: chat.reasoning_effort,
            stop: Vec::new(),
            variables: chat.chat_template_kwargs,
        };
        let object =
            if body["stream"] == true { "chat.completion.chunk" } else { "chat.completion" };
        let input = |stop| Input::Chat(Box::new(Conversation { stop, ..conversation }));
        let (mut ask, envelope) = Envelope::read(body, model, ("chatcmpl-", object), input)?;
        ask.logprobs = chat.logprobs.then_some(chat.top_logprobs);
        let (n, has_logprobs) = (ask.n, chat.logprobs);
        Ok((ask, Self { envelope, n, has_logprobs, choices: BTreeMap::new() }))
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        let mut chunk =
            |index: usize, delta: Value, logprobs: Value, finish_reason: Option<&str>| {
                let choice = json!({
                    "index": index, "delta": delta, "logprobs": logprobs,
                    "finish_reason": finish_reason,
                });
                self.envelope.chunk(choice, out);
            };
        match event {
            Event::Opened { .. } => (0..self.n).for_each(|index| {
                chunk(index, json!({"role": "assistant", "content": ""}), Value::Null, None);
            }),
            Event::Grew { choice: index, deltas, logprobs } => {
                let choice = self.choices.entry(index).or_default();
                let mut unsent = (!logprobs.is_empty()).then(|| listed(&logprobs));
                choice.logprobs.extend(logprobs);
                for delta in deltas.into_iter().filter_map(|delta| choice.add(delta)) {
                    chunk(index, delta, unsent.take().into(), None);
                }
                if let Some(logprobs) = unsent {
                    chunk(index, json!({}), logprobs, None);
                }
            }
            Event::Ended { choice: index, end } => {
                let reason = openai::finish_reason(&end);
                self.choices.entry(index).or_default().finish_reason = reason;
                chunk(index, json!({}), Value::Null, Some(reason));
            }
            event => self.envelope.write(event, out),
        }
    }

    fn whole(self) -> Value {
        let describe = |(index, choice): (usize, Choice)| {
            let has_content = !choice.content.is_empty() || choice.calls.is_empty();
            let mut message =
                json!({"role": "assistant", "content": has_content.then_some(choice.content)});
            if !choice.reasoning.is_empty() {
                message["reasoning_content"] = choice.reasoning.into();
            }
            if !choice.calls.is_empty() {
                message["tool_calls"] = choice.calls.into();
            }
            json!({
                "index": index,
                "message": message,
                "logprobs": self.has_logprobs.then(|| listed(&choice.logprobs)),
                "finish_reason": choice.finish_reason,
            })
        };
        self.envelope.around(self.choices.into_iter().map(describe).collect())
    }
}

impl Choice {
    /// Gives what a chunk says of it.
    fn add(&mut self, delta: Delta) -> Option<Value> {
        match delta {
            Delta::Reasoning(text) => {
                self.reasoning += &text;
                Some(json!({"reasoning_content": text}))
            }
            Delta::Content(text) => {
                self.content += &text;
                Some(json!({"content": text}))
            }
            Delta::CallBegun(name) => {
                self.call_id = fields::new_id("call_");
                let mut call = self.call(&name, "");
                call["index"] = self.calls_begun.into();
                self.calls_begun += 1;
                Some(json!({"tool_calls": [call]}))
            }
            Delta::CallArguments(text) => Some(json!({
                "tool_calls": [{"index": self.calls_begun - 1, "function": {"arguments": text}}],
            })),
            Delta::CallComplete(call) => {
                self.calls.push(self.call(&call.name, &Value::from(call.arguments).to_string()));
                None
            }
        }
    }

    fn call(&self, name: &str, arguments: &str) -> Value {
        let function = json!({"name": name, "arguments": arguments});
        json!({"id": self.call_id, "type": "function", "function": function})
    }
}

fn listed(logprobs: &[Logprob]) -> Value {
    json!({"content": openai::logprobs(logprobs), "refusal": null})
}
