//! Downloads, against a mock server.

mod mock;
mod python;

use std::path::PathBuf;
use std::{fs, thread};

use mock::Mock;
use plait_weights::hub::Hub;
use plait_weights::{Checkpoint, Result};
use serde_json::json;

use crate::{assert_refused, fixture, fixture_bytes, fuzz, one_tensor};

fn resolve(hub: &Hub, model: &str) -> Result<PathBuf> {
    hub.resolve(model, &mut |progress| assert!(progress.done <= progress.total))
}

/// A repository in which each file holds its own name.
fn named(names: &str) -> Mock {
    Mock::new(names.split(' ').map(|name| (name, name.into())))
}

fn picked(hub: &Hub, model: &str) -> String {
    fs::read_to_string(resolve(hub, model).unwrap()).unwrap()
}

fn listed(hub: &Hub) -> Vec<String> {
    hub.list().unwrap().into_iter().map(|model| model.name).collect()
}

fn one_large_file() -> (Mock, Vec<u8>) {
    let bytes: Vec<u8> = (0..25_000u32).flat_map(u32::to_le_bytes).collect();
    (Mock::new([("m.gguf", bytes.clone())]), bytes)
}

fn starts(mock: &Mock) -> Vec<usize> {
    mock.take_downloads().into_iter().map(|(_, from)| from).collect()
}

#[test]
fn a_sharded_model_brings_only_what_it_needs_and_then_needs_no_network() {
    let index = json!({"weight_map": {"a": "1 #.safetensors", "b": "2.safetensors"}});
    let mock = Mock::new([
        ("model.safetensors.index.json", index.to_string().into()),
        ("1 #.safetensors", one_tensor("a", 1.0)),
        ("2.safetensors", one_tensor("b", 2.0)),
        ("config.json", b"{\"model_type\": \"llama\"}".to_vec()),
        ("additional_chat_templates/tool_use.jinja", Vec::new()),
        ("consolidated.safetensors", vec![1]),
        ("original/model.pth", vec![2]),
        ("m-Q4_K_M.gguf", vec![3]),
    ]);
    let path = resolve(&mock.hub, "org/name").unwrap();
    let model = Checkpoint::open(&path).unwrap();
    assert_eq!((model.tensors().count(), &model.config()["model_type"]), (2, &json!("llama")));
    assert!(path.join("additional_chat_templates/tool_use.jinja").exists());
    assert_eq!(mock.take_downloads().len(), 4);

    assert_eq!(resolve(&mock.hub, "org/name").unwrap(), path);
    assert!(mock.state().requests.is_empty());
    let [listed] = &mock.hub.list().unwrap()[..] else { panic!("one model was downloaded") };
    assert_eq!(
        (&*listed.name, &listed.path, listed.bytes),
        ("org/name", &path, model.file_bytes())
    );
}

