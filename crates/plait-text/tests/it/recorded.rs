//! Comparisons with what tokenizers, transformers, the `rwkv` package and llama.cpp produce.

use std::fs;
use std::path::Path;
use std::process::Command;

use plait_text::{ChatOptions, ChatTemplate, Message, Tokenizer};
use plait_weights::Checkpoint;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{decode, fixture, outside, tokenizer_of};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Case {
    models: Vec<String>,
    texts: Vec<(String, Vec<u32>)>,
    chats: Vec<Chat>,
    stop_tokens: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct Chat {
    messages: Vec<Message>,
    tools: Vec<Value>,
    variables: Map<String, Value>,
    add_generation_prompt: bool,
    prompt: Option<String>,
    ids: Option<Vec<u32>>,
}

fn check_cases(folder: &Path) {
    let cases: Vec<Case> =
        serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
    assert!(!cases.is_empty());
    for case in &cases {
        for model in &case.models {
            let checkpoint = Checkpoint::open(&folder.join(model)).unwrap();
            let tokenizer = Tokenizer::load(&checkpoint).unwrap();
            for (text, ids) in &case.texts {
                assert!(
                    tokenizer.encode_raw(text).unwrap() == *ids,
                    "{model}: {:.200}",
                    format!("{text:?}")
                );
            }
            if let Some(stop_tokens) = &case.stop_tokens {
                assert_eq!(tokenizer.stop_tokens(), stop_tokens, "{model}");
            }
            if !case.chats.is_empty() {
                let template = ChatTemplate::load(&checkpoint, &tokenizer).unwrap();
                assert!(
                    case.chats.iter().any(|chat| chat.prompt.is_some()),
                    "{model} refuses everything"
                );
                case.chats.iter().for_each(|chat| check_chat(model, &tokenizer, &template, chat));
            }
        }
    }
}

fn check_chat(model: &str, tokenizer: &Tokenizer, template: &ChatTemplate, chat: &Chat) {
    let options = ChatOptions {
        add_generation_prompt: chat.add_generation_prompt,
        tools: chat.tools.clone(),
        variables: chat.variables.clone(),
    };
    let prompt = template.render(&chat.messages, &options);
    assert_eq!(prompt.as_ref().ok(), chat.prompt.as_ref(), "{model}: {:?}", prompt.as_ref().err());
    assert_eq!(
        template.encode(tokenizer, &chat.messages, &options).ok(),
        chat.ids,
        "{model}: {prompt:?}"
    );
    let Some(ids) = &chat.ids else { return };

    // Typing the prompt's own control tokens into every kind of field adds none.
    let controls = |ids: &[u32]| -> Vec<u32> {
        ids.iter().copied().filter(|&id| tokenizer.is_control(id)).collect()
    };
    let typed = json!(decode(tokenizer, &controls(ids))).to_string();
    let mut conversation = json!((&chat.messages, &chat.tools)).to_string();
    for word in ["brief", "Say why", "Again", "It is", "Compare", "noon", "Reads", "Limit", ".rs"] {
        conversation = conversation.replace(word, &format!("{word}{}", typed.trim_matches('"')));
    }
    let (messages, tools): (Vec<Message>, _) = serde_json::from_str(&conversation).unwrap();
    let options = ChatOptions { tools, ..options };
    let typed_ids = template.encode(tokenizer, &messages, &options).unwrap();
    assert_eq!(controls(&typed_ids), controls(ids), "{model}");
    assert_eq!(
        decode(tokenizer, &typed_ids),
        template.render(&messages, &options).unwrap(),
        "{model}"
    );
}

fn check_against_python(suite: &str) {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/make_text_cases.py");
    let run = Command::new(outside("PLAIT_PYTHON"))
        .arg("-B")
        .arg(script)
        .arg(suite)
        .arg(folder.path())
        .output()
        .unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    check_cases(folder.path());
}

#[test]
fn fixtures_match_python() {
    check_cases(&fixture(""));
}

#[test]
#[ignore = "needs PLAIT_PYTHON"]
fn every_style_matches_the_tokenizers_package() {
    check_against_python("splitters");
}

#[test]
#[ignore = "needs PLAIT_PYTHON, PLAIT_LLAMA_CPP, PLAIT_REFERENCE and SmolLM2's tokenizer"]
fn smollm_matches_transformers() {
    check_against_python("smollm");
}

#[test]
#[ignore = "needs PLAIT_PYTHON, PLAIT_LLAMA_CPP and PLAIT_REFERENCE"]
fn world_matches_the_rwkv_package() {
    check_against_python("world");
}

#[test]
#[ignore = "needs PLAIT_PYTHON, PLAIT_LLAMA_CPP and PLAIT_TRL"]
fn real_templates_match_transformers() {
    check_against_python("templates");
}

#[test]
#[ignore = "needs PLAIT_LLAMA_CPP"]
fn real_vocabularies_give_their_published_ids() {
    for name in ["qwen35", "gemma-4", "qwen2", "llama-bpe", "llama-spm", "gpt-2"] {
        let path = outside("PLAIT_LLAMA_CPP").join(format!("models/ggml-vocab-{name}.gguf"));
        let tokenizer = tokenizer_of(&path);
        let [texts, ids] =
            ["inp", "out"].map(|end| fs::read_to_string(path.with_added_extension(end)).unwrap());
        let texts: Vec<&str> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), ids.lines().count(), "{name}");
        for (text, line) in texts.into_iter().zip(ids.lines()) {
            let expected: Vec<u32> =
                line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode_text(text).unwrap(), expected, "{name}: {text:?}");
        }
        let wants_start = matches!(name, "gemma-4" | "llama-bpe" | "llama-spm");
        assert_eq!(tokenizer.start_token().is_some(), wants_start, "{name}");
    }
}

#[test]
#[ignore = "needs PLAIT_REFERENCE"]
fn reference_checkpoints_use_their_own_tokenizer_and_template() {
    for folder in fs::read_dir(outside("PLAIT_REFERENCE").join("checkpoints")).unwrap() {
        let checkpoint = Checkpoint::open(&folder.unwrap().path()).unwrap();
        let tokenizer = Tokenizer::load(&checkpoint).unwrap();
        let template = ChatTemplate::load(&checkpoint, &tokenizer).unwrap();
        let ids =
            template.encode(&tokenizer, &[Message::user("hi")], &ChatOptions::default()).unwrap();
        assert_eq!(
            decode(&tokenizer, &ids),
            "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
        );
        assert_eq!((tokenizer.vocabulary_size(), ids[0]), (288, 1));
    }
}
