//! Session files, which hold a chat's messages. They are the user's, unlike the disk cache.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use plait_engine::Message;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{input, terminal::note};

const FORMAT: &str = "plait-session";
const VERSION: u64 = 1;
/// Far more than any context holds. It spares reading a model that was named by mistake.
const MOST_BYTES: u64 = 256 << 20;

pub struct Session {
    path: PathBuf,
    /// The file as it was last read or written, if there was one.
    content: Option<Vec<u8>>,
    /// Keeps whatever else the user has put in the file.
    document: Value,
    messages: Vec<Message>,
}

impl Session {
    /// A file that is missing or empty starts a new session. Nothing is written yet.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(path).with_context(|| format!("cannot use {} as a session", path.display()))
    }

    fn read(path: &Path) -> Result<Self> {
        let content = content_of(path)?;
        // A link to a session stays a link.
        let path = if path.is_symlink() { path.canonicalize() } else { path::absolute(path) }?;
        let document = match content.as_deref() {
            None | Some([]) => json!({ "format": FORMAT, "version": VERSION, "messages": [] }),
            Some(bytes) => {
                serde_json::from_str(&input::decode(bytes)?).context("it is not JSON")?
            }
        };
        let messages = messages_in(&document)?;
        // Better to hear of these now than after a reply.
        ensure!(
            !path.metadata().is_ok_and(|file| file.permissions().readonly()),
            "it is read-only"
        );
        tempfile::tempfile_in(folder_of(&path)?).context("its folder cannot be written to")?;
        Ok(Self { path, content, document, messages })
    }

    /// The messages as last read or saved.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Replaces the messages. If something else has changed the file, that is left alone, and the
    /// session moves to a new file beside it, with a note.
    pub fn save(&mut self, messages: &[Message]) -> Result<()> {
        self.write(messages).with_context(|| format!("cannot save {}", self.path.display()))
    }

    fn write(&mut self, messages: &[Message]) -> Result<()> {
        let mut document = self.document.clone();
        let kept = messages.iter().zip(&self.messages).take_while(|(new, old)| new == old).count();
        let list = document["messages"].as_array_mut().expect("it was checked when opened");
        list.truncate(kept);
        list.extend(messages[kept..].iter().map(|message| json!(message)));
        let content = format!("{document:#}\n").into_bytes();

        // Only its owner can read a temporary file.
        let mut file = NamedTempFile::with_prefix_in(".plait-session-", folder_of(&self.path)?)?;
        file.write_all(&content)?;
        file.as_file().sync_all()?;
        if let Some(file) = self.replace(file)? {
            let beside = keep_beside(file, &self.path)?;
            let (old, new) = (self.path.display(), beside.display());
            note(format_args!(
                "note: something else changed {old}, so this chat is saved in {new}"
            ));
            self.path = beside;
        }
        (self.content, self.document, self.messages) = (Some(content), document, messages.to_vec());
        Ok(())
    }

    /// Puts `file` in the session's place, or gives it back if that would lose another's changes.
    fn replace(&self, file: NamedTempFile) -> Result<Option<NamedTempFile>> {
        if !self.path.is_file() {
            return Ok(keep_as_new(file, &self.path)?);
        }
        // Another chat waits here, and then finds the file changed. Elsewhere, a lock bars reading.
        #[cfg(unix)]
        let _lock = File::open(&self.path).and_then(|old| old.lock().map(|()| old))?;
        if !content_of(&self.path).is_ok_and(|content| content == self.content) {
            return Ok(Some(file));
        }
        file.persist(&self.path).map_err(|failure| failure.error)?;
        Ok(None)
    }
}

fn folder_of(path: &Path) -> Result<&Path> {
    path.parent().context("it is not a regular file")
}

fn content_of(path: &Path) -> Result<Option<Vec<u8>>> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MOST_BYTES, "at {} bytes, it is too large", metadata.len());
    let mut content = Vec::new();
    File::open(path)?.read_to_end(&mut content)?;
    Ok(Some(content))
}

fn messages_in(document: &Value) -> Result<Vec<Message>> {
    ensure!(document["format"] == FORMAT, "it has no \"format\": \"{FORMAT}\"");
    match document["version"].as_u64() {
        Some(VERSION) => {}
        Some(newer) if newer > VERSION => {
            bail!("it has version {newer}, and this plait reads version {VERSION}; upgrade plait")
        }
        _ => bail!("its \"version\" must be {VERSION}, not {}", document["version"]),
    }
    let messages = document["messages"].as_array().context("it has no list of \"messages\"")?;
    let parse = |(message, number): (&Value, usize)| {
        serde_json::from_value(message.clone()).with_context(|| format!("in message {number}"))
    };
    messages.iter().zip(1..).map(parse).collect()
}

/// Gives `file` back if the path is taken.
fn keep_as_new(file: NamedTempFile, path: &Path) -> io::Result<Option<NamedTempFile>> {
    match file.persist_noclobber(path) {
        Ok(_) => Ok(None),
        Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => Ok(Some(taken.file)),
        Err(failure) => Err(failure.error),
    }
}

/// Keeps `file` as `chat.2.json` for `chat.json`, or under the next free number.
fn keep_beside(mut file: NamedTempFile, path: &Path) -> io::Result<PathBuf> {
    let mut number = 2;
    loop {
        let beside = path.with_extension(number.to_string());
        let beside = beside.with_added_extension(path.extension().unwrap_or_default());
        match keep_as_new(file, &beside)? {
            Some(back) => (file, number) = (back, number + 1),
            None => return Ok(beside),
        }
    }
}
