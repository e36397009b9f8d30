//! Tests and writes values exactly as Python does, because models were trained on that text.

use std::io::Write;

use minijinja::value::{Kwargs, Serde, StringInput, Value, ValueKind};
use minijinja::{Error, ErrorKind, State};

use super::jinja::LimitedOutput;

const DEEPEST_NESTING: usize = 200;

pub fn error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Jinja's `iterable` and `sequence` tests, which accept the same JSON values and never `None`.
pub fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

/// The most bytes that a value may be written as. A list that holds another twice, and so on, is
/// cheap to make and endless to write. This is the price that `minijinja` puts on such text.
fn room(state: &State) -> usize {
    state.fuel_levels().map_or(usize::MAX, |(_, left)| 4 * left as usize)
}

/// Python's `str`.
pub fn to_string(state: &State, value: &Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::String {
        return Ok(value.clone());
    }
    let mut output = LimitedOutput { bytes: Vec::new(), limit: room(state) };
    let written = match float(value) {
        Some(text) => write!(output, "{text}"),
        None => write!(output, "{value}"),
    };
    written.map_err(|cause| error(cause.to_string()))?;
    Ok(String::from_utf8_lossy(&output.bytes).into())
}

/// Fails if there is no room to write each of `texts` that many `times`.
fn afford(state: &State, texts: impl Iterator<Item = Value>, times: usize) -> Result<(), Error> {
    let mut left = room(state);
    for text in texts {
        let bytes = to_string(state, &text)?.as_str().map_or(0, str::len).saturating_mul(times);
        left = left.checked_sub(bytes).ok_or(ErrorKind::OutOfFuel)?;
    }
    Ok(())
}

/// The `join` filter, which by itself pays for a list of many long texts only when it is done.
pub fn join(
    state: &mut State,
    items: &Value,
    joiner: Option<StringInput>,
    attribute: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    afford(state, items.try_iter()?, 1)?;
    minijinja::filters::join(state, items, joiner, attribute, options)
}

/// Python's methods, with the same care for `join` and `format`.
pub fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), method, arguments) {
        (Some(_), "join", [items]) => afford(state, items.try_iter()?, 1)?,
        (Some(pattern), "format", _) => {
            afford(state, arguments.iter().cloned(), pattern.matches('{').count())?;
            let widths = pattern.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
            afford(state, [" ".into()].into_iter(), widths.fold(0, usize::saturating_add))?;
        }
        _ => {}
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

/// A finite float in Python's notation, which turns scientific outside 1e-4 to 1e16.
fn float(value: &Value) -> Option<String> {
    if !value.is_number() || value.is_integer() {
        return None;
    }
    let number = f64::try_from(value.clone()).ok()?;
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e')?;
    Some(match exponent.parse::<i32>().ok()? {
        -4..16 => format!("{number:?}"),
        exponent => format!("{digits}e{exponent:+03}"),
    })
}

/// transformers' `tojson` filter: `json.dumps`, by default without escaping other scripts.
pub fn to_json(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let short = |text: Value| {
        let text = text.as_str().filter(|text| text.len() < 256).map(str::to_owned);
        text.ok_or_else(|| error("an indent or a separator is not a short string"))
    };
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(short(text)?),
        Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (short(pair.get_item_by_index(0)?)?, short(pair.get_item_by_index(1)?)?),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut writer = JsonWriter {
        ensure_ascii: options
            .get::<Option<bool>>("ensure_ascii")?
            .or(ensure_ascii)
            .unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        comma,
        colon,
        limit: room(state),
        json: String::new(),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.json)
}

/// What `json.dumps` makes of a value, without escaping other scripts.
pub fn dumps(value: &impl serde::Serialize) -> crate::Result<String> {
    let (comma, colon) = (", ".into(), ": ".into());
    let mut writer = JsonWriter { comma, colon, limit: usize::MAX, ..JsonWriter::default() };
    let written = writer.value(&Value::from(Serde(value)), 0);
    written.map(|()| writer.json).map_err(|error| crate::Error::Conversation(error.to_string()))
}

/// A character as `json.dumps` writes it under `ensure_ascii`.
pub fn ascii_escape(character: char) -> String {
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

#[derive(Default)]
struct JsonWriter {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    limit: usize,
    json: String,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if self.json.len() > self.limit {
            return Err(error(format!("it wrote more than {} bytes", self.limit)));
        }
        match value.kind() {
            ValueKind::None => self.json.push_str("null"),
            ValueKind::Bool => self.json.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => {
                self.json.push_str(&float(value).unwrap_or_else(|| value.to_string()))
            }
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.container(value, depth)?
            }
            other => return Err(error(format!("cannot write {other} as JSON"))),
        }
        Ok(())
    }

    fn container(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        if depth > DEEPEST_NESTING {
            return Err(error(format!("JSON is nested more than {DEEPEST_NESTING} deep")));
        }
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<Value> = container.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.json.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                if matches!(item.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
                    return Err(error("cannot write a collection as a JSON key"));
                }
                self.string(&item.to_string());
                self.json.push_str(&self.colon);
                self.value(&container.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.json.push_str(&quoted);
        }
        for character in quoted.chars() {
            if character > '~' {
                self.json.push_str(&ascii_escape(character));
            } else {
                self.json.push(character);
            }
        }
    }
}
