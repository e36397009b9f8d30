//! A conversation as clients send it, and what it takes for every template to accept it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::message::null_as_empty;
use super::python::dumps;
use crate::dialect::{Dialect, written};
use crate::{Error, Message, Result};

/// Everything that decides a chat's next prompt and how its reply is read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// System and developer messages may be anywhere. If the last message is the assistant's and
    /// has no calls, the reply continues its text.
    pub messages: Vec<Message>,
    /// The tools on offer.
    pub tools: Vec<Tool>,
    /// Whether the model has to call one.
    pub tool_choice: ToolChoice,
    /// Whether the reply ends after its first call.
    pub single_call: bool,
    /// What the answer has to be.
    pub format: OutputFormat,
    /// Whether the model reasons first. `None` leaves it to `effort`, and then to the template.
    pub thinking: Option<bool>,
    /// How hard it reasons, from `none` to `max`.
    pub effort: Option<String>,
    /// Texts that end the reply if they appear in its content.
    pub stop: Vec<String>,
    /// Further template variables.
    pub variables: Map<String, Value>,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    /// What the model calls it.
    pub name: String,
    /// What it does.
    #[serde(default, deserialize_with = "null_as_empty")]
    pub description: String,
    /// The JSON schema of its arguments, or null if it takes none.
    #[serde(default)]
    pub parameters: Value,
}

/// Whether the model has to call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    /// It has to call at least one.
    Required,
    /// It has to call this one, once.
    Named(String),
}

/// What an answer has to be.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum OutputFormat {
    /// Anything.
    #[default]
    Text,
    /// Any JSON object.
    JsonObject,
    /// JSON that fits this schema.
    JsonSchema(Value),
}

impl Conversation {
    /// Takes the tools that the model is to see, once they have been checked against the choice.
    pub(super) fn take_tools(&mut self) -> Result<Vec<Tool>> {
        let mut tools = std::mem::take(&mut self.tools);
        let refuse = |problem: String| Err(Error::Conversation(problem));
        match &self.tool_choice {
            ToolChoice::None => tools.clear(),
            ToolChoice::Required if tools.is_empty() => {
                return refuse("a tool call is required, but there are no tools".into());
            }
            ToolChoice::Named(name) if tools.iter().all(|tool| tool.name != *name) => {
                return refuse(format!("the chosen tool {name:?} is not among the tools"));
            }
            _ => {}
        }
        for Tool { name, parameters, .. } in &mut tools {
            if name.is_empty() || name.bytes().any(crate::reply::ends_name) {
                return refuse(format!(
                    "the tool name {name:?} is empty or has white space or one of <>{{}}\""
                ));
            } else if parameters.is_null() {
                *parameters = json!({"type": "object", "properties": {}});
            } else if !parameters.is_object() {
                return refuse(format!("the parameters of the tool {name:?} are not an object"));
            }
        }
        Ok(tools)
    }

    /// Takes the template's variables, with those for thinking.
    pub(super) fn take_variables(&mut self, dialect: &Dialect) -> Map<String, Value> {
        let mut variables = std::mem::take(&mut self.variables);
        let effort = self.effort.as_deref();
        if let Some(thinking) = self.thinking.or(effort.map(|effort| effort != "none")) {
            variables.entry("enable_thinking").or_insert(thinking.into());
        }
        if let Some(effort) = effort.filter(|&effort| effort != "none") {
            let is_highest = matches!(effort, "max" | "xhigh");
            let effort = if is_highest { "max" } else { dialect.usual_effort.unwrap_or(effort) };
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        variables
    }
}

fn join(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

/// Leaves at most one system message, at the start. A later one joins the message before it, since
/// a turn of its own would make templates drop earlier reasoning. After a reply, which has to stay
/// as the model wrote it, it joins the message that follows.
pub fn place_instructions(messages: Vec<Message>) -> Vec<Message> {
    let (mut placed, mut waiting) = (Vec::<Message>::new(), String::new());
    for mut message in messages {
        if matches!(&*message.role, "system" | "developer") {
            match placed.last_mut() {
                None => placed.push(Message::system(message.content)),
                Some(last) if last.role == "assistant" => join(&mut waiting, &message.content),
                Some(last) => join(&mut last.content, &message.content),
            }
            continue;
        }
        if message.role == "assistant" && !waiting.is_empty() {
            placed.push(Message::user(std::mem::take(&mut waiting)));
        } else if !waiting.is_empty() {
            join(&mut waiting, &message.content);
            message.content = std::mem::take(&mut waiting);
        }
        placed.push(message);
    }
    placed.extend((!waiting.is_empty()).then(|| Message::user(waiting)));
    placed
}

/// Gives every call an id, and every result its call's id and name. A result without an id answers
/// the first open call that its name allows.
pub fn link_results(messages: &mut [Message]) {
    let mut open = Vec::new();
    for message in messages {
        if message.role == "assistant" {
            let calls = message.tool_calls.iter_mut().enumerate();
            open = Vec::from_iter(calls.map(|(index, call)| {
                let id = call.id.get_or_insert_with(|| format!("call_{index}"));
                (id.clone(), call.function.name.clone())
            }));
        } else if message.role == "tool" {
            let answers = |(id, name): &(String, String)| match &message.tool_call_id {
                Some(own) => own == id,
                None => message.name.as_ref().is_none_or(|own| own == name),
            };
            if let Some(index) = open.iter().position(answers) {
                let (id, name) = open.remove(index);
                (message.tool_call_id, message.name) = (Some(id), Some(name));
            }
        }
    }
}

/// Writes tools, calls and results as plain messages, for a template that knows none of them.
pub fn spell_tools(
    messages: Vec<Message>,
    tools: &[Tool],
    dialect: &Dialect,
) -> Result<Vec<Message>> {
    let [begin, name_end, end] = [dialect.begin, dialect.name_end, dialect.end].map(written);
    let call = |name: &str, arguments: &str| format!("{begin}{name}{name_end}{arguments}{end}");
    let mut spelled: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        for own in std::mem::take(&mut message.tool_calls) {
            let separator = if message.content.is_empty() { "" } else { "\n" };
            let text = call(&own.function.name, &dumps(&own.function.arguments)?);
            message.content += &format!("{separator}{text}");
        }
        let is_result = message.role == "tool";
        if is_result {
            let [open, close] = dialect.result;
            message = Message::user(format!("{open}{}{close}", message.content));
        }
        // Many such templates insist that the roles alternate.
        match spelled.last_mut().filter(|_| follows_result && message.role == "user") {
            Some(last) => last.content += &format!("\n{}", message.content),
            None => spelled.push(message),
        }
        follows_result = is_result;
    }
    if !tools.is_empty() {
        let list = tools.iter().map(dumps).collect::<Result<Vec<_>>>()?.join("\n");
        let example = call("NAME", "{\"PARAMETER\": VALUE}");
        let text = format!("You can call these tools:\n{list}\n\nTo call one, write:\n{example}");
        match spelled.first_mut().filter(|first| first.role == "system") {
            Some(first) => join(&mut first.content, &text),
            None => spelled.insert(0, Message::system(text)),
        }
    }
    Ok(spelled)
}
