use plait_text::{Conversation, Delta, End, Message, ReplyParser, ToolChoice};
use proptest::prelude::*;
use serde_json::json;

use super::models::{Model, SMALL};
use super::{answer, call, on_every_model, question};
use crate::seeded;

on_every_model!(
    values_take_their_schemas_types,
    the_templates_own_calls_read_back,
    a_file_arrives_byte_for_byte_and_as_it_is_written,
    a_call_that_is_cut_short_is_never_complete,
    a_call_in_reasoning_runs_only_without_an_answer,
    stop_strings_and_stray_bytes_leave_the_rest_whole,
    a_single_call_ends_the_reply,
    calls_are_text_without_tools,
);

const FILE: &str = "  fn a() {\r\n\tif a < b && \"\\n\" { &amp; } // </parameter> or </arg_value>, <|\"|> é🙂\n\
                    </｜DSML｜parameter> </think> ```\n</tool_call> x\n\n";

fn typed() -> Message {
    let arguments = json!({
        "text": "007", "count": 10, "tags": [], "force": true, "note": null, "place": {"line": -1.5},
    });
    let strings = json!({"text": "10", "tags": ["a", "]"], "note": "null and more, and more"});
    answer(
        "Hm.\n\nYes.",
        "One moment.",
        &[call("write", arguments), call("wait", json!({})), call("write", strings)],
    )
}

fn values_take_their_schemas_types(model: &Model) {
    for thinking in [true, false] {
        let turn = model.turn(&question(thinking));
        let reply = Message {
            reasoning_content: typed().reasoning_content.filter(|_| thinking),
            ..typed()
        };
        let read = model.read(&turn, &model.write(&model.text(&turn), &reply));
        assert_eq!((&read.message, &read.end), (&reply, &End::ToolCalls));
        assert_eq!(read.reasoning_tokens > 0, thinking);
    }
}

/// What a template writes for calls is what its model was trained to write.
fn the_templates_own_calls_read_back(model: &Model) {
    let (mut conversation, calls) = (question(false), typed().tool_calls);
    let turn = model.turn(&conversation);
    conversation.messages.extend([answer("", "", &calls), Message::new("tool", "done")]);
    let later = model.text(&model.turn(&conversation));
    let own = later.split_once("Go on").unwrap().1.trim_start();
    let read = model.parse(&turn, &[model.bytes(own.as_bytes()), vec![model.stop]].concat());
    assert_eq!(read.message.tool_calls, calls, "{later}");
}

