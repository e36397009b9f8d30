//! A model's files, opened as settings and named tensors.

mod gguf;
mod metadata;
mod pickle;
mod pth;
mod reader;
mod safetensors;
pub(crate) mod shards;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::bytes::Bytes;
use crate::{Error, MappedFile, Result, Tensor};

/// The kind of file that a checkpoint came from, which decides how its tensors are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// One GGUF file, or the shards of a split one.
    Gguf,
    /// One safetensors file, or the shards that an index names.
    Safetensors,
    /// A PyTorch state dict.
    Pth,
    /// A `config.json` without weights.
    ConfigOnly,
}

/// A model's settings and tensors. Opening one maps its files and reads only their headers.
pub struct Checkpoint {
    path: PathBuf,
    folder: PathBuf,
    container: Container,
    files: Vec<MappedFile>,
    config: Value,
    arrays: BTreeMap<String, metadata::Array>,
    tensors: BTreeMap<String, Tensor>,
}

impl Checkpoint {
    /// Opens a GGUF, safetensors or `.pth` file, any shard of one, a folder that holds one, or a
    /// bare `config.json`.
    pub fn open(path: &Path) -> Result<Checkpoint> {
        let file = if path.is_dir() { weights_in(path)? } else { path.to_owned() };
        let bytes = Bytes::map(&file)?;
        let mut checkpoint = Checkpoint {
            path: path.to_owned(),
            folder: file.parent().unwrap_or(path).to_owned(),
            container: container_of(&file, &bytes)?,
            files: Vec::new(),
            config: Value::Object(Map::new()),
            arrays: BTreeMap::new(),
            tensors: BTreeMap::new(),
        };
        match checkpoint.container {
            Container::Gguf => gguf::load(&mut checkpoint, &file, bytes)?,
            Container::Safetensors => safetensors::load(&mut checkpoint, &file)?,
            Container::Pth => pth::load(&mut checkpoint, &file, &bytes)?,
            Container::ConfigOnly => checkpoint.config = Value::Object(read_json(&file)?),
        }
        let config = checkpoint.folder.join("config.json");
        if matches!(checkpoint.container, Container::Safetensors | Container::Pth)
            && config.exists()
        {
            checkpoint.config = Value::Object(read_json(&config)?);
        }
        Ok(checkpoint)
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The kind of file.
    pub fn container(&self) -> Container {
        self.container
    }

    /// The total size of the weight files.
    pub fn file_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.stamp().bytes).sum()
    }

    /// The weight files, as they were when it was opened.
    pub fn files(&self) -> &[MappedFile] {
        &self.files
    }

    /// Always an object: `config.json` (empty if there is none), or GGUF metadata by its full keys,
    /// without the large tokenizer arrays.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// A GGUF array of strings, such as `tokenizer.ggml.tokens`.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.array(key, "strings", metadata::Scalar::text)
    }

    /// A GGUF array of integers.
    pub fn integers(&self, key: &str) -> Result<Option<Vec<i64>>> {
        self.array(key, "integers", metadata::Scalar::integer)
    }

    /// A GGUF array of floats.
    pub fn floats(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.array(key, "floats", metadata::Scalar::float)
    }

    /// The text of a file beside the weights, if there is one.
    pub fn sibling_text(&self, file_name: &str) -> Result<Option<String>> {
        let path = self.folder.join(file_name);
        path.exists().then(|| read_text(&path)).transpose()
    }

    /// The contents of a JSON file beside the weights, if there is one.
    pub fn sibling_json(&self, file_name: &str) -> Result<Option<Value>> {
        let path = self.folder.join(file_name);
        path.exists().then(|| read_json(&path)).transpose()
    }

    /// The tensor of that name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Every tensor, in order of name.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values()
    }

    fn array<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        pick: impl Fn(metadata::Scalar<'a>) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(array) = self.arrays.get(key) else { return Ok(None) };
        let items =
            array.items().map(|item| pick(item?).ok_or_else(|| format!("it is not {wanted}")));
        let items = items.collect::<Result<_, String>>();
        items.map(Some).map_err(|problem| Error::file(&self.path, format!("{key}: {problem}")))
    }

    /// Takes in the tensors of one file.
    fn add(&mut self, file: &Bytes, tensors: Vec<Tensor>) -> Result<()> {
        self.files.extend(file.file());
        for tensor in tensors {
            if let Some(twin) = self.tensors.insert(tensor.name.clone(), tensor) {
                return Err(twin.error("appears twice".to_owned()));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?}, {} tensors)", self.path.display(), self.container, self.tensors.len())
    }
}

/// Goes by content where a format has a signature, and by name where it has none.
fn container_of(file: &Path, bytes: &[u8]) -> Result<Container> {
    let name = shards::file_name(file);
    if bytes.starts_with(b"GGUF") {
        Ok(Container::Gguf)
    } else if bytes.starts_with(b"PK\x03\x04") {
        Ok(Container::Pth)
    } else if name.ends_with(".safetensors") || name == shards::INDEX {
        Ok(Container::Safetensors)
    } else if name.ends_with(".json") {
        Ok(Container::ConfigOnly)
    } else if bytes.is_empty() {
        Err(Error::file(file, "the file is empty"))
    } else {
        let start = bytes[..bytes.len().min(16)].escape_ascii();
        let problem = "this is not a GGUF, safetensors or zip-based .pth file";
        Err(Error::file(file, format!("{problem}; it starts with \"{start}\"")))
    }
}

/// The file that stands for the one model in a folder.
fn weights_in(folder: &Path) -> Result<PathBuf> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
        names.extend(entry.map_err(Error::io(folder))?.file_name().into_string());
    }
    names.sort();
    match shards::models(names.iter().map(String::as_str))[..] {
        [name] => Ok(folder.join(name)),
        [] => Err(Error::file(folder, "the folder holds no GGUF, safetensors or .pth file")),
        ref several => {
            Err(Error::file(folder, format!("name one of these files: {}", several.join(", "))))
        }
    }
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = Bytes::map(path)?;
    let text =
        str::from_utf8(&bytes).map_err(|error| Error::file(path, format!("not UTF-8: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|error| Error::file(path, format!("bad JSON: {error}")))
}
