//! The thread that hashes weights, writes files and evicts them.

use std::{
    io,
    sync::{
        Arc,
        atomic::Ordering,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use plait_plan::StateLayout;

use super::{
    DiskOptions, Shared,
    file::{self, Writer},
    folder::{Folder, Stored},
    forest::{self, Forest, Node},
    key::{self, Ingredients},
    name::{Id, Kind, Name},
    queue::{Job, Part},
};

/// How often an idle process removes what has grown too old.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// A chain keeps entries that have since left a window. Once it is this many times the size of the
/// logs themselves, a new one starts.
const MOST_CHAIN_OVERHEAD: u64 = 4;

/// Evicts from `files` until the `new` ones fit, and starts those. Needs the lock.
fn reserve(
    folder: &Folder,
    options: &DiskOptions,
    mut files: Vec<Stored>,
    new: &[(Name, usize)],
) -> io::Result<Vec<Writer>> {
    let now = SystemTime::now();
    files.extend(new.iter().map(|&(name, content)| {
        Stored::new(Name { partial: true, ..name }, file::length(content), now)
    }));
    let surplus = forest::surplus(&files, options.max_bytes, options.max_age, now);
    let limit = ByteSize(options.max_bytes);
    let too_large = || io::Error::other(format!("there is no room in its limit of {limit}"));
    surplus.ok_or_else(too_large)?.iter().try_for_each(|name| folder.remove(name))?;
    new.iter().map(|(name, content)| Writer::create(folder, name, *content)).collect()
}

/// Makes room for a file that is no part of a state, and writes it.
pub fn write_whole(
    folder: &Folder,
    options: &DiskOptions,
    name: Name,
    content: &[u8],
) -> io::Result<()> {
    let _lock = folder.lock()?;
    for mut writer in reserve(folder, options, folder.scan_living()?, &[(name, content.len())])? {
        writer.write(content)?;
        writer.publish()?;
    }
    Ok(())
}

pub struct Worker {
    pub shared: Arc<Shared>,
    pub ingredients: Ingredients,
    pub layout: StateLayout,
    pub label: String,
    pub work: u64,
}

impl Worker {
    /// `known` has the remembered hash of each file, if any.
    pub fn run(self, known: Vec<Option<Vec<u8>>>, jobs: &Receiver<Job>) {
        let digests = self.digests(known);
        let key = digests.map(|digests| self.ingredients.key(&digests.concat()));
        let key = self.shared.key.get_or_init(|| key.filter(|_| self.weights_are_intact()));
        let Some(model) = *key else { return };
        self.sweep();
        loop {
            match jobs.recv_timeout(SWEEP_INTERVAL) {
                // The state was computed earlier, so if the weights are intact now, they were then.
                Ok(_job) if !self.weights_are_intact() => return,
                Ok(job) => {
                    let action = format!("save the state of {} tokens", job.tokens.len());
                    self.report(&action, self.save(model, &job));
                }
                Err(RecvTimeoutError::Timeout) => self.sweep(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn report(&self, action: &str, result: io::Result<()>) {
        if let Err(error) = result {
            self.shared.notify(format!("the disk cache could not {action}: {error}"));
        }
    }

    fn weights_are_intact(&self) -> bool {
        let changed = self.ingredients.files.iter().find(|file| file.changed_in_place());
        if let Some(path) = changed.map(|file| file.path().display()) {
            self.shared.notify(format!("{path} changed while in use, so no more states are saved"));
        }
        changed.is_none()
    }

    fn digests(&self, known: Vec<Option<Vec<u8>>>) -> Option<Vec<Vec<u8>>> {
        let files = self.ingredients.files.iter().zip(known);
        let digests = files.map(|(file, known)| {
            known.or_else(|| {
                if !self.shared.key_comes_soon {
                    key::let_settle(file);
                }
                let name = key::digest_name(file);
                let stop = || self.shared.is_closing.load(Ordering::Relaxed);
                let digest = key::digest(file, stop)?;
                if let Some(name) = name.filter(|_| !file.changed_in_place()) {
                    self.report("remember a model's hash", self.write_small(name, &digest));
                }
                Some(digest)
            })
        });
        digests.collect()
    }

    fn sweep(&self) {
        let folder = &self.shared.folder;
        let swept = folder.lock().and_then(|_lock| self.reserve(folder.scan_living()?, &[]));
        self.report("remove old files", swept.map(drop));
    }

    fn reserve(&self, files: Vec<Stored>, new: &[(Name, usize)]) -> io::Result<Vec<Writer>> {
        reserve(&self.shared.folder, &self.shared.options, files, new)
    }

    fn write_small(&self, name: Name, content: &[u8]) -> io::Result<()> {
        write_whole(&self.shared.folder, &self.shared.options, name, content)
    }

    fn save(&self, model: Id, job: &Job) -> io::Result<()> {
        let folder = &self.shared.folder;
        let label = Name::new(Kind::Label, model, 0);
        match file::read_small(folder, &label) {
            Some(_) => file::touch(folder, &label),
            None => self.write_small(label, self.label.as_bytes())?,
        }

        let lock = folder.lock()?;
        let files = folder.scan_living()?;
        let missing = self.missing(model, &job.tokens, &files);
        let mut writers = self.reserve(files, &missing)?;
        drop(lock);
        for (writer, (name, bytes)) in writers.iter_mut().zip(missing) {
            let since = name.tokens().start;
            let part = if name.kind == Kind::Logs { Part::Logs { since } } else { Part::Registers };
            job.fetch(part, bytes, |piece| writer.write(piece))?;
        }
        let _lock = folder.lock()?;
        writers.into_iter().try_for_each(Writer::publish)
    }

    /// The files that a checkpoint after `tokens` still needs, and the sizes of their contents.
    fn missing(&self, model: Id, tokens: &[u32], files: &[Stored]) -> Vec<(Name, usize)> {
        let own = |file: &Stored| file.name.model == model && !file.name.partial;
        let forest = Forest::new(&files.iter().copied().filter(own).collect::<Vec<_>>());
        let (prefixes, id) = forest.prefixes(model, tokens);
        let (position, work) = (tokens.len() as u32, self.work);
        let name = Name { position, work, ..Name::new(Kind::Registers, model, id) };
        let registers = (name, self.layout.register_bytes());
        if files.iter().any(|file| file.name.id == id && file.name.partial) {
            return Vec::new();
        }
        let mut logs = Name { kind: Kind::Logs, ..name };
        match prefixes.last() {
            Some(Node { registers: Some(stored), .. }) if stored.name.id == id => {
                file::touch(&self.shared.folder, &stored.name);
                return Vec::new();
            }
            Some(node) if node.logs.name.id == id => return vec![registers],
            Some(parent) if self.is_worth_extending(&forest, parent, tokens.len()) => {
                (logs.parent, logs.since) = (parent.logs.name.id, parent.logs.name.position);
            }
            _ => {}
        }
        vec![(logs, self.layout.saved_log_bytes(logs.tokens())), registers]
    }

    fn is_worth_extending(&self, forest: &Forest, parent: &Node, position: usize) -> bool {
        let content = |tokens| self.layout.saved_log_bytes(tokens) as u64;
        let added = content(parent.logs.name.tokens().end..position);
        let chain = || forest.chain(parent).map(|node| node.logs);
        let to_read = added + chain().map(|logs| content(logs.name.tokens())).sum::<u64>();
        let to_keep = added + chain().map(|logs| logs.bytes).sum::<u64>();
        let room = self.shared.options.max_bytes;
        // Recurrent models have no logs, but their chains tell eviction what a checkpoint saves.
        to_read <= MOST_CHAIN_OVERHEAD * content(0..position)
            && (to_keep + self.layout.register_bytes() as u64 <= room / 2
                || to_keep <= content(0..position) * 9 / 8)
    }
}
