//! Seeded mutation of good files: no panic, and no allocation out of proportion to the file.
//! `PLAIT_FUZZ_RUNS` sets the number of mutants of each file.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::{env, panic};

use plait_weights::{Checkpoint, Matrix};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::{fixture_bytes, folder_of, one_tensor};

pub fn runs() -> u64 {
    env::var("PLAIT_FUZZ_RUNS").map_or(1500, |runs| runs.parse().unwrap())
}

/// Makes a few changes, mostly within the first `header` bytes and mostly keeping the length.
pub fn mutant(original: &[u8], header: usize, seed: u64) -> Vec<u8> {
    const EDGES: [u64; 9] = [0, 1, 9, 32, 255, 1 << 31, 1 << 61, 1 << 63, u64::MAX];
    let (mut bytes, mut rng) = (original.to_vec(), StdRng::seed_from_u64(seed));
    for _ in 0..rng.random_range(1..4) {
        let reach = if rng.random_bool(0.7) { header.min(bytes.len()) } else { bytes.len() };
        let (at, from) = (rng.random_range(0..reach), rng.random_range(0..reach));
        let len = rng.random_range(1..9).min(bytes.len() - at.max(from));
        match rng.random_range(0..12) {
            0..3 => bytes[at] = rng.random(),
            3..5 => bytes[at] ^= 1 << rng.random_range(0..8),
            5..7 => bytes[at] = bytes[from],
            7 => bytes.copy_within(from..from + len, at),
            8..10 => {
                let edge = EDGES.choose(&mut rng).unwrap().to_le_bytes();
                bytes[at..at + len].copy_from_slice(&edge[..len]);
            }
            10 => bytes.insert(at, bytes[from]),
            _ => bytes.truncate(at + 1),
        }
    }
    bytes
}

/// Does everything that a loader might, and says whether the file opened.
fn use_fully(path: &Path) -> bool {
    let Ok(file) = Checkpoint::open(path) else { return false };
    for key in ["tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"] {
        let _ = (file.strings(key), file.floats(key), file.integers(key));
    }
    for tensor in file.tensors() {
        if let Ok(values) = tensor.to_f32() {
            assert_eq!(values.len(), tensor.shape().iter().product::<usize>());
        }
        let _ = tensor.to_integers();
        for scales in file.tensors().filter(|_| tensor.name().starts_with("fp")) {
            for matrix in [Matrix::from_fp4(tensor, scales), Matrix::from_fp8(tensor, scales)] {
                let _ = matrix.map(|all| all.slice_rows(all.rows() - 1..all.rows()).to_f32());
            }
        }
    }
    true
}

fn fuzz(name: &str, original: &[u8], header: usize, others: &[(&str, &[u8])]) {
    let folder = folder_of(others);
    let path = folder.path().join(name);
    fs::write(&path, original).unwrap();
    assert!(use_fully(&path));
    let mut opened = 0;
    for seed in 0..runs() {
        // Writing in place is far quicker than emptying the file first.
        let (bytes, mut file) =
            (mutant(original, header, seed), File::options().write(true).open(&path).unwrap());
        file.write_all(&bytes).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
        let memory =
            allocation_counter::measure(|| match panic::catch_unwind(|| use_fully(&path)) {
                Ok(did_open) => opened += u64::from(did_open),
                Err(_) => panic!("mutant {seed} of {name}"),
            });
        assert!(memory.bytes_max < 1 << 20, "mutant {seed} of {name} took {memory:?}");
    }
    assert!(0 < opened && opened < runs(), "{opened} mutants of {name} opened");
}

#[test]
fn gguf() {
    fuzz("m.gguf", &fixture_bytes("small.gguf"), 1100, &[]);
    let names = [1, 2, 3].map(|n| format!("split-0000{n}-of-00003.gguf"));
    let [first, second, third] = names.each_ref().map(|name| fixture_bytes(name));
    fuzz(&names[1], &second, 200, &[(&names[0], &first), (&names[2], &third)]);
}

#[test]
fn safetensors() {
    fuzz("m.safetensors", &fixture_bytes("state.safetensors"), 800, &[]);
    fuzz("m.safetensors", &fixture_bytes("scaled.safetensors"), 700, &[]);
    let index = br#"{"weight_map":{"first":"a","second":"b"}}"#;
    let shards = [one_tensor("first", 1.0), one_tensor("second", 2.0)];
    fuzz("model.safetensors.index.json", index, 50, &[("a", &shards[0]), ("b", &shards[1])]);
}

#[test]
fn pth() {
    fuzz("m.pth", &fixture_bytes("state-2.pth"), 1400, &[]);
    fuzz("m.pth", &fixture_bytes("state-4.pth"), 1200, &[]);
}
