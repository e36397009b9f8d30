use std::fs;

use plait_text::{ChatOptions, SamplingDefaults, Tokenizer};
use plait_weights::Checkpoint;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{Folder, decode, fixture, seeded};

/// The GPT-2 fixture with one value of its `tokenizer.json` replaced.
fn edited(pointer: &str, value: Value) -> Folder {
    let mut file: Value =
        serde_json::from_slice(&fs::read(fixture("gpt-2/tokenizer.json")).unwrap()).unwrap();
    *file.pointer_mut(pointer).unwrap() = value;
    Folder::new("gpt-2", &[("tokenizer.json", &file.to_string())])
}

fn load_gguf(bytes: &[u8]) -> plait_text::Result<Tokenizer> {
    let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    fs::write(&file, bytes).unwrap();
    Tokenizer::load(&Checkpoint::open(file.path())?)
}

#[test]
fn unsupported_and_damaged_tokenizers_name_the_cause() {
    for (pointer, value, cause) in [
        ("/normalizer", json!({"type": "Lowercase"}), "Lowercase"),
        ("/pre_tokenizer", json!({"type": "Whitespace"}), "Whitespace"),
        ("/model/type", json!("WordPiece"), "WordPiece"),
        ("/model/dropout", json!(0.1), "dropout"),
        ("/model/merges/0", json!("no such"), "unknown token"),
        ("/added_tokens/0/id", json!(4_000_000_000_u32), "4000000000"),
        ("/added_tokens/0/lstrip", json!(true), "lstrip"),
        ("/model", json!(3), "tokenizer.json"),
    ] {
        let error = edited(pointer, value).load().err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let mut gguf = fs::read(fixture("qwen35.gguf")).unwrap();
    let name = gguf.windows(6).position(|window| window == b"qwen35").unwrap();
    gguf[name] = b'x';
    assert!(load_gguf(&gguf).err().unwrap().to_string().contains(r#"pre-tokenizer "xwen35""#));
}

#[test]
fn damaged_files_never_panic() {
    let text = "the plait 日本語 <|im_end|> 23🙂";
    let [gguf, json] =
        ["gemma4.gguf", "qwen35/tokenizer.json"].map(|name| fs::read(fixture(name)).unwrap());
    proptest!(seeded(), |(place in any::<prop::sample::Index>(), byte in 0..128_u8)| {
        let [gguf, json] = [gguf.clone(), json.clone()].map(|mut bytes| {
            *place.get_mut(&mut bytes) = byte;
            bytes
        });
        let folder = Folder::new("qwen35", &[("tokenizer.json", &String::from_utf8_lossy(&json))]);
        for tokenizer in [load_gguf(&gguf), Tokenizer::load(&folder.checkpoint())].into_iter().flatten() {
            let tokens = tokenizer.encode_raw(text).unwrap_or_default();
            prop_assert!(tokens.iter().all(|&token| (token as usize) < tokenizer.vocabulary_size()));
        }
    });
}

#[test]
fn a_byte_without_a_token_is_an_error() {
    let file =
        json!({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"a": 0}}}).to_string();
    let tokenizer =
        Tokenizer::load(&Folder::new("gpt-2", &[("tokenizer.json", &file)]).checkpoint()).unwrap();
    assert!(tokenizer.encode_text("ab").unwrap_err().to_string().contains("0x62"));
}

#[test]
fn stop_tokens_come_from_every_source() {
    let files = [
        ("config.json", r#"{"eos_token_id": 5, "text_config": {"eos_token_id": [6, 99999]}}"#),
        ("generation_config.json", r#"{"eos_token_id": [7, 5]}"#),
        ("tokenizer_config.json", r#"{"eos_token": {"content": "</think>"}}"#),
    ];
    let tokenizer = Tokenizer::load(&Folder::new("gpt-2", &files).checkpoint()).unwrap();
    assert_eq!(decode(&tokenizer, tokenizer.stop_tokens()), "&'(<|im_end|></think>");
    assert_eq!(tokenizer.start_token(), None);
}

#[test]
fn the_start_token_comes_from_the_post_processor_or_the_settings() {
    let processor = json!({"processors": [{"type": "ByteLevel"}, {"single": [{"SpecialToken": {"id": "<|im_start|>"}}]}]});
    let settings =
        [("tokenizer_config.json", r#"{"add_bos_token": true, "bos_token": "<|im_start|>"}"#)];
    for folder in [edited("/post_processor", processor), Folder::new("gpt-2", &settings)] {
        let tokenizer = Tokenizer::load(&folder.checkpoint()).unwrap();
        assert_eq!(tokenizer.token_bytes(tokenizer.start_token().unwrap()), b"<|im_start|>");
    }
}

#[test]
fn templates_are_found_wherever_transformers_puts_them() {
    let list = r#"{"chat_template": [{"name": "tool_use", "template": "{{ 2 }}"}, {"name": "default", "template": "{{ 1 }}"}]}"#;
    let with_tools = ChatOptions { tools: vec![json!({})], ..ChatOptions::default() };
    for (files, expected) in [
        (&[("tokenizer_config.json", list)][..], ["1", "2"]),
        (&[("chat_template.json", r#"{"chat_template": "{{ 3 }}"}"#)], ["3", "3"]),
        (
            &[("chat_template.jinja", "\u{FEFF}{{ 4 }}\r\n5\r\n"), ("tokenizer_config.json", list)],
            ["4\n5", "4\n5"],
        ),
    ] {
        let (_, template) = Folder::new("gpt-2", files).load().unwrap();
        assert_eq!(
            [&ChatOptions::default(), &with_tools]
                .map(|options| template.render(&[], options).unwrap()),
            expected
        );
    }
    for files in [&[][..], &[("chat_template.jinja", "{% if %}")]] {
        assert!(Folder::new("gpt-2", files).load().err().unwrap().to_string().contains("--raw"));
    }
}

#[test]
fn sampling_defaults_come_from_the_model() {
    let from_json = |text| {
        SamplingDefaults::load(
            &Folder::new("gpt-2", &[("generation_config.json", text)]).checkpoint(),
        )
    };
    let expected =
        SamplingDefaults { temperature: Some(0.5), top_k: Some(20), ..SamplingDefaults::default() };
    assert_eq!(
        SamplingDefaults::load(&Checkpoint::open(&fixture("qwen35.gguf")).unwrap()).unwrap(),
        expected
    );
    assert_eq!(from_json(r#"{"temperature": 0.5, "top_k": 20, "top_p": null}"#).unwrap(), expected);
    assert_eq!(
        from_json(r#"{"temperature": 0.5, "do_sample": false}"#).unwrap().temperature,
        Some(0.0)
    );
    assert!(from_json(r#"{"top_p": "high"}"#).unwrap_err().to_string().contains("top_p"));
}