fn a_file_arrives_byte_for_byte_and_as_it_is_written(model: &Model) {
    let turn = model.turn(&question(false));
    for text in [FILE, "", "\n", "a</parameter>", "null"] {
        let reply = answer("", "", &[call("write", json!({"text": text, "count": 1}))]);
        assert_eq!(model.read(&turn, &model.write(&model.text(&turn), &reply)).message, reply);
    }
    let written =
        model.write(&model.text(&turn), &answer("", "", &[call("write", json!({"text": FILE}))]));
    let mut parser = model.chat.parser(&turn);
    let start = model.bytes(written.split_once("if a").unwrap().0.as_bytes());
    let json = start.iter().flat_map(|&token| parser.push(token)).map(|delta| match delta {
        Delta::CallArguments(json) => json,
        _ => String::new(),
    });
    assert_eq!(json.collect::<String>(), r#"{"text":"  fn a() {\r\n\t"#);
}

fn a_call_that_is_cut_short_is_never_complete(model: &Model) {
    let turn = model.turn(&question(true));
    let reply = answer("Hm.", "So.", &[call("write", json!({"count": 12, "text": FILE}))]);
    let text = model.write(&model.text(&turn), &reply);
    let (tokens, inside) =
        (model.bytes(text.as_bytes()), text.find("write").unwrap()..text.rfind(" x").unwrap());
    for cut in 0..tokens.len() {
        let read = model.parse(&turn, &tokens[..cut]);
        assert_eq!((read.message.tool_calls.len(), read.end), (0, End::Cut), "{cut}");
        if inside.contains(&cut) {
            let read = model.parse(&turn, &[&tokens[..cut], &[model.stop]].concat());
            assert_eq!((read.message, read.end), (answer("Hm.", "So.", &[]), End::Cut), "{cut}");
        }
    }
}

fn a_call_in_reasoning_runs_only_without_an_answer(model: &Model) {
    let turn = model.turn(&question(true));
    let (draft, meant) = ([call("wait", json!({}))], [call("write", json!({"count": 3}))]);
    let reasoning = format!("Try {} or rather\n{}", model.calls(&draft), model.calls(&meant));
    let closed = model.thought(&model.text(&turn), Some(&reasoning));
    let unclosed = &closed[..closed.find(&reasoning).unwrap() + reasoning.len()];
    for text in [&closed, unclosed] {
        let read = model.read(&turn, text);
        assert_eq!(
            (read.message, read.end),
            (answer("Try  or rather", "", &meant), End::ToolCalls)
        );
    }
    let read = model.read(&turn, &format!("{closed}No need."));
    assert_eq!((read.message, read.end), (answer(&reasoning, "No need.", &[]), End::Stop));
    let read = model.read(&turn, &format!("{closed}{}", model.calls(&draft)));
    assert_eq!(read.message, answer(&reasoning, "", &draft));
    let read = model.parse(&turn, &model.bytes(unclosed.as_bytes()));
    assert_eq!((read.message, read.end), (answer(&reasoning, "", &[]), End::Cut));
}

fn stop_strings_and_stray_bytes_leave_the_rest_whole(model: &Model) {
    let stop = vec![String::new(), "\n".into(), "the end".into()];
    let turn = model.turn(&Conversation { stop, ..question(true) });
    let thought = model.thought(&model.text(&turn), Some("At the end\nor not"));
    let read = model.read(&turn, &format!("{thought}🙂 the en, the end of it"));
    assert_eq!(read.message, answer("At the end\nor not", "🙂 the en, ", &[]));
    assert_eq!(read.end, End::StopString("the end".into()));

    let calls = [call("write", json!({"text": "the end"}))];
    let text = [thought.as_bytes(), b"a\xF0\x9F", model.calls(&calls).as_bytes()].concat();
    let read = model.parse(&turn, &[model.bytes(&text), vec![model.stop]].concat());
    assert_eq!((&*read.message.content, &*read.message.tool_calls), ("a\u{FFFD}", &calls[..]));
}

fn a_single_call_ends_the_reply(model: &Model) {
    let turn = model.turn(&Conversation { single_call: true, ..question(true) });
    let read = model.read(&turn, &model.write(&model.text(&turn), &typed()));
    assert_eq!((&*read.message.tool_calls, read.end), (&typed().tool_calls[..1], End::ToolCalls));
}

fn calls_are_text_without_tools(model: &Model) {
    let turn = model.turn(&Conversation { tool_choice: ToolChoice::None, ..question(true) });
    assert!(!model.text(&turn).contains("force"));
    let read = model.read(&turn, &model.write(&model.text(&turn), &typed()));
    assert_eq!((read.message.tool_calls.len(), read.end), (0, End::Stop));
    assert!(read.message.content.contains("007"));
}

fn small(dialect: &str) -> &'static Model {
    SMALL.iter().find(|model| model.is(dialect)).unwrap()
}

#[test]
fn usual_slips_are_mended() {
    for (dialect, text) in [
        ("Qwen", "<tool_call><function=write> <parameter=force>True</parameter>\n</function>"),
        (
            "GLM",
            "<tool_call>write\n<arg_key>force</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
        ),
        ("Gemma", "<|tool_call>call:write{ <|\"|>force<|\"|>: true, }<tool_call|>"),
        ("Hermes", "<tool_call>{ \"name\":\"write\", \"parameters\": {force: True,}}"),
    ] {
        let read = small(dialect).read(&small(dialect).turn(&question(false)), text);
        assert_eq!(
            read.message,
            answer("", "", &[call("write", json!({"force": true}))]),
            "{text}"
        );
    }
    let hermes = small("Hermes");
    let read = |text| hermes.read(&hermes.turn(&question(false)), text);
    assert_eq!(
        read("<tool_call>{\"name\": \"wait\"}</tool_call>").message.tool_calls,
        [call("wait", json!({}))]
    );
    let raw = read(
        "<tool_call>{\"name\": \"new\", \"arguments\": {\"a\": \"\\d\n\\u00e9\"}}</tool_call>",
    );
    assert_eq!(raw.message.tool_calls, [call("new", json!({"a": "\\d\né"}))]);
    let broken =
        read("<tool_call>{\"name\": \"write\", \"arguments\": {\"a\" 1 \"b\"}}</tool_call>");
    assert_eq!((broken.message.tool_calls.len(), broken.end), (0, End::Cut));
}