#[test]
fn names_pick_the_right_file() {
    let mock = named(
        "m-BF16.gguf m-F16.gguf m-IQ4_XS.gguf m-Q4_K_M.gguf m-Q4_K_S.gguf m-UD-Q4_K_M.gguf \
         m-UD-Q2_K_XL.gguf m_q8_0-it.gguf mmproj-F16.gguf mmproj-Q5_0.gguf",
    );
    for (tag, file) in [
        ("", "m-Q4_K_M.gguf"),
        (":f16", "m-F16.gguf"),
        (":Q8_0", "m_q8_0-it.gguf"),
        (":Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ] {
        assert_eq!(picked(&mock.hub, &format!("org/name{tag}")), file);
    }
    for model in mock.hub.list().unwrap() {
        assert_eq!(resolve(&mock.hub, &model.name).unwrap(), model.path);
    }
    assert_eq!((mock.take_downloads().len(), listed(&mock.hub).len()), (6, 6));
    assert_refused(resolve(&mock.hub, "org/name:Q5_0"), &["no Q5_0", "IQ4_XS, Q4_K_M, Q4_K_S"]);
    assert_refused(resolve(&mock.hub, "org/name:Q4_K"), &["no Q4_K;"]);

    assert_eq!(
        picked(&named("m-Q2_K.gguf m-Q5_K_M.gguf m-Q8_0.gguf").hub, "org/name"),
        "m-Q5_K_M.gguf"
    );
    assert_eq!(picked(&named("m.gguf README.md").hub, "org/name"), "m.gguf");
    assert_eq!(picked(&named("m.pth README.md").hub, "org/name"), "m.pth");
    let sizes = named("rwkv-0.4b-ctx4096.pth rwkv-1.5b-ctx4096.pth");
    assert_refused(resolve(&sizes.hub, "org/name"), &["several", "rwkv-1.5b-ctx4096.pth"]);
    assert_eq!(picked(&sizes.hub, "org/name:1.5B"), "rwkv-1.5b-ctx4096.pth");
    assert_refused(resolve(&named("README.md").hub, "org/name"), &["no GGUF, safetensors or .pth"]);
    assert_refused(resolve(&named("model.safetensors").hub, "org/name:Q8_0"), &["leave out :Q8_0"]);
}

#[test]
fn a_split_gguf_comes_whole_or_not_at_all() {
    let names = [1, 2, 3].map(|n| format!("split-0000{n}-of-00003.gguf"));
    let mock = Mock::new(names.iter().map(|name| (format!("Q4_0/{name}"), fixture_bytes(name))));
    let (name, last) = mock.state().files.pop_last().unwrap();
    assert_refused(resolve(&mock.hub, "org/name"), &["lacks", &name]);
    assert!(mock.take_downloads().is_empty());
    mock.state().files.insert(name, last);
    let path = resolve(&mock.hub, "org/name").unwrap();
    assert_eq!(Checkpoint::open(&path).unwrap().tensors().count(), 5);
    assert_eq!(listed(&mock.hub), ["org/name:Q4_0"]);
}

#[test]
fn a_dropped_connection_resumes() {
    let (mock, bytes) = one_large_file();
    mock.state().cut_after = Some(40_000);
    let mut done = Vec::new();
    let path = mock.hub.resolve("org/name", &mut |progress| done.push(progress.done)).unwrap();
    assert!(fs::read(path).unwrap() == bytes);
    assert!(done.is_sorted() && done.last() == Some(&100_000));
    assert_eq!(starts(&mock), [0, 40_000, 80_000]);
}

#[test]
fn a_later_run_resumes_unless_the_server_or_the_leftover_forbids_it() {
    for (ignores_ranges, corrupts, expected) in
        [(false, false, &[40_000][..]), (true, false, &[40_000]), (false, true, &[40_000, 0])]
    {
        let (mock, bytes) = one_large_file();
        mock.state().cut_after = Some(40_000);
        mock.state().corrupts = corrupts;
        let stopped = mock.hub.resolve("org/name", &mut |progress| {
            mock.state().status = (progress.done > 0).then_some("404 Not Found");
        });
        assert_refused(stopped, &["m.gguf", "404"]);
        assert!(listed(&mock.hub).is_empty());
        let mut state = mock.state();
        (state.status, state.cut_after, state.corrupts) = (None, None, false);
        (state.ignores_ranges, state.requests) = (ignores_ranges, Vec::new());
        drop(state);
        assert!(fs::read(resolve(&mock.hub, "org/name").unwrap()).unwrap() == bytes);
        assert_eq!(starts(&mock), expected);
    }
}

#[test]
fn wrong_bytes_are_never_kept() {
    for (names, first) in [("m.gguf", "m.gguf"), ("config.json model.safetensors", "config.json")] {
        let mock = named(names);
        mock.state().corrupts = true;
        assert_refused(resolve(&mock.hub, "org/name"), &[first, "does not match its hash"]);
        assert_eq!(
            fs::read_dir(mock.hub.cache.join("models--org--name/blobs")).unwrap().count(),
            0
        );
    }
}

#[test]
fn simultaneous_callers_share_one_download() {
    let (mock, bytes) = one_large_file();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert!(fs::read(resolve(&mock.hub, "org/name").unwrap()).unwrap() == bytes)
            });
        }
    });
    assert_eq!(starts(&mock), [0]);
}

