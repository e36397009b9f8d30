//! One reply, as a strict client of each API reads it.

use serde_json::{Value, json};

use crate::{
    asks::{Api, Way},
    desk::Response,
};

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub reasoning: String,
    pub text: String,
    /// Those that a client would run.
    pub calls: Vec<Call>,
    pub logprobs: Vec<Value>,
    pub end: End,
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum End {
    #[default]
    Stop,
    Calls,
    Length,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

fn append(whole: &mut Value, piece: &Value) {
    *whole = json!(text(whole).to_owned() + text(piece));
}

/// The JSON of a stream's events or lines. An event's name must be its type.
pub fn events(stream: &str) -> Vec<Value> {
    let (mut name, mut events) = (None, Vec::new());
    for line in stream.lines().filter(|&line| !matches!(line, "" | ": working" | "data: [DONE]")) {
        if let Some(own) = line.strip_prefix("event: ") {
            name = Some(own);
            continue;
        }
        let event: Value =
            serde_json::from_str(line.strip_prefix("data: ").unwrap_or(line)).unwrap();
        assert_eq!(name.take(), event["type"].as_str());
        events.push(event);
    }
    events
}

impl Answer {
    #[track_caller]
    pub fn read((api, stream): Way, response: &Response) -> Self {
        assert_eq!(response.status, 200, "{}", response.body);
        let whole = match api {
            _ if !stream => response.json(),
            Api::Chat => {
                assert!(response.body.ends_with("data: [DONE]\n\n"), "{}", response.body);
                gather_chunks(&events(&response.body))
            }
            Api::Responses => gather_items(&events(&response.body)),
            Api::Messages => gather_blocks(&events(&response.body)),
            Api::Ollama => gather_lines(&events(&response.body)),
        };
        let (mut answer, usage) = (Self::default(), &whole["usage"]);
        let (end, counts) = match api {
            Api::Chat => {
                answer.add_message(&whole["choices"][0]["message"], "reasoning_content");
                answer.logprobs = items(&whole["choices"][0]["logprobs"]["content"]).into();
                let cached = &usage["prompt_tokens_details"]["cached_tokens"];
                let counts = [&usage["prompt_tokens"], cached, &usage["completion_tokens"]];
                (&whole["choices"][0]["finish_reason"], counts)
            }
            Api::Ollama => {
                answer.add_message(&whole["message"], "thinking");
                answer.logprobs = items(&whole["logprobs"]).into();
                let keys = ["prompt_eval_count", "prompt_eval_cached_count", "eval_count"];
                (&whole["done_reason"], keys.map(|key| &whole[key]))
            }
            Api::Responses => {
                items(&whole["output"]).iter().for_each(|item| answer.add_piece(item));
                let cached = &usage["input_tokens_details"]["cached_tokens"];
                (&whole["status"], [&usage["input_tokens"], cached, &usage["output_tokens"]])
            }
            Api::Messages => {
                items(&whole["content"]).iter().for_each(|block| answer.add_piece(block));
                let keys = ["input_tokens", "cache_read_input_tokens", "output_tokens"];
                (&whole["stop_reason"], keys.map(|key| &usage[key]))
            }
        };
        [answer.prompt, answer.cached, answer.generated] = counts.map(number);
        if api == Api::Messages {
            answer.prompt += answer.cached + number(&usage["cache_creation_input_tokens"]);
        }
        answer.end = match (api, text(end)) {
            (Api::Ollama, "stop") | (Api::Responses, "completed") if !answer.calls.is_empty() => {
                End::Calls
            }
            (Api::Chat, "tool_calls") | (Api::Messages, "tool_use") => End::Calls,
            (_, "stop" | "completed" | "end_turn" | "stop_sequence") => End::Stop,
            (_, "length" | "incomplete" | "max_tokens") => End::Length,
            _ => panic!("{whole}"),
        };
        answer
    }

    /// What it says, without its counts and ids.
    pub fn said(&self) -> (&str, &str, Vec<(&str, &Value)>) {
        let calls = self.calls.iter().map(|call| (&*call.name, &call.arguments));
        (&self.reasoning, &self.text, calls.collect())
    }

    /// The two have the same tokens, each as likely to the last bit.
    #[track_caller]
    pub fn assert_same(&self, other: &Self) {
        assert!(!self.logprobs.is_empty());
        assert_eq!((self.said(), &self.logprobs), (other.said(), &other.logprobs));
    }

    fn add_message(&mut self, message: &Value, reasoning_field: &str) {
        (self.reasoning, self.text) =
            (text(&message[reasoning_field]).into(), text(&message["content"]).into());
        for call in items(&message["tool_calls"]) {
            self.add_call(&call["id"], &call["function"]["name"], &call["function"]["arguments"]);
        }
    }

    fn add_piece(&mut self, piece: &Value) {
        match text(&piece["type"]) {
            "thinking" => self.reasoning += text(&piece["thinking"]),
            "reasoning" => self.reasoning += text(&piece["content"][0]["text"]),
            "text" => self.text += text(&piece["text"]),
            "message" => self.text += text(&piece["content"][0]["text"]),
            "tool_use" => self.add_call(&piece["id"], &piece["name"], &piece["input"]),
            "function_call" => {
                self.add_call(&piece["call_id"], &piece["name"], &piece["arguments"])
            }
            _ => panic!("{piece}"),
        }
    }

    /// A client cannot run a call whose arguments it cannot parse.
    fn add_call(&mut self, id: &Value, name: &Value, arguments: &Value) {
        let arguments = arguments.as_str().map_or(Ok(arguments.clone()), serde_json::from_str);
        let (id, name) = (id.as_str().unwrap().into(), name.as_str().unwrap().into());
        self.calls.extend(arguments.map(|arguments| Call { id, name, arguments }));
    }
}

fn gather_chunks(chunks: &[Value]) -> Value {
    let (last, chunks) = chunks.split_last().unwrap();
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    let (mut message, mut calls, mut reason) = (json!({}), Vec::<Value>::new(), Value::Null);
    for choice in chunks.iter().map(|chunk| &chunk["choices"][0]) {
        assert!(reason.is_null(), "{choice} follows the end");
        reason = choice["finish_reason"].clone();
        for key in ["content", "reasoning_content"] {
            append(&mut message[key], &choice["delta"][key]);
        }
        for call in items(&choice["delta"]["tool_calls"]) {
            match calls.get_mut(number(&call["index"])) {
                Some(own) => {
                    append(&mut own["function"]["arguments"], &call["function"]["arguments"])
                }
                None => calls.push(call.clone()),
            }
        }
    }
    message["tool_calls"] = calls.into();
    let logprobs =
        chunks.iter().flat_map(|chunk| items(&chunk["choices"][0]["logprobs"]["content"]));
    let logprobs = json!({"content": logprobs.collect::<Vec<_>>()});
    let choice = json!({"message": message, "logprobs": logprobs, "finish_reason": reason});
    json!({"choices": [choice], "usage": last["usage"]})
}

fn gather_lines(lines: &[Value]) -> Value {
    let mut whole = lines.last().unwrap().clone();
    assert!(lines.iter().rev().enumerate().all(|(index, line)| line["done"] == (index == 0)));
    whole["logprobs"] = lines.iter().flat_map(|line| items(&line["logprobs"])).cloned().collect();
    let messages = || lines.iter().map(|line| &line["message"]);
    let joined = |key| messages().map(|message| text(&message[key])).collect::<String>();
    let calls: Vec<_> = messages().flat_map(|message| items(&message["tool_calls"])).collect();
    whole["message"] =
        json!({"content": joined("content"), "thinking": joined("thinking"), "tool_calls": calls});
    whole
}

fn gather_blocks(events: &[Value]) -> Value {
    let [start, events @ .., delta, stop] = events else { panic!("{events:?}") };
    let kinds = [start, delta, stop].map(|event| text(&event["type"]));
    assert_eq!(kinds, ["message_start", "message_delta", "message_stop"]);
    let (mut blocks, mut open) = (Vec::new(), None);
    for event in events.iter().filter(|event| event["type"] != "ping") {
        assert_eq!(event["index"], blocks.len());
        match (text(&event["type"]), &event["delta"]) {
            ("content_block_start", _) => {
                assert!(open.replace(event["content_block"].clone()).is_none())
            }
            ("content_block_stop", _) => blocks.push(open.take().unwrap()),
            (_, delta) if delta["type"] == "input_json_delta" => {
                append(&mut open.as_mut().unwrap()["input"], &delta["partial_json"]);
            }
            (_, delta) => {
                let key = text(&delta["type"]).strip_suffix("_delta").unwrap();
                append(&mut open.as_mut().unwrap()[key], &delta[key]);
            }
        }
    }
    assert!(open.is_none());
    json!({
        "content": blocks, "stop_reason": delta["delta"]["stop_reason"],
        "usage": delta["usage"],
    })
}

/// Checks that the deltas add up to the items, and the items to the response.
pub fn gather_items(events: &[Value]) -> Value {
    assert_eq!(events[0]["type"], "response.created");
    let (mut done, mut open) = (Vec::new(), None);
    for (index, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], index);
        let item = &event["item"];
        match text(&event["type"]) {
            "response.output_item.added" => {
                assert!(open.replace((&item["id"], String::new())).is_none())
            }
            "response.output_item.done" => {
                let whole = [&item["content"][0]["text"], &item["arguments"], &item["input"]];
                assert_eq!(open.take(), Some((&item["id"], whole.map(text).concat())));
                assert_eq!(event["output_index"], done.len());
                done.push(item.clone());
            }
            kind if kind.ends_with(".delta") => {
                let (id, whole) = open.as_mut().unwrap();
                assert_eq!(*id, &event["item_id"]);
                assert_eq!(event["content_index"] == 0, kind.contains("_text"));
                *whole += text(&event["delta"]);
            }
            _ => {}
        }
    }
    let last = events.last().unwrap();
    assert_eq!(last["type"], format!("response.{}", text(&last["response"]["status"])));
    assert_eq!(last["response"]["output"], Value::from(done));
    last["response"].clone()
}
