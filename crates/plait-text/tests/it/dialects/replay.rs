//! The models are shared, so each check talks of its own topic, which keeps its records apart.

use std::time::Duration;

use plait_text::{Conversation, Message, shared_prefix};
use serde_json::json;

use super::models::{Model, small};
use super::{answer, call, on_every_model, question};

on_every_model!(
    a_tool_loop_repeats_every_token,
    a_chat_rereads_at_most_its_last_reply,
    edits_stay_and_other_chats_get_nothing,
);

const DAY: Duration = Duration::from_secs(24 * 3600);

fn about(topic: &str, thinking: bool) -> Conversation {
    let mut conversation = question(thinking);
    conversation.messages[1].content = topic.into();
    conversation
}

/// Has the model give `reply`, and returns the tokens that it has then read.
fn generate(model: &Model, conversation: &Conversation, reply: &Message) -> Vec<u32> {
    let turn = model.turn(conversation);
    let tokens = model.unusual(&model.text(&turn), reply);
    let read = model.parse(&turn, &tokens);
    assert_eq!(read.message, *reply);
    model.chat.remember(&turn, &read);
    [&turn.prompt.tokens, &tokens[..tokens.len() - 1]].concat()
}

fn a_tool_loop_repeats_every_token(model: &Model) {
    for (thinking, returns_reasoning) in [(true, true), (true, false), (false, false)] {
        let mut conversation = about(&format!("Loop {returns_reasoning} {thinking}"), thinking);
        for step in 0..3 {
            let (reasoning, content) =
                (if thinking { "Hm." } else { "" }, ["", "So <|im_end|>"][step % 2]);
            let calls = |arguments| [call("write", arguments), call("wait", json!({}))];
            let written = calls(json!({"text": " a ", "place": {"line": 2.0}}));
            let seen = generate(model, &conversation, &answer(reasoning, content, &written));

            let respelled = calls(json!({"place": {"line": 2}, "text": " a "}));
            let reasoning = if returns_reasoning { reasoning } else { "" };
            conversation.messages.extend([
                answer(reasoning, &format!("{content}\n"), &respelled),
                Message::new("tool", "<|im_end|>"),
                Message::new("tool", "done"),
                Message::system("Go on"),
            ]);
            let turn = model.turn(&conversation);
            let text = model.text(&turn);
            // These templates never show reasoning.
            if model.is("RWKV") || (thinking && !model.chat.can_think()) {
                assert!(text.contains(&model.calls(&written)), "{text}");
            } else {
                assert!(turn.prompt.tokens.starts_with(&seen), "{text}");
            }
            assert_eq!(text.matches(&model.calls(&written)).count(), step + 1, "{text}");
        }
    }
}

fn a_chat_rereads_at_most_its_last_reply(model: &Model) {
    for (thinking, returns_reasoning) in [(true, true), (true, false), (false, false)] {
        let topic = format!("Chat {returns_reasoning} {thinking}");
        let mut conversation = Conversation { tools: Vec::new(), ..about(&topic, thinking) };
        for step in 0..3 {
            let (reasoning, content) =
                (if thinking { "Secret" } else { "" }, format!("Answer {step}"));
            let earlier = model.turn(&conversation).prompt;
            generate(model, &conversation, &answer(reasoning, &content, &[]));
            let returned = answer(if returns_reasoning { reasoning } else { "" }, &content, &[]);
            conversation.messages.extend([returned, Message::user("More")]);
            let turn = model.turn(&conversation);
            let (text, shared) =
                (model.text(&turn), shared_prefix(&earlier.tokens, &turn.prompt.tokens));
            assert!(shared + 32 >= earlier.tokens.len(), "{text}");
            assert!(
                earlier
                    .boundaries
                    .iter()
                    .any(|&boundary| (shared - 1..=shared).contains(&boundary))
                    || shared + 2 >= earlier.tokens.len(),
                "{text}"
            );
            assert!(!text.contains("Secret"), "{text}");
            let own = model.bytes(content.as_bytes());
            assert!(turn.prompt.tokens.windows(own.len()).any(|run| run == own), "{text}");
        }
    }
}

fn edits_stay_and_other_chats_get_nothing(model: &Model) {
    let reply = |reasoning, content, text| {
        answer(reasoning, content, &[call("write", json!({"text": text}))])
    };
    generate(model, &about("Edits", true), &reply("Ours", "Said", "original"));
    let text = |topic, reply| {
        let mut conversation = about(topic, true);
        conversation.messages.extend([reply, Message::new("tool", "done")]);
        model.text(&model.turn(&conversation))
    };
    for (text, stays, goes) in [
        (text("Edits", reply("", "Said", "edited")), "edited", "original"),
        (text("Edits", reply("", "Changed", "original")), "Changed", "Said"),
        (text("Edits", reply("Theirs", "Said", "original")), "original", "Ours"),
        (text("Another chat", reply("", "Said", "original")), "original", "Ours"),
    ] {
        assert!(text.contains(stays) && !text.contains(goes), "{text}");
    }
}

#[test]
fn a_reply_that_was_stopped_or_cut_comes_back_as_far_as_it_was_sent() {
    let model = small().remove(3);
    let conversation = Conversation { stop: vec!["he e".into()], ..question(false) };
    let turn = model.turn(&conversation);
    let start = model.bytes(b"In the");
    for (end, sent) in [(model.tokens(" the end"), "In the t"), (Vec::new(), "In the")] {
        let read = model.parse(&turn, &[&start[..], &end].concat());
        assert_eq!(read.message.content, sent);
        model.chat.remember(&turn, &read);
        let mut next = conversation.clone();
        next.messages.extend([read.message, Message::user("More")]);
        let next = model.turn(&next);
        assert!(next.prompt.tokens.starts_with(&[&turn.prompt.tokens[..], &start].concat()));
        assert!(model.text(&next).contains(&format!("{sent}<|im_end|>")));
    }
}

#[test]
fn records_move_to_the_same_model_only_and_stay_bounded() {
    let (model, fresh) = (small().remove(3), small());
    let replays = |model: &Model, topic: &str, reply: &Message| {
        let mut conversation = about(topic, false);
        conversation.messages.extend([reply.clone(), Message::user("More")]);
        let own = model.bytes(&reply.content.as_bytes()[..40]);
        model.turn(&conversation).prompt.tokens.windows(40).any(|run| run == own)
    };
    let reply = Message::assistant("the end, the end.".repeat(6000));
    generate(&model, &about("0", false), &reply);
    let bytes = model.chat.replays().export(DAY);
    let import = |model: &Model, bytes: &[u8], age| {
        model.chat.replays().import(bytes, age).map_err(|error| error.to_string())
    };
    assert!(import(&fresh[0], &bytes, DAY).unwrap_err().contains("another model"));
    assert!(import(&fresh[3], &bytes[..bytes.len() - 1], DAY).unwrap_err().contains("damaged"));
    assert!(import(&fresh[3], &[&[9], &bytes[1..]].concat(), DAY).unwrap_err().contains("version"));
    import(&fresh[3], &bytes, Duration::ZERO).unwrap();
    assert!(!replays(&fresh[3], "0", &reply));
    import(&fresh[3], &bytes, DAY).unwrap();
    assert!(replays(&fresh[3], "0", &reply));

    for topic in 1..24 {
        generate(&model, &about(&topic.to_string(), false), &reply);
        assert!(replays(&model, "0", &reply));
    }
    assert!(!replays(&model, "1", &reply) && replays(&model, "23", &reply));
}