#[test]
fn downloads_outlast_a_new_commit_and_a_missing_listing() {
    let mock = named("m-Q4_K_M.gguf m-Q6_K.gguf m-Q8_0.gguf");
    let offline = Hub { offline: true, ..mock.hub.clone() };
    assert_refused(resolve(&offline, "org/name"), &["HF_HUB_OFFLINE"]);
    assert!(mock.state().requests.is_empty() && listed(&offline).is_empty());
    resolve(&mock.hub, "org/name:Q8_0").unwrap();
    mock.state().commit = "b".repeat(40);
    resolve(&mock.hub, "org/name:Q6_K").unwrap();
    assert_eq!(picked(&offline, "org/name:Q8_0"), "m-Q8_0.gguf");
    assert_refused(resolve(&offline, "org/name"), &["org/name:Q6_K is downloaded"]);

    fs::remove_dir_all(mock.hub.cache.join("models--org--name/trees")).unwrap();
    mock.state().status = Some("503 Service Unavailable");
    assert_eq!(picked(&mock.hub, "org/name:Q6_K"), "m-Q6_K.gguf");
    assert_refused(resolve(&mock.hub, "org/name:Q4_K_M"), &["503"]);
}

#[test]
fn the_token_goes_only_to_the_endpoint() {
    let mock = named("1 2 3 4 5 m.gguf");
    resolve(&Hub { token: Some("secret".into()), ..mock.hub.clone() }, "org/name").unwrap();
    let state = mock.state();
    let tokens: Vec<_> = state.requests.iter().map(|request| request.token.as_deref()).collect();
    assert_eq!(tokens, [Some("secret"), Some("secret"), Some("secret"), Some("secret"), None]);
}

#[test]
fn paths_and_typos_stay_off_the_network() {
    let (mock, path) = (named("m.gguf"), fixture("small.gguf"));
    assert_eq!(resolve(&mock.hub, path.to_str().unwrap()).unwrap(), path);
    for typo in ["models/typo.gguf", "./typo", "../typo", "/no/such", "a/b/c", "typo", "", "a/b:"] {
        assert_refused(resolve(&mock.hub, typo), &[typo, "no such file"]);
    }
    assert!(mock.state().requests.is_empty());
    assert_refused(resolve(&mock.hub, "org/typo"), &["no such file", "401", "HF_TOKEN"]);
    assert!(!mock.hub.cache.exists());
}

#[test]
fn names_from_the_server_cannot_leave_the_cache() {
    let mock = named("../../../../escape.gguf ..\\escape.gguf");
    assert_refused(resolve(&mock.hub, "org/name"), &["no GGUF"]);
    let entry = json!({"type": "file", "path": "m.gguf", "size": 0, "oid": "../../../escape"});
    mock.state().listing = Some(json!([entry]).to_string().into());
    assert_refused(resolve(&mock.hub, "org/name"), &["no GGUF"]);
    mock.state().commit = "../../../escape".into();
    assert_refused(resolve(&mock.hub, "org/name"), &["as a commit"]);
    assert_eq!(fs::read_dir(mock.home.path()).unwrap().count(), 0);

    let index = json!({"weight_map": {"a": "../../../../escape"}}).to_string();
    let mock = Mock::new([("model.safetensors.index.json", index.into())]);
    assert_refused(resolve(&mock.hub, "org/name"), &["outside the folder"]);
}

#[test]
fn mutated_names_pick_a_listed_file_or_fail() {
    let names = "Q4_0/m-Q4_0-00001-of-00001.gguf m-UD-Q8_0.gguf é.pth";
    let mock = named(names);
    for seed in 0..fuzz::runs() / 50 {
        let text = |original: &str| {
            String::from_utf8_lossy(&fuzz::mutant(original.as_bytes(), usize::MAX, seed))
                .into_owned()
        };
        let names = text(names);
        mock.state().files = names.split(' ').map(|name| (name.into(), name.into())).collect();
        for model in ["org/name".to_owned(), format!("org/name:{}", text("UD-Q8_0"))] {
            if let Ok(path) = resolve(&mock.hub, &model) {
                assert!(
                    path.canonicalize()
                        .unwrap()
                        .starts_with(mock.hub.cache.canonicalize().unwrap())
                );
                assert!(names.contains(&fs::read_to_string(path).unwrap()));
            }
        }
        assert!(mock.hub.list().is_ok());
        let _ = fs::remove_dir_all(&mock.hub.cache);
    }
}
