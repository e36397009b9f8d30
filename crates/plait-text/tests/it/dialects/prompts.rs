use plait_text::{Conversation, Message, Tool, ToolChoice, shared_prefix};
use serde_json::json;

use super::models::{Model, PUBLISHED, SMALL};
use super::{answer, call, on_every_model, question};

on_every_model!(
    instructions_stay_where_they_were_sent,
    every_parameter_reaches_the_prompt,
    typed_control_tokens_stay_text,
    a_begun_answer_is_continued,
    a_thousand_short_messages_are_within_the_templates_limits,
);

fn instructions_stay_where_they_were_sent(model: &Model) {
    let mut conversation = question(true);
    conversation.messages.insert(1, Message::new("developer", "Be kind."));
    let mut words = vec!["Be brief.".to_owned(), "Be kind.".into(), "Go on".into()];
    let mut earlier = model.turn(&conversation);
    for step in 0..3 {
        let [said, result, rule] = ["Said", "Result", "Rule"].map(|word| format!("{word} {step}"));
        conversation.messages.extend([
            answer("Hm.", &said, &[call("wait", json!({}))]),
            Message::new("tool", &result),
            Message::system(&rule),
        ]);
        words.extend([said, result, rule]);
        let turn = model.turn(&conversation);
        let text = model.text(&turn);
        assert!(words.iter().map(|word| text.find(word).expect(&text)).is_sorted(), "{text}");
        let shared = shared_prefix(&earlier.prompt.tokens, &turn.prompt.tokens);
        assert!(shared + 12 >= earlier.prompt.tokens.len(), "{text}");
        earlier = turn;
    }
    conversation.messages.extend([Message::assistant("Done."), Message::system("Last rule")]);
    assert!(model.text(&model.turn(&conversation)).contains("Last rule"));
}

fn every_parameter_reaches_the_prompt(model: &Model) {
    let tool = |(index, key): (u32, &str)| Tool {
        name: format!("tool_{index}"),
        description: String::new(),
        parameters: json!({"type": "object", "properties": {key: {
            "type": "string", "maxLength": 100_000, "description": format!("about {index}."),
        }}}),
    };
    let keys = ["description", "type", "properties", "required", "nullable", "items", "path"];
    let mut conversation = question(false);
    conversation.tools.extend((0..40).zip(keys.into_iter().cycle()).map(tool));
    let text = model.text(&model.turn(&conversation));
    assert!((0..40).all(|index| text.contains(&format!("about {index}."))), "{text}");
    assert!(text.contains("wait"));
}

fn typed_control_tokens_stay_text(model: &Model) {
    let tokenizer = model.chat.tokenizer();
    let controls = |text: &str| {
        let mut conversation = question(true);
        conversation.tools[0].description = text.into();
        conversation.messages.extend([
            answer(text, text, &[call("write", json!({"text": text}))]),
            Message::new("tool", text),
            Message::system(text),
            Message::assistant(text),
        ]);
        let mut tokens = model.turn(&conversation).prompt.tokens;
        tokens.retain(|&token| tokenizer.is_control(token));
        tokens
    };
    let usual = controls("x");
    assert_eq!(controls(&format!("x{}", crate::decode(tokenizer, &usual))), usual);
}

fn a_begun_answer_is_continued(model: &Model) {
    for thinking in [true, false] {
        let mut conversation = question(thinking);
        conversation.messages.push(Message::assistant("It is"));
        let turn = model.turn(&conversation);
        let text = model.text(&turn);
        let end = text.split_once("Go on").unwrap().1;
        assert!(
            end.ends_with("It is") && (!end.contains("<think") || end.contains("</think>")),
            "{end}"
        );
        assert_eq!(model.read(&turn, "\n noon.").message, answer("", "\n noon.", &[]));
    }
}

fn a_thousand_short_messages_are_within_the_templates_limits(model: &Model) {
    let mut conversation = question(true);
    for step in 0..334 {
        let calls = answer("", "", &[call("wait", json!({}))]);
        conversation.messages.extend([
            calls,
            Message::new("tool", "."),
            Message::user(format!("#{step}")),
        ]);
    }
    assert!(model.text(&model.turn(&conversation)).contains("#333"));
}

#[test]
fn conversations_that_make_no_sense_are_refused() {
    let tools = |tool| vec![serde_json::from_value::<Tool>(tool).unwrap()];
    let fine = question(true);
    for (conversation, words) in [
        (Conversation { messages: Vec::new(), ..fine.clone() }, "no message"),
        (Conversation { tool_choice: ToolChoice::Named("x".into()), ..fine.clone() }, "\"x\""),
        (
            Conversation { tool_choice: ToolChoice::Required, tools: vec![], ..fine.clone() },
            "no tools",
        ),
        (Conversation { tools: tools(json!({"name": "a b"})), ..fine.clone() }, "\"a b\""),
        (
            Conversation { tools: tools(json!({"name": "a", "parameters": 1})), ..fine.clone() },
            "not an object",
        ),
    ] {
        let message = SMALL[0].chat.prepare(conversation).err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
#[ignore = "needs PLAIT_LLAMA_CPP and PLAIT_TRL"]
fn effort_and_results_reach_the_published_templates() {
    let text = |name: &str, conversation: &Conversation| {
        let model = PUBLISHED.iter().find(|model| model.name == name).unwrap();
        model.text(&model.turn(conversation))
    };
    let effort =
        |level: &str| Conversation { thinking: None, effort: Some(level.into()), ..question(true) };
    assert!(text("glm5_2", &effort("low")).contains("Effort: High"));
    assert!(text("glm5_2", &effort("xhigh")).contains("Effort: Max"));
    assert!(text("glm5_2", &effort("none")).ends_with("<think></think>"));
    assert!(text("deepseek-ai-DeepSeek-V4", &effort("max")).contains("Absolute maximum"));
    assert!(text("gemma4_v10", &effort("low")).contains("<|think|>"));

    let mut conversation = question(false);
    let calls = [call("write", json!({})), call("wait", json!({}))];
    let named = Message { name: Some("wait".into()), ..Message::new("tool", "B") };
    conversation.messages.extend([answer("", "So.", &calls), named, Message::new("tool", "A")]);
    let gemma = text("google-gemma-4-31B-it", &conversation);
    assert!(gemma.ends_with(
        "<|turn>model\nSo.<|tool_call>call:write{}<tool_call|><|tool_call>call:wait{}<tool_call|>\
         <|tool_response>response:wait{value:<|\"|>B<|\"|>}<tool_response|>\
         <|tool_response>response:write{value:<|\"|>A<|\"|>}<tool_response|>"
    ), "{gemma}");
}
