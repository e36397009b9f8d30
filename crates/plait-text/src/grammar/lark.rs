//! Writes the grammar of a reply in `llguidance`'s Lark syntax.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::limits::{Rigour, loosen};
use crate::dialect::{Arguments, Parameters, Thought, Types, resolve, written};
use crate::reply::Rules;
use crate::{OutputFormat, Tool, ToolChoice};

/// Beyond this many schemas within each other, any value will do.
const DEEPEST: usize = 64;

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn tag(spelling: &str) -> String {
    literal(&written(spelling))
}

/// The values that a schema lists, if it does.
fn choices(schema: &Value) -> Option<&[Value]> {
    let listed = schema["enum"].as_array().map(Vec::as_slice).filter(|list| !list.is_empty());
    schema.get("const").map(std::slice::from_ref).or(listed)
}

/// An object's properties with their schemas, and whether each is required.
fn properties(schema: &Value) -> Vec<(&str, &Value, bool)> {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let required: BTreeSet<&str> = required.collect();
    let listed = schema["properties"].as_object().into_iter().flatten();
    let listed = listed.map(|(key, schema)| (&**key, schema, required.contains(&**key)));
    let unlisted = required.iter().filter(|&&key| schema["properties"].get(key).is_none());
    listed.chain(unlisted.map(|&key| (key, &Value::Null, true))).collect()
}

pub struct Lark {
    /// The head and the body of each rule.
    rules: Vec<(&'static str, String)>,
    /// The rules for the schemas of one tool, by their addresses.
    known: HashMap<*const Value, String>,
    rigour: Rigour,
    removed: BTreeSet<String>,
}

impl Lark {
    /// The grammar, and the keywords that it leaves out.
    pub fn reply(
        rules: &Rules,
        can_think: bool,
        choice: &ToolChoice,
        format: &OutputFormat,
        rigour: Rigour,
    ) -> (String, Vec<String>) {
        let mut lark =
            Self { rules: Vec::new(), known: HashMap::new(), rigour, removed: BTreeSet::new() };
        let Rules { dialect, opening, .. } = rules;
        let thought = lark.text_before(dialect.think_close, &Value::Null);
        let reasoning = match opening.thought {
            Thought::Open => thought,
            Thought::Unopened if can_think => {
                format!("({} {thought})?", literal(dialect.think_open))
            }
            _ => String::new(),
        };
        let mut answers = Vec::new();
        if matches!(choice, ToolChoice::Auto | ToolChoice::None) {
            let schema = match format {
                OutputFormat::JsonSchema(schema) => lark.loosened(schema),
                _ => json!({"type": "object"}),
            };
            answers.push(lark.json(
                &schema,
                &schema,
                json!({"whitespace_pattern": " |\\n[ \\t]{0,32}"}),
            ));
        }
        answers.extend(lark.calls(rules, choice));
        let (start, answers) = (literal(opening.unfinished), answers.join(" | "));
        let before =
            if opening.thought == Thought::Unopened && dialect.is_fenced() { "\" \"?" } else { "" };
        let mut source =
            format!("start: {start} {before} {reasoning} /[ \\n]{{1,2}}/? ({answers})\n");
        for (index, (attributes, body)) in lark.rules.iter().enumerate() {
            source += &format!("r{index}{attributes}: {body}\n");
        }
        (source, lark.removed.into_iter().collect())
    }

    fn rule(&mut self, attributes: &'static str, body: String) -> String {
        self.rules.push((attributes, body));
        format!("r{}", self.rules.len() - 1)
    }

    fn loosened(&mut self, schema: &Value) -> Value {
        let mut schema = schema.clone();
        loosen(&mut schema, self.rigour, &mut self.removed);
        schema
    }

    /// JSON for a part of `root`, written on one line unless `layout` says otherwise.
    fn json(&mut self, schema: &Value, root: &Value, layout: Value) -> String {
        let mut own = schema.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"] {
            own.extend(root.get(key).map(|shared| (key.to_owned(), shared.clone())));
        }
        let line = || json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        let mut options = if layout.is_null() { line() } else { layout };
        options["lenient"] = true.into();
        own.insert("x-guidance".into(), options);
        self.rule("", format!("%json {}", Value::from(own)))
    }

    /// Text of a length that `schema` admits, and then the first `close`.
    fn text_before(&mut self, close: &str, schema: &Value) -> String {
        let least = schema["minLength"].as_u64().unwrap_or(0);
        let most = schema["maxLength"].as_u64().map_or(String::new(), |most| most.to_string());
        self.rule("[lazy]", format!("/(?s:.{{{least},{most}}})/ {}", literal(close)))
    }

