//! Replay records across restarts.

use std::{fs, path::Path, sync::Arc, time::Duration};

use plait_engine::{
    Chat, Conversation, DiskOptions, Message, Model,
    disk::{self, ReplayFile},
};

/// A new process's chat, its file, and any notice.
fn start(options: &DiskOptions) -> (Arc<Chat>, ReplayFile, Option<String>) {
    let model =
        Model::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/llama")).unwrap();
    let tokenizer = Arc::new(model.tokenizer().unwrap());
    let chat = Arc::new(Chat::load(model.checkpoint(), tokenizer).unwrap());
    let (file, notice) = ReplayFile::open(options, chat.clone()).unwrap();
    (chat, file, notice)
}

fn conversation(texts: &[&str]) -> Conversation {
    let turns = ["user", "assistant"].into_iter().cycle().zip(texts);
    let messages = turns.map(|(role, &text)| Message::new(role, text)).collect();
    Conversation { messages, ..Conversation::default() }
}

/// Saves a reply that ends in white space, which its client then trims.
fn save(options: &DiskOptions) {
    let (chat, file, _) = start(options);
    let turn = chat.prepare(conversation(&["Hi"])).unwrap();
    let mut parser = chat.parser(&turn);
    for token in chat.tokenizer().encode_raw("Yes\t\t<|im_end|>").unwrap() {
        parser.push(token);
    }
    chat.remember(&turn, &parser.finish().1);
    file.save().unwrap();
}

fn replays(options: &DiskOptions) -> (bool, Option<String>) {
    let (chat, _, notice) = start(options);
    let tokens = chat.prepare(conversation(&["Hi", "Yes", "So?"])).unwrap().prompt.tokens;
    (tokens.iter().any(|&token| chat.tokenizer().token_bytes(token).contains(&b'\t')), notice)
}

#[test]
fn records_outlive_a_process_but_not_damage_age_or_clearing() {
    let folder = tempfile::tempdir().unwrap();
    let options = DiskOptions { folder: folder.path().into(), ..DiskOptions::default() };
    assert_eq!(replays(&options), (false, None));
    save(&options);
    save(&options);
    assert_eq!(replays(&options), (true, None));
    assert_eq!(replays(&DiskOptions { max_age: Duration::ZERO, ..options.clone() }), (false, None));

    let private = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let mut paths = private.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| !path.ends_with("lock")).unwrap();
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
    let whole = fs::read(&path).unwrap();
    let changed = [&whole[..20], b"7", &whole[20..]].concat();
    for damaged in [&whole[..whole.len() - 1], &[], &changed] {
        fs::write(&path, damaged).unwrap();
        let (replayed, notice) = replays(&options);
        assert!(!replayed && notice.unwrap().contains("replay records") && !path.exists());
    }

    save(&options);
    assert!(disk::clear(folder.path()).unwrap().bytes > 0);
    assert_eq!(replays(&options), (false, None));
}
