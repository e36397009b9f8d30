//! The library, on the small models under `fixtures/`.

mod batching;
mod constraints;
mod desk;
mod fitting;
mod histories;
mod replies;
mod reuse;
mod sameness;
mod trees;

use std::path::{Path, PathBuf};

use plait_engine::{Device, Engine, Model, Options, Setup, Speculation};
use rand::{RngExt, SeedableRng, rngs::StdRng};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

fn model(name: &str) -> Model {
    Model::open(fixtures().join(name)).unwrap()
}

fn every_model() -> Vec<Model> {
    let paths = fixtures().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let models: Vec<_> =
        paths.filter(|path| path.is_dir()).map(|path| Model::open(path).unwrap()).collect();
    assert!(!models.is_empty());
    models
}

/// These tests count on the same bits from steps of any size, which only the CPU promises.
fn on_cpu() -> Options {
    Options { device: Device::Cpu, ..Options::default() }
}

fn engine(model: &Model, options: &Options) -> Engine {
    let mut engine = Engine::new(Setup::new(model, options).unwrap()).unwrap();
    engine.speculate(Speculation::Untimed, None).unwrap();
    engine
}

/// Ordinary tokens in no simple order.
fn tokens(count: usize, salt: u32) -> Vec<u32> {
    (0..count as u32).map(|index| 3 + (index * index + 31 * index + 97 * salt) % 251).collect()
}

/// Ordinary tokens that do not repeat themselves.
fn noise(count: usize, seed: u64) -> Vec<u32> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(10..250)).collect()
}

fn bits(logits: &[f32]) -> Vec<u32> {
    logits.iter().map(|logit| logit.to_bits()).collect()
}

/// The bits of every position's logits, from an empty sequence.
fn read_all(engine: &mut Engine, tokens: &[u32], chunk: usize) -> Vec<u32> {
    let mut sequence = engine.sequence();
    let step = |chunk: &[u32]| bits(engine.read(&mut sequence, chunk, chunk.len()).unwrap());
    tokens.chunks(chunk).flat_map(step).collect()
}
