//! A file's content: plain bytes, then a checksum of those and of the file's name.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    time::SystemTime,
};

use blake3::{Hasher, OUT_LEN};

use super::{folder::Folder, name::Name};

/// The size of a file with this much content.
pub fn length(content: usize) -> u64 {
    (content + OUT_LEN) as u64
}

fn checksum(name: &Name) -> Hasher {
    let mut hasher = Hasher::new();
    hasher.update(name.to_string().as_bytes());
    hasher
}

/// Gives a file's content, which is not to be trusted before [`Reader::verify`].
pub struct Reader {
    content: io::Take<File>,
    checksum: Hasher,
}

impl Reader {
    pub fn open(folder: &Folder, name: &Name) -> io::Result<Self> {
        let path = folder.path_of(name);
        let metadata = fs::symlink_metadata(&path)?;
        // A link is not plait's, and opening a pipe would wait for a writer.
        if !metadata.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let content = File::open(path)?.take(metadata.len().saturating_sub(length(0)));
        Ok(Self { content, checksum: checksum(name) })
    }

    /// The size of the content that is still unread.
    pub fn left(&self) -> u64 {
        self.content.limit()
    }

    pub fn verify(self) -> io::Result<()> {
        let (mut file, mut stored) = (self.content.into_inner(), [0; OUT_LEN]);
        file.read_exact(&mut stored)?;
        if self.checksum.finalize() == stored {
            Ok(())
        } else {
            Err(io::Error::new(io::ErrorKind::InvalidData, "a checksum does not match"))
        }
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.content.read(buffer)?;
        self.checksum.update(&buffer[..count]);
        Ok(count)
    }
}

/// The content of a label or a digest, if it is there and whole.
pub fn read_small(folder: &Folder, name: &Name) -> Option<Vec<u8>> {
    let (mut reader, mut content) = (Reader::open(folder, name).ok()?, Vec::new());
    reader.by_ref().take(1 << 16).read_to_end(&mut content).ok()?;
    reader.verify().ok().map(|()| content)
}

/// Marks a file as used now. If that fails, it only goes sooner.
pub fn touch(folder: &Folder, name: &Name) {
    let file = File::options().write(true).open(folder.path_of(name));
    let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
}

/// A file on its way, which is removed unless it is published.
pub struct Writer {
    file: File,
    checksum: Hasher,
    partial: PathBuf,
    whole: PathBuf,
    is_published: bool,
}

impl Writer {
    /// The file has its full length from the start, so that other processes count it. Its lock
    /// tells them that this one is alive.
    pub fn create(folder: &Folder, name: &Name, content: usize) -> io::Result<Self> {
        // Passing this limit would end the process with a signal.
        #[cfg(unix)]
        if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Fsize).current
            && length(content) > limit
        {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let (partial, whole) =
            (folder.path_of(&Name { partial: true, ..*name }), folder.path_of(name));
        let file = super::folder::private_file().create_new(true).open(&partial)?;
        let writer = Self { file, checksum: checksum(name), partial, whole, is_published: false };
        writer.file.lock()?;
        writer.file.set_len(length(content))?;
        Ok(writer)
    }

    pub fn write(&mut self, content: &[u8]) -> io::Result<()> {
        self.checksum.update(content);
        self.file.write_all(content)
    }

    /// There is no wait for the disk, since the checksum catches what a power cut leaves.
    pub fn publish(mut self) -> io::Result<()> {
        self.file.write_all(self.checksum.finalize().as_bytes())?;
        fs::rename(&self.partial, &self.whole).map(|()| self.is_published = true)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.is_published {
            let _ = fs::remove_file(&self.partial);
        }
    }
}
