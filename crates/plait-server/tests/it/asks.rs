//! One conversation, as a client of each API sends it.

use serde_json::{Value, json};

use crate::{answers::Answer, desk::Desk};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
    Ollama,
}

/// An API, and whether it streams.
pub type Way = (Api, bool);

impl Api {
    pub const ALL: [Self; 4] = [Self::Chat, Self::Responses, Self::Messages, Self::Ollama];

    pub fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages?beta=true",
            Self::Ollama => "/api/chat",
        }
    }
}

/// The ways that give logprobs.
pub const TRACED: [Way; 4] =
    [(Api::Chat, false), (Api::Ollama, true), (Api::Chat, true), (Api::Ollama, false)];

pub fn ways() -> impl Iterator<Item = Way> + Clone {
    Api::ALL.into_iter().flat_map(|api| [(api, false), (api, true)])
}

#[derive(Clone)]
pub enum Say {
    System(String),
    User(String),
    Reply(Answer),
    /// A call's id, and its result.
    Result(String, String),
}

/// Asks for a greedy reply.
#[derive(Clone)]
pub struct Ask {
    pub says: Vec<Say>,
    /// Each tool's name, and its properties.
    pub tools: Vec<(String, Value)>,
    pub max_tokens: usize,
    pub thinking: bool,
    pub logprobs: bool,
    pub stop: Vec<String>,
    pub chosen_tool: Option<&'static str>,
    pub schema: Option<Value>,
}

impl Ask {
    pub fn new(question: impl Into<String>) -> Self {
        Self {
            says: vec![Say::User(question.into())],
            tools: Vec::new(),
            max_tokens: 1000,
            thinking: true,
            logprobs: false,
            stop: Vec::new(),
            chosen_tool: None,
            schema: None,
        }
    }

    pub fn with_tool(mut self, name: &str, properties: Value) -> Self {
        self.tools.push((name.into(), properties));
        self
    }

