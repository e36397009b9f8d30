//! Messages to a prompt, through the model's Jinja template or a built-in one.

mod conversation;
mod guard;
mod jinja;
mod message;
mod prompt;
mod python;
mod turn;

use plait_weights::Checkpoint;
use serde_json::{Map, Value, json};

pub use self::conversation::{Conversation, OutputFormat, Tool, ToolChoice};
use self::jinja::{Jinja, Variables};
pub use self::message::{ChatOptions, FunctionCall, Message, ToolCall};
use self::prompt::Encoding;
pub use self::prompt::{Prompt, shared_prefix};
pub use self::turn::{Chat, Turn};
use crate::settings::{architecture, is_gguf, is_rwkv, sidecar};
use crate::{Error, Result, Tokenizer};

/// How a model expects a conversation to be written.
pub struct ChatTemplate {
    template: Jinja,
    /// Some models have a second template for conversations with tools.
    tool_template: Option<Jinja>,
    named_tokens: Map<String, Value>,
    /// RWKV separates turns with blank lines instead of control tokens.
    blank_line_turns: bool,
    stop_strings: Vec<String>,
}

impl ChatTemplate {
    /// Reads the model's template. RWKV and DeepSeek V4 files without one get a built-in format.
    pub fn load(checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<ChatTemplate> {
        Self::load_edited(checkpoint, tokenizer, str::to_owned)
    }

    fn load_edited(
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        edit: impl Fn(&str) -> String,
    ) -> Result<ChatTemplate> {
        // Older RWKV files hold the name of a format in place of a template.
        let own = find_source(checkpoint, "default")?
            .filter(|source| source.contains("{{") || source.contains("{%"));
        let source = match &own {
            Some(source) => source,
            None if is_rwkv(checkpoint) => include_str!("formats/rwkv.jinja"),
            None if matches!(architecture(checkpoint), "deepseek_v4" | "deepseek4") => {
                include_str!("formats/deepseek_v4.jinja")
            }
            None => {
                let problem = "the model has no chat template; use --raw to continue plain text";
                return Err(Error::model(checkpoint, problem));
            }
        };
        let compile = |source: &str| {
            Jinja::new(&edit(source)).map_err(|error| {
                Error::model(
                    checkpoint,
                    format!("cannot read the chat template ({error}); use --raw to go without it"),
                )
            })
        };
        let blank_line_turns = tokenizer.is_world() || (own.is_none() && is_rwkv(checkpoint));
        Ok(ChatTemplate {
            template: compile(source)?,
            tool_template: find_source(checkpoint, "tool_use")?
                .as_deref()
                .map(compile)
                .transpose()?,
            named_tokens: tokenizer
                .named_tokens()
                .iter()
                .map(|(name, text)| (name.to_string(), json!(text)))
                .collect(),
            blank_line_turns,
            stop_strings: Vec::from_iter(blank_line_turns.then(|| "\n\nUser:".to_owned())),
        })
    }

    /// The prompt as text. It cannot tell a typed control token from a real one, so give a model
    /// the result of [`encode`](Self::encode) instead.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.render_variables(&self.variables(&self.input(messages, options)))
    }

    /// The prompt as tokens. Only the template can write control tokens: those in messages, tools
    /// and variables stay text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Vec<u32>> {
        Ok(Encoding::new(self, tokenizer, messages, options, None)?.tokens)
    }

    /// The source of the template for conversations with tools.
    fn tool_source(&self) -> &str {
        &self.tool_template.as_ref().unwrap_or(&self.template).source
    }

    /// Text that ends the model's turn, for formats whose stop tokens are not enough.
    pub fn stop_strings(&self) -> &[String] {
        &self.stop_strings
    }

    /// The template variables that come from the caller.
    fn input(&self, messages: &[Message], options: &ChatOptions) -> Map<String, Value> {
        let messages = messages.iter().map(|message| {
            let mut entry = json!(message);
            if self.blank_line_turns && message.role != "assistant" {
                let lines: Vec<&str> =
                    message.content.lines().filter(|line| !line.trim().is_empty()).collect();
                entry["content"] = lines.join("\n").into();
            }
            entry
        });
        let mut input = options.variables.clone();
        input.insert("messages".into(), messages.collect());
        input.insert("tools".into(), json!(Some(&options.tools).filter(|tools| !tools.is_empty())));
        input.insert("add_generation_prompt".into(), options.add_generation_prompt.into());
        input.entry("documents").or_insert(Value::Null);
        input
    }

    fn variables(&self, input: &Map<String, Value>) -> Variables {
        Variables::new(self.named_tokens.iter().chain(input))
    }

    fn render_variables(&self, variables: &Variables) -> Result<String> {
        let for_tools = self.tool_template.as_ref().filter(|_| variables.has_tools());
        for_tools.unwrap_or(&self.template).render(variables)
    }
}

/// The source of the template called `name`, from the first place that transformers would look.
fn find_source(checkpoint: &Checkpoint, name: &str) -> Result<Option<String>> {
    let default = name == "default";
    if is_gguf(checkpoint) {
        let key = if default {
            "tokenizer.chat_template".into()
        } else {
            format!("tokenizer.chat_template.{name}")
        };
        return Ok(checkpoint.config()[key].as_str().map(str::to_owned));
    }
    let file = if default {
        "chat_template.jinja".into()
    } else {
        format!("additional_chat_templates/{name}.jinja")
    };
    if let Some(source) = checkpoint.sibling_text(&file)? {
        return Ok(Some(source));
    }
    if !default && checkpoint.sibling_text("chat_template.jinja")?.is_some() {
        return Ok(None);
    }
    for file in ["tokenizer_config.json", "chat_template.json"] {
        let settings = sidecar(checkpoint, file)?;
        let source = match &settings["chat_template"] {
            Value::Array(list) => {
                list.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"])
            }
            single => default.then_some(single),
        };
        if let Some(Value::String(source)) = source {
            return Ok(Some(source.clone()));
        }
    }
    Ok(None)
}
