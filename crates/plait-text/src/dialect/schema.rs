//! The little that parsing needs to know of a JSON schema.

use serde_json::Value;

/// The most parts of a schema that are looked at, since references can go round in circles.
const MOST_PARTS: usize = 256;

/// What a schema refers to within `root`, or else the schema itself.
pub fn resolve<'a>(mut schema: &'a Value, root: &'a Value) -> &'a Value {
    for _ in 0..MOST_PARTS {
        let target = schema["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?));
        let Some(target) = target else { break };
        schema = target;
    }
    schema
}

/// The kinds of value that a schema names. One that names none admits all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Types(u8);

impl Types {
    pub const STRING: Self = Self(1);
    pub const NOT_STRING: Self = Self(!1);
    /// The bytes that a boolean or a null takes at most, with any white space.
    const LONGEST_WORD: usize = 16;
    const NAMES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];

    pub fn of(schema: &Value, root: &Value) -> Self {
        let (mut bits, mut parts) = (0, vec![schema]);
        for _ in 0..MOST_PARTS {
            let Some(part) = parts.pop().map(|part| resolve(part, root)) else { break };
            let list = |key: &str| part[key].as_array().into_iter().flatten();
            let names = list("type").chain([&part["type"]]).filter_map(Value::as_str);
            let values =
                list("enum").chain(part.get("const")).map(|value| -> &str { Self::name(value) });
            let null = (part["nullable"] == true).then_some("null");
            bits |= names.chain(values).chain(null).fold(0, |bits, name| bits | Self::bit(name));
            parts.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
        }
        Self(if bits == 0 { u8::MAX } else { bits })
    }

    fn bit(name: &str) -> u8 {
        let name = if name == "integer" { "number" } else { name };
        let index = Self::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name));
        index.map_or(0, |index| 1 << index)
    }

    fn name(value: &Value) -> &'static str {
        match value {
            Value::String(_) => "string",
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        }
    }

    pub fn admits(self, name: &str) -> bool {
        self.0 & Self::bit(name) != 0
    }

    /// Whether bare text of this length is a string whatever follows.
    pub fn is_string(self, length: usize) -> bool {
        let is_wordy = !["number", "array", "object"].into_iter().any(|name| self.admits(name));
        self == Self::STRING || (self.admits("string") && is_wordy && length > Self::LONGEST_WORD)
    }

    /// The value that bare text stands for. Templates write Python's names for constants.
    pub fn read(self, text: &str) -> Value {
        let value = match text.trim() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            json => serde_json::from_str(json).ok(),
        };
        let fits = |value: &Value| !value.is_string() && self.admits(Self::name(value));
        value.filter(|value| fits(value) || !self.admits("string")).unwrap_or_else(|| text.into())
    }
}
