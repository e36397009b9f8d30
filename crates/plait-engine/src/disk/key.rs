//! A hash of everything but the tokens that decides a state's bits.

use std::{
    collections::HashSet,
    io::{BufWriter, Write},
    thread,
    time::{Duration, SystemTime},
};

use blake3::Hasher;
use plait_plan::{Plan, Settings};
use plait_weights::MappedFile;

use super::name::{Id, Kind, Name, id_of};
use crate::{Model, Setup};

/// Raised when a file's content is laid out differently.
const FORMAT_VERSION: u32 = 1;
/// The coarsest clock of any file system. Two writes within one tick leave the same stamp.
const TICK: Duration = Duration::from_secs(2);

pub struct Ingredients {
    /// The checkpoint's files, and any others that the plan reads.
    pub files: Vec<MappedFile>,
    settings: String,
    plan: Plan,
}

impl Ingredients {
    pub fn new(model: &Model, setup: &Setup) -> Self {
        // Without `..`, a new setting does not compile until it has been considered here.
        let Settings { exact, cache, context: _, max_rows: _ } = setup.settings;
        let settings = format!(
            "format {FORMAT_VERSION}, kernels {}, {}, exact {exact}, cache {cache:?}, config {}",
            env!("PLAIT_KERNEL_VERSION"),
            setup.arithmetic(),
            model.checkpoint().config(),
        );
        let plans = [&setup.plan].into_iter().chain(setup.plan.head());
        let matrices = plans.flat_map(Plan::nodes).flat_map(|node| node.op.matrices());
        let read = matrices.filter_map(|matrix| matrix.file());
        let mut seen = HashSet::new();
        let files = model.checkpoint().files().iter().cloned().chain(read);
        let files = files.filter(|file| seen.insert((file.path().to_owned(), file.stamp())));
        Self { files: files.collect(), settings, plan: setup.plan.clone() }
    }

    /// The key, given the hashes of [`Self::files`] one after another.
    pub fn key(&self, digests: &[u8]) -> Id {
        let mut hasher = Hasher::new();
        hasher.update(digests);
        let mut text = BufWriter::with_capacity(1 << 16, &mut hasher);
        write!(text, "{}, {:?}", self.settings, self.plan).expect("a hasher takes anything");
        drop(text);
        id_of(hasher.finalize())
    }
}

/// Where the hash of a file is remembered, unless it could change without a new stamp.
pub fn digest_name(file: &MappedFile) -> Option<Name> {
    let age = SystemTime::now().duration_since(file.stamp().changed?).ok()?;
    let stamp = blake3::hash(format!("{:?}", file.stamp()).as_bytes());
    (age >= TICK).then(|| Name::new(Kind::Digest, 0, id_of(stamp)))
}

/// Waits until a file that has only just been written is old enough for [`digest_name`].
pub fn let_settle(file: &MappedFile) {
    if let Some(age) = file.stamp().changed.and_then(|time| time.elapsed().ok()) {
        thread::sleep(TICK.saturating_sub(age));
    }
}

/// The hash of a file's whole content, unless `stop` says so first.
pub fn digest(file: &MappedFile, stop: impl Fn() -> bool) -> Option<Vec<u8>> {
    let mut hasher = Hasher::new();
    for piece in file.pieces() {
        hasher.update(piece);
        if stop() {
            return None;
        }
    }
    Some(hasher.finalize().as_bytes().to_vec())
}
