//! The layout of the Hugging Face cache.
//!
//! In `models--ORG--NAME`, `refs/main` names a commit, `trees/COMMIT.json` lists its files, and
//! `snapshots/COMMIT/FILE` links to `blobs/HASH`. A link appears only once its blob is verified.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Downloaded, choose};
use crate::checkpoint::read_json;
use crate::checkpoint::shards::{INDEX, Index, Split, stays_inside};
use crate::{Error, Result};

/// The files that go with weights that do not carry their own settings and vocabulary.
const COMPANIONS: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// The files of one commit.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    format_version: u32,
    pub files: BTreeMap<String, Blob>,
}

/// The size and hashes of a file.
#[derive(Serialize, Deserialize)]
pub struct Blob {
    pub size: u64,
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Blob {
    /// The hash of the contents, which is also the blob's name.
    pub fn hash(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

impl Listing {
    /// Leaves out files whose names or hashes would lead out of the cache.
    pub fn new(mut files: BTreeMap<String, Blob>) -> Listing {
        files.retain(|name, blob| stays_inside(name) && is_hash(blob.hash()));
        Listing { format_version: 1, files }
    }
}

pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One model's folder in the cache.
pub struct Repository {
    id: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, id: &str) -> Repository {
        let name = format!("models--{}", id.replace('/', "--"));
        let (folder, locks) = (cache.join(&name), cache.join(".locks").join(name));
        Repository { id: id.to_owned(), folder, locks }
    }

    pub fn all(cache: &Path) -> Result<Vec<Repository>> {
        let names = match names_in(cache) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names.map_err(Error::io(cache))?,
        };
        let ids = names.iter().filter_map(|name| name.strip_prefix("models--"));
        Ok(ids.map(|id| Repository::new(cache, &id.replace("--", "/"))).collect())
    }

    /// The main branch, then its earlier states, newest first.
    pub fn snapshots(&self) -> Vec<Snapshot<'_>> {
        let (refs, snapshots) = (self.folder.join("refs"), self.folder.join("snapshots"));
        let commit_of = |name: &str| fs::read_to_string(refs.join(name)).unwrap_or_default();
        let main = commit_of("main");
        let branches: Vec<_> = files_under(&refs).iter().map(|name| commit_of(name)).collect();
        let mut commits = names_in(&snapshots).unwrap_or_default();
        commits.retain(|commit| *commit == main || !branches.contains(commit));
        let changed = |commit: &str| fs::metadata(snapshots.join(commit))?.modified();
        commits.sort_by_cached_key(|commit| Reverse((*commit == main, changed(commit).ok())));
        let snapshots = commits.iter().map(|commit| {
            let listing = read_json::<Listing>(&self.tree_path(commit)).ok();
            self.snapshot(commit, listing.map(|listing| Listing::new(listing.files)))
        });
        snapshots.collect()
    }

    pub fn snapshot(&self, commit: &str, listing: Option<Listing>) -> Snapshot<'_> {
        let folder = self.folder.join("snapshots").join(commit);
        let present = files_under(&folder);
        Snapshot { repository: self, commit: commit.to_owned(), folder, listing, present }
    }

    pub fn blob_path(&self, blob: &Blob) -> PathBuf {
        self.folder.join("blobs").join(blob.hash())
    }

    /// Waits for the lock of that name, which lasts as long as the file is open.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        create_parent(&path)?;
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(Error::io(&path))
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }
}

/// A repository at one commit.
pub struct Snapshot<'a> {
    pub repository: &'a Repository,
    pub commit: String,
    pub folder: PathBuf,
    /// Older tools leave none.
    pub listing: Option<Listing>,
    present: Vec<String>,
}

