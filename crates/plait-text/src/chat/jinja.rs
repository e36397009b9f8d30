//! Jinja as transformers sets it up, with limits, since a template comes from a downloaded file.

use std::collections::BTreeMap;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment, State};

use super::python;
use crate::{Error, Message, Result};

const NAME: &str = "chat template";

/// A template's input, converted once for any number of renderings.
#[derive(Clone)]
pub struct Variables {
    messages: Vec<Value>,
    others: BTreeMap<String, Value>,
    size: usize,
}

impl Variables {
    pub fn new<'a>(all: impl IntoIterator<Item = (&'a String, &'a serde_json::Value)>) -> Self {
        let mut variables = Self { messages: Vec::new(), others: BTreeMap::new(), size: 0 };
        let convert = |value: &serde_json::Value| Value::from(Serde(value));
        for (name, value) in all {
            variables.size += size(value);
            match value.as_array().filter(|_| name == "messages") {
                Some(messages) => variables.messages = messages.iter().map(convert).collect(),
                None => drop(variables.others.insert(name.clone(), convert(value))),
            }
        }
        variables
    }

    pub fn has_tools(&self) -> bool {
        self.others.get("tools").is_some_and(Value::is_true)
    }

    /// The input for the first `count` messages and `more`, with no reply to follow.
    pub fn closed(&self, count: usize, more: &[Message]) -> Self {
        let mut closed = self.clone();
        closed.messages.splice(count.., more.iter().map(|message| Value::from(Serde(message))));
        closed.others.insert("add_generation_prompt".into(), false.into());
        closed
    }
}

pub struct Jinja {
    environment: Environment<'static>,
    pub source: String,
}

impl Jinja {
    pub fn new(source: &str) -> Result<Self, minijinja::Error> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_unknown_method_callback(python::call_method);
        environment.set_formatter(|output, state, value| {
            Ok(output.write_str(python::to_string(state, value)?.as_str().unwrap_or_default())?)
        });
        environment.add_test("iterable", python::is_collection);
        environment.add_test("sequence", python::is_collection);
        environment.add_filter("join", python::join);
        environment.add_filter("string", python::to_string);
        environment.add_filter("tojson", python::to_json);
        environment.add_filter("from_json", |text: &str| {
            serde_json::from_str::<Value>(text).map_err(|error| python::error(error.to_string()))
        });
        environment.add_function("raise_exception", |state: &State, message: &Value| {
            Err::<Value, _>(python::error(python::to_string(state, message)?.to_string()))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| python::error(error.to_string()))
        });
        // Python's Jinja reads every line ending as a line feed.
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
        Ok(Self { environment, source: source.into() })
    }

    pub fn render(&self, variables: &Variables) -> Result<String> {
        let (input_size, turns) = (variables.size, variables.messages.len());
        let mut context = variables.others.clone();
        context.insert("messages".into(), variables.messages.clone().into());
        let mut environment = self.environment.clone();
        // A unit of fuel is one step or 64 bytes of values, so this bounds memory too. Some
        // templates look through all messages for each of them.
        environment.set_fuel(Some((2_000_000 + 4 * input_size + 8 * turns * turns) as u64));
        let mut output = LimitedOutput { bytes: Vec::new(), limit: (1 << 20) + 16 * input_size };
        let rendered = environment.get_template(NAME).and_then(|template| {
            template.render_captured_to(Value::from(context), &mut output).map(drop)
        });
        rendered.map_err(|error| match std::error::Error::source(&error) {
            Some(cause) => Error::Template(format!("{error}: {cause}")),
            None => Error::Template(error.to_string()),
        })?;
        String::from_utf8(output.bytes).map_err(|error| Error::Template(error.to_string()))
    }
}

/// About the length of a value as JSON.
fn size(value: &serde_json::Value) -> usize {
    8 + match value {
        serde_json::Value::String(text) => text.len(),
        serde_json::Value::Array(items) => items.iter().map(size).sum(),
        serde_json::Value::Object(map) => {
            map.iter().map(|(key, value)| key.len() + size(value)).sum()
        }
        _ => 0,
    }
}

/// `{% generation %}` marks text for training and otherwise only opens a scope, as `with` does.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |block: &str| match block
        .split_once("%}")
        .map(|(tag, _)| tag.trim_matches(['-', '+']).trim())
    {
        Some("generation" | "endgeneration") => block.replacen("generation", "with", 1),
        _ => block.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

pub struct LimitedOutput {
    pub bytes: Vec<u8>,
    pub limit: usize,
}

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::Error::other(format!("it wrote more than {} bytes", self.limit)));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
