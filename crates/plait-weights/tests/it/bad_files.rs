//! Cut-off, foreign and lying files each get an error that says what is wrong.

use std::fs;

use plait_weights::Checkpoint;

use crate::{assert_refused, fixture_bytes, folder_of, one_tensor, safetensors};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
const HUGE: [u8; 8] = (1u64 << 60).to_le_bytes();

#[track_caller]
fn assert_file_refused(name: &str, bytes: &[u8], words: &[&str]) {
    let folder = folder_of(&[(name, bytes)]);
    assert_refused(Checkpoint::open(&folder.path().join(name)), &[&[name], words].concat());
}

/// A fixture with `new` written `skip` bytes after the start of `landmark`.
fn patched(name: &str, landmark: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = fixture_bytes(name);
    let at = bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes());
    bytes[at.unwrap() + skip..][..new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for name in ["small.gguf", "state.safetensors", "state-2.pth"] {
        let bytes = fixture_bytes(name);
        for len in (0..bytes.len()).rev().step_by(bytes.len() / 500 + 1) {
            assert_file_refused(name, &bytes[..len], if len > 8 { &["cut"] } else { &[] });
        }
    }
}

#[test]
fn foreign_files_and_lfs_pointers_are_named() {
    for name in ["m.gguf", "m.safetensors", "m.pth", "config.json"] {
        assert_file_refused(name, LFS_POINTER, &["Git LFS pointer"]);
    }
    assert_file_refused("m.gguf", b"<!DOCTYPE html><html>", &["not a GGUF", "<!DOCTYPE"]);
    assert_file_refused("m.gguf", b"", &["empty"]);
    assert_file_refused("m.safetensors", b"<!DOCTYPE html><html>", &["safetensors header"]);
    assert_file_refused("config.json", b"[1]", &["bad JSON"]);
    assert_file_refused("config.json", b"\xff\xfe{\0}\0", &["not UTF-8"]);
    assert_file_refused("config.json", &br#"{"a":"#.repeat(100_000), &["recursion limit"]);

    let folder =
        folder_of(&[("m.gguf", &fixture_bytes("small.gguf")), ("tokenizer.json", LFS_POINTER)]);
    let file = Checkpoint::open(folder.path()).unwrap();
    assert_refused(file.sibling_json("tokenizer.json"), &["tokenizer.json", "Git LFS pointer"]);
}

#[test]
fn a_gguf_that_lies_is_refused() {
    let lies: [(&str, usize, &[u8], &[&str]); 17] = [
        ("GGUF", 4, &[9], &["version 9"]),
        ("GGUF", 4, &[0, 0, 0, 3], &["big-endian"]),
        ("GGUF", 8, &HUGE, &["1152921504606846976 tensors"]),
        ("GGUF", 16, &HUGE, &["1152921504606846976 metadata"]),
        ("GGUF", 24, &HUGE, &["1152921504606846976 bytes"]),
        ("block_count", 11, &[77], &["block_count", "type 77"]),
        ("ggml.tokens", 15, &[9], &["arrays of arrays"]),
        ("ggml.tokens", 19, &HUGE, &["ggml.tokens", "1152921504606846976"]),
        ("ggml.scores", 0, b"ggml.tokens", &["appears twice"]),
        ("cube", 4, &[200], &["cube", "200 dimensions"]),
        ("cube", 8, &HUGE, &["cube", "1152921504606846976"]),
        ("cube", 8, &[0], &["cube", "[2, 3, 0]"]),
        ("cube", 36, &HUGE, &["cube", "cut off"]),
        ("cube", 36, &[1], &["cube", "multiple of 32"]),
        ("cube", 36, &[32], &["overlaps"]),
        ("cube", 0, b"last", &["last", "appears twice"]),
        ("blocks", 10, &[31], &["31 columns", "Q4_0"]),
    ];
    for (landmark, skip, new, words) in lies {
        assert_file_refused("m.gguf", &patched("small.gguf", landmark, skip, new), words);
    }
    for alignment in [0u32, 24] {
        let fields: [&[u8]; 7] = [
            b"GGUF\x03\0\0\0",
            &0u64.to_le_bytes(),
            &1u64.to_le_bytes(),
            &17u64.to_le_bytes(),
            b"general.alignment",
            &4u32.to_le_bytes(),
            &alignment.to_le_bytes(),
        ];
        assert_file_refused("m.gguf", &fields.concat(), &["not a power of two"]);
    }
}

#[test]
fn gguf_shards_must_all_be_there_and_in_their_places() {
    let [first, second, third] = [1, 2, 3].map(|n| format!("split-0000{n}-of-00003.gguf"));
    assert_file_refused("renamed.gguf", &fixture_bytes(&first), &["one of 3 shards"]);
    let folder = folder_of(&[(&first, &fixture_bytes(&first)), (&third, &fixture_bytes(&third))]);
    assert_refused(Checkpoint::open(folder.path()), &[&second, "shard 2 of 3 is missing"]);
    fs::write(folder.path().join(&second), fixture_bytes(&third)).unwrap();
    assert_refused(Checkpoint::open(folder.path()), &[&second, "does not say"]);
    fs::write(folder.path().join(&second), fixture_bytes(&second)).unwrap();
    fs::write(folder.path().join(&first), patched(&first, "tensors.count", 17, &[6])).unwrap();
    assert_refused(Checkpoint::open(folder.path()), &["5 tensors, not 6"]);
}

#[test]
fn a_safetensors_file_that_lies_is_refused() {
    let entry = |name, shape, offsets| {
        format!(r#""{name}":{{"dtype":"U8","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    for (entries, word) in [
        (entry("a", "[9]", "[0,8]"), "invalid shape"),
        (entry("a", "[4]", "[4,8]"), "offset"),
        (entry("a", "[8]", "[0,8]") + "," + &entry("b", "[4]", "[4,8]"), "offset"),
        (entry("a", "[4294967296,4294967296]", "[0,8]"), "overflow"),
        (entry("a", "[1000000000000]", "[0,1000000000000]"), "cut off"),
        (entry("a", "[4]", "[0,4]"), "too long"),
    ] {
        assert_file_refused(
            "m.safetensors",
            &safetensors(&format!("{{{entries}}}"), &[0; 8]),
            &[word],
        );
    }
    assert_file_refused("m.safetensors", &[&HUGE[..], b"{}"].concat(), &["1152921504606846976"]);
}

#[test]
fn an_index_must_name_distinct_shards_inside_its_folder() {
    let shard = one_tensor("a", 1.0);
    for (second, words) in [
        ("../1.safetensors", "outside the folder"),
        ("/1.safetensors", "outside the folder"),
        ("..\\\\1.safetensors", "outside the folder"),
        ("3.safetensors", "3.safetensors"),
        ("2.safetensors", "tensor a appears twice"),
    ] {
        let index = format!(r#"{{"weight_map":{{"a":"1.safetensors","b":"{second}"}}}}"#);
        let index = ("model.safetensors.index.json", index.as_bytes());
        let folder = folder_of(&[index, ("1.safetensors", &shard), ("2.safetensors", &shard)]);
        assert_refused(Checkpoint::open(folder.path()), &[words]);
    }
}

#[test]
fn a_pth_that_lies_or_holds_code_is_refused() {
    // The first tensor has shape (2, 3) and strides (3, 1).
    let layout = "K\x00K\x02K\x03";
    let lies: [(&str, usize, &[u8], &[&str]); 5] = [
        ("collections\nOrderedDict", 0, b"subprocess\ncheck_output", &["subprocess.check_output"]),
        ("_rebuild_tensor_v2", 0, b"_rebuild_sparse_v2", &["weight", "not a plain, dense tensor"]),
        (layout, 3, &[200], &["weight", "2400 bytes", "storage of 24"]),
        (layout, 1, &[1], &["weight", "from byte 4"]),
        ("little", 0, b"big", &["big-endian"]),
    ];
    for (landmark, skip, new, words) in lies {
        assert_file_refused("m.pth", &patched("state-2.pth", landmark, skip, new), words);
    }
    let repeated = patched("state-2.pth", layout, 3, b"\xffK\xff\x86q\x08K\x00K\x00");
    assert_file_refused("m.pth", &repeated, &["weight", "expand to 260100 bytes"]);
}

#[test]
fn a_folder_must_hold_one_model() {
    let config_only = folder_of(&[("config.json", b"{}")]);
    assert_refused(Checkpoint::open(config_only.path()), &["holds no GGUF"]);
    assert_refused(Checkpoint::open(&config_only.path().join("typo.gguf")), &["typo.gguf"]);
    let two = folder_of(&[("a.gguf", b""), ("b.gguf", b""), ("mmproj-a.gguf", b"")]);
    assert_refused(Checkpoint::open(two.path()), &["these files: a.gguf, b.gguf"]);
}
