//! Models without weights, and replies in their syntax, written without the crate's own table.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use plait_text::{Chat, Message, Tokenizer, ToolCall};
use serde_json::{Value, json};

use crate::{Folder, fixture, outside, tokenizer_of};

pub struct Model {
    pub name: String,
    pub chat: Chat,
    /// The token that ends a turn without calls, and the one after calls.
    pub stop: u32,
    stop_after_calls: u32,
    single_bytes: [u32; 256],
}

pub fn each(models: &[Model], check: fn(&Model)) {
    for model in models {
        println!("{}", model.name);
        check(model);
    }
}

const CHATML: [&str; 2] = ["<|im_end|>"; 2];
const DEEPSEEK: [&str; 2] = ["<｜end▁of▁sentence｜>"; 2];

/// A small vocabulary with more added tokens.
fn vocabulary(control: &[&str], markup: &[&str]) -> Arc<Tokenizer> {
    let text = fs::read(fixture("qwen35/tokenizer.json")).unwrap();
    let mut file: Value = serde_json::from_slice(&text).unwrap();
    let added = file["added_tokens"].as_array_mut().unwrap();
    let first = tokenizer_of(&fixture("qwen35/config.json")).vocabulary_size();
    for (id, token) in (first..).zip(control.iter().chain(markup)) {
        added.push(json!({"id": id, "content": token, "special": control.contains(token)}));
    }
    let folder = Folder::new("qwen35", &[("tokenizer.json", &file.to_string())]);
    Arc::new(Tokenizer::load(&folder.checkpoint()).unwrap())
}

fn deepseek_vocabulary() -> Arc<Tokenizer> {
    vocabulary(
        &["<｜begin▁of▁sentence｜>", DEEPSEEK[0]],
        &["<｜User｜>", "<｜Assistant｜>", "｜DSML｜"],
    )
}

fn world() -> Arc<Tokenizer> {
    Arc::new(tokenizer_of(&fixture("rwkv/config.json")))
}

