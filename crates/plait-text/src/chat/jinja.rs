//! Jinja as transformers sets it up, with limits, since a template comes from a downloaded file.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment, State};

use super::python;
use crate::{Error, Result};

const NAME: &str = "chat template";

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
            Ok(write!(output, "{}", python::to_string(state, value)?)?)
        });
        environment.add_test("iterable", python::is_collection);
        environment.add_test("sequence", python::is_collection);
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

    pub fn render(&self, variables: &serde_json::Value) -> Result<String> {
        let input_size = size(variables);
        let turns = variables["messages"].as_array().map_or(0, Vec::len);
        let mut environment = self.environment.clone();
        // A unit of fuel is one step or 64 bytes of values, so this bounds memory too. Some
        // templates look through all messages for each of them.
        environment.set_fuel(Some((2_000_000 + 4 * input_size + 8 * turns * turns) as u64));
        let mut output = LimitedOutput { bytes: Vec::new(), limit: (1 << 20) + 16 * input_size };
        let rendered = environment.get_template(NAME).and_then(|template| {
            template.render_captured_to(Serde(variables), &mut output).map(drop)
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
