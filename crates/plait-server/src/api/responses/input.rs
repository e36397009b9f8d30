//! Items and tools, as a conversation.

use std::collections::HashMap;

use plait_engine::{Conversation, Message, Tool, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::openai::{self, FunctionTool, Role},
    fields::{self, Text},
    problem::{Problem, Result, require},
};

#[derive(Deserialize)]
struct Body {
    instructions: Option<String>,
    input: Value,
    #[serde(default)]
    tools: Vec<Value>,
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: Role,
        content: Text,
    },
    Reasoning {
        #[serde(default)]
        content: Text,
        #[serde(default)]
        summary: Text,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: Value,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: Text,
    },
    /// What a hosted tool did on another server.
    #[serde(alias = "tool_search_call", alias = "tool_search_output")]
    WebSearchCall,
}

/// How the client knows a tool. The model sees only functions, each with one name.
#[derive(Clone, Default)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes raw text, which the model writes as the argument `input`.
    pub is_custom: bool,
}

/// The conversation, and each tool's origin by the name that the model sees.
pub fn read(body: &Value) -> Result<(Conversation, HashMap<String, Origin>)> {
    for field in ["previous_response_id", "conversation"] {
        let advice = "plait stores no responses; send the whole conversation as `input`";
        require(body.get(field).is_none(), format_args!("{field}: {advice}"))?;
    }
    let Body { instructions, input, tools, parallel_tool_calls } = fields::read(body)?;
    let mut messages = Vec::from_iter(instructions.map(Message::system));
    let items = match input {
        Value::Array(items) => items,
        text => vec![json!({"role": "user", "content": text})],
    };
    for (index, mut item) in items.into_iter().enumerate() {
        if let Some(item) = item.as_object_mut() {
            item.entry("type").or_insert("message".into());
        }
        let in_place = |problem| Problem::Invalid(format!("input[{index}]: {problem}"));
        fields::read::<Item>(&item).map_err(in_place)?.add_to(&mut messages);
    }
    let mut offered = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let in_place = |problem| Problem::Invalid(format!("tools[{index}]: {problem}"));
        offer(tool, None, &mut offered).map_err(in_place)?;
    }
    let origins =
        offered.iter().map(|(tool, origin)| (tool.name.clone(), origin.clone())).collect();
    let conversation = Conversation {
        messages,
        tools: offered.into_iter().map(|(tool, _)| tool).collect(),
        tool_choice: match openai::tool_choice(&body["tool_choice"])? {
            ToolChoice::Named(name) => {
                ToolChoice::Named(full_name(body["tool_choice"]["namespace"].as_str(), &name))
            }
            choice => choice,
        },
        single_call: parallel_tool_calls == Some(false),
        format: openai::output_format(&body["text"]["format"])?,
        effort: body["reasoning"]["effort"].as_str().map(Into::into),
        ..Conversation::default()
    };
    Ok((conversation, origins))
}

impl Item {
    fn add_to(self, messages: &mut Vec<Message>) {
        let mut call = |id, namespace: Option<String>, name: String, arguments| {
            let call =
                fields::past_call(Some(id), full_name(namespace.as_deref(), &name), arguments);
            fields::open_reply(messages).tool_calls.push(call);
        };
        match self {
            Self::FunctionCall { call_id, name, namespace, arguments } => {
                call(call_id, namespace, name, arguments);
            }
            Self::CustomToolCall { call_id, name, namespace, input } => {
                call(call_id, namespace, name, json!({"input": input}));
            }
            Self::Message { role: Role::Assistant, content } => {
                fields::open_reply(messages).content += &content.0.concat();
            }
            Self::Message { role, content } => messages.push(role.says(content.joined())),
            Self::Reasoning { content, summary } => {
                let text = if content.0.is_empty() { summary } else { content }.joined();
                if !text.is_empty() {
                    *fields::open_reply(messages).reasoning_content.get_or_insert_default() +=
                        &text;
                }
            }
            Self::FunctionCallOutput { call_id, output } => {
                messages.push(fields::tool_result(call_id, output));
            }
            Self::WebSearchCall => {}
        }
    }
}

fn offer(tool: &Value, namespace: Option<&str>, offered: &mut Vec<(Tool, Origin)>) -> Result<()> {
    let is_custom = match tool["type"].as_str() {
        Some("function") => false,
        Some("custom") => true,
        Some("namespace") => {
            let mut members = tool["tools"].as_array().into_iter().flatten();
            return members.try_for_each(|member| offer(member, tool["name"].as_str(), offered));
        }
        // Hosted tools, such as web search, run on OpenAI's servers.
        Some(_) => return Ok(()),
        None => return Err(Problem::invalid("missing field `type`")),
    };
    let mut function = Tool::from(fields::read::<FunctionTool>(tool)?);
    if is_custom {
        let description = match tool["format"]["definition"].as_str() {
            Some(grammar) => format!("The raw input, which follows this grammar:\n{grammar}"),
            None => "The raw input.".to_owned(),
        };
        function.parameters = json!({
            "type": "object",
            "properties": {"input": {"type": "string", "description": description}},
            "required": ["input"],
        });
    }
    let name = function.name;
    function.name = full_name(namespace, &name);
    offered.push((function, Origin { name, namespace: namespace.map(Into::into), is_custom }));
    Ok(())
}

fn full_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}
