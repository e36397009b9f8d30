//! Settings, asked for by their keys in `config.json` and checked before anything relies on them.

use std::ops::RangeInclusive;

use plait_weights::{Checkpoint, Container};
use serde_json::Value;

use super::{Names, names};
use crate::{Error, Result};

/// Far above any real width or vocabulary, and low enough that three sizes multiply safely.
const MAX_SIZE: usize = 1 << 20;

pub struct Config<'a> {
    checkpoint: &'a Checkpoint,
    names: Names,
}

impl<'a> Config<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint, names: Names) -> Self {
        Self { checkpoint, names }
    }

    pub fn is_gguf(&self) -> bool {
        self.checkpoint.container() == Container::Gguf
    }

    /// The key as this file spells it.
    fn spell(&self, key: &str) -> String {
        match self.checkpoint.config()["general.architecture"].as_str() {
            Some(architecture) if self.is_gguf() => {
                format!("{architecture}.{}", names::in_gguf(self.names, key))
            }
            _ => key.to_owned(),
        }
    }

    /// A setting that is not null. Dots in a key lead into nested objects.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        let root = self.checkpoint.config();
        if self.is_gguf() {
            return root.get(self.spell(key));
        }
        // Versions of transformers differ in where they put a setting.
        let text = root.get("text_config").unwrap_or(root);
        let sections = [&text["rope_scaling"], &text["rope_parameters"], text, root];
        let values = sections.map(|section| key.split('.').fold(section, |value, key| &value[key]));
        values.into_iter().find(|value| !value.is_null())
    }

    fn read<T>(
        &self,
        key: &str,
        value: Option<&Value>,
        wanted: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<T> {
        value.and_then(convert).ok_or_else(|| {
            let found = value.map_or("missing".into(), Value::to_string);
            let problem = format!("{} is {found:.80} and must be {wanted}", self.spell(key));
            Error::model(self.checkpoint, problem)
        })
    }

    fn whole(
        &self,
        key: &str,
        value: Option<&Value>,
        range: RangeInclusive<usize>,
    ) -> Result<usize> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(key, value, &wanted, |value| {
            usize::try_from(value.as_u64()?).ok().filter(|size| range.contains(size))
        })
    }

    pub fn within(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        self.whole(key, self.get(key), range)
    }

    pub fn optional(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.get(key).map(|_| self.within(key, range)).transpose()
    }

    /// A width or a count, above zero.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1..=MAX_SIZE)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.optional(key, 1..=MAX_SIZE)?.unwrap_or(default))
    }

    /// A number above zero.
    pub fn number(&self, key: &str) -> Result<f64> {
        self.read(key, self.get(key), "a positive number", positive)
    }

    pub fn number_or(&self, key: &str, default: f64) -> Result<f64> {
        self.get(key).map_or(Ok(default), |_| self.number(key))
    }

    /// A switch that is off unless it is given.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.read(key, self.get(key).or(Some(&Value::Bool(false))), "true or false", Value::as_bool)
    }

    /// One layer's entry in a list, or the setting itself if all layers share it.
    fn for_layer(&self, key: &str, layer: usize) -> Option<&'a Value> {
        self.get(key).and_then(|all| if all.is_array() { all.get(layer) } else { Some(all) })
    }

    pub fn within_at(
        &self,
        key: &str,
        layer: usize,
        range: RangeInclusive<usize>,
    ) -> Result<usize> {
        self.whole(key, self.for_layer(key, layer), range)
    }

    pub fn size_at(&self, key: &str, layer: usize) -> Result<usize> {
        self.within_at(key, layer, 1..=MAX_SIZE)
    }

    pub fn number_at(&self, key: &str, layer: usize) -> Result<f64> {
        self.read(key, self.for_layer(key, layer), "a positive number", positive)
    }

    /// Whether a layer is of the first of two `kinds`, for which GGUF writes `true`.
    pub fn layer_is(&self, key: &str, layer: usize, kinds: [&str; 2]) -> Result<bool> {
        let wanted = format!("{} or {} for layer {layer}", kinds[0], kinds[1]);
        self.read(key, self.for_layer(key, layer), &wanted, |value| match value {
            Value::String(kind) => kinds.contains(&kind.as_str()).then(|| kind == kinds[0]),
            other => other.as_bool().or(other.as_u64().map(|flag| flag != 0)),
        })
    }

    /// Refuses a setting that is given with any value but these.
    pub fn require(&self, key: &str, supported: &[Value]) -> Result<()> {
        match self.get(key) {
            Some(value) if !supported.contains(value) => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let (key, value) = (self.spell(key), self.get(key).unwrap_or(&Value::Null).to_string());
        Error::model(self.checkpoint, format!("{key} is {value:.80}, which is not supported"))
    }
}

fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_finite())
}
