//! How each family spells reasoning and tool calls. The parser, the grammars and replay all read
//! this one table.
//!
//! White space in a spelling is what the model was trained to write, and is read as any white
//! space or none. A tab stands where none is written.

mod schema;
mod tag;

pub use self::schema::{Types, resolve};
pub use self::tag::{Found, Tag, find, first, written};

pub struct Dialect {
    pub name: &'static str,
    /// What only this dialect's templates contain.
    telltale: &'static str,
    pub think_open: &'static str,
    pub think_close: &'static str,
    /// From the text before the first call to its name.
    pub begin: &'static str,
    /// From a name to its arguments.
    pub name_end: &'static str,
    pub arguments: Arguments,
    /// From one call's arguments to the next call's name.
    pub between: &'static str,
    /// After the last call's arguments.
    pub end: &'static str,
    /// Around a tool's result, for templates that know no tools.
    pub result: [&'static str; 2],
    /// What any effort below the highest is called, if the template takes all others as that.
    pub usual_effort: Option<&'static str>,
}

pub enum Arguments {
    Json,
    /// Like JSON, but with bare keys, and raw strings between two of these.
    Quoted(&'static str),
    Tagged(Parameters),
}

/// A tag around each argument, in which strings are bare and other values are JSON.
pub struct Parameters {
    pub key_open: &'static str,
    /// Before a string, and before another value. If they are equal, the schema has to tell.
    pub key_close: [&'static str; 2],
    /// At each end of a value, and after its closing tag.
    pub padding: &'static str,
    pub value_close: &'static str,
    /// After the last argument.
    pub close: &'static str,
}

const HERMES: Dialect = Dialect {
    name: "Hermes",
    telltale: "",
    think_open: "<think>",
    think_close: "</think>",
    begin: "<tool_call>\n{\t\"name\"\t: \"",
    name_end: "\"\t, \"arguments\"\t: ",
    arguments: Arguments::Json,
    between: "\t}\n</tool_call>\n<tool_call>\n{\t\"name\"\t: \"",
    end: "\t}\n</tool_call>",
    result: ["<tool_response>\n", "\n</tool_response>"],
    usual_effort: None,
};

static RWKV: Dialect = Dialect {
    name: "RWKV-7 G1",
    begin: "```json\n{\t\"name\"\t:\t\"",
    name_end: "\"\t,\t\"arguments\"\t:\t",
    between: "\t}\n```\n```json\n{\t\"name\"\t:\t\"",
    end: "\t}\n```",
    result: ["Function output:\n", ""],
    ..HERMES
};

static BY_TEMPLATE: [Dialect; 5] = [
    Dialect {
        name: "Qwen 3.5",
        telltale: "<parameter=",
        begin: "<tool_call>\n<function=",
        name_end: ">\n",
        arguments: Arguments::Tagged(Parameters {
            key_open: "<parameter=",
            key_close: [">"; 2],
            padding: "\n",
            value_close: "</parameter>",
            close: "</function>",
        }),
        between: "\n</tool_call>\n<tool_call>\n<function=",
        end: "\n</tool_call>",
        ..HERMES
    },
    Dialect {
        name: "Gemma 4",
        telltale: "<|tool_call>",
        think_open: "<|channel>thought",
        think_close: "<channel|>",
        begin: "<|tool_call>\tcall:",
        name_end: "",
        arguments: Arguments::Quoted("<|\"|>"),
        between: "\t<tool_call|>\t<|tool_call>\tcall:",
        end: "\t<tool_call|>",
        ..HERMES
    },
    Dialect {
        name: "DeepSeek V4",
        telltale: "｜DSML｜",
        begin: "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"",
        name_end: "\">",
        arguments: Arguments::Tagged(Parameters {
            key_open: "\n<｜DSML｜parameter name=\"",
            key_close: ["\" string=\"true\">", "\" string=\"false\">"],
            padding: "",
            value_close: "</｜DSML｜parameter>",
            close: "\n</｜DSML｜invoke>",
        }),
        between: "\n<｜DSML｜invoke name=\"",
        end: "\n</｜DSML｜tool_calls>",
        ..HERMES
    },
    Dialect {
        name: "GLM 5",
        telltale: "<arg_key>",
        begin: "<tool_call>",
        name_end: "",
        arguments: Arguments::Tagged(Parameters {
            key_open: "<arg_key>",
            key_close: ["</arg_key>\t<arg_value>"; 2],
            padding: "",
            value_close: "</arg_value>",
            close: "",
        }),
        between: "\t</tool_call>\t<tool_call>",
        end: "\t</tool_call>",
        usual_effort: Some("high"),
        ..HERMES
    },
    HERMES,
];

impl Dialect {
    /// The dialect that a template teaches its model.
    pub fn of(template: &str, is_rwkv: bool) -> &'static Self {
        let taught = BY_TEMPLATE.iter().find(|dialect| template.contains(dialect.telltale));
        taught.filter(|_| !is_rwkv).unwrap_or(&RWKV)
    }

    /// Whether a call looks like an ordinary block of code, so that only its name gives it away.
    pub fn is_fenced(&self) -> bool {
        !self.begin.starts_with('<')
    }

    /// Whether the template puts results inside the turn that called for them, and that turn's
    /// text after them.
    pub fn has_results_in_turn(&self) -> bool {
        matches!(self.arguments, Arguments::Quoted(_))
    }

    /// Whether a control token is part of a reply's syntax.
    pub fn spells(&self, token: &[u8]) -> bool {
        let quote = if let Arguments::Quoted(quote) = self.arguments { quote } else { "" };
        let tags = [self.think_open, self.think_close, self.begin, self.end, quote];
        str::from_utf8(token).is_ok_and(|token| tags.iter().any(|tag| tag.contains(token)))
    }

    /// What may follow a name or a value among tagged arguments: a key, or their end.
    pub fn followers(&self, parameters: &Parameters) -> [String; 2] {
        let close = if parameters.close.is_empty() { self.end } else { parameters.close };
        [parameters.key_open, close].map(|tag| format!("\t{tag}"))
    }

    /// Reads how a prompt leaves the reply's reasoning.
    pub fn opening(&self, prompt: &str) -> Opening {
        let (open, close) = (self.think_open, self.think_close);
        let both = format!("{open}{close}");
        let starts = prompt.char_indices().rev().take(2 * both.len()).map(|(start, _)| start);
        let mut opening = Opening::default();
        for text in starts.map(|start| &prompt[start..]) {
            let tags: String = text.split_whitespace().collect();
            // RWKV's prompts leave the last bracket to the model.
            let rest_of =
                |whole: &str| ["", ">"].into_iter().find(|rest| tags.clone() + rest == whole);
            let (thought, unfinished) = match (rest_of(open), rest_of(&both).or(rest_of(close))) {
                _ if tags.is_empty() => (Thought::Unopened, ""),
                (Some(rest), _) => (Thought::Open, rest),
                (_, Some(rest)) => (Thought::Closed, rest),
                _ => continue,
            };
            opening = Opening { text: text.to_owned(), unfinished, thought };
        }
        opening
    }
}

/// The end of a prompt: any reasoning tags, and the white space around them.
#[derive(Clone, Debug, Default)]
pub struct Opening {
    pub text: String,
    /// The rest of the last tag, which the model is to write.
    pub unfinished: &'static str,
    pub thought: Thought,
}

/// Where a reply starts in relation to its reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thought {
    /// The model may open it.
    #[default]
    Unopened,
    Open,
    Closed,
    /// The reply continues a text.
    Past,
}
