//! The `plait` binary, used as people and scripts use it.

mod bench;
mod capture;
#[cfg(unix)]
mod chat;
mod devices;
mod eval;
mod info;
mod refusals;
mod run;
mod scripted;
#[cfg(unix)]
mod serve;
mod storage;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tempfile::TempDir;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

/// A scratch folder in which `plait` runs offline and on the CPU, with an empty model cache.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn write_tensors(&self, name: &str, tensors: &[(&str, Dtype, &[usize], &[u8])]) {
        let views = tensors.iter().map(|&(name, dtype, shape, bytes)| {
            (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
        });
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    /// Copies a fixture's folder here, with some settings changed.
    fn copy_model(&self, fixture: &str, name: &str, changes: Value) {
        for file in fixtures().join(fixture).read_dir().unwrap().map(Result::unwrap) {
            let content = fs::read(file.path()).unwrap();
            self.write(&format!("{name}/{}", file.file_name().display()), content);
        }
        let file = format!("{name}/config.json");
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.path(&file)).unwrap()).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(&file, config.to_string());
    }

    /// `plait` with arguments that are separated by spaces. `@name` is the path of a fixture.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plait"));
        command.args(line.split(' ').map(|word| match word.strip_prefix('@') {
            Some(name) => fixtures().join(name),
            None => word.into(),
        }));
        command.current_dir(&self.0).env("HF_HUB_CACHE", self.path("hub"));
        command.env("HF_HUB_OFFLINE", "1").env("PLAIT_DEVICE", "cpu");
        command
    }

    fn piped(&self, line: &str, input: &[u8]) -> Outcome {
        let mut command = self.command(line);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A refusal may come before all the input is read.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap().into()
        })
    }

    fn plait(&self, line: &str) -> Outcome {
        self.piped(line, b"")
    }
}

#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Outcome {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: status.code(), stdout, stderr }
    }
}

impl Outcome {
    #[track_caller]
    fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    #[track_caller]
    fn notes(self, words: &[&str]) -> Self {
        assert!(words.iter().all(|word| self.stderr.contains(word)), "no {words:?} in {self:?}");
        self
    }

    /// It fails without a panic or any output, and its message has these words.
    #[track_caller]
    fn refuses(self, words: &[&str]) {
        assert!(matches!(self.code, Some(1 | 2)) && self.stdout.is_empty(), "{self:?}");
        self.notes(words);
    }
}

/// The `tokens` and `logits` of a safetensors file.
fn read_capture(path: &Path) -> (Vec<i32>, Vec<f32>) {
    let bytes = fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [tokens, logits] = ["tokens", "logits"].map(|name| file.tensor(name).unwrap());
    assert_eq!((tokens.dtype(), logits.dtype()), (Dtype::I32, Dtype::F32));
    assert_eq!(tokens.shape(), &logits.shape()[..1]);
    (
        tokens.data().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect(),
        logits.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    )
}