pub fn small() -> Vec<Model> {
    let own = |name: &str| fixture(&format!("dialects/{name}.jinja"));
    let chatml = vocabulary(&[], &[]);
    let built_in = |config: &str| Folder::new("rwkv", &[("config.json", config)]);
    vec![
        Model::of(
            &own("qwen"),
            &vocabulary(&[], &["<tool_call>", "</tool_call>"]),
            CHATML,
            "Qwen 3.5",
        ),
        Model::of(
            &own("gemma"),
            &vocabulary(&["<|tool_call>", "<tool_call|>", "<|\"|>"], &[]),
            CHATML,
            "Gemma 4",
        ),
        Model::of(&own("glm"), &chatml, CHATML, "GLM 5"),
        Model::of(&own("plain"), &chatml, CHATML, "Hermes"),
        Model::new(
            "deepseek",
            &built_in(r#"{"model_type": "deepseek_v4"}"#),
            &deepseek_vocabulary(),
            DEEPSEEK,
        ),
        Model::new(
            "rwkv",
            &built_in(r#"{"model_type": "rwkv7"}"#),
            &world(),
            ["<|rwkv_tokenizer_end_of_text|>"; 2],
        ),
    ]
}

pub static SMALL: LazyLock<Vec<Model>> = LazyLock::new(small);

/// GLM's and DeepSeek's vocabularies are small ones with their added tokens.
pub static PUBLISHED: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let (llama_cpp, trl) = (outside("PLAIT_LLAMA_CPP").join("models"), outside("PLAIT_TRL"));
    let real = |name| Arc::new(tokenizer_of(&llama_cpp.join(format!("ggml-vocab-{name}.gguf"))));
    let glm_control =
        ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"];
    let glm = vocabulary(&glm_control, &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"]);
    let qwen = real("qwen35");
    let families = [
        ("Qwen 3.5", qwen.clone(), CHATML, "Qwen3.5-4B qwen3_5_think qwen3_5_nothink"),
        ("Hermes", qwen, CHATML, "Qwen-Qwen3-0.6B Qwen-Qwen2.5-7B-Instruct"),
        (
            "Gemma 4",
            real("gemma-4"),
            ["<turn|>", "<|tool_response>"],
            "google-gemma-4-31B-it gemma4_v5 gemma4_v10",
        ),
        ("GLM 5", glm, ["<|user|>", "<|observation|>"], "glm5 glm5_1 glm5_2"),
        (
            "DeepSeek V4",
            deepseek_vocabulary(),
            DEEPSEEK,
            "deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731",
        ),
        ("RWKV-7 G1", world(), ["<|rwkv_tokenizer_end_of_text|>"; 2], "llama-cpp-rwkv-world"),
    ];
    let mut models = Vec::new();
    for (dialect, tokenizer, stops, names) in families {
        for name in names.split(' ') {
            let places = [llama_cpp.join("templates"), trl.join("trl/chat_templates")];
            let mut paths = places.iter().map(|folder| folder.join(format!("{name}.jinja")));
            models.push(Model::of(
                &paths.find(|path| path.exists()).unwrap(),
                &tokenizer,
                stops,
                dialect,
            ));
        }
    }
    models
});

impl Model {
    fn of(template: &Path, tokenizer: &Arc<Tokenizer>, stops: [&str; 2], dialect: &str) -> Self {
        let folder = Folder::new(
            "gpt-2",
            &[("chat_template.jinja", &fs::read_to_string(template).unwrap())],
        );
        let model =
            Self::new(&template.file_stem().unwrap().to_string_lossy(), &folder, tokenizer, stops);
        assert_eq!(model.chat.dialect(), dialect, "{}", model.name);
        model
    }

    fn new(name: &str, folder: &Folder, tokenizer: &Arc<Tokenizer>, stops: [&str; 2]) -> Self {
        let mut single_bytes = [u32::MAX; 256];
        for token in 0..tokenizer.vocabulary_size() as u32 {
            if let &[byte] = tokenizer.token_bytes(token) {
                single_bytes[usize::from(byte)] = token;
            }
        }
        let [stop, stop_after_calls] = stops.map(|stop| tokenizer.encode_raw(stop).unwrap()[0]);
        let chat = Chat::load(&folder.checkpoint(), tokenizer.clone()).unwrap();
        Self { name: name.into(), chat, stop, stop_after_calls, single_bytes }
    }

    pub fn is(&self, dialect: &str) -> bool {
        self.chat.dialect().starts_with(dialect)
    }

    /// A turn in the usual tokens, with the stop token for one that has no calls.
    pub fn tokens(&self, text: &str) -> Vec<u32> {
        [self.chat.tokenizer().encode_raw(text).unwrap(), vec![self.stop]].concat()
    }

    /// One token for each byte.
    pub fn bytes(&self, text: &[u8]) -> Vec<u32> {
        text.iter().map(|&byte| self.single_bytes[usize::from(byte)]).collect()
    }

    /// The tokens of a reply that no template would give back: one for each byte, and its stop.
    pub fn unusual(&self, prompt: &str, reply: &Message) -> Vec<u32> {
        let stop = if reply.tool_calls.is_empty() { self.stop } else { self.stop_after_calls };
        [self.bytes(self.write(prompt, reply).as_bytes()), vec![stop]].concat()
    }

    /// What the model writes after `prompt` to give `reply`.
    pub fn write(&self, prompt: &str, reply: &Message) -> String {
        let gap = match self.chat.dialect() {
            _ if reply.content.is_empty() || reply.tool_calls.is_empty() => "",
            "Gemma 4" | "GLM 5" => "",
            _ => "\n\n",
        };
        let thought = self.thought(prompt, reply.reasoning_content.as_deref());
        format!("{thought}{}{gap}{}", reply.content, self.calls(&reply.tool_calls))
    }

    pub fn thought(&self, prompt: &str, reasoning: Option<&str>) -> String {
        let tags = if self.is("Gemma") {
            ["<|channel>thought\n", "<channel|>"]
        } else {
            ["<think>\n", "</think>\n\n"]
        };
        let is_open = prompt.trim_end().ends_with(tags[0].trim_end());
        match reasoning {
            None if prompt.ends_with("</think") => ">\n".into(),
            None if !is_open => String::new(),
            Some(text) if prompt.ends_with("<think") => format!(">{text}\n{}", tags[1]),
            text => {
                format!("{}{}\n{}", if is_open { "" } else { tags[0] }, text.unwrap_or(""), tags[1])
            }
        }
    }

    pub fn calls(&self, calls: &[ToolCall]) -> String {
        let bare = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let one = |ToolCall { function, .. }: &ToolCall| {
            let (name, arguments) = (&function.name, Value::from(function.arguments.clone()));
            let each = |spell: &dyn Fn(&str, &Value) -> String| -> String {
                function.arguments.iter().map(|(key, value)| spell(key, value)).collect()
            };
            match self.chat.dialect() {
                "Qwen 3.5" => format!(
                    "<tool_call>\n<function={name}>\n{}</function>\n</tool_call>",
                    each(&|key, value| format!(
                        "<parameter={key}>\n{}\n</parameter>\n",
                        bare(value)
                    ))
                ),
                "GLM 5" => format!(
                    "<tool_call>{name}{}</tool_call>",
                    each(&|key, value| format!(
                        "<arg_key>{key}</arg_key><arg_value>{}</arg_value>",
                        bare(value)
                    ))
                ),
                "DeepSeek V4" => format!(
                    "<｜DSML｜invoke name=\"{name}\">\n{}</｜DSML｜invoke>",
                    each(&|key, value| format!(
                        "<｜DSML｜parameter name=\"{key}\" string=\"{}\">{}</｜DSML｜parameter>\n",
                        value.is_string(),
                        bare(value)
                    ))
                ),
                "Gemma 4" => format!("<|tool_call>call:{name}{}<tool_call|>", gemma(&arguments)),
                "Hermes" => format!(
                    "<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>"
                ),
                _ => format!("```json\n{{\"name\":\"{name}\",\"arguments\":{arguments}}}\n```"),
            }
        };
        let between = if self.is("Gemma") || self.is("GLM") { "" } else { "\n" };
        let all = calls.iter().map(one).collect::<Vec<_>>().join(between);
        if self.is("DeepSeek") && !calls.is_empty() {
            return format!("<｜DSML｜tool_calls>\n{all}\n</｜DSML｜tool_calls>");
        }
        all
    }
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(gemma).collect::<Vec<_>>().join(","))
        }
        Value::Object(members) => {
            let mut members: Vec<_> =
                members.iter().map(|(key, value)| format!("{key}:{}", gemma(value))).collect();
            members.sort();
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    }
}
