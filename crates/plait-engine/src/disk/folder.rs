//! The private folder that holds every file.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::name::Name;

/// A file that plait wrote.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stored {
    pub name: Name,
    /// The room it takes.
    pub bytes: u64,
    pub used: SystemTime,
}

impl Stored {
    pub fn new(name: Name, length: u64, used: SystemTime) -> Self {
        // File systems hand out whole blocks.
        Self { name, bytes: length.next_multiple_of(4096), used }
    }

    /// A time in the future counts too, so that a wrong clock keeps nothing for ever.
    pub fn age(&self, now: SystemTime) -> Duration {
        now.duration_since(self.used).unwrap_or_else(|ahead| ahead.duration())
    }
}

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}

/// `None` for a file that another process has just removed.
fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn bytes_below(folder: &Path) -> io::Result<u64> {
    let bytes = |entry: fs::DirEntry| match if_present(entry.metadata())? {
        Some(metadata) if metadata.is_dir() => bytes_below(&entry.path()),
        metadata => Ok(metadata.map_or(0, |metadata| metadata.len())),
    };
    folder.read_dir()?.map(|entry| bytes(entry?)).sum()
}

impl Folder {
    /// Each user has a folder of their own within `parent`, which may be open to all.
    pub fn within(parent: &Path) -> io::Result<Self> {
        Self::named(parent, "states")
    }

    /// Compiled kernels are code that plait runs, so their folder is as private as that of states.
    pub fn for_kernels(parent: &Path) -> io::Result<Self> {
        Self::named(parent, "kernels")
    }

    fn named(parent: &Path, name: &str) -> io::Result<Self> {
        #[cfg(unix)]
        let name = format!("{name}-{}", rustix::process::geteuid().as_raw());
        Ok(Self(std::path::absolute(parent)?.join(name)))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The size of everything in it.
    pub fn bytes(&self) -> io::Result<u64> {
        if self.exists()? { bytes_below(&self.0) } else { Ok(0) }
    }

    pub fn path_of(&self, name: &Name) -> PathBuf {
        self.0.join(name.to_string())
    }

    /// Whether it is there. It is an error if someone else could have put files in it.
    pub fn exists(&self) -> io::Result<bool> {
        let Some(metadata) = if_present(fs::symlink_metadata(&self.0))? else { return Ok(false) };
        let refuse = |problem| Err(io::Error::other(format!("{} {problem}", self.0.display())));
        if !metadata.is_dir() {
            return refuse("is a link or a file, not a folder");
        }
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, PermissionsExt};
            if metadata.uid() != rustix::process::geteuid().as_raw() {
                return refuse("belongs to another user");
            } else if metadata.mode() & 0o077 != 0 {
                fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700))?;
            }
        }
        Ok(true)
    }

    /// Makes the folder if need be.
    pub fn make(&self) -> io::Result<()> {
        if !self.exists()? {
            let mut builder = DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(true).create(&self.0)?;
            self.exists()?;
        }
        Ok(())
    }

    /// Makes the folder if need be, and opens the file that stands for it in [`Self::lock`].
    pub fn prepare(&self) -> io::Result<File> {
        self.make()?;
        private_file().create(true).truncate(false).open(self.0.join("lock"))
    }

    /// Keeps other processes from adding and evicting files while the result lives.
    pub fn lock(&self) -> io::Result<File> {
        let file = self.prepare()?;
        file.lock().map(|()| file)
    }

    /// Those of plait's files that are `wanted`.
    pub fn scan(&self, wanted: impl Fn(&Name) -> bool) -> io::Result<Vec<Stored>> {
        let mut files = Vec::new();
        if !self.exists()? {
            return Ok(files);
        }
        for entry in self.0.read_dir()? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(Name::parse).filter(&wanted)
                && let Some(metadata) = if_present(entry.metadata())?
                && metadata.is_file()
            {
                files.push(Stored::new(name, metadata.len(), metadata.modified()?));
            }
        }
        Ok(files)
    }

    /// Every file, once those that dead processes were writing are removed. Needs the lock.
    pub fn scan_living(&self) -> io::Result<Vec<Stored>> {
        let is_abandoned = |name: &Name| {
            name.partial && File::open(self.path_of(name)).is_ok_and(|file| file.try_lock().is_ok())
        };
        let mut files = self.scan(|_| true)?;
        for abandoned in files.extract_if(.., |file| is_abandoned(&file.name)) {
            self.remove(&abandoned.name)?;
        }
        Ok(files)
    }

    pub fn remove(&self, name: &Name) -> io::Result<()> {
        if_present(fs::remove_file(self.path_of(name))).map(drop)
    }
}
