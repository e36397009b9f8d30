//! Small models that chat as each family does.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// A template that knows neither tools nor reasoning.
    Plain,
    /// Qwen 3.5's syntax in a template of our own.
    Thinker,
    DeepSeek,
    Rwkv,
    Qwen,
    Gemma,
    Glm,
}

use Family::*;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

pub fn copy_fixture(name: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
}

impl Family {
    pub const OWN: [Self; 4] = [Plain, Thinker, DeepSeek, Rwkv];
    pub const PUBLISHED: [Self; 3] = [Qwen, Gemma, Glm];

    /// The fixture, and its added tokens: padding, the start, the turn's end, and others.
    fn parts(self) -> (&'static str, &'static str) {
        let chatml =
            "<|endoftext|> <|im_start|> <|im_end|> <think> </think> <tool_call> </tool_call>";
        match self {
            Plain => ("llama", "<|endoftext|> <|im_start|> <|im_end|>"),
            Thinker | Qwen => ("qwen3_5", chatml),
            Rwkv => ("rwkv7", "<pad> <s> </s>"),
            DeepSeek => (
                "deepseek_v4",
                "<pad> <｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜> \
                 <think> </think> ｜DSML｜",
            ),
            Gemma => (
                "gemma4_e",
                "<|turn> <bos> <turn|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> \
                 <|\"|> <|channel> <channel|> <|think|>",
            ),
            Glm => (
                "glm_moe_dsa",
                "<|system|> <|assistant|> <|user|> <|observation|> <think> </think> <tool_call> \
                 </tool_call>",
            ),
        }
    }

    fn template(self) -> Option<String> {
        let published = |variable: &str, file: &str| {
            let folder = env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set"));
            fs::read_to_string(Path::new(&folder).join(file)).unwrap()
        };
        Some(match self {
            DeepSeek | Rwkv => return None,
            Plain => {
                read_json(&fixture("llama/tokenizer_config.json"))["chat_template"].as_str()?.into()
            }
            Thinker => {
                include_str!("../../../plait-text/tests/fixtures/dialects/qwen.jinja").into()
            }
            Qwen => published("PLAIT_LLAMA_CPP", "models/templates/Qwen3.5-4B.jinja"),
            Gemma => published("PLAIT_LLAMA_CPP", "models/templates/google-gemma-4-31B-it.jinja"),
            Glm => published("PLAIT_TRL", "trl/chat_templates/glm5_2.jinja"),
        })
    }

    /// Writes the model. Its added tokens take the places of the fixture's last merges.
    pub fn write_model(self, folder: &Path) {
        let (fixture, added) = self.parts();
        copy_fixture(fixture, folder);
        let mut tokenizer = read_json(&folder.join("tokenizer.json"));
        let added: Vec<_> = added.split(' ').collect();
        let (model, replaced) = (&mut tokenizer["model"], added.len() - 3);
        let merges = model["merges"].as_array_mut().unwrap();
        merges.truncate(merges.len() - replaced);
        let vocabulary = model["vocab"].as_object_mut().unwrap();
        let end = (vocabulary.len() - replaced) as u64;
        vocabulary.retain(|_, id| (3..end).contains(&id.as_u64().unwrap()));
        let pattern = tokenizer["added_tokens"][0].clone();
        let describe = |(id, text): (u64, &&str)| {
            let mut token = pattern.clone();
            let is_markup =
                ["think>", "tool_call>", "DSML｜"].iter().any(|end| text.ends_with(end));
            (token["id"], token["content"]) = (json!(id), json!(text));
            token["special"] = json!(self == Gemma || !is_markup);
            token
        };
        tokenizer["added_tokens"] = (0..3).chain(end..).zip(&added).map(describe).collect();
        let settings =
            json!({"bos_token": added[1], "eos_token": added[2], "chat_template": self.template()});
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
        fs::write(folder.join("tokenizer_config.json"), settings.to_string()).unwrap();
    }

