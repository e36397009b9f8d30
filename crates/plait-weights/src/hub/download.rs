//! Downloads that resume, are checked against their hashes, and take turns between processes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::{Blob, Snapshot, create_parent};
use super::server::{Failure, Server};
use super::{Progress, choose};
use crate::Error;

/// Attempts in a row that may bring nothing new.
const ATTEMPTS: u32 = 4;

/// Fetches what is missing of the model that `tag` picks, small files first.
pub fn model(
    server: &Server,
    snapshot: &Snapshot,
    tag: Option<&str>,
    progress: &mut dyn FnMut(Progress),
) -> Result<PathBuf, String> {
    let model = choose::model(&snapshot.names(), tag)?;
    let mut fetch = |names: Vec<String>| {
        // Learn of a missing shard before spending hours on the others.
        let blobs = names.iter().map(|name| {
            let blob = snapshot.listing.as_ref().and_then(|listing| listing.files.get(name));
            Ok((name, blob.ok_or_else(|| format!("the repository lacks {name}"))?))
        });
        blobs.collect::<Result<Vec<_>, String>>()?.into_iter().try_for_each(|(name, blob)| {
            Download { server, snapshot, name, blob, progress }.run().map_err(|failure| {
                match failure {
                    Failure::Passing(problem) => format!("{name}: {problem}; run again to resume"),
                    Failure::Final(problem) => format!("{name}: {problem}"),
                }
            })
        })
    };
    snapshot.record().map_err(|error| error.to_string())?;
    fetch(snapshot.companions(model))?;
    fetch(snapshot.weights(model).map_err(|error| error.to_string())?)?;
    Ok(snapshot.path_of(model))
}

struct Download<'a> {
    server: &'a Server<'a>,
    snapshot: &'a Snapshot<'a>,
    name: &'a str,
    blob: &'a Blob,
    progress: &'a mut dyn FnMut(Progress),
}

impl Download<'_> {
    fn run(mut self) -> Result<(), Failure> {
        let _lock = self.snapshot.repository.lock(self.blob.hash())?;
        if self.snapshot.folder.join(self.name).exists() {
            return Ok(());
        }
        let path = self.snapshot.repository.blob_path(self.blob);
        if !path.exists() {
            let mut partial = Partial::open(path.with_extension("incomplete"), self.blob)?;
            let resumed = partial.len > 0;
            self.finish(&mut partial)?;
            if resumed && !partial.is_right() {
                partial.clear()?;
                self.finish(&mut partial)?;
            }
            partial.keep_as(&path)?;
        }
        Ok(self.snapshot.link(self.name, self.blob)?)
    }

    /// Keeps asking for the rest for as long as the file gets further.
    fn finish(&mut self, partial: &mut Partial) -> Result<(), Failure> {
        let (mut furthest, mut fruitless) = (partial.len, 0);
        while partial.len < self.blob.size {
            let Err(failure) = self.transfer(partial) else { break };
            fruitless = if partial.len > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(partial.len);
            if fruitless == ATTEMPTS || matches!(failure, Failure::Final(_)) {
                return Err(failure);
            }
            thread::sleep(Duration::from_millis(250) * fruitless * fruitless);
        }
        Ok(())
    }

    fn transfer(&mut self, partial: &mut Partial) -> Result<(), Failure> {
        let (file, total) = (self.name, self.blob.size);
        (self.progress)(Progress { file, done: partial.len, total });
        let (start, body) = self.server.file(&self.snapshot.commit, file, partial.len)?;
        if start != partial.len {
            partial.clear()?;
        }
        let (mut body, mut buffer) = (body.take(total - start), vec![0; 1 << 18]);
        while partial.len < total {
            let broke = |why| Failure::Passing(format!("{why} at byte {} of {total}", partial.len));
            match body.read(&mut buffer) {
                Ok(0) => return Err(broke("the reply ended".to_owned())),
                Ok(len) => partial.append(&buffer[..len])?,
                Err(error) => return Err(broke(error.to_string())),
            }
            (self.progress)(Progress { file, done: partial.len, total });
        }
        Ok(())
    }
}

/// The start of a blob on disk, and its hash so far.
struct Partial<'a> {
    path: PathBuf,
    file: File,
    len: u64,
    hash: Hash,
    blob: &'a Blob,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, blob: &'a Blob) -> Result<Partial<'a>, Error> {
        create_parent(&path)?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let (mut file, mut hash) = (file.map_err(Error::io(&path))?, Hash::new(blob));
        let len = io::copy(&mut file, &mut hash).map_err(Error::io(&path))?;
        Ok(Partial { path, file, len, hash, blob })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hash.0.update(bytes);
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::io(&self.path))
    }

    fn clear(&mut self) -> Result<(), Error> {
        (self.len, self.hash) = (0, Hash::new(self.blob));
        self.file = File::create(&self.path).map_err(Error::io(&self.path))?;
        Ok(())
    }

    fn is_right(&self) -> bool {
        let digest = self.hash.0.clone().finish();
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        hex.eq_ignore_ascii_case(self.blob.hash())
    }

    fn keep_as(self, path: &Path) -> Result<(), Failure> {
        if !self.is_right() {
            fs::remove_file(&self.path).map_err(Error::io(&self.path))?;
            let hash = self.blob.hash();
            return Err(Failure::Final(format!("the download does not match its hash {hash}")));
        }
        Ok(self
            .file
            .sync_all()
            .and_then(|()| fs::rename(&self.path, path))
            .map_err(Error::io(path))?)
    }
}

/// SHA-256 for a file in Git LFS, and Git's own object hash for the others.
struct Hash(Context);

impl Hash {
    fn new(blob: &Blob) -> Hash {
        if blob.lfs_sha256.is_some() {
            return Hash(Context::new(&SHA256));
        }
        let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {}\0", blob.size).as_bytes());
        Hash(context)
    }
}

impl Write for Hash {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Final(error.to_string())
    }
}
