//! A chat's replay records, kept beside the states whose tokens they restore.

use std::{
    io::{self, Read},
    sync::{Arc, Mutex, PoisonError},
};

use plait_text::Chat;

use super::{
    DiskOptions,
    file::Reader,
    folder::Folder,
    name::{Kind, Name},
    within,
    worker::write_whole,
};
use crate::Result;

/// Several times what the records of a chat can take.
const MOST_BYTES: u64 = 64 << 20;

/// The file that lets a [`Chat`] replay its replies after a restart.
pub struct ReplayFile {
    chat: Arc<Chat>,
    options: DiskOptions,
    name: Name,
    /// The revision that the file has. Its lock keeps saves in order.
    saved: Mutex<u64>,
}

impl ReplayFile {
    /// Gives `chat` the records that earlier processes saved. A file that cannot be used is
    /// removed, and the second value says why.
    pub fn open(options: &DiskOptions, chat: Arc<Chat>) -> Result<(Self, Option<String>)> {
        let name = Name::new(Kind::Replays, chat.replays().identity(), 0);
        let load = |folder: &Folder| {
            let (mut reader, mut content) = (Reader::open(folder, &name)?, Vec::new());
            reader.by_ref().take(MOST_BYTES).read_to_end(&mut content)?;
            reader.verify()?;
            chat.replays().import(&content, options.max_age).map_err(io::Error::other)
        };
        let notice = within(&options.folder, |folder| {
            folder.prepare()?;
            let error = load(&folder).err().filter(|error| error.kind() != io::ErrorKind::NotFound);
            let Some(error) = error else { return Ok(None) };
            folder.remove(&name)?;
            Ok(Some(format!("starting without the saved replay records: {error}")))
        })?;
        let saved = Mutex::new(chat.replays().revision());
        Ok((Self { chat, options: options.clone(), name, saved }, notice))
    }

    /// Writes the records, if there are new ones. It waits for the disk.
    pub fn save(&self) -> Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        let (replays, options) = (self.chat.replays(), &self.options);
        // A save that fails is not tried again until there is more to save.
        let revision = replays.revision();
        if std::mem::replace(&mut *saved, revision) == revision {
            return Ok(());
        }
        let content = replays.export(options.max_age);
        within(&options.folder, |folder| write_whole(&folder, options, self.name, &content))
    }
}
