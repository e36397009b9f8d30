//! A model's side of a conversation: the prompt for its next turn, and the reading of its reply.

use std::sync::{Arc, OnceLock};

use plait_weights::Checkpoint;
use serde_json::json;

use super::conversation::{link_results, place_instructions, spell_tools};
use super::prompt::Encoding;
use crate::dialect::{Arguments, Dialect, Opening, Thought};
use crate::grammar::Compiler;
use crate::replay::{History, Splices};
use crate::reply::Rules;
use crate::{
    ChatOptions, ChatTemplate, Conversation, Error, Grammar, OutputFormat, ParsedReply, Prompt,
    Replays, ReplyParser, Result, Tokenizer, ToolChoice,
};

/// One model's template, dialect and replay records. Threads can share it.
pub struct Chat {
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    dialect: &'static Dialect,
    replays: Replays,
    /// Made at first use, since it indexes the vocabulary.
    compiler: OnceLock<Result<Compiler, String>>,
}

/// A conversation that is ready for the model's reply.
pub struct Turn {
    /// What the model is to continue.
    pub prompt: Prompt,
    rules: Arc<Rules>,
    tool_choice: ToolChoice,
    format: OutputFormat,
    history: History,
}

impl Chat {
    /// Reads the model's template, and picks the dialect that it teaches.
    pub fn load(checkpoint: &Checkpoint, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        // Older Gemma 4 templates take a parameter with the name of a keyword for that keyword.
        let unhide = |source: &str| {
            source
                .replace("key not in standard_keys", "key not in standard_keys or value is mapping")
        };
        let template = ChatTemplate::load_edited(checkpoint, &tokenizer, unhide)?;
        Ok(Self {
            dialect: Dialect::of(template.tool_source(), template.blank_line_turns),
            replays: Replays::new(&tokenizer, template.tool_source()),
            compiler: OnceLock::new(),
            tokenizer,
            template,
        })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// The name of the syntax that the model reasons and calls tools in.
    pub fn dialect(&self) -> &'static str {
        self.dialect.name
    }

    /// Whether the template knows of reasoning.
    pub fn can_think(&self) -> bool {
        let source = self.template.tool_source();
        source.contains("enable_thinking") || source.contains(self.dialect.think_close)
    }

    /// The replies that it remembers.
    pub fn replays(&self) -> &Replays {
        &self.replays
    }

    /// Makes the prompt, in which remembered replies have the tokens that the model chose.
    pub fn prepare(&self, mut conversation: Conversation) -> Result<Turn> {
        let Self { tokenizer, template, dialect, .. } = self;
        let (tools, variables) = (conversation.take_tools()?, conversation.take_variables(dialect));
        let Conversation { messages, tool_choice, single_call, format, stop, .. } = conversation;
        let mut messages = place_instructions(messages);
        let begun = messages.pop_if(|last| last.role == "assistant" && last.tool_calls.is_empty());
        let begun = begun.map(|message| message.content).filter(|text| !text.is_empty());
        if messages.is_empty() {
            return Err(Error::Conversation("there is no message to reply to".into()));
        }
        link_results(&mut messages);
        let mut splices = Splices::new(dialect);
        let history = splices.replay(&mut messages, &self.replays, tokenizer)?;
        let mut options = ChatOptions { variables, ..ChatOptions::default() };
        if self.knows_tools() {
            let declare = |tool| json!({"type": "function", "function": tool});
            options.tools = tools.iter().map(declare).collect();
        } else {
            messages = spell_tools(messages, &tools, dialect)?;
        }
        if let Some(text) = &begun {
            let space = if template.blank_line_turns { " " } else { "" };
            splices.continue_with(tokenizer.encode_text(&format!("{space}{text}"))?);
        }

        let encoding = Encoding::new(template, tokenizer, &messages, &options, Some(&splices))?;
        let opening = match begun {
            Some(_) => Opening { thought: Thought::Past, ..Opening::default() },
            None => dialect.opening(&encoding.text),
        };
        let prompt = encoding.with_boundaries(&messages);
        let (tokenizer, turn_ends) = (tokenizer.clone(), template.stop_strings().to_vec());
        let rules = Rules { tokenizer, dialect, opening, tools, single_call, stop, turn_ends };
        Ok(Turn { prompt, rules: Arc::new(rules), tool_choice, format, history })
    }

    /// Whether the template writes tools and calls in the dialect's syntax.
    fn knows_tools(&self) -> bool {
        let (source, tag) = (self.template.tool_source(), self.dialect.begin.lines().next());
        !matches!(self.dialect.arguments, Arguments::Json)
            || (source.contains("tool_calls") && tag.is_some_and(|tag| source.contains(tag)))
    }

    /// What holds the reply to a forced tool choice or a JSON format, if the turn has either.
    /// Compiling it is slow enough to keep off an engine's thread.
    pub fn grammar(&self, turn: &Turn) -> Result<Option<Grammar>> {
        let is_free = matches!(turn.tool_choice, ToolChoice::Auto | ToolChoice::None);
        if is_free && turn.format == OutputFormat::Text {
            return Ok(None);
        } else if turn.rules.opening.thought == Thought::Past {
            let problem = "a reply that has been begun cannot be held to a format or a tool choice";
            return Err(Error::Conversation(problem.into()));
        }
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer, self.dialect));
        let compiler = compiler.as_ref().map_err(|problem| Error::Grammar(problem.clone()))?;
        compiler.compile(&turn.rules, self.can_think(), &turn.tool_choice, &turn.format).map(Some)
    }

    /// A parser for one reply to `turn`.
    pub fn parser(&self, turn: &Turn) -> ReplyParser {
        ReplyParser::new(turn.rules.clone())
    }

    /// Records a reply to `turn`, so that a conversation that goes on from it reuses its tokens.
    pub fn remember(&self, turn: &Turn, reply: &ParsedReply) {
        if turn.rules.opening.thought != Thought::Past {
            self.replays.insert(&turn.history, &turn.rules.opening.text, reply);
        }
    }
}