impl Snapshot<'_> {
    /// The files of the commit, as far as they are known.
    pub fn names(&self) -> Vec<&str> {
        match &self.listing {
            Some(listing) => listing.files.keys().map(String::as_str).collect(),
            None => self.present.iter().map(String::as_str).collect(),
        }
    }

    /// What to open for the model that the file `model` stands for.
    pub fn path_of(&self, model: &str) -> PathBuf {
        match model {
            INDEX | "model.safetensors" => self.folder.clone(),
            _ => self.folder.join(model),
        }
    }

    /// The small files that `model` needs.
    pub fn companions(&self, model: &str) -> Vec<String> {
        if model.ends_with(".gguf") {
            return Vec::new();
        }
        let folder = &model[..model.rfind('/').map_or(0, |slash| slash + 1)];
        let is_wanted = |name: &str| {
            COMPANIONS.contains(&name)
                || name.starts_with("additional_chat_templates/")
                || (name, model) == (INDEX, INDEX)
        };
        let names = self.names().into_iter();
        names
            .filter(|name| name.strip_prefix(folder).is_some_and(is_wanted))
            .map(String::from)
            .collect()
    }

    /// The weight files of `model`. An index must be on disk to name its shards.
    pub fn weights(&self, model: &str) -> Result<Vec<String>> {
        if model == INDEX {
            let index = Index::read(&self.folder.join(INDEX))?;
            return Ok(index.shards().into_iter().map(String::from).collect());
        }
        Ok(Split::parse(model).map_or_else(|| vec![model.into()], |split| split.names().collect()))
    }

    pub fn has_weights(&self, model: &str) -> bool {
        self.weights(model).is_ok_and(|names| self.size_of(&names).is_some())
    }

    pub fn is_complete(&self, model: &str) -> bool {
        let has_companions = self.size_of(&self.companions(model)).is_some();
        self.listing.is_some() && has_companions && self.has_weights(model)
    }

    pub fn downloaded(&self) -> Vec<Downloaded> {
        let (names, id) = (self.names(), &self.repository.id);
        let default = choose::model(&names, None).ok().filter(|model| !model.ends_with(".gguf"));
        let taken = default.and_then(|model| self.weights(model).ok()).unwrap_or_default();
        let mut others = choose::candidates(&names);
        others.retain(|model| !taken.iter().any(|shard| shard == model));
        let models = default.into_iter().chain(others).filter_map(|model| {
            let bytes = self.size_of(&self.weights(model).ok()?)?;
            let name = match Some(model) == default {
                true => id.clone(),
                false => format!("{id}:{}", choose::tag_of(&names, model)),
            };
            Some(Downloaded { name, path: self.path_of(model), bytes })
        });
        models.collect()
    }

    /// Records the listing, and that this commit is the main branch.
    pub fn record(&self) -> Result<()> {
        let _lock = self.repository.lock("refs")?;
        let listing = serde_json::to_vec(&self.listing).expect("a listing has only string keys");
        replace(&self.repository.tree_path(&self.commit), &listing)?;
        replace(&self.repository.folder.join("refs/main"), self.commit.as_bytes())
    }

    /// Makes a finished blob appear under its name.
    pub fn link(&self, name: &str, blob: &Blob) -> Result<()> {
        let path = self.folder.join(name);
        create_parent(&path)?;
        if path.is_symlink() {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        #[cfg(unix)]
        let linked = {
            let up = "../".repeat(1 + name.split('/').count());
            std::os::unix::fs::symlink(format!("{up}blobs/{}", blob.hash()), &path)
        };
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.repository.blob_path(blob), &path);
        linked.map_err(Error::io(&path))
    }

    /// The total size of these files, if all are on disk.
    fn size_of(&self, names: &[String]) -> Option<u64> {
        names.iter().map(|name| Some(fs::metadata(self.folder.join(name)).ok()?.len())).sum()
    }
}

pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::io(parent)))
}

/// Writes a file so that a reader sees either the old contents or the new.
fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    create_parent(path)?;
    let draft = path.with_extension("tmp");
    fs::write(&draft, contents).and_then(|()| fs::rename(&draft, path)).map_err(Error::io(path))
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    Ok(fs::read_dir(folder)?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect())
}

/// The relative names of the files in a folder and its subfolders, in order.
fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for name in names_in(folder).unwrap_or_default() {
        let path = folder.join(&name);
        if path.is_file() {
            files.push(name);
        } else if !path.is_symlink() {
            files.extend(files_under(&path).iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    files.sort();
    files
}
