//! The tokens with a job: starting a document, ending a turn, filling a template's variables.

use plait_weights::Checkpoint;
use serde_json::Value;

use super::vocabulary::Kind;
use super::{Model, Parts, world};
use crate::Result;
use crate::settings::{sidecar, token_id};

/// Control tokens that end a turn wherever they exist. Configs often list only some of them.
const TURN_ENDERS: [&str; 12] = [
    // ChatML: Qwen and SmolLM
    "<|im_end|>",
    "<|endoftext|>",
    // Llama
    "</s>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    // Gemma 4
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    // DeepSeek
    "<｜end▁of▁sentence｜>",
    // GLM
    "<|user|>",
    "<|observation|>",
];

/// Template variables, with the GGUF keys of their ids.
const NAMED: [(&str, &str); 4] = [
    ("bos_token", "tokenizer.ggml.bos_token_id"),
    ("eos_token", "tokenizer.ggml.eos_token_id"),
    ("unk_token", "tokenizer.ggml.unknown_token_id"),
    ("pad_token", "tokenizer.ggml.padding_token_id"),
];

pub struct SpecialTokens {
    pub start: Option<u32>,
    pub stops: Vec<u32>,
    pub named: Vec<(&'static str, String)>,
}

impl SpecialTokens {
    pub fn load(
        checkpoint: &Checkpoint,
        Parts { vocabulary, model, start_token }: &Parts,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let settings = sidecar(checkpoint, "tokenizer_config.json")?;
        let token_map = sidecar(checkpoint, "special_tokens_map.json")?;
        let generation = sidecar(checkpoint, "generation_config.json")?;
        let exists = |&token: &u32| (token as usize) < vocabulary.len();
        let control = |text| vocabulary.find(text, |kind| kind == Kind::Control);
        let spelled = |entry: &Value| {
            let text = entry.as_str().or(entry["content"].as_str())?;
            vocabulary.find(text, Kind::is_marker).or_else(|| vocabulary.find(text, |_| true))
        };
        let mut ids = NAMED.map(|(name, key)| {
            token_id(&config[key])
                .filter(exists)
                .or_else(|| spelled(&settings[name]))
                .or_else(|| spelled(&token_map[name]))
        });

        let mut stops = Vec::new();
        if matches!(model, Model::World(_)) {
            // RWKV's files also name a blank line as an end token, but replies contain blank lines.
            ids[..2].fill(Some(world::END_OF_TEXT));
        } else {
            let listed = [
                &config["eos_token_id"],
                &config["text_config"]["eos_token_id"],
                &generation["eos_token_id"],
                &config["tokenizer.ggml.eot_token_id"],
                &config["tokenizer.ggml.eom_token_id"],
            ];
            for entry in listed {
                stops.extend(
                    entry.as_array().into_iter().flatten().chain([entry]).filter_map(token_id),
                );
            }
            stops.extend(TURN_ENDERS.into_iter().filter_map(control));
        }
        let [bos, eos, ..] = ids;
        stops.extend(eos);
        stops.retain(exists);
        stops.sort_unstable();
        stops.dedup();

        // Gemma needs its `<bos>` even where its files leave adding it to the chat template.
        let wants_bos = settings["add_bos_token"] == true || bos == control("<bos>");
        let text = |token| String::from_utf8_lossy(vocabulary.bytes(token)).into_owned();
        Ok(Self {
            start: start_token.filter(exists).or(bos.filter(|_| wants_bos)),
            stops,
            named: NAMED
                .iter()
                .zip(ids)
                .filter_map(|((name, _), token)| Some((*name, text(token?))))
                .collect(),
        })
    }
}
