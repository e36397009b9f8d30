//! Tests of the public interface. `tools/make_text_cases.py` writes the fixtures.

mod boundaries;
mod chat;
mod dialects;
mod loading;
mod recorded;
mod stream;
mod tokenizer;

use std::fs;
use std::path::{Path, PathBuf};

use plait_text::{ChatTemplate, Tokenizer};
use plait_weights::Checkpoint;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn outside(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn tokenizer_of(path: &Path) -> Tokenizer {
    Tokenizer::load(&Checkpoint::open(path).unwrap()).unwrap()
}

fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8(
        tokens.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect(),
    )
    .unwrap()
}

/// A model without weights: a fixture's files, with `files` written over them.
struct Folder(TempDir);

impl Folder {
    fn new(base: &str, files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        for file in fs::read_dir(fixture(base)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Self(folder)
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint::open(&self.0.path().join("config.json")).unwrap()
    }

    fn load(&self) -> plait_text::Result<(Tokenizer, ChatTemplate)> {
        let tokenizer = Tokenizer::load(&self.checkpoint())?;
        let template = ChatTemplate::load(&self.checkpoint(), &tokenizer)?;
        Ok((tokenizer, template))
    }
}
