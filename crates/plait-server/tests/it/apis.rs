//! What is particular to one API.

use plait_engine::{Engine, Model, Setup};
use serde_json::{Value, json};

use crate::{
    answers::{Answer, Call, events},
    asks::{Api, Ask, Say, ways},
    desk::{Desk, Settings},
    families::{Family, copy_fixture, fixture},
};

#[test]
fn every_api_makes_the_same_prompt() {
    let desk = Desk::new(Family::Thinker);
    let mut ask = Ask::new("Go.").with_tool("f", json!({"x": {"type": "string"}})).at_most(9);
    ask.says.insert(0, Say::System("Be brief.".into()));
    let calls =
        ["a", "b"].map(|id| Call { id: id.into(), name: "f".into(), arguments: json!({"x": id}) });
    ask.hear(
        &Answer {
            reasoning: "So.".into(),
            text: "Wait.".into(),
            calls: calls.into(),
            ..Answer::default()
        },
        "ok",
    );
    let first = desk.ask((Api::Chat, false), &ask);
    for way in ways() {
        let answer = desk.ask(way, &ask);
        assert_eq!((answer.said(), answer.cached), (first.said(), first.prompt - 1));
    }
}

#[test]
fn a_last_assistant_message_is_continued() {
    let (desk, mut ask) =
        (Desk::new(Family::Thinker), Ask { thinking: false, ..Ask::new("Count.") });
    ask.hear(&Answer { text: "One,".into(), ..Answer::default() }, "");
    desk.dictate(" two.<|im_end|>");
    assert_eq!(desk.ask((Api::Messages, true), &ask).text, " two.");
    assert!(desk.last_prompt_text().ends_with("One,"));
}

#[test]
fn a_call_that_was_cut_short_can_be_sent_back() {
    let desk = Desk::new(Family::Thinker);
    let call = json!({"id": "a", "function": {"name": "f", "arguments": "{\"x\": \"unfini"}});
    let messages = json!([
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "That is no JSON."},
    ]);
    desk.post(Api::Chat.route(), &json!({"messages": messages, "tools": [], "max_tokens": 1}))
        .json();
    assert!(desk.last_prompt_text().contains("{\"x\": \"unfini"));
}

fn texts(completion: &Value) -> Vec<Value> {
    let choices = completion["choices"].as_array().unwrap().iter();
    choices
        .map(|choice| choice.get("text").unwrap_or(&choice["message"]["content"]).clone())
        .collect()
}

#[test]
fn seeds_repeat_replies_and_n_varies_them() {
    let desk = Desk::new(Family::Plain);
    for route in ["/v1/chat/completions", "/v1/completions"] {
        let post = |n: usize, seed: Option<u64>, stream: bool| {
            let messages = json!([{"role": "user", "content": "Go."}]);
            let body = json!({
                "messages": messages, "prompt": "Go.", "n": n, "seed": seed, "stream": stream,
                "temperature": 5, "max_tokens": 20, "logit_bias": {"0": -100, "2": -100},
            });
            desk.post(route, &body)
        };
        let [three, one] = [3, 1].map(|n| post(n, Some(5), false).json());
        let replies = texts(&three);
        assert!(
            replies[0] == texts(&one)[0] && replies[0] != replies[1] && replies[1] != replies[2]
        );
        assert_eq!(three["usage"]["prompt_tokens"], one["usage"]["prompt_tokens"]);
        assert_eq!(three["usage"]["completion_tokens"], 60);
        assert_ne!(texts(&post(1, None, false).json()), texts(&post(1, None, false).json()));

        let chunks = events(&post(3, Some(5), true).body);
        for (index, reply) in replies.iter().enumerate() {
            let own = chunks
                .iter()
                .map(|chunk| &chunk["choices"][0])
                .filter(|choice| choice["index"] == index);
            let pieces = own.filter_map(|choice| {
                choice["text"].as_str().or(choice["delta"]["content"].as_str())
            });
            assert_eq!(pieces.collect::<String>(), *reply);
        }
    }
}

#[test]
fn completions_take_lists_of_texts_and_tokens() {
    let desk = Desk::new(Family::Plain);
    let complete = |prompt: Value| {
        desk.post("/v1/completions", &json!({"prompt": prompt, "temperature": 0, "max_tokens": 9}))
            .json()
    };
    let tokens =
        ["One", "<|im_start|>Two"].map(|text| desk.tokenizer.encode_document(text).unwrap());
    let both = complete(json!(["One", "<|im_start|>Two"]));
    assert_eq!(
        texts(&both),
        [texts(&complete(json!("One"))), texts(&complete(json!(tokens[1])))].concat()
    );
    assert_eq!(texts(&both), texts(&complete(json!(tokens))));
    assert_eq!(both["usage"]["prompt_tokens"], tokens.concat().len());
}

