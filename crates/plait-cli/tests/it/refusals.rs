//! Bad models, prompts and flags get an error that names the file or the numbers.

use std::fs;

use serde_json::json;

use crate::{Desk, fixtures};

#[test]
fn files_that_are_not_whole_models() {
    let desk = Desk::new();
    let gguf = fs::read(fixtures().join("llama.gguf")).unwrap();
    let safetensors = fs::read(fixtures().join("llama/model.safetensors")).unwrap();
    let with = |bytes: &[u8], at: usize| [&bytes[..at], &[0x7f; 8], &bytes[at + 8..]].concat();
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n";
    desk.copy_model("llama", "folder", json!({}));
    for (name, content, words) in [
        ("cut.gguf", &gguf[..gguf.len() - 100], "cut"),
        ("header.gguf", &gguf[..100], "header.gguf"),
        ("tensors.gguf", &with(&gguf, 8), "9187201950435737471"),
        ("keys.gguf", &with(&gguf, 16), "9187201950435737471"),
        ("empty.gguf", b"", "empty"),
        ("page.gguf", b"<!DOCTYPE html><html>Not found</html>", "page.gguf"),
        ("pointer.gguf", pointer.as_bytes(), "LFS"),
        ("folder/model.safetensors", &safetensors[..safetensors.len() / 2], "folder"),
        ("folder/model.safetensors", &with(&safetensors, 0), "folder"),
        ("folder/model.safetensors", pointer.as_bytes(), "LFS"),
    ] {
        desk.write(name, content);
        let model = name.trim_end_matches("/model.safetensors");
        desk.plait(&format!("run {model} hello")).refuses(&[name, words]);
    }
    desk.plait("run absent.gguf hello").refuses(&["absent.gguf"]);
}

#[test]
fn settings_that_are_unknown_or_untrue() {
    let desk = Desk::new();
    for (changes, words) in [
        (json!({ "model_type": "mamba9" }), "mamba9"),
        (json!({ "hidden_size": 48 }), "48"),
        (json!({ "num_hidden_layers": 4_000_000_000_u64 }), "4000000000"),
        (json!({ "num_key_value_heads": 0 }), "0"),
    ] {
        desk.copy_model("qwen3", "changed", changes);
        desk.plait("run changed hello").refuses(&["changed", words]);
    }
    desk.copy_model("qwen3", "endless", json!({ "max_position_embeddings": 1 << 24 }));
    desk.plait("run endless hello --max-tokens 1").succeeds();
}

#[test]
fn a_model_too_large_for_memory() {
    let desk = Desk::new();
    let sizes = json!({ "hidden_size": 1 << 20, "intermediate_size": 1 << 20 });
    desk.copy_model("qwen3", "huge", sizes);
    desk.plait("bench huge/config.json --random f16").refuses(&["huge", "12.0 TiB", "available"]);
}

#[test]
fn prompts_that_are_too_long_empty_or_not_text() {
    let desk = Desk::new();
    desk.plait("run @llama 123456789 --raw --context 8").refuses(&["9 tokens", "context of 8"]);
    desk.piped("run @llama --context 8", &vec![b'y'; 1 << 20]).refuses(&["context of 8"]);
    desk.piped("run @llama", b"\n").refuses(&["empty"]);
    desk.piped("run @llama", b"caf\xe9 au lait").refuses(&["piped input", "UTF-8", "index 3"]);
    desk.piped("run @llama", b"\xff\xfeh\0i\0").refuses(&["UTF-8"]);
}

#[test]
fn logits_that_are_not_finite() {
    let desk = Desk::new();
    desk.write_damaged("damaged");
    desk.plait("run damaged hello").refuses(&["damaged", "not finite"]);
}

#[test]
fn flags_out_of_range() {
    let desk = Desk::new();
    for (flags, words) in [
        ("--device tpu", "no device `tpu`"),
        ("--gpu-memory 6", "a unit"),
        ("--threads 0", "threads"),
        ("--threads 1000000", "1000000"),
        ("--context 0", "context"),
        ("--context 99999999999", "99999999999"),
        ("--temperature -1", "temperature"),
        ("--top-p 1.5", "top-p"),
        ("--repetition-penalty 0", "repetition"),
        ("--raw --system brief", "--system"),
    ] {
        desk.plait(&format!("run @llama hello {flags}")).refuses(&[words]);
    }
    let unknown = desk.command("info @llama").env("PLAIT_INSTRUCTIONS", "mmx").output().unwrap();
    crate::Outcome::from(unknown).refuses(&["PLAIT_INSTRUCTIONS", "mmx"]);
}