    pub fn at_most(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Asks for logprobs, which tell replies apart even where their bytes are no text.
    pub fn traced(self, max_tokens: usize) -> Self {
        Self { max_tokens, logprobs: true, ..self }
    }

    /// Adds a reply, and a result for each of its calls.
    pub fn hear(&mut self, answer: &Answer, result: &str) {
        self.says.push(Say::Reply(answer.clone()));
        self.says
            .extend(answer.calls.iter().map(|call| Say::Result(call.id.clone(), result.into())));
    }

    pub fn body(&self, (api, stream): Way) -> Value {
        let messages: Value = self.says.iter().flat_map(|say| say.spelled(api)).collect();
        let tools: Value = self.tools.iter().map(|(name, all)| declare(api, name, all)).collect();
        let Self { max_tokens, thinking, stop, chosen_tool, schema, .. } = self;
        let effort = if *thinking { "high" } else { "none" };
        let format = schema.as_ref().map(|schema| json!({"type": "json_schema", "schema": schema}));
        let nest = |kind: &str, inner: Value| json!({"type": kind, kind: inner});
        let think = if *thinking { json!(effort) } else { json!(false) };
        let mut body = match api {
            Api::Chat => json!({
                "messages": messages, "max_completion_tokens": max_tokens, "stop": stop,
                "reasoning_effort": effort, "stream_options": {"include_usage": true},
                "tool_choice": chosen_tool.map(|name| nest("function", json!({"name": name}))),
                "response_format": format.map(|format| nest("json_schema", format)),
            }),
            Api::Responses => json!({
                "input": messages, "max_output_tokens": max_tokens, "reasoning": {"effort": effort},
                "tool_choice": chosen_tool.map(|name| json!({"type": "function", "name": name})),
                "text": {"format": format},
            }),
            Api::Messages => json!({
                "messages": messages, "max_tokens": max_tokens, "stop_sequences": stop,
                "thinking": {"type": if *thinking { "adaptive" } else { "disabled" }},
                "tool_choice": chosen_tool.map(|name| json!({"type": "tool", "name": name})),
                "output_config": {"format": format},
            }),
            Api::Ollama => json!({
                "messages": messages, "think": think, "format": schema,
                "options": {"num_predict": max_tokens, "stop": stop, "temperature": 0},
            }),
        };
        body["logprobs"] = json!(self.logprobs);
        (body["model"], body["tools"]) = (json!("any name"), tools);
        (body["stream"], body["temperature"]) = (json!(stream), json!(0));
        body
    }
}

fn declare(api: Api, name: &str, properties: &Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let schema = json!({
        "type": "object", "properties": properties, "required": required,
        "additionalProperties": false,
    });
    let mut function = json!({"name": name, "description": "Does it."});
    function[if api == Api::Messages { "input_schema" } else { "parameters" }] = schema;
    match api {
        Api::Chat | Api::Ollama => return json!({"type": "function", "function": function}),
        Api::Responses => function["type"] = json!("function"),
        Api::Messages => {}
    }
    function
}

impl Say {
    fn spelled(&self, api: Api) -> Vec<Value> {
        vec![match (self, api) {
            (Self::Reply(answer), _) => return answer.spelled(api),
            (Self::System(text), Api::Responses) => json!({"role": "developer", "content": text}),
            (Self::System(text), _) => json!({"role": "system", "content": text}),
            (Self::User(text), Api::Ollama) => json!({"role": "user", "content": text}),
            (Self::User(text), _) => {
                let kind = if api == Api::Responses { "input_text" } else { "text" };
                json!({"role": "user", "content": [{"type": kind, "text": text}]})
            }
            (Self::Result(id, text), Api::Chat) => {
                json!({"role": "tool", "tool_call_id": id, "content": text})
            }
            (Self::Result(_, text), Api::Ollama) => json!({"role": "tool", "content": text}),
            (Self::Result(id, text), Api::Responses) => {
                json!({"type": "function_call_output", "call_id": id, "output": text})
            }
            (Self::Result(id, text), Api::Messages) => {
                let result = json!({"type": "tool_result", "tool_use_id": id, "content": text});
                json!({"role": "user", "content": [result]})
            }
        }]
    }
}

impl Answer {
    /// As a client sends it back: with the arguments' keys reversed and their white space changed.
    fn spelled(&self, api: Api) -> Vec<Value> {
        let Self { reasoning, text, calls, .. } = self;
        let calls = calls.iter().map(|call| {
            let (id, name) = (&call.id, &call.name);
            let members = call.arguments.as_object().unwrap().clone();
            let object = Value::from_iter(members.into_iter().rev());
            let text = format!("{object:#}");
            match api {
                Api::Chat => json!({
                    "id": id, "type": "function",
                    "function": {"name": name, "arguments": text},
                }),
                Api::Ollama => json!({"function": {"name": name, "arguments": object}}),
                Api::Responses => json!({
                    "type": "function_call", "call_id": id, "name": name, "arguments": text,
                }),
                Api::Messages => json!({
                    "type": "tool_use", "id": id, "name": name, "input": object,
                }),
            }
        });
        let pieces = |thought: Value, said: Value| {
            let pieces = [(reasoning, thought), (text, said)].into_iter();
            let pieces = pieces.filter(|(text, _)| !text.is_empty()).map(|(_, piece)| piece);
            pieces.chain(calls.clone()).collect::<Vec<_>>()
        };
        match api {
            Api::Chat | Api::Ollama => vec![json!({
                "role": "assistant",
                "content": (!text.is_empty()).then_some(text),
                if api == Api::Chat { "reasoning_content" } else { "thinking" }: reasoning,
                "tool_calls": calls.clone().collect::<Value>(),
            })],
            Api::Responses => pieces(
                json!({
                    "type": "reasoning", "summary": [],
                    "content": [{"type": "reasoning_text", "text": reasoning}],
                }),
                json!({"role": "assistant", "content": [{"type": "output_text", "text": text}]}),
            ),
            Api::Messages => {
                let thought = json!({"type": "thinking", "thinking": reasoning, "signature": ""});
                let content = pieces(thought, json!({"type": "text", "text": text}));
                vec![json!({"role": "assistant", "content": content})]
            }
        }
    }
}

impl Desk {
    #[track_caller]
    pub fn ask(&self, way: Way, ask: &Ask) -> Answer {
        println!("{way:?}");
        Answer::read(way, &self.post(way.0.route(), &ask.body(way)))
    }

    #[track_caller]
    pub fn count_tokens(&self, ask: &Ask) -> usize {
        let count =
            self.post("/v1/messages/count_tokens", &ask.body((Api::Messages, false))).json();
        count["input_tokens"].as_u64().unwrap() as usize
    }
}
