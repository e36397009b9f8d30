//! The disk tier by itself, on the small models under `fixtures/`.

mod damage;
mod keys;
mod limits;
#[cfg(unix)]
mod processes;
mod replays;
mod round_trips;
#[cfg(unix)]
mod strangers;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use plait_cpu::CpuOptions;
use plait_engine::{
    Device, Model, Options, Setup,
    disk::{self, Disk, DiskOptions},
};
use plait_plan::{Program, Settings, Span, State};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

fn model(name: &str) -> Model {
    Model::open(fixtures().join(name)).unwrap()
}

fn tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(3..250)).collect()
}

fn options() -> Options {
    Options { threads: Some(1), context: Some(1024), device: Device::Cpu, ..Options::default() }
}

fn settings(setup: &Setup, options: &Options) -> Settings {
    let (cache, context, max_rows) = (setup.cache(), setup.context(), setup.step_rows());
    Settings { exact: options.exact, cache, context, max_rows }
}

/// A cache folder, and its limits.
struct Cache {
    options: DiskOptions,
    scratch: TempDir,
}

impl Cache {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("cache");
        Self { options: DiskOptions { folder, ..DiskOptions::default() }, scratch }
    }

    fn start(&self, model: &Model) -> Run {
        Run::new(&self.options, model, &options())
    }

    /// The folder that plait made within it.
    fn inner(&self) -> PathBuf {
        let mut paths = self.options.folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        paths.find(|path| name_of(path).starts_with("states")).unwrap()
    }

    /// The files whose names have this word.
    fn files(&self, word: &str) -> Vec<PathBuf> {
        let paths = self.inner().read_dir().unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| name_of(path).contains(word)).collect()
    }

    /// Counted without plait's help. A file that has just gone counts as nothing.
    fn bytes(&self, word: &str) -> u64 {
        let lengths =
            self.files(word).into_iter().filter_map(|path| Some(path.metadata().ok()?.len()));
        lengths.map(|length| length.next_multiple_of(4096)).sum()
    }

    fn states(&self) -> usize {
        disk::list(&self.options.folder).unwrap().models.iter().map(|model| model.states).sum()
    }

    fn let_pass(&self, time: Duration) {
        for path in self.files("") {
            set_modified(&path, path.metadata().unwrap().modified().unwrap() - time);
        }
    }

    /// A copy of a fixture that may be changed.
    fn copy(&self, fixture: &str, name: &str) -> PathBuf {
        let (from, to) = (fixtures().join(fixture), self.scratch.path().join(name));
        if from.is_dir() {
            fs::create_dir(&to).unwrap();
            for file in from.read_dir().unwrap().map(Result::unwrap) {
                fs::copy(file.path(), to.join(file.file_name())).unwrap();
            }
        } else {
            fs::copy(from, &to).unwrap();
        }
        to
    }
}

fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn set_modified(path: &Path, time: SystemTime) {
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

/// What one process would hold.
struct Run {
    disk: Disk,
    program: Box<dyn Program>,
}

impl Run {
    fn new(disk: &DiskOptions, model: &Model, options: &Options) -> Self {
        let setup = Setup::new(model, options).unwrap();
        let (threads, instructions) = (setup.threads(), setup.instructions());
        let cpu = CpuOptions { threads, instructions, stream_experts: false };
        let program = plait_cpu::compile(model.plan(), &settings(&setup, options), &cpu).unwrap();
        Self { disk: Disk::open(disk, model, &setup).unwrap(), program }
    }

    /// Reads those of `tokens` that `state` has not, and gives the bits of the last logits.
    fn read(&mut self, state: &mut State, tokens: &[u32]) -> Vec<u32> {
        let rows = self.program.storage().0.settings().max_rows;
        for chunk in tokens[state.position()..].chunks(rows) {
            self.program.step(&mut [Span::new(state, chunk, 1)]).unwrap();
        }
        self.program.output(0).iter().map(|logit| logit.to_bits()).collect()
    }

    fn cold(&mut self, tokens: &[u32]) -> Vec<u32> {
        let mut state = self.program.new_state().unwrap();
        let logits = self.read(&mut state, tokens);
        self.program.release(state).unwrap();
        logits
    }

    /// The state of the longest prefix that loads, as an engine would find it.
    fn resume(&mut self, tokens: &[u32]) -> State {
        let mut offered = usize::MAX;
        loop {
            let longest = self.disk.longest(tokens);
            assert!(longest < offered, "a state that failed is offered again");
            if longest == 0 {
                return self.program.new_state().unwrap();
            } else if let Some(state) = self.disk.load(&tokens[..longest], &mut *self.program) {
                return state;
            }
            offered = longest;
        }
    }

    fn queue(&mut self, tokens: &[u32]) {
        let mut state = self.resume(tokens);
        self.read(&mut state, tokens);
        self.disk.save(tokens, &state, &mut *self.program);
        self.program.release(state).unwrap();
    }

    fn store(&mut self, tokens: &[u32]) {
        self.queue(tokens);
        self.disk.flush(&mut *self.program);
    }

    /// How many of `tokens` were loaded. The logits after all of them must be a cold run's.
    #[track_caller]
    fn reused(&mut self, tokens: &[u32]) -> usize {
        let mut state = self.resume(&tokens[..tokens.len() - 1]);
        let (reused, logits) = (state.position(), self.read(&mut state, tokens));
        self.program.release(state).unwrap();
        assert!(logits == self.cold(tokens), "other logits after loading {reused} tokens");
        reused
    }

    /// It has no notices, and holds no memory.
    #[track_caller]
    fn is_clean(&mut self) {
        assert_eq!(self.disk.take_notices(), [""; 0]);
        assert_eq!(self.program.storage().1.used_bytes(), 0);
    }

    #[track_caller]
    fn notices(&mut self, words: &str) {
        let notices = self.disk.take_notices();
        assert!(notices.iter().any(|notice| notice.contains(words)), "{notices:?}");
    }
}
