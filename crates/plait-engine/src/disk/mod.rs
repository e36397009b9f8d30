//! States on disk, so that a restart does not read a prompt again.
//!
//! A state is stored as its registers, and as what its logs have gained since the longest prefix
//! that was already there. The folder is the only index, so processes can share it. A state holds
//! no token: files are named by a hash of their tokens and of all else that decides their content.

mod contents;
mod file;
mod folder;
mod forest;
mod key;
mod load;
mod name;
mod queue;
mod replays;
mod worker;

use std::{
    collections::VecDeque,
    env, io,
    path::{self, Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

pub use contents::{CachedModel, Contents, clear, list};
use folder::{Folder, Stored};
use forest::Forest;
use key::Ingredients;
use name::Id;
use plait_plan::{Program, State};
use queue::{Job, Queued};
pub use replays::ReplayFile;
use worker::Worker;

use crate::{Error, Model, Result, Setup, Stage};

/// Up to this many bytes of weights are hashed so soon that a look-up waits for them.
const QUICK_HASH_BYTES: u64 = 256 << 20;
/// The most states that wait to be saved.
const MOST_QUEUED: usize = 32;
/// Fewer wait, but at least two, if their registers would take more memory than this.
const MOST_QUEUED_BYTES: usize = 512 << 20;
/// How long a state waits for the engine to be idle.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Bounds the notices that nobody has taken, and the memory of failed loads.
const MOST_REMEMBERED: usize = 256;

/// Where states are kept, and how many.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskOptions {
    /// By default, `plait` in the user's cache folder. It may hold other things too.
    pub folder: PathBuf,
    /// The most that all models' files take together. By default, 10 GiB.
    pub max_bytes: u64,
    /// How long an unused state is kept. By default, 7 days.
    pub max_age: Duration,
}

impl Default for DiskOptions {
    fn default() -> Self {
        Self {
            folder: dirs::cache_dir().unwrap_or_else(env::temp_dir).join("plait"),
            max_bytes: 10 << 30,
            max_age: Duration::from_secs(7 * 24 * 3600),
        }
    }
}

/// What the caller's thread and the worker both use.
struct Shared {
    folder: Folder,
    options: DiskOptions,
    /// Set once the weights are hashed, to `None` if they could not be.
    key: OnceLock<Option<Id>>,
    key_comes_soon: bool,
    notices: Mutex<Vec<String>>,
    is_closing: AtomicBool,
}

impl Shared {
    fn notices(&self) -> MutexGuard<'_, Vec<String>> {
        self.notices.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn notify(&self, notice: String) {
        let mut notices = self.notices();
        if notices.len() < MOST_REMEMBERED && !notices.contains(&notice) {
            notices.push(notice);
        }
    }
}

/// One model's states in a cache folder. Once it is open, whatever goes wrong only costs a notice
/// and a cold start. Every call must get the same program, made from the setup it was opened with.
pub struct Disk {
    shared: Arc<Shared>,
    context: usize,
    queue: VecDeque<Queued>,
    /// Files that failed to load. One that is saved again has another time.
    failed: VecDeque<Stored>,
    worker: Option<(Sender<Job>, JoinHandle<()>)>,
}

fn within<T>(parent: &Path, action: impl FnOnce(Folder) -> io::Result<T>) -> Result<T> {
    let result = Folder::within(parent).and_then(action);
    result.map_err(|cause| Error::Disk { folder: parent.to_owned(), cause })
}

/// Makes the private folder for compiled kernels within a cache folder.
pub(crate) fn kernel_folder(parent: &Path) -> Result<PathBuf> {
    within(parent, |_| {
        let folder = Folder::for_kernels(parent)?;
        folder.make().map(|()| folder.path().to_owned())
    })
}

impl Disk {
    /// Makes the folder if need be. Large weights that were never seen before are hashed in the
    /// background; until then, nothing is found and saves wait.
    pub fn open(options: &DiskOptions, model: &Model, setup: &Setup) -> Result<Self> {
        within(&options.folder, |folder| {
            folder.prepare()?;
            let ingredients = Ingredients::new(model, setup);
            let remembered = |file| {
                let name = key::digest_name(file)?;
                file::read_small(&folder, &name).inspect(|_| file::touch(&folder, &name))
            };
            let known: Vec<_> = ingredients.files.iter().map(remembered).collect();
            let unknown = ingredients.files.iter().zip(&known).filter(|(_, hash)| hash.is_none());
            let unhashed: u64 = unknown.map(|(file, _)| file.stamp().bytes).sum();
            let shared = Arc::new(Shared {
                folder,
                options: options.clone(),
                key: OnceLock::new(),
                key_comes_soon: unhashed <= QUICK_HASH_BYTES,
                notices: Mutex::default(),
                is_closing: AtomicBool::new(false),
            });
            let work = Stage::ALL.map(|stage| model.work(stage, 1, 0).operations as u64);
            let worker = Worker {
                shared: Arc::clone(&shared),
                ingredients,
                layout: setup.layout(),
                label: path::absolute(model.path())?.display().to_string(),
                work: work.iter().sum(),
            };
            let (sender, jobs) = mpsc::channel();
            let thread = thread::Builder::new().name("plait-disk".into());
            Ok(Self {
                shared,
                context: setup.context(),
                queue: VecDeque::new(),
                failed: VecDeque::new(),
                worker: Some((sender, thread.spawn(move || worker.run(known, &jobs))?)),
            })
        })
    }

    /// The length of the longest prefix of `tokens` that [`Self::load`] has a state for, or 0.
    pub fn longest(&mut self, tokens: &[u32]) -> usize {
        let queued = self.queue.iter().filter(|queued| tokens.starts_with(&queued.tokens));
        let stored = self.files_for(tokens).last().map_or(0, |file| file.name.tokens().end);
        queued.map(|queued| queued.tokens.len()).fold(stored, usize::max)
    }

    /// The files of the longest stored prefix in the order they are read: logs, then registers.
    fn files_for(&self, tokens: &[u32]) -> Vec<Stored> {
        let Shared { folder, options, key, key_comes_soon, .. } = &*self.shared;
        let key = if *key_comes_soon { *key.wait() } else { key.get().copied().flatten() };
        let Some(model) = key else { return Vec::new() };
        let mut files =
            folder.scan(|name| name.model == model && !name.partial).unwrap_or_else(|error| {
                self.shared.notify(format!("the disk cache cannot be read: {error}"));
                Vec::new()
            });
        files.retain(|file| !self.failed.contains(file));
        let (forest, now) = (Forest::new(&files), SystemTime::now());
        let (prefixes, _) = forest.prefixes(model, &tokens[..tokens.len().min(self.context)]);
        let chain = prefixes.into_iter().rev().find_map(|node| {
            let registers = node.registers.filter(|file| file.age(now) <= options.max_age)?;
            Some([registers].into_iter().chain(forest.chain(node).map(|node| node.logs)).collect())
        });
        let mut chain: Vec<_> = chain.unwrap_or_default();
        chain.reverse();
        chain
    }

    /// The state after exactly these tokens. If there is none after all, a notice says why, and
    /// [`Self::longest`] no longer offers it.
    pub fn load(&mut self, tokens: &[u32], program: &mut dyn Program) -> Option<State> {
        let loaded = match self.queue.iter().find(|queued| *queued.tokens == *tokens) {
            Some(queued) => program.fork(&queued.state).map_err(io::Error::other),
            None => self.read(tokens, program),
        };
        let count = tokens.len();
        let notify = |error: &io::Error| {
            let notice = format!("the disk cache could not load the state of {count} tokens");
            self.shared.notify(format!("{notice}, so they are read again: {error}"));
        };
        loaded.inspect_err(notify).ok()
    }

    fn read(&mut self, tokens: &[u32], program: &mut dyn Program) -> io::Result<State> {
        let (files, folder) = (self.files_for(tokens), &self.shared.folder);
        let registers = files.last().filter(|file| file.name.tokens().end == tokens.len());
        let registers = registers.ok_or_else(|| io::Error::other("it is not there"))?;
        let mut fail = |file: &Stored, error: io::Error| {
            self.failed.truncate(MOST_REMEMBERED);
            self.failed.push_front(*file);
            if load::is_damage(&error) {
                // If it stays, it is only found to be bad again.
                let _ = folder.remove(&file.name);
            }
            error
        };
        let mut state = program.new_state().map_err(|e| fail(registers, io::Error::other(e)))?;
        for file in &files {
            if let Err(error) = load::apply(folder, &file.name, &mut state, program) {
                release(state, program);
                return Err(fail(file, error));
            }
        }
        file::touch(folder, &registers.name);
        Ok(state)
    }

    /// Queues a fork of the `state` after `tokens`. If too many wait, the oldest gives way.
    ///
    /// # Panics
    /// If the state has read another number of tokens.
    pub fn save(&mut self, tokens: &[u32], state: &State, program: &mut dyn Program) {
        assert_eq!(tokens.len(), state.position(), "the tokens that the state has read");
        if tokens.is_empty() || self.queue.iter().any(|queued| *queued.tokens == *tokens) {
            return;
        }
        // The first is on its way already.
        if self.queue.len() >= most_queued(state)
            && let Some(skipped) = self.queue.remove(1)
        {
            self.shared.notify("the disk cache fell behind, and skipped a state".into());
            release(skipped.state, program);
        }
        match program.fork(state) {
            Ok(fork) => self.queue.push_back(Queued::new(tokens, fork)),
            Err(error) => self.shared.notify(format!("a state could not be saved: {error}")),
        }
    }

    /// Whether saving may be put off, since it takes time from replies and an idle moment may come.
    pub fn can_wait(&self) -> bool {
        self.queue.front().is_some_and(|first| {
            let has_room = 2 * self.queue.len() < most_queued(&first.state);
            first.job.is_some() && has_room && first.since.elapsed() < LONGEST_WAIT
        })
    }

    /// Copies at most one small piece of the queued states, and never waits. True while some remain.
    pub fn pump(&mut self, program: &mut dyn Program) -> bool {
        self.serve(false, program)
    }

    /// Waits until the queued states are written. Those still queued when it is dropped are lost.
    pub fn flush(&mut self, program: &mut dyn Program) {
        while self.serve(true, program) {}
    }

    fn serve(&mut self, wait: bool, program: &mut dyn Program) -> bool {
        if let (Some(first), Some((jobs, _))) = (self.queue.front_mut(), &self.worker) {
            // A worker that has stopped gave a notice, and drops the job.
            drop(first.job.take().map(|job| jobs.send(job)));
        }
        if let Some(done) = self.queue.pop_front_if(|first| !first.serve(wait, program)) {
            release(done.state, program);
        }
        !self.queue.is_empty()
    }

    /// What has gone wrong since the last call, for the log. Notices never hold a prompt's text.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.shared.notices())
    }
}

fn most_queued(state: &State) -> usize {
    (MOST_QUEUED_BYTES / state.registers().bytes.max(1)).clamp(2, MOST_QUEUED)
}

fn release(state: State, program: &mut dyn Program) {
    program.release(state).expect("a disk serves one program");
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Relaxed);
        self.queue.clear();
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}
