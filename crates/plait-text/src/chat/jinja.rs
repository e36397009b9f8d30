//! Jinja as transformers sets it up, with limits, since a template comes from a downloaded file.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment};

use super::python;
use crate::{Error, Result};

const NAME: &str = "chat template";

pub struct Jinja {
    environment: Environment<'static>,
}

impl Jinja {
    pub fn new(source: &str) -> Result<Self, minijinja::Error> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment
            .set_formatter(|output, _, value| Ok(output.write_str(&python::to_string(value))?));
        environment.add_test("iterable", python::is_collection);
        environment.add_test("sequence", python::is_collection);
        environment.add_filter("string", python::to_string);
        environment.add_filter("tojson", python::to_json);
        environment.add_filter("from_json", |text: &str| {
            serde_json::from_str::<Value>(text).map_err(|error| python::error(error.to_string()))
        });
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(python::error(message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| python::error(error.to_string()))
        });
        // Python's Jinja reads every line ending as a line feed.
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
        Ok(Self { environment })
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<String> {
        let input_size = variables.to_string().len();
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(5_000_000 + 1000 * input_size as u64));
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

struct LimitedOutput {
    bytes: Vec<u8>,
    limit: usize,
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