    fn calls(&mut self, rules: &Rules, choice: &ToolChoice) -> Option<String> {
        let dialect = rules.dialect;
        let named = if let ToolChoice::Named(name) = choice { Some(name) } else { None };
        let tools = rules.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name));
        let calls = tools.map(|Tool { name, parameters, .. }| {
            let mut root = match self.rigour {
                Rigour::Names => json!({}),
                _ => self.loosened(parameters),
            };
            root["type"] = "object".into();
            // JSON Schema admits keys that it does not list, but no tool wants them.
            if root.get("properties").is_some()
                && properties(&root).iter().all(|own| !own.1.is_null())
            {
                root["additionalProperties"] =
                    root.get("additionalProperties").cloned().unwrap_or(false.into());
            }
            self.known.clear();
            let arguments = match &dialect.arguments {
                Arguments::Json => self.json(&root, &root, Value::Null),
                Arguments::Quoted(quote) => self.quoted(quote, &root, &root, 0),
                Arguments::Tagged(tags) => self.tagged(tags, &root),
            };
            format!("{} {arguments}", tag(&format!("{name}{}", dialect.name_end)))
        });
        let calls = calls.collect::<Vec<_>>().join(" | ");
        let call = (!calls.is_empty()).then(|| self.rule("", calls))?;
        let is_single = rules.single_call || named.is_some();
        let more =
            if is_single { String::new() } else { format!("({} {call})*", tag(dialect.between)) };
        Some(format!("{} {call} {more} {}", tag(dialect.begin), tag(dialect.end)))
    }

    fn tagged(&mut self, tags: &Parameters, root: &Value) -> String {
        let Parameters { key_open, key_close, padding, value_close, close } = tags;
        let value_close = format!("{padding}{value_close}");
        let mut sequence = String::new();
        for (key, schema, is_required) in properties(resolve(root, root)) {
            let schema = resolve(schema, root);
            let head = |is_string: bool| {
                tag(&format!("{key_open}{key}{}{padding}", key_close[usize::from(!is_string)]))
            };
            let mut ways = Vec::new();
            if let Some(values) = choices(schema) {
                ways.extend(values.iter().map(|value| {
                    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                    format!("{} {}", head(value.is_string()), literal(&(text + &value_close)))
                }));
            } else {
                let types = Types::of(schema, root);
                if types.admits("string") {
                    ways.push(format!("{} {}", head(true), self.text_before(&value_close, schema)));
                }
                if !types.admits("string") || (types != Types::STRING && head(true) != head(false))
                {
                    let value = self.json(schema, root, Value::Null);
                    ways.push(format!("{} {value} {}", head(false), literal(&value_close)));
                }
            }
            let count = if is_required { "" } else { "?" };
            sequence += &format!("(({}) {}){count} ", ways.join(" | "), literal(padding));
        }
        if self.rigour == Rigour::Names {
            let (open, shut) = (tag(key_open), tag(&format!("{}{padding}", key_close[0])));
            let text = self.text_before(&value_close, &Value::Null);
            sequence += &format!("({open} /[A-Za-z0-9_.-]+/ {shut} {text} {})* ", literal(padding));
        }
        sequence + &tag(close)
    }

    /// A value with bare keys, in the alphabetical order that the template lists them in.
    fn quoted(&mut self, quote: &str, schema: &Value, root: &Value, depth: usize) -> String {
        static ANY: Value = Value::Null;
        let schema = Some(resolve(schema, root))
            .filter(|own| own.is_object() && depth < DEEPEST)
            .unwrap_or(&ANY);
        if let Some(name) = self.known.get(&(schema as *const _)) {
            return name.clone();
        }
        let (index, name) = (self.rules.len(), self.rule("", String::new()));
        self.known.insert(schema, name.clone());
        let inner = |lark: &mut Self, schema| lark.quoted(quote, schema, root, depth + 1);
        let alternatives = ["anyOf", "oneOf"].into_iter().find_map(|key| schema[key].as_array());
        let mut ways = Vec::new();
        if let Some(values) = choices(schema) {
            let spell = |value: &Value| {
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), |text| [quote, text, quote].concat())
            };
            ways.extend(values.iter().map(|value| literal(&spell(value))));
        } else if let Some(schemas) = alternatives.filter(|_| schema.get("properties").is_none()) {
            ways.extend(schemas.iter().map(|schema| inner(self, schema)));
        } else {
            let types = Types::of(schema, root);
            if types.admits("string") {
                ways.push(format!("{} {}", literal(quote), self.text_before(quote, schema)));
            }
            let scalars: Vec<&str> = ["null", "boolean", "number"]
                .into_iter()
                .filter(|name| types.admits(name))
                .collect();
            if !scalars.is_empty() {
                let own = json!({"allOf": [if schema.is_null() { &Value::Bool(true) } else { schema }], "type": scalars});
                ways.push(self.json(&own, root, Value::Null));
            }
            if types.admits("array") {
                let item = inner(self, &schema["items"]);
                let least = schema["minItems"].as_u64().unwrap_or(0);
                let most =
                    schema["maxItems"].as_u64().map(|most| most.saturating_sub(1).to_string());
                let more = format!(
                    "(\",\" {item}){{{},{}}}",
                    least.saturating_sub(1),
                    most.unwrap_or_default()
                );
                ways.push(format!(
                    "\"[\" ({item} {more}){} \"]\"",
                    if least == 0 { "?" } else { "" }
                ));
            }
            if types.admits("object") && schema.get("properties").is_none() {
                let member =
                    format!("/[A-Za-z0-9_.-]+:/ {}", inner(self, &schema["additionalProperties"]));
                ways.push(format!("\"{{\" ({member} (\",\" {member})*)? \"}}\""));
            } else if types.admits("object") {
                let mut members = properties(schema);
                members.sort_by_key(|member| member.0.to_lowercase());
                // The members from one on: as the first of their object, and after another.
                let (mut first, mut later) = (literal(""), literal(""));
                for (key, schema, is_required) in members.into_iter().rev() {
                    let own =
                        format!("{} {} {later}", literal(&format!("{key}:")), inner(self, schema));
                    let or =
                        |other| if is_required { String::new() } else { format!(" | {other}") };
                    first = self.rule("", format!("{own}{}", or(first)));
                    later = self.rule("", format!("\",\" {own}{}", or(later)));
                }
                ways.push(format!("\"{{\" {first} \"}}\""));
            }
        }
        self.rules[index].1 = ways.join(" | ");
        name
    }
}
