//! Models by name from Hugging Face, kept in the cache that the Python tools use.

mod cache;
mod choose;
mod download;
mod server;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cache::{Repository, Snapshot};
use server::{Failure, Server};

use crate::checkpoint::shards::stays_inside;
use crate::{Error, Result};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk, which start above zero when a download resumes.
    pub done: u64,
    /// The size of the file.
    pub total: u64,
}

/// A model whose weights are all in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Downloaded {
    /// The name that [`resolve`] takes.
    pub name: String,
    /// The path that [`Checkpoint::open`](crate::Checkpoint::open) takes.
    pub path: PathBuf,
    /// The size of the weight files.
    pub bytes: u64,
}

/// [`Hub::resolve`] with the settings of the environment.
pub fn resolve(model: &str, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    if Path::new(model).exists() {
        return Ok(model.into());
    }
    Hub::from_env()?.resolve(model, progress)
}

/// [`Hub::list`] with the settings of the environment.
pub fn list() -> Result<Vec<Downloaded>> {
    Hub::from_env()?.list()
}

/// Where models come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    /// The server's address, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The folder of `models--*` folders.
    pub cache: PathBuf,
    /// The access token for private and gated models.
    pub token: Option<String>,
    /// Whether to stay off the network.
    pub offline: bool,
    /// How long the server may stay silent.
    pub timeout: Duration,
}

impl Hub {
    /// Reads the `HF_*` variables and the saved token as `huggingface_hub` does.
    pub fn from_env() -> Result<Hub> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name| variable(name).map(|value| expand_home(&value));
        let home = folder("HF_HOME").or_else(|| {
            let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = folder("HF_HUB_CACHE").or_else(|| in_home("hub"));
        let token = variable("HF_TOKEN").or_else(|| {
            std::fs::read_to_string(folder("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok()
        });
        let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true");
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok());
        Ok(Hub {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: cache.ok_or_else(|| Error::file("~".as_ref(), "no home folder; set HF_HOME"))?,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            timeout: Duration::from_secs(seconds.map_or(30, |seconds: u32| seconds.into())),
        })
    }

    /// The path of `model`: itself if it exists, and otherwise the download of `org/name[:quant]`.
    /// A model that is already in the cache needs no network.
    pub fn resolve(&self, model: &str, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        if Path::new(model).exists() {
            return Ok(model.into());
        }
        let found = parse_name(model).and_then(|(id, tag)| self.find(id, tag, progress));
        found.map_err(|problem| Error::Hub { model: model.to_owned(), problem })
    }

    /// The downloaded GGUF, safetensors and `.pth` models, in order of name.
    pub fn list(&self) -> Result<Vec<Downloaded>> {
        let mut models = Vec::new();
        for repository in Repository::all(&self.cache)? {
            models.extend(repository.snapshots().iter().flat_map(Snapshot::downloaded));
        }
        models.sort_by(|a, b| a.name.cmp(&b.name));
        models.dedup_by(|a, b| a.name == b.name);
        Ok(models)
    }

    fn find(
        &self,
        id: &str,
        tag: Option<&str>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf, String> {
        let repository = Repository::new(&self.cache, id);
        let snapshots = repository.snapshots();
        let cached = |enough: fn(&Snapshot, &str) -> bool| {
            snapshots.iter().find_map(|snapshot| {
                let model = choose::model(&snapshot.names(), tag).ok()?;
                enough(snapshot, model).then(|| snapshot.path_of(model))
            })
        };
        if let Some(path) = cached(|snapshot, model| snapshot.is_complete(model)) {
            return Ok(path);
        }
        let obstacle = if self.offline {
            "HF_HUB_OFFLINE is set".to_owned()
        } else {
            let server = Server::new(self, id);
            match server.listing() {
                Ok((commit, listing)) => {
                    let snapshot = repository.snapshot(&commit, Some(listing));
                    return download::model(&server, &snapshot, tag, progress);
                }
                Err(Failure::Passing(problem) | Failure::Final(problem)) => problem,
            }
        };
        // Another tool may have fetched the weights without a listing or some small files.
        cached(|snapshot, model| snapshot.has_weights(model)).ok_or_else(|| {
            let others = snapshots.iter().flat_map(Snapshot::downloaded);
            let others: String =
                others.map(|other| format!("; {} is downloaded", other.name)).collect();
            format!("no such file, folder or downloaded model, and {obstacle}{others}")
        })
    }
}

/// Splits `org/name[:tag]`, refusing what can only be a mistyped path.
fn parse_name(model: &str) -> Result<(&str, Option<&str>), String> {
    let (id, tag) = model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)));
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !word.contains("--")
    };
    let is_file = [".gguf", ".safetensors", ".pth", ".json"].iter().any(|end| id.ends_with(end));
    if is_file && tag.is_none() {
        return Err("no such file".to_owned());
    }
    match id.split_once('/') {
        Some((org, name)) if is_word(org) && is_word(name) && tag.is_none_or(stays_inside) => {
            Ok((id, tag))
        }
        _ => {
            Err("no such file or folder, and not a Hugging Face name like org/name[:quant]".into())
        }
    }
}

fn expand_home(path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
