use std::fs;

use crate::{Desk, fixtures};

#[test]
fn info_gives_layers_formats_and_memory() {
    let desk = Desk::new();
    let shown = desk.plait("info @qwen3 --context 1024 --quantize q8").succeeds().stdout;
    // Two layers keep a key and a value of 64 halves for each token.
    for words in ["Qwen 3", "2 × attention", "Q8_0", "context of 1024", "512.0 KiB", "fits"] {
        assert!(shown.contains(words), "no {words} in {shown}");
    }
}

#[test]
fn a_downloaded_model_is_listed_and_runs_by_its_name() {
    let desk = Desk::new();
    assert_eq!(desk.plait("list --threads 1").succeeds().notes(&["no models"]).stdout, "");
    let (repository, commit) = ("hub/models--some--tiny", "a".repeat(40));
    desk.write(&format!("{repository}/refs/main"), &commit);
    let model = fs::read(fixtures().join("llama.gguf")).unwrap();
    desk.write(&format!("{repository}/snapshots/{commit}/tiny-BF16.gguf"), model);
    let listed = desk.plait("list").succeeds().stdout;
    let name = listed.split(' ').next().unwrap();
    assert!(name.starts_with("some/tiny"), "{listed}");
    desk.plait(&format!("run {name} hello --max-tokens 2")).succeeds();
}
