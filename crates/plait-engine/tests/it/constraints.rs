//! Grammars, bias and logprobs, alone and beside other requests and drafts.

use std::{collections::BTreeMap, fs, sync::Arc};

use plait_engine::{
    Chat, Conversation, End, Event, Message, Model, OutputFormat, Request, Sampling,
    SamplingDefaults, Speculation, ToolChoice,
};
use serde_json::{Value, json};

use crate::{desk::request, engine, fixtures, model, on_cpu, tokens};

fn chat(model: &Model) -> Chat {
    Chat::load(model.checkpoint(), Arc::new(model.tokenizer().unwrap())).unwrap()
}

#[test]
fn a_grammar_holds_whatever_else_is_in_the_step() {
    let model = model("qwen3_5");
    let (chat, schema) = (
        chat(&model),
        json!({
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 5}, "days": {"enum": [1, 2]}},
            "required": ["city", "days"],
            "additionalProperties": false,
        }),
    );
    let asked = Conversation { messages: vec![Message::user("Hi")], ..Conversation::default() };
    let tools = serde_json::from_value(json!([{"name": "plan", "parameters": schema}])).unwrap();
    let turns = [
        Conversation { format: OutputFormat::JsonSchema(schema), ..asked.clone() },
        Conversation { tools, tool_choice: ToolChoice::Named("plan".into()), ..asked },
    ]
    .map(|conversation| chat.prepare(conversation).unwrap());
    let (mut alone, mut busy) = (engine(&model, &on_cpu()), engine(&model, &on_cpu()));
    alone.speculate(Speculation::Off, None).unwrap();
    let (mut expected, mut requests) = (Vec::new(), Vec::new());
    for (turn, seed) in turns.iter().flat_map(|turn| (0..4).map(move |seed| (turn, seed))) {
        let request = Request {
            sampling: Sampling { temperature: seed as f32, top_k: 20, seed, ..Sampling::GREEDY },
            tokenizer: Some(chat.tokenizer().clone()),
            grammar: chat.grammar(turn).unwrap(),
            ..request(&turn.prompt.tokens, 300)
        };
        let (mut reply, mut parser) = (alone.reply(request.clone()).unwrap(), chat.parser(turn));
        reply.rest().unwrap();
        reply.tokens().iter().for_each(|&token| drop(parser.push(token)));
        let read = parser.finish().1;
        let value: Value = match read.end {
            End::ToolCalls => read.message.tool_calls[0].function.arguments.clone().into(),
            _ => serde_json::from_str(&read.message.content).unwrap(),
        };
        assert!(value["city"].as_str().unwrap().chars().count() <= 5 && value["days"].is_u64());
        expected.push(read.tokens);
        requests.push(request);
    }
    // The second time, the first replies are there to draft from.
    let mut accepted = 0;
    for _ in 0..2 {
        let submit = |request: &Request| (busy.submit(request.clone()).unwrap(), Vec::new());
        let mut replies: BTreeMap<_, _> = requests.iter().map(submit).collect();
        while busy.step(|request, event| match event {
            Event::Token { id, .. } => replies.get_mut(&request).unwrap().push(id),
            Event::Finished(_, usage) => accepted += usage.accepted,
            _ => {}
        }) {}
        assert_eq!(Vec::from_iter(replies.into_values()), expected);
    }
    assert!(accepted > 0);
    let unfit =
        Request { forced: chat.tokenizer().encode_text("x").unwrap(), ..requests.remove(0) };
    assert!(alone.reply(unfit).unwrap().rest().unwrap_err().to_string().contains("does not allow"));
}

#[test]
fn a_bias_forces_or_bans_a_token() {
    let mut engine = engine(&model("llama"), &on_cpu());
    let mut answer = |logit_bias, temperature| {
        let sampling = Sampling { temperature, ..Sampling::GREEDY };
        let mut reply =
            engine.reply(Request { logit_bias, sampling, ..request(&tokens(9, 0), 20) })?;
        reply.rest().map(|_| reply.tokens().to_vec())
    };
    let usual = answer(vec![], 0.0).unwrap();
    assert_eq!(answer(vec![(77, 100.0)], 1.0).unwrap(), [77; 20]);
    assert_eq!(answer(vec![(usual[0], 0.0)], 0.0).unwrap(), usual);
    let ban = (0..200).map(|token| (token, -100.0)).collect();
    assert!(answer(ban, 100.0).unwrap().iter().all(|&token| token >= 200));
    for (bias, words) in [((9999, 1.0), "9999"), ((5, 101.0), "101"), ((5, f32::NAN), "NaN")] {
        assert!(answer(vec![bias], 0.0).unwrap_err().to_string().contains(words));
    }
}

#[test]
fn logprobs_are_the_models_own() {
    let mut engine = engine(&model("llama"), &on_cpu());
    let sampling = Sampling { temperature: 3.0, presence_penalty: 2.0, ..Sampling::GREEDY };
    let asked = Request { sampling, ..request(&tokens(9, 0), 10) };
    assert!(engine.submit(Request { logprobs: Some(21), ..asked.clone() }).is_err());
    for count in [0, 1, 20] {
        engine.submit(Request { logprobs: Some(count), ..asked.clone() }).unwrap();
        let mut told = 0;
        while engine.step(|_, event| {
            let Event::Token { id, logits, logprobs: Some(logprobs) } = event else { return };
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            let mut order: Vec<u32> = (0..logits.len() as u32).collect();
            order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            assert!(logprobs.top.iter().map(|top| top.0).eq(order.into_iter().take(count)));
            for &(token, logprob) in logprobs.top.iter().chain([&(id, logprobs.chosen)]) {
                assert!((f64::from(logits[token as usize] - logprob) - total).abs() < 1e-4);
            }
            told += 1;
        }) {}
        assert_eq!(told, 10);
    }
}

#[test]
fn logits_that_nobody_wants_are_left_out() {
    let mut engine = engine(&model("llama"), &on_cpu());
    engine.submit(Request { wants_logits: false, ..request(&tokens(9, 0), 3) }).unwrap();
    let mut lengths = Vec::new();
    while engine.step(|_, event| {
        if let Event::Token { logits, .. } = event {
            lengths.push(logits.len());
        }
    }) {}
    assert_eq!(lengths, [0; 3]);
}

#[test]
fn a_bad_recommendation_names_its_file_unless_it_is_overridden() {
    let folder = tempfile::tempdir().unwrap();
    for file in fixtures().join("llama").read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    fs::write(folder.path().join("generation_config.json"), r#"{"temperature": -2}"#).unwrap();
    let model = Model::open(folder.path()).unwrap();
    let message = Sampling::recommended(&model).unwrap_err().to_string();
    assert!(message.contains("generation_config.json, the temperature") && message.contains("-2"));
    let chosen = |temperature| {
        let chosen = SamplingDefaults { temperature: Some(temperature), ..Default::default() };
        Sampling::recommended_except(&model, chosen)
    };
    assert_eq!(chosen(0.5).unwrap().temperature, 0.5);
    assert!(chosen(-1.0).unwrap_err().to_string().starts_with("the temperature"));
}
