//! Families against upstream's logits, through the interpreter.

mod bad_files;
mod heads;
mod plans;
mod random;
mod upstream;

use std::{
    fs,
    path::{Path, PathBuf},
};

use plait_models::Model;
use plait_plan::{CacheFormat, Interpreter, Plan, Program, Settings, Span};
use plait_weights::Checkpoint;
use serde_json::Value;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

fn reference() -> PathBuf {
    std::env::var_os("PLAIT_REFERENCE").expect("PLAIT_REFERENCE is set").into()
}

/// What a folder holds, in order. It must hold something.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert!(!paths.is_empty(), "{} is empty", folder.display());
    paths
}

fn load(path: &Path) -> plait_models::Result<Model> {
    plait_models::load(&Checkpoint::open(path)?)
}

fn settings(cache: CacheFormat, context: usize, max_rows: usize) -> Settings {
    Settings { exact: true, cache, context, max_rows }
}

/// The logits of every token, read `chunk` tokens at a time.
fn logits(plan: &Plan, cache: CacheFormat, tokens: &[u32], chunk: usize) -> Vec<f32> {
    let mut program = Interpreter::new(plan, &settings(cache, tokens.len(), chunk));
    let mut state = program.new_state().unwrap();
    let read = |tokens: &[u32]| {
        program.step(&mut [Span::new(&mut state, tokens, tokens.len())]).unwrap();
        program.output(0).to_vec()
    };
    tokens.chunks(chunk).flat_map(read).collect()
}

/// The largest difference, or NaN if there is one.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

/// The tokens and logits that upstream recorded for a folder, or for its GGUF file beside it.
fn expected(model: &Path) -> (Vec<u32>, Vec<f32>) {
    let file = Checkpoint::open(&model.with_extension("").join("expected.safetensors")).unwrap();
    let tokens = file.tensor("tokens").unwrap().to_integers().unwrap();
    let logits = file.tensor("logits").unwrap().to_f32().unwrap();
    (tokens.into_iter().map(|token| token as u32).collect(), logits)
}

/// The format of the first matrix whose name contains `part`.
fn format_of(plan: &Plan, part: &str) -> plait_weights::Format {
    let mut matrices = plan.nodes().iter().flat_map(|node| node.op.matrices());
    matrices.find(|matrix| matrix.name().contains(part)).expect(part).format()
}

/// A fixture in a temporary folder, whose settings can be changed.
struct Edited {
    folder: tempfile::TempDir,
    config: Value,
}

impl Edited {
    fn of(family: impl AsRef<Path>) -> Self {
        let (original, folder) = (fixtures().join(family), tempfile::tempdir().unwrap());
        for file in entries(&original) {
            fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        let config = serde_json::from_slice(&fs::read(original.join("config.json")).unwrap());
        Self { folder, config: config.unwrap() }
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Writes the original settings with one change.
    fn set(&self, pointer: &str, value: Value) {
        let mut config = self.config.clone();
        *config.pointer_mut(pointer).unwrap() = value;
        fs::write(self.path().join("config.json"), config.to_string()).unwrap();
    }
}
