//! Shared, read-only bytes: part of a mapped file or of a buffer.

use std::fs::{self, File};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::file::Origin;
use crate::{Error, MappedFile, Result};

enum Storage {
    Mapped(Mmap, Origin),
    Owned(Vec<u8>),
}

/// A view that keeps its storage alive.
#[derive(Clone)]
pub(crate) struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a whole file, refusing the stand-ins that a clone without Git LFS leaves behind.
    #[allow(unsafe_code)]
    pub fn map(path: &Path) -> Result<Bytes> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path).map_err(Error::io(path))?.is_file() {
            return Err(Error::file(path, "this is not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let origin = Origin::of(path, &file).map_err(Error::io(path))?;
        // SAFETY: the mapping is read-only and every access is checked against its length. As with
        // any program's own executable, the file must not be rewritten in place while it is in use.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        if map.starts_with(b"version https://git-lfs.") {
            let problem = "this is a Git LFS pointer, not the file itself; run `git lfs pull`";
            return Err(Error::file(path, problem));
        }
        Ok(Bytes { range: 0..map.len(), storage: Arc::new(Storage::Mapped(map, origin)) })
    }

    /// The whole file that these bytes are part of, if any.
    pub fn file(&self) -> Option<MappedFile> {
        let Storage::Mapped(map, origin) = &*self.storage else { return None };
        let bytes = Bytes { storage: self.storage.clone(), range: 0..map.len() };
        Some(MappedFile { bytes, origin: origin.clone() })
    }

    /// The `len` bytes from `start` on, if they are all there.
    pub fn part(&self, start: usize, len: usize) -> Option<Bytes> {
        let end = start.checked_add(len).filter(|&end| end <= self.len())?;
        let range = self.range.start + start..self.range.start + end;
        Some(Bytes { storage: self.storage.clone(), range })
    }

    /// Drops mapped pages from resident memory. They come back when next read.
    #[allow(unsafe_code)]
    pub fn release(&self, range: Range<usize>) {
        let len = self[range.clone()].len();
        #[cfg(unix)]
        if let Storage::Mapped(map, _) = &*self.storage {
            let (advice, start) =
                (memmap2::UncheckedAdvice::DontNeed, self.range.start + range.start);
            // SAFETY: the range lies in a shared, read-only file mapping, so a dropped page reads
            // back the same. A refusal only leaves the pages resident.
            let _ = unsafe { map.unchecked_advise_range(advice, start, len) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Bytes {
        Bytes { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(map, _) => &map[self.range.clone()],
            Storage::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}
