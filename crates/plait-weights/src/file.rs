//! A mapped file as a whole: its content, and whether that has changed.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::bytes::Bytes;

const PIECE_BYTES: usize = 4 << 20;

/// What the file system says of one version of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    /// The file's size.
    pub bytes: u64,
    /// When the file last changed in any way, where the system keeps such a time. Unlike the time
    /// of modification, programs cannot set it back.
    pub changed: Option<SystemTime>,
    modified: Option<SystemTime>,
    /// The device and inode.
    node: Option<(u64, u64)>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Stamp {
        #[cfg(unix)]
        let (changed, node) = {
            use std::{os::unix::fs::MetadataExt, time::Duration};
            let seconds = u64::try_from(metadata.ctime()).ok();
            let time = seconds.map(|seconds| Duration::new(seconds, metadata.ctime_nsec() as u32));
            (time.map(|time| SystemTime::UNIX_EPOCH + time), Some((metadata.dev(), metadata.ino())))
        };
        #[cfg(not(unix))]
        let (changed, node) = (None, None);
        Stamp { bytes: metadata.len(), changed, modified: metadata.modified().ok(), node }
    }
}

/// Where a mapping came from.
#[derive(Clone)]
pub(crate) struct Origin {
    path: Arc<PathBuf>,
    stamp: Stamp,
}

impl Origin {
    pub fn of(path: &Path, file: &File) -> io::Result<Origin> {
        Ok(Origin { path: Arc::new(path::absolute(path)?), stamp: Stamp::of(&file.metadata()?) })
    }
}

/// A file of weights. It keeps its content even if another file takes its name.
#[derive(Clone)]
pub struct MappedFile {
    pub(crate) bytes: Bytes,
    pub(crate) origin: Origin,
}

impl MappedFile {
    /// Where it was opened.
    pub fn path(&self) -> &Path {
        &self.origin.path
    }

    /// Its version when it was opened.
    pub fn stamp(&self) -> Stamp {
        self.origin.stamp
    }

    /// Whether it may have been written to since, which the mapping would show.
    pub fn changed_in_place(&self) -> bool {
        let now = fs::metadata(self.path()).map(|metadata| Stamp::of(&metadata));
        now.is_ok_and(|now| now.node == self.stamp().node && now != self.stamp())
    }

    /// All of its content, in pieces. Each leaves resident memory when the next is asked for.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let (mut last, len) = (0..0, self.bytes.len());
        std::iter::from_fn(move || {
            self.bytes.release(last.clone());
            last = last.end..len.min(last.end + PIECE_BYTES);
            (!last.is_empty()).then(|| &self.bytes[last.clone()])
        })
    }
}