#[test]
fn logprobs_are_those_of_the_models_logits() {
    let desk = Desk::open(fixture("llama"), Settings::default());
    desk.dictate("Ok<|im_end|>");
    let mut body = Ask::new("Go.").body((Api::Chat, false));
    (body["logprobs"], body["top_logprobs"]) = (json!(true), json!(3));
    let entries =
        desk.post(Api::Chat.route(), &body).json()["choices"][0]["logprobs"]["content"].clone();

    let model = Model::open(fixture("llama")).unwrap();
    let mut engine = Engine::new(Setup::new(&model, &Settings::default().engine).unwrap()).unwrap();
    let mut sequence = engine.sequence();
    let logits = engine.read(&mut sequence, &desk.last_prompt(), 1).unwrap();
    let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    let is_close = |sent: &Value, logit: f32| {
        (sent["logprob"].as_f64().unwrap() - (f64::from(logit) - total)).abs() < 1e-4
    };
    assert!(is_close(&entries[0], logits[desk.tokenizer.encode_text("O").unwrap()[0] as usize]));
    assert!(is_close(
        &entries[0]["top_logprobs"][0],
        logits.iter().copied().fold(f32::MIN, f32::max)
    ));
    assert_eq!((&entries[1]["bytes"], &entries[2]), (&json!(b"k"), &Value::Null));
    assert_eq!(entries[1]["top_logprobs"].as_array().unwrap().len(), 3);

    body["stream"] = json!(true);
    let chunks = events(&desk.post(Api::Chat.route(), &body).body);
    let streamed =
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array());
    assert_eq!(streamed.flatten().cloned().collect::<Value>(), entries);
    let plain =
        desk.post("/v1/completions", &json!({"prompt": desk.last_prompt(), "logprobs": 3})).json();
    let plain = &plain["choices"][0]["logprobs"];
    assert_eq!((&plain["tokens"], &plain["text_offset"]), (&json!(["O", "k"]), &json!([0, 1])));
    assert_eq!(plain["token_logprobs"][1], entries[1]["logprob"]);
}

#[test]
fn ollama_generates_with_or_without_the_template() {
    let desk = Desk::new(Family::Thinker);
    desk.dictate(&Family::Thinker.reply("Yes."));
    let generate = |body: Value| events(&desk.post("/api/generate", &body).body);
    let whole = &generate(json!({"system": "Be brief.", "prompt": "Go.", "stream": false}))[0];
    assert_eq!(
        [&whole["thinking"], &whole["response"], &whole["done_reason"]],
        ["So.", "Yes.", "stop"]
    );
    assert!(desk.last_prompt_text().starts_with("<|im_start|>system\nBe brief."));
    let lines = generate(
        json!({"prompt": "Go.", "raw": true, "options": {"num_predict": 2, "num_ctx": 4}}),
    );
    assert_eq!(lines.iter().map(|line| &line["response"]).collect::<Vec<_>>(), ["S", "o", ""]);
    assert_eq!(desk.last_prompt_text(), "Go.");
    assert_eq!(generate(json!({"model": "any"}))[0]["done_reason"], "load");
}

#[test]
fn the_model_is_listed_with_its_served_window() {
    let desk = Desk::open(fixture("qwen3_5.gguf"), Settings::default());
    let get = |route| desk.send("GET", route, &[], b"").json();
    assert_eq!(get("/v1/models")["data"], json!([get("/v1/models/any/name")]));
    assert_eq!(get("/v1/models")["data"][0]["id"], "qwen3_5");
    let tag = &get("/api/tags")["models"][0];
    assert_eq!([&tag["model"], &tag["details"]["format"]], ["qwen3_5", "gguf"]);
    assert_eq!(tag["size"], fixture("qwen3_5.gguf").metadata().unwrap().len());
    let shown = desk.post("/api/show", &json!({"model": "any"})).json();
    let family = tag["details"]["family"].as_str().unwrap();
    assert_eq!(shown["model_info"][format!("{family}.context_length")], 16_000);
    assert_eq!(shown["capabilities"], json!(["completion", "tools"]));
    assert!(get("/api/version")["version"].is_string() && get("/health")["status"] == "ok");
}

#[test]
fn a_model_without_a_template_only_continues_text() {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("llama", folder.path());
    std::fs::write(folder.path().join("tokenizer_config.json"), "{}").unwrap();
    let desk = Desk::open(folder.path().into(), Settings::default());
    desk.post(Api::Chat.route(), &Ask::new("Go.").body((Api::Chat, true)))
        .refuses(400, &["no chat template"]);
    let completion =
        desk.post("/v1/completions", &json!({"prompt": "Go.", "max_tokens": 1})).json();
    assert_eq!(completion["usage"]["completion_tokens"], 1);
}

#[test]
fn metrics_add_up_to_the_usage() {
    let desk = Desk::new(Family::Thinker);
    desk.dictate(&Family::Thinker.reply("Yes."));
    let answers: Vec<_> = ways().map(|way| desk.ask(way, &Ask::new(format!("{way:?}")))).collect();
    let sum = |count: fn(&Answer) -> usize| answers.iter().map(count).sum::<usize>();
    assert_eq!(desk.metric("cached_tokens_total"), sum(|answer| answer.cached));
    assert_eq!(desk.metric("read_tokens_total"), sum(|answer| answer.prompt - answer.cached));
    assert_eq!(desk.metric("generated_tokens_total"), sum(|answer| answer.generated));
    for name in [
        "requests_total{end=\"stop\"}",
        "first_token_seconds_count",
        "first_token_seconds_bucket{le=\"+Inf\"}",
    ] {
        assert_eq!(desk.metric(name), 8);
    }
}

#[test]
fn markdown_keeps_html_as_text_and_loads_nothing() {
    let text = "*a* <b onclick=x>b</b> [c](javascript:x) ![d](https://a.test/d.png)";
    let steps = Desk::new(Family::Plain).post("/page/markdown", &json!({"text": text})).json();
    let steps = steps.as_array().unwrap();
    assert_eq!(
        steps.iter().filter_map(Value::as_str).collect::<String>(),
        "a <b onclick=x>b</b> c d"
    );
    assert_eq!(
        steps.iter().filter_map(|step| step[0].as_str()).collect::<Vec<_>>(),
        ["p", "em", "span", "a"]
    );
}
