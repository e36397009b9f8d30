//! Session files and the disk cache.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    process::{Child, Stdio},
};

use serde_json::{Value, json};

use crate::{Desk, Outcome};

const SAMPLE: &str = include_str!("../samples/session-1.json");

/// A desk with a model that always says "ok".
fn desk() -> Desk {
    let desk = Desk::new();
    desk.write_scripted("model", "\nok<|im_end|>");
    desk
}

fn turn(desk: &Desk, text: &str, session: &str) -> Outcome {
    desk.plait(&format!("run model {text} --session {session} --no-disk-cache"))
}

fn document(desk: &Desk, name: &str) -> Value {
    serde_json::from_slice(&fs::read(desk.path(name)).unwrap()).unwrap()
}

fn contents(desk: &Desk, name: &str) -> Vec<String> {
    let messages = document(desk, name)["messages"].as_array().unwrap().clone();
    messages.iter().map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

/// The tokens that were cached, and those that were read.
fn usage(outcome: &Outcome) -> [usize; 2] {
    let line = outcome.stderr.lines().find(|line| line.starts_with("tokens: ")).unwrap();
    [" cached, ", " read"].map(|end| {
        let before = line.split_once(end).unwrap().0;
        before.rsplit(' ').next().unwrap().parse().unwrap()
    })
}

fn cache_files(desk: &Desk, kind: &str) -> Vec<PathBuf> {
    let inner = desk.path("cache").read_dir().unwrap().next().unwrap().unwrap().path();
    let files = inner.read_dir().unwrap().map(Result::unwrap);
    let files = files.filter(|file| file.file_name().to_str().unwrap().starts_with(kind));
    files.map(|file| file.path()).collect()
}

#[test]
fn a_restart_reuses_the_state_and_a_bad_or_foreign_one_means_a_cold_start() {
    let desk = Desk::new();
    let flags = "--session chat.json --cache-dir cache --max-tokens 8";
    let system = "long".repeat(100);
    let first = desk.plait(&format!("run @qwen3_5 one --system {system} {flags}")).succeeds();
    first.notes(&["disk cache: cache", "10.0 GiB", "7days"]);
    let session = fs::read(desk.path("chat.json")).unwrap();
    let resume = |model: &str, more: &str| {
        desk.write("chat.json", &session);
        desk.plait(&format!("run {model} two {flags}{more}")).succeeds()
    };
    let (cold, warm) = (resume("@qwen3_5", " --no-disk-cache"), resume("@qwen3_5", ""));
    assert!(usage(&cold)[0] == 0 && !cold.stderr.contains("disk cache"), "{cold:?}");
    assert!(usage(&warm)[0] > system.len() && warm.stdout == cold.stdout, "{warm:?}");
    assert_eq!(usage(&resume("@qwen3_5_moe", ""))[0], 0);

    for path in cache_files(&desk, "logs") {
        fs::write(&path, &fs::read(&path).unwrap()[1..]).unwrap();
    }
    let damaged = resume("@qwen3_5", "").notes(&["could not load"]);
    assert!(usage(&damaged)[0] == 0 && damaged.stdout == cold.stdout, "{damaged:?}");
    assert!(usage(&resume("@qwen3_5", ""))[0] > system.len());
}

#[test]
fn the_cache_is_listed_and_cleared_and_the_session_outlives_it() {
    let desk = desk();
    let cache = |line: &str| desk.plait(line).succeeds().stdout;
    assert_eq!(cache("cache --cache-dir cache"), "0 states (0 B) in cache\n");
    assert_eq!(cache("cache clear --cache-dir cache"), "0 states (0 B) removed from cache\n");
    assert!(!desk.path("cache").exists());

    let flags = "--session cache/chat.json --cache-dir cache";
    desk.write("cache/chat.json", "");
    desk.plait(&format!("run model one {flags}")).succeeds();
    let listing = cache("cache --cache-dir cache");
    assert!(listing.contains(" tokens ") && listing.contains("model\n"), "{listing}");
    assert!(!cache("cache --cache-dir cache clear").starts_with('0'));
    assert_eq!(cache("cache list --cache-dir cache"), "0 states (0 B) in cache\n");
    assert_eq!(usage(&desk.plait(&format!("run model two {flags}")).succeeds())[0], 0);
    assert_eq!(contents(&desk, "cache/chat.json"), ["one", "ok", "two", "ok"]);
}

#[test]
fn limits_are_named_kept_and_checked() {
    let desk = desk();
    let run = |flags: &str| desk.plait(&format!("run model one --cache-dir {flags}"));
    let tight = run("cache --cache-size 4KiB --cache-age 90min").succeeds();
    tight.notes(&["at most 4.0 KiB", "1h 30m", "no room"]);
    assert!(cache_files(&desk, "logs").is_empty());
    run("cache --cache-size 10").refuses(&["--cache-size", "a unit"]);
    run("cache --cache-age 7").refuses(&["--cache-age"]);
    run("model/config.json").refuses(&["cannot use model/config.json as a disk cache"]);
}

#[test]
fn a_version_1_session_opens_however_it_was_saved() {
    let desk = desk();
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let annotated = SAMPLE.replace("\"version\"", "\"title\": \"mine\", \"version\"");
    let annotated = annotated.replace("\"Naiv.\"", "\"Naiv.\", \"stars\": 5");
    let usages = [SAMPLE, &windows, &annotated].map(|content| {
        desk.write("chat.json", content);
        let usage = usage(&turn(&desk, "more", "chat.json").succeeds());
        let question = "What is \"naïve\" in German?\nOne word.";
        assert_eq!(
            contents(&desk, "chat.json"),
            ["Answer briefly.", question, "Naiv.", "more", "ok"]
        );
        usage
    });
    assert_eq!(usages, [usages[0]; 3]);
    let saved = document(&desk, "chat.json");
    assert_eq!([&saved["title"], &saved["messages"][2]["stars"]], [&json!("mine"), &json!(5)]);
}

#[test]
fn a_file_that_is_not_a_session_is_refused_and_left_alone() {
    let desk = desk();
    let cases = [
        ("my notes".to_owned(), "not JSON"),
        (SAMPLE[..90].to_owned(), "not JSON"),
        ("[1]".to_owned(), "plait-session"),
        (r#"{"version": 1, "messages": []}"#.to_owned(), "plait-session"),
        (SAMPLE.replace(": 1,", ": 2,"), "version 2, and this plait reads version 1"),
        (SAMPLE.replace(": 1,", ": \"1\","), "must be 1"),
        (SAMPLE.replace("messages", "turns"), "no list"),
        (SAMPLE.replace("\"Naiv.\"", "7"), "message 3"),
    ];
    for (content, cause) in cases {
        desk.write("file", &content);
        turn(&desk, "hi", "file").refuses(&["cannot use file as a session", cause]);
        assert_eq!(fs::read_to_string(desk.path("file")).unwrap(), content);
    }
    turn(&desk, "hi", "model").refuses(&["not a regular file"]);
    turn(&desk, "hi", "model/model.safetensors").refuses(&["not UTF-8"]);
    turn(&desk, "hi", "nowhere/chat.json").refuses(&["folder cannot be written"]);
}

#[test]
#[cfg(unix)]
fn a_session_is_private_and_a_link_to_it_stays_one() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let desk = desk();
    turn(&desk, "one", "chat.json").succeeds();
    symlink("chat.json", desk.path("link")).unwrap();
    turn(&desk, "two", "link").succeeds();
    assert!(desk.path("link").is_symlink() && contents(&desk, "chat.json").len() == 4);
    assert_eq!(desk.path("chat.json").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(desk.path("").read_dir().unwrap().count(), 3);
}

/// A chat that has read its session, and waits for the end of its input.
fn start_waiting(desk: &Desk, text: &str) -> Child {
    let mut command = desk.command("run model --session chat.json --no-disk-cache");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    child
}

#[test]
fn chats_on_one_file_never_lose_each_others_turns() {
    for start in ["", SAMPLE] {
        let desk = desk();
        if !start.is_empty() {
            desk.write("chat.json", start);
        }
        let texts = ["one", "two", "three", "four"];
        let mut chats = texts.map(|text| start_waiting(&desk, text));
        // By the end of a whole run, the others have most likely read the file.
        turn(&desk, "zero", "chat.json").succeeds();
        chats.iter_mut().for_each(|chat| drop(chat.stdin.take()));
        let outcomes = chats.map(|chat| Outcome::from(chat.wait_with_output().unwrap()).succeeds());
        for (text, outcome) in texts.into_iter().zip(outcomes) {
            let moved = outcome.stderr.split_once("this chat is saved in ");
            let file = moved.map_or("chat.json", |(_, rest)| rest.lines().next().unwrap());
            assert!(contents(&desk, file).contains(&text.to_owned()), "{outcome:?}");
        }
    }
}
