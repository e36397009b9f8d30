use plait_text::{Conversation, End, Grammar, Message, OutputFormat, Tool, ToolChoice, Turn};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::models::{Model, SMALL};
use super::{answer, call, on_every_model, question};
use crate::seeded;

on_every_model!(
    a_forced_call_is_in_the_models_own_syntax,
    json_output_comes_after_any_reasoning,
    limits_that_cannot_be_enforced_fail_nothing,
    the_highest_enforced_length_can_be_reached,
);

fn constrained(model: &Model, conversation: &Conversation) -> (Turn, Grammar) {
    let turn = model.turn(conversation);
    let grammar = model.chat.grammar(&turn).unwrap().unwrap();
    (turn, grammar)
}

/// Whether the grammar takes a whole reply, which it must decide alike for single bytes.
fn takes(model: &Model, (turn, grammar): &(Turn, Grammar), reply: &Message) -> bool {
    let text = model.write(&model.text(turn), reply);
    let [usual, bytewise] =
        [model.tokens(&text), [model.bytes(text.as_bytes()), vec![model.stop]].concat()].map(
            |tokens| {
                let mut grammar = grammar.clone();
                tokens.iter().all(|&token| grammar.accept(token).is_ok())
            },
        );
    assert_eq!(usual, bytewise, "{text}");
    usual
}

fn a_forced_call_is_in_the_models_own_syntax(model: &Model) {
    let arguments = json!({
        "text": "a < b\n\"é\"", "count": 10, "tags": ["x", "y"], "force": true, "note": null, "place": {"line": 1.5},
    });
    let [write, wait] = [call("write", arguments), call("wait", json!({}))];
    for thinking in [false, model.chat.can_think()] {
        let reply = |content, calls: &[&_]| {
            answer(
                if thinking { "Hm <b>." } else { "" },
                content,
                &calls.iter().copied().cloned().collect::<Vec<_>>(),
            )
        };
        let forced =
            |tool_choice| constrained(model, &Conversation { tool_choice, ..question(thinking) });
        let (required, named) =
            (forced(ToolChoice::Required), forced(ToolChoice::Named("write".into())));
        assert!(takes(model, &required, &reply("", &[&write, &wait])));
        assert!(takes(model, &named, &reply("", &[&write])));
        assert!(takes(model, &named, &reply("", &[&call("write", json!({"force": false}))])));
        assert!(!takes(model, &named, &reply("", &[&wait])));
        assert!(
            !takes(model, &required, &reply("No.", &[]))
                && !takes(model, &required, &reply("", &[]))
        );
        for wrong in [json!({"count": "many"}), json!({"other": 1}), json!({"tags": [1]})] {
            assert!(!takes(model, &required, &reply("", &[&call("write", wrong)])));
        }
    }
    assert!(model.chat.grammar(&model.turn(&question(true))).unwrap().is_none());
}

