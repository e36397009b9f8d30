//! Tool calls and structured output.

use serde_json::{Value, json};

use crate::{
    answers::{End, events, gather_items},
    asks::{Api, Ask, ways},
    desk::Desk,
    families::Family,
};

in_every_family!(
    s8_a_call_in_reasoning_counts_only_if_nothing_follows,
    s9_arguments_take_their_schemas_types,
    s10_arguments_arrive_byte_for_byte,
    s10_a_call_that_is_cut_short_is_never_complete,
    s11_each_kind_of_tool_keeps_its_shape,
    s12_many_odd_tools_are_all_in_the_prompt,
    a_random_model_is_held_to_a_chosen_tool_and_a_schema,
);

fn writer() -> Ask {
    Ask::new("Write it.").with_tool("write", json!({"text": {"type": "string"}}))
}

fn s8_a_call_in_reasoning_counts_only_if_nothing_follows(family: Family) {
    let (desk, arguments) = (Desk::new(family), json!({"text": "a"}));
    let (call, (open, close)) = (family.call("write", &arguments), family.reasoning_tags());
    for way in ways() {
        for close in ["", close] {
            desk.dictate(&format!("{open}I will.\n{call}{close}{}", family.end()));
            let answer = desk.ask(way, &writer());
            assert_eq!((answer.said().2, answer.end), (vec![("write", &arguments)], End::Calls));
        }
        desk.dictate(&format!("{open}I could:\n{call}\nBut no.{close}Done.{}", family.end()));
        let answer = desk.ask(way, &writer());
        assert_eq!((&*answer.text, answer.calls.len(), answer.end), ("Done.", 0, End::Stop));
        assert!(answer.reasoning.contains("write") && answer.reasoning.ends_with("But no."));
    }
}

fn s9_arguments_take_their_schemas_types(family: Family) {
    let properties = json!({
        "count": {"type": "integer"}, "list": {"type": "array"}, "flag": {"type": "boolean"},
        "code": {"type": "string"}, "digits": {"type": "string"},
        "maybe": {"type": ["string", "null"]},
    });
    let arguments = json!({
        "count": 10, "list": [], "flag": true, "code": "007", "digits": "10", "maybe": null,
    });
    let (desk, ask) = (Desk::new(family), Ask::new("Set them.").with_tool("set", properties));
    desk.dictate(&family.reply_with_call("set", &arguments));
    for way in ways() {
        let answer = desk.ask(way, &ask);
        assert_eq!(
            (answer.said(), answer.end),
            (("So.", "", vec![("set", &arguments)]), End::Calls)
        );
    }
}

fn s10_arguments_arrive_byte_for_byte(family: Family) {
    let desk = Desk::new(family);
    for text in ["  if a < b &amp; c </parameter> d\n\t\"é🙂\\n\" \r\n\n", "", "\n{\"a\": 1}\n"]
    {
        let arguments = json!({"text": text});
        desk.dictate(&family.reply_with_call("write", &arguments));
        for way in ways() {
            assert_eq!(desk.ask(way, &writer()).said().2, [("write", &arguments)]);
        }
    }
}

fn s10_a_call_that_is_cut_short_is_never_complete(family: Family) {
    let (desk, arguments) = (Desk::new(family), json!({"text": "a b"}));
    desk.dictate(&family.reply_with_call("write", &arguments));
    let call = family.reasoned("So.") + &family.call("write", &arguments);
    let tokens = |text: &str| desk.tokenizer.encode_raw(text).unwrap().len();
    let value_end = tokens(&call[..call.find("a b").unwrap() + 3]);
    let around_the_end = [value_end, tokens(&call) - 1]
        .into_iter()
        .flat_map(|most| ways().map(move |way| (most, way)));
    for (most, way) in (1..tokens(&call)).zip(ways().cycle()).chain(around_the_end) {
        let answer = desk.ask(way, &writer().at_most(most));
        assert_eq!((answer.end, answer.generated), (End::Length, most));
        // Once its arguments are closed, a call can no longer change.
        let is_whole = |(_, own): &(&str, &Value)| most > value_end && **own == arguments;
        assert!(answer.said().2.iter().all(is_whole), "{answer:?}");
    }
}

#[test]
fn several_calls_follow_a_text_unless_only_one_is_wanted() {
    let (family, [one, two]) = (Family::Thinker, ["1", "2"].map(|text| json!({"text": text})));
    let desk = Desk::new(family);
    let calls = [&one, &two].map(|arguments| family.call("write", arguments)).join("\n");
    desk.dictate(&family.reply(&format!("Both.\n\n{calls}")));
    for way in ways() {
        let answer = desk.ask(way, &writer());
        assert_eq!(answer.said(), ("So.", "Both.", vec![("write", &one), ("write", &two)]));
        assert_ne!(answer.calls[0].id, answer.calls[1].id);
        let mut body = writer().body(way);
        match way.0 {
            Api::Ollama => continue,
            Api::Messages => {
                body["tool_choice"] = json!({"type": "auto", "disable_parallel_tool_use": true})
            }
            _ => body["parallel_tool_calls"] = json!(false),
        }
        let answer = crate::answers::Answer::read(way, &desk.post(way.0.route(), &body));
        assert_eq!((answer.said().2, answer.end), (vec![("write", &one)], End::Calls));
    }
}

