//! Where later prompts part from earlier ones.

use std::fs;

use plait_text::{ChatOptions, Message, shared_prefix};

use crate::{Folder, decode, outside};

/// Checks each turn's boundaries against the prompts that follow, and gives the texts between the
/// last turn's.
fn check(source: &str) -> Vec<String> {
    let folder = Folder::new("gpt-2", &[("chat_template.jinja", source)]);
    let (tokenizer, template) = folder.load().unwrap();
    let prompt = |messages: &[Message]| {
        template.prompt(&tokenizer, messages, &ChatOptions::default()).unwrap()
    };
    let mut messages = vec![Message::system("Be brief."), Message::user("Hello")];
    let stranger = prompt(&[messages[0].clone(), Message::user("Goodbye")]);
    for _ in 0..2 {
        let now = prompt(&messages);
        let reply = Message { reasoning_content: Some("Hm.".into()), ..Message::assistant("Yes.") };
        messages.extend([reply, Message::user("Sure?")]);
        let (first, last) = (now.boundaries[0], now.boundaries[now.boundaries.len() - 1]);
        // A probe's text may join the token before it otherwise than the real text does.
        assert!(shared_prefix(&now.tokens, &stranger.tokens).abs_diff(first) <= 1);
        assert!((last..=last + 1).contains(&shared_prefix(&now.tokens, &prompt(&messages).tokens)));
    }
    let last = prompt(&messages);
    let cuts = [&[0][..], &last.boundaries, &[last.tokens.len()]].concat();
    cuts.windows(2).map(|cut| decode(&tokenizer, &last.tokens[cut[0]..cut[1]])).collect()
}

#[test]
fn the_last_boundary_comes_before_what_the_next_turn_drops() {
    let parts = check(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}\
         {% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}",
    );
    assert_eq!(parts[0], "<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\n");
    assert_eq!(parts[parts.len() - 1], "<think>");
}

#[test]
#[ignore = "needs PLAIT_LLAMA_CPP"]
fn real_templates_part_at_their_boundaries() {
    let templates = outside("PLAIT_LLAMA_CPP").join("models/templates");
    for name in ["Qwen3.5-4B", "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V4", "GLM-4.7-Flash"]
    {
        println!("{name}");
        check(&fs::read_to_string(templates.join(format!("{name}.jinja"))).unwrap());
    }
}