    /// What ends a reply that has no call.
    pub fn end(self) -> &'static str {
        if self == Rwkv { "\n\nUser:" } else { self.parts().1.split(' ').nth(2).unwrap() }
    }

    pub fn end_after_call(self) -> &'static str {
        match self {
            Gemma => "<|tool_response>",
            Glm => "<|observation|>",
            _ => self.end(),
        }
    }

    /// How a reply goes on from a prompt that has thinking on, and how its reasoning ends.
    pub fn reasoning_tags(self) -> (&'static str, &'static str) {
        match self {
            Plain => ("<think>", "</think>"),
            Thinker | Qwen => ("", "\n</think>\n\n"),
            DeepSeek | Glm => ("", "</think>"),
            Rwkv => (">", "</think>\n"),
            Gemma => ("<|channel>thought\n", "\n<channel|>"),
        }
    }

    pub fn reasoned(self, reasoning: &str) -> String {
        let (open, close) = self.reasoning_tags();
        format!("{open}{reasoning}{close}")
    }

    /// How a reply goes on from a prompt that has thinking off.
    pub fn unreasoned(self) -> &'static str {
        if self == Rwkv { ">\n" } else { "" }
    }

    pub fn call(self, name: &str, arguments: &Value) -> String {
        let each = |spell: &dyn Fn(&str, &Value, String) -> String| -> Vec<String> {
            let bare = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
            let members = arguments.as_object().unwrap().iter();
            members.map(|(key, value)| spell(key, value, bare(value))).collect()
        };
        let object = json!({"name": name, "arguments": arguments});
        match self {
            Plain => format!("<tool_call>\n{object}\n</tool_call>"),
            Rwkv => format!("```json\n{object}\n```"),
            Thinker | Qwen => {
                let all =
                    each(&|key, _, bare| format!("<parameter={key}>\n{bare}\n</parameter>\n"));
                format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", all.concat())
            }
            Glm => {
                let all = each(&|key, _, bare| {
                    format!("<arg_key>{key}</arg_key><arg_value>{bare}</arg_value>")
                });
                format!("<tool_call>{name}{}</tool_call>", all.concat())
            }
            Gemma => {
                let all = each(&|key, value, bare| match value {
                    Value::String(_) => format!("{key}:<|\"|>{bare}<|\"|>"),
                    _ => format!("{key}:{bare}"),
                });
                format!("<|tool_call>call:{name}{{{}}}<tool_call|>", all.join(","))
            }
            DeepSeek => {
                let all = each(&|key, value, bare| {
                    let (tag, string) = ("｜DSML｜parameter", value.is_string());
                    format!("<{tag} name=\"{key}\" string=\"{string}\">{bare}</{tag}>\n")
                });
                let invoke =
                    format!("<｜DSML｜invoke name=\"{name}\">\n{}</｜DSML｜invoke>", all.concat());
                format!("<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>")
            }
        }
    }

    /// Whether the template shows the model its reasoning again, once a tool has answered.
    pub fn keeps_reasoning(self) -> bool {
        !matches!(self, Plain | Rwkv)
    }

    /// A whole reply that ends in a call, and has reasoning if the template keeps that.
    pub fn agent_reply(self, name: &str, arguments: &Value) -> String {
        let start =
            if self.keeps_reasoning() { self.reasoned("So.") } else { self.unreasoned().into() };
        format!("{start}{}{}", self.call(name, arguments), self.end_after_call())
    }

    /// A whole reply, with thinking on, that ends in a call.
    pub fn reply_with_call(self, name: &str, arguments: &Value) -> String {
        format!("{}{}{}", self.reasoned("So."), self.call(name, arguments), self.end_after_call())
    }

    /// A whole reply, with thinking on.
    pub fn reply(self, text: &str) -> String {
        format!("{}{text}{}", self.reasoned("So."), self.end())
    }
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}
