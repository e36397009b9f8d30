//! Messages and their blocks, as a conversation.

use plait_engine::{Conversation, Message, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::openai::{self, FunctionTool, Role},
    fields::{self, Text},
    problem::{Problem, Result},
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

pub fn conversation(body: &Value) -> Result<Conversation> {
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
