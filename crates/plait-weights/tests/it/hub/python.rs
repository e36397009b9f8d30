//! The real server, and a cache shared with Python's `huggingface_hub`.

use std::path::{Path, PathBuf};
use std::process::Command;

use plait_weights::Checkpoint;
use plait_weights::hub::Hub;

use crate::outside;

/// Has Python download `model`, or with `offline` find it and verify the cache.
fn python_snapshot(model: &str, cache: &Path, offline: bool) -> PathBuf {
    let script = "import sys, huggingface_hub as hub
files = ['model.safetensors', '*config.json', 'tokenizer.json', 'special_tokens_map.json']
print(hub.snapshot_download(sys.argv[1], allow_patterns=files), end='')
scan = hub.scan_cache_dir()
assert not scan.warnings and [repo.repo_id for repo in scan.repos] == [sys.argv[1]]";
    let output = Command::new(outside("PLAIT_PYTHON"))
        .args(["-c", script, model])
        .env("HF_HUB_CACHE", cache)
        .env("HF_HUB_OFFLINE", u8::from(offline).to_string())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().into()
}

#[test]
#[ignore = "needs the network, and Python with huggingface_hub"]
fn each_side_uses_what_the_other_downloaded() {
    let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let (ours, theirs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let hub = Hub { cache: ours.path().into(), ..Hub::from_env().unwrap() };
    let path = hub.resolve(model, &mut |_| ()).unwrap();
    assert_eq!(Checkpoint::open(&path).unwrap().config()["model_type"], "llama");
    assert_eq!(python_snapshot(model, ours.path(), true), path);

    let path = python_snapshot(model, theirs.path(), false);
    let hub = Hub { cache: theirs.path().into(), offline: true, ..hub };
    assert_eq!(hub.resolve(model, &mut |_| ()).unwrap(), path);
    assert_eq!(hub.list().unwrap()[0].name, model);
}