fn s11_each_kind_of_tool_keeps_its_shape(family: Family) {
    let desk = Desk::new(family);
    let schema = json!({"type": "object", "properties": {"q": {"type": "string"}}});
    let function =
        |name| json!({"type": "function", "name": name, "parameters": schema, "strict": false});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: PATCH_TEXT"});
    let tools = json!([
        function("shell"),
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "mcp__docs", "tools": [function("find")]},
        {"type": "web_search"},
    ]);
    let (query, patch) = (json!({"q": "x"}), "*** Begin Patch\n+ \"a\"\n");
    let cases = [
        ("shell", &query, json!({"type": "function_call", "name": "shell", "namespace": null})),
        (
            "apply_patch",
            &json!({"input": patch}),
            json!({"type": "custom_tool_call", "input": patch}),
        ),
        ("mcp__docs__find", &query, json!({"name": "find", "namespace": "mcp__docs"})),
    ];
    for stream in [false, true] {
        let mut input = vec![
            json!({"role": "developer", "content": "Be kind."}),
            json!({"role": "user", "content": "Go."}),
        ];
        let mut earlier_prompt = 0;
        for (name, arguments, expected) in &cases {
            desk.dictate(&family.reply_with_call(name, arguments));
            let body = json!({
                "instructions": "Be brief.", "input": input, "tools": tools, "stream": stream,
                "reasoning": {"effort": "high"},
            });
            let response = desk.post("/v1/responses", &body);
            let response =
                if stream { gather_items(&events(&response.body)) } else { response.json() };
            let (usage, [reasoning, call]) =
                (&response["usage"], [0, 1].map(|index| response["output"][index].clone()));
            assert!(
                expected.as_object().unwrap().iter().all(|(key, value)| call[key] == *value),
                "{call}"
            );
            assert!(
                usage["input_tokens_details"]["cached_tokens"].as_u64().unwrap() >= earlier_prompt
            );
            // A template may drop the tags that opened the reply.
            earlier_prompt = usage["input_tokens"].as_u64().unwrap() - 10;
            let kind = format!("{}_output", call["type"].as_str().unwrap());
            let output = json!({
                "type": kind, "call_id": call["call_id"],
                "output": [{"type": "input_text", "text": "ok"}],
            });
            input.extend([reasoning, call, output]);
        }
    }
    let prompt = desk.last_prompt_text();
    let seen = ["shell", "apply_patch", "PATCH_TEXT", "mcp__docs__find", "Be brief.\n", "Be kind."];
    assert!(
        seen.iter().all(|text| prompt.contains(text)) && !prompt.contains("web_search"),
        "{prompt}"
    );
}

fn s12_many_odd_tools_are_all_in_the_prompt(family: Family) {
    let ordinary = |ask: Ask, index| {
        ask.with_tool(&format!("tool{index}"), json!({format!("key{index}x"): {"type": "integer"}}))
    };
    let mut ask = (0..37)
        .fold(Ask::new("Pick one.").at_most(2), ordinary)
        .with_tool("bare", json!({}))
        .with_tool("long", json!({"essay": {"type": "string", "maxLength": 100_000}}))
        .with_tool(
            "odd",
            json!({
                "description": {"type": "array", "uniqueItems": true, "description": "WHAT_IT_IS"},
            }),
        );
    let desk = Desk::new(family);
    for (way, chosen_tool) in
        ways().zip([None, Some("long"), Some("odd"), Some("bare")].into_iter().cycle())
    {
        ask.chosen_tool = chosen_tool;
        desk.ask(way, &ask);
        let prompt = desk.last_prompt_text();
        assert!((0..37).all(|index| prompt.contains(&format!("key{index}x"))));
        assert!(
            ["bare", "essay", "WHAT_IT_IS"].iter().all(|text| prompt.contains(text)),
            "{prompt}"
        );
    }
}

fn a_random_model_is_held_to_a_chosen_tool_and_a_schema(family: Family) {
    let properties =
        json!({"size": {"type": "string", "enum": ["S", "L"]}, "iced": {"type": "boolean"}});
    let fits = |order: &Value| {
        (order["size"] == "S" || order["size"] == "L") && order["iced"].is_boolean()
    };
    let schema = json!({
        "type": "object", "properties": properties, "required": ["size", "iced"],
        "additionalProperties": false,
    });
    let desk = Desk::new(family);
    for way in ways() {
        let ask = Ask { thinking: false, ..writer().with_tool("order", properties.clone()) };
        if way.0 != Api::Ollama {
            let answer = desk.ask(way, &Ask { chosen_tool: Some("order"), ..ask });
            assert!(matches!(answer.said().2[..], [("order", order)] if fits(order)), "{answer:?}");
            assert_eq!(answer.end, End::Calls);
        }
        let answer = desk
            .ask(way, &Ask { thinking: false, schema: Some(schema.clone()), ..Ask::new("Order.") });
        assert!(
            fits(&serde_json::from_str(&answer.text).unwrap()) && answer.end == End::Stop,
            "{answer:?}"
        );
    }
}