#[test]
fn text_that_only_looks_like_a_call_stays_text() {
    for (dialect, text) in [
        ("Qwen", "Write <tool_call> and <tool_call>\n<function= there"),
        ("GLM", "A <tool_call> tag opens one, and <tool_call>this is none"),
        ("RWKV", "```json\n{\"name\":\"Bob\",\"arguments\":{}}\n```"),
    ] {
        let read = small(dialect).read(&small(dialect).turn(&question(false)), text);
        assert_eq!((read.message, read.end), (answer("", text, &[]), End::Stop));
    }
}

#[test]
fn rwkv_stops_before_an_invented_turn() {
    let rwkv = small("RWKV");
    let turn = rwkv.turn(&Conversation { thinking: None, ..question(false) });
    let read = rwkv.read(&turn, " One.\n\nTwo.\n\nUser: More");
    assert_eq!((read.message, read.end), (answer("", "One.\n\nTwo.", &[]), End::Stop));
    let read = rwkv.read(&turn, " <think>A\n\nB\n\nUser: More");
    assert_eq!((read.message, read.end), (answer("A\n\nB", "", &[]), End::Stop));
}

#[test]
fn plain_text_is_all_content() {
    let model = small("Gemma");
    let mut parser = ReplyParser::plain(model.chat.tokenizer().clone(), &["!".into()]);
    for token in model.tokens("\n <think>a</think><|im_start|><|\"|> b !c") {
        parser.push(token);
    }
    let reply = parser.finish().1;
    assert_eq!(
        (&*reply.message.content, reply.end),
        ("\n <think>a</think> b ", End::StopString("!".into()))
    );
}

#[test]
fn drawn_arguments_survive() {
    let text = "([ \\n\\t\"\\\\<>{}/,:é🙂a1]|null|true|</parameter> x|</arg_value>x){0,12}";
    let arguments = (text, any::<i64>(), prop::collection::vec(text, 0..3), any::<f32>());
    let turns: Vec<_> = SMALL.iter().map(|model| (model, model.turn(&question(false)))).collect();
    proptest!(seeded(), |((text, count, tags, line) in arguments)| {
        let arguments = json!({"tags": tags, "text": text, "place": {"line": line}, "count": count});
        let reply = answer("", "", &[call("write", arguments)]);
        for (model, turn) in &turns {
            prop_assert_eq!(&model.read(turn, &model.write("", &reply)).message, &reply);
        }
    });
}

/// `parse` checks the order of the deltas and their sum, and `read` that cuts change nothing.
#[test]
fn damaged_replies_read_alike_however_they_are_cut() {
    let edits = prop::collection::vec(
        (any::<prop::sample::Index>(), any::<prop::sample::Index>(), 0..24_usize),
        1..5,
    );
    let conversation = Conversation { stop: vec!["e\"".into()], ..question(true) };
    let turns: Vec<_> = SMALL.iter().map(|model| (model, model.turn(&conversation))).collect();
    proptest!(seeded(), |(edits in edits)| {
        for (model, turn) in &turns {
            let mut text: Vec<char> = model.write(&model.text(turn), &typed()).chars().collect();
            for (from, to, length) in &edits {
                let from = from.index(text.len());
                let moved: Vec<char> = text.drain(from..text.len().min(from + length)).collect();
                let to = to.index(text.len());
                text.splice(to..to, moved);
            }
            model.read(turn, &String::from_iter(text));
        }
    });
}
