//! Takes out of a schema what cannot be enforced.

use std::collections::BTreeSet;

use serde_json::Value;

/// Each count up to a limit is a state of the matcher, and it has room for only so many.
const HIGHEST_COUNT: u64 = 4096;

const COUNTS: [&str; 6] =
    ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
const OTHER_LIMITS: [&str; 8] = [
    "pattern",
    "patternProperties",
    "format",
    "multipleOf",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
];

/// How much of its schemas a grammar enforces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rigour {
    /// All but very high counts.
    Limits,
    /// Types, keys and choices.
    Shapes,
    /// As `Shapes`, but a tool takes any arguments.
    Names,
}

/// Removes the keywords that are beyond `rigour`, and notes their names.
pub fn loosen(schema: &mut Value, rigour: Rigour, removed: &mut BTreeSet<String>) {
    if let Value::Array(schemas) = schema {
        return schemas.iter_mut().for_each(|schema| loosen(schema, rigour, removed));
    }
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, value| {
        let is_count = COUNTS.contains(&&**keyword);
        let goes = match rigour {
            Rigour::Limits => is_count && value.as_u64().is_none_or(|count| count > HIGHEST_COUNT),
            _ => is_count || OTHER_LIMITS.contains(&&**keyword),
        };
        removed.extend(goes.then(|| keyword.clone()));
        !goes
    });
    for (keyword, value) in keywords {
        match (&**keyword, value) {
            ("const" | "enum" | "default" | "examples", _) => {}
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(|schema| loosen(schema, rigour, removed));
            }
            (_, value) => loosen(value, rigour, removed),
        }
    }
}
