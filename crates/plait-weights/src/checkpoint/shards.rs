//! Which files make up a model, judged by their names. Folders and repositories share these rules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::read_json;
use crate::{Error, Result};

/// The file that names the shards of a safetensors model.
pub const INDEX: &str = "model.safetensors.index.json";

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// One file for each model among `names`, of the most preferred kind that is there.
pub fn models<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'a str> {
    let kinds: [fn(&str) -> bool; 5] = [
        |name| name == INDEX,
        |name| name == "model.safetensors",
        is_gguf_model,
        |name| name.ends_with(".pth"),
        |name| name.ends_with(".safetensors"),
    ];
    let mut found = kinds.iter().map(|kind| names.clone().filter(|name| kind(name)).collect());
    found.find(|names: &Vec<_>| !names.is_empty()).unwrap_or_default()
}

/// Whether this is a language model or its first shard, rather than a file that goes with one.
pub fn is_gguf_model(name: &str) -> bool {
    let base = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    let companion =
        base.contains("mmproj") || base.starts_with("imatrix") || base.starts_with("mtp-");
    base.ends_with(".gguf")
        && !companion
        && !base.ends_with("imatrix.gguf")
        && Split::parse(name).is_none_or(|split| split.number == 1)
}

/// The name of one shard of a split GGUF, `STEM-00002-of-00005.gguf`.
pub struct Split<'a> {
    pub stem: &'a str,
    pub number: usize,
    pub count: usize,
}

impl Split<'_> {
    pub fn parse(name: &str) -> Option<Split<'_>> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let five_digits = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
        let (number, count) = (five_digits(number)?, five_digits(count)?);
        (1..=count).contains(&number).then_some(Split { stem, number, count })
    }

    /// The names of all the shards, in order.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (1..=self.count)
            .map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}

/// The contents of [`INDEX`].
#[derive(Deserialize)]
pub struct Index {
    /// The shard that holds each tensor.
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Index> {
        let index: Index = read_json(path)?;
        match index.weight_map.values().find(|shard| !stays_inside(shard)) {
            Some(shard) => Err(Error::file(path, format!("shard {shard:?} is outside the folder"))),
            None => Ok(index),
        }
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// Whether a relative name from a file or a server stays inside its folder on every system.
pub fn stays_inside(name: &str) -> bool {
    !name.contains(['\\', ':', '\0'])
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