fn json_output_comes_after_any_reasoning(model: &Model) {
    let schema =
        json!({"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]});
    for thinking in [false, model.chat.can_think()] {
        let reply = |content: &str| answer(if thinking { "Hm." } else { "" }, content, &[]);
        let held = |format| constrained(model, &Conversation { format, ..question(thinking) });
        let (object, fitting) =
            (held(OutputFormat::JsonObject), held(OutputFormat::JsonSchema(schema.clone())));
        for (text, is_object, fits) in [
            ("{\n  \"age\": 3\n}", true, true),
            ("{\"age\":\"3\"}", true, false),
            ("{\"age\":3", false, false),
            ("[]", false, false),
            (&format!("{{{}\"age\":3}}", " ".repeat(200)), false, false),
        ] {
            assert_eq!(
                [&object, &fitting].map(|held| takes(model, held, &reply(text))),
                [is_object, fits],
                "{text}"
            );
        }
        assert!(takes(
            model,
            &fitting,
            &Message { tool_calls: vec![call("wait", json!({}))], ..reply("") }
        ));
    }
}

fn forcing(parameters: Value) -> Conversation {
    let tools = vec![Tool { name: "f".into(), description: String::new(), parameters }];
    Conversation { tools, tool_choice: ToolChoice::Named("f".into()), ..question(false) }
}

fn limits_that_cannot_be_enforced_fail_nothing(model: &Model) {
    let reply = answer("", "", &[call("f", json!({"pattern": ["ab"]}))]);
    for schema in [
        json!({"type": "array", "maxItems": 100_000, "items": {"type": "string", "maxLength": 100_000}}),
        json!({"type": "array", "uniqueItems": true, "items": {"type": "string", "format": "new"}}),
        json!({"type": "array", "items": {"type": "string", "pattern": "^(?=a)(.)\\1"}}),
        json!({"$ref": "#/nowhere"}),
        json!({"$ref": "#/properties/pattern"}),
        json!({"anyOf": [{"type": "string"}, {"type": "array", "items": {"$ref": "#/properties/pattern"}}]}),
    ] {
        let held = constrained(
            model,
            &forcing(json!({"properties": {"pattern": schema}, "required": ["pattern"]})),
        );
        assert!(takes(model, &held, &reply) || schema.to_string().contains("#/"), "{schema}");
        assert!(!takes(model, &held, &answer("", "No.", &[])));
    }
    let long = OutputFormat::JsonSchema(json!({"type": "string", "maxLength": 100_000}));
    let (_, grammar) = constrained(model, &Conversation { format: long, ..question(false) });
    assert_eq!(grammar.unenforced(), ["maxLength"]);
}

fn the_highest_enforced_length_can_be_reached(model: &Model) {
    let schema = json!({"properties": {"text": {"type": "string", "maxLength": 4096}}});
    let (turn, mut grammar) = constrained(model, &forcing(schema));
    let reply = answer("", "", &[call("f", json!({"text": "the end ".repeat(512)}))]);
    let tokens = model.tokens(&model.write(&model.text(&turn), &reply));
    for (index, token) in tokens.into_iter().enumerate() {
        if index % 256 == 0 {
            let mut logits = vec![0.0; token as usize + 1];
            grammar.mask(&mut logits).unwrap();
            assert_eq!(logits[token as usize], 0.0);
        }
        grammar.accept(token).unwrap();
    }
    assert!(grammar.unenforced().is_empty(), "{:?}", grammar.unenforced());
}

#[test]
fn a_broken_output_schema_is_an_error() {
    for schema in [json!({"$ref": "#/nowhere"}), json!({"type": "text"}), json!(7), json!(false)] {
        let format = OutputFormat::JsonSchema(schema.clone());
        let turn = SMALL[0].turn(&Conversation { format, ..question(false) });
        assert!(SMALL[0].chat.grammar(&turn).is_err(), "{schema}");
    }
}

#[test]
fn whatever_a_grammar_allows_parses_to_a_call_that_fits() {
    let conversation = forcing(json!({
        "properties": {
            "unit": {"enum": ["c", "f", 3]},
            "city": {"type": "string", "maxLength": 6},
            "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "maxItems": 2},
            "more": {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"], "additionalProperties": false},
        },
        "required": ["unit", "days"],
    }));
    let held: Vec<_> =
        SMALL.iter().map(|model| (model, constrained(model, &conversation))).collect();
    let choices = prop::collection::vec(any::<prop::sample::Index>(), 400);
    proptest!(ProptestConfig { cases: 12, max_shrink_iters: 0, ..seeded() }, |(choices in choices)| {
        for (model, (turn, grammar)) in &held {
            let (mut grammar, mut tokens, tokenizer) = (grammar.clone(), Vec::new(), model.chat.tokenizer());
            for choice in choices.iter().cycle().take(20_000) {
                let mut logits = vec![0.0; tokenizer.vocabulary_size() + 3];
                grammar.mask(&mut logits).unwrap();
                let allowed: Vec<u32> = (0..).zip(logits).filter(|(_, logit)| *logit == 0.0).map(|(token, _)| token).collect();
                tokens.push(*choice.get(&allowed));
                grammar.accept(*choice.get(&allowed)).unwrap();
                if tokenizer.stop_tokens().contains(choice.get(&allowed)) {
                    break;
                }
            }
            let read = model.parse(turn, &tokens);
            prop_assert_eq!(&read.end, &End::ToolCalls, "{}", crate::decode(tokenizer, &tokens));
            let arguments = Value::from(read.message.tool_calls[0].function.arguments.clone());
            let days = arguments["days"].as_array().unwrap();
            prop_assert!([json!("c"), json!("f"), json!(3)].contains(&arguments["unit"]));
            prop_assert!(days.len() <= 2 && days.iter().all(|day| (1..=7).contains(&day.as_i64().unwrap())));
            prop_assert!(arguments.get("city").is_none_or(|city| city.as_str().unwrap().chars().count() <= 6));
            prop_assert!(arguments.get("more").is_none_or(|more| more["wet"].is_boolean()));
        }
    });
}
