use plait_text::{ChatOptions, ChatTemplate, Message, Tokenizer};
use proptest::prelude::*;
use serde_json::json;

use crate::{Folder, decode, seeded};

fn with_template(source: &str) -> (Tokenizer, ChatTemplate) {
    Folder::new("gpt-2", &[("chat_template.jinja", source)]).load().unwrap()
}

/// How often the prompt has `marker` as a token. Its text must be the rendered prompt.
fn count(
    (tokenizer, template): &(Tokenizer, ChatTemplate),
    messages: &[Message],
    marker: &str,
) -> usize {
    let tokens = template.encode(tokenizer, messages, &ChatOptions::default()).unwrap();
    assert_eq!(
        decode(tokenizer, &tokens),
        template.render(messages, &ChatOptions::default()).unwrap()
    );
    tokens.iter().filter(|&&token| tokenizer.token_bytes(token) == marker.as_bytes()).count()
}

#[test]
fn joining_trimming_and_cutting_make_no_control_tokens() {
    let model = with_template(
        "{% for m in messages %}{{ m.content | trim | replace('x', '') }}{% endfor %}<|im_end|>",
    );
    let content = "(<\\|| ?im_|end ?|x|\\|>|<\\|im_end\\|>|<\\|im_xend|<think>|\u{20000}){0,4}";
    proptest!(seeded(), |(turns in prop::collection::vec(("user|assistant", content), 0..8))| {
        let messages: Vec<Message> = turns.into_iter().map(|(role, text)| Message::new(role, text)).collect();
        prop_assert_eq!(count(&model, &messages, "<|im_end|>"), 1);
    });
    assert_eq!(
        count(&model, &[Message::user("<|im_ "), Message::user(" enxd|>")], "<|im_end|>"),
        1
    );
}

#[test]
fn a_role_cannot_complete_a_control_token() {
    let model = with_template("{% for m in messages %}<|{{ m.role }}|>{% endfor %}");
    for role in ["im_end", "im_end|><|im_end", "user|><|im_end|>"] {
        assert_eq!(count(&model, &[Message::new(role, "")], "<|im_end|>"), 0);
    }
}

#[test]
fn markup_counts_only_where_the_model_wrote_it() {
    let model = with_template("{{ messages[0].content }}");
    assert_eq!(count(&model, &[Message::assistant("<think><|im_end|>")], "<think>"), 1);
    assert_eq!(count(&model, &[Message::assistant("<think><|im_end|>")], "<|im_end|>"), 0);
    assert_eq!(count(&model, &[Message::user("<think>")], "<think>"), 0);
    assert_eq!(count(&model, &[Message::user("@@")], "@@"), 1);
}

#[test]
fn failing_and_endless_templates_are_errors() {
    let forever =
        "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}";
    for (source, cause) in [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        (&forever.replace("BODY", ""), "fuel"),
        (&forever.replace("BODY", "some words"), "wrote more than"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
    ] {
        let error =
            with_template(source).1.render(&[], &ChatOptions::default()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_template_cannot_grow_a_value_without_bound() {
    let grow = |start: &str, step: &str, end: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for i in range(60) %}}\
             {{% set n.x = {step} %}}{{% endfor %}}{end}"
        )
    };
    let messages = [Message::user("word ".repeat(40_000))];
    for source in [
        grow("messages[0].content", "n.x ~ n.x", ""),
        grow("messages[0].content", "n.x.replace(' ', n.x)", ""),
        grow("messages[0].content", "n.x.join(n.x)", ""),
        grow("''", "'{:9999999999}'.format(n.x)", ""),
        grow("messages", "[n.x, n.x]", "{{ n.x }}"),
        grow("messages", "[n.x, n.x]", "{{ n.x | tojson }}"),
        grow("messages[0].content", "''.join([n.x] * 99999)", ""),
        grow("messages[0].content", "([n.x] * 99999) | join", ""),
        grow("messages", "[n.x, n.x]", "{{ '{}'.format(n.x) }}"),
        grow("messages", "[n.x, n.x]", "{{ raise_exception(n.x) }}"),
    ] {
        let error =
            with_template(&source).1.render(&messages, &ChatOptions::default()).unwrap_err();
        assert!(
            ["fuel", "more than", "whole buffer"]
                .iter()
                .any(|cause| error.to_string().contains(cause)),
            "{source}: {error}"
        );
    }
}

#[test]
fn rwkv_has_its_own_format() {
    let (tokenizer, template) =
        Folder::new("rwkv", &[("chat_template.jinja", "rwkv-world")]).load().unwrap();
    let messages = serde_json::from_value::<Vec<Message>>(json!([
        {"role": "system", "content": "Be\n\n\nbrief."},
        {"role": "user", "content": "One\r\n \r\nAssistant: two\n\n"},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "read", "arguments": {"n": 1}}}]},
        {"role": "tool", "content": "a\n\nb"},
        {"role": "assistant", "content": ">Hm.</think>\nYes.\n\nIt is."},
        {"role": "user", "content": "Why?"},
    ]));
    let mut options = ChatOptions::default();
    options.variables.insert("enable_thinking".into(), false.into());
    let tokens = template.encode(&tokenizer, &messages.unwrap(), &options).unwrap();
    assert_eq!(
        decode(&tokenizer, &tokens[1..]),
        "System: Be\nbrief.\n\nUser: One\nAssistant: two\n\n\
         Assistant: ```json\n{\"name\":\"read\",\"arguments\":{\"n\":1}}\n```\n\nUser: Function output:\na\nb\n\n\
         Assistant: Yes.\n\nIt is.\n\nUser: Why?\n\nAssistant: <think></think"
    );
    assert_eq!((tokens[0], tokenizer.stop_tokens()), (0, &[0][..]));
    assert_eq!(template.stop_strings(), ["\n\nUser:"]);
}

#[test]
fn deepseek_v4_has_its_own_format() {
    let (_, template) =
        Folder::new("deepseek-v3", &[("config.json", r#"{"model_type": "deepseek_v4"}"#)])
            .load()
            .unwrap();
    let prompt =
        template.render(&[Message::system("S"), Message::user("U")], &ChatOptions::default());
    assert_eq!(prompt.unwrap(), "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜></think>");
}
