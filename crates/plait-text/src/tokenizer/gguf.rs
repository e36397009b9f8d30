//! Reads the tokenizer in a GGUF's `tokenizer.ggml.*` keys.

use plait_weights::Checkpoint;

use super::bpe::Bpe;
use super::split::{SpacePrefix, Splitter, Style};
use super::vocabulary::{Kind, Spelling, Vocabulary};
use super::world::LongestMatch;
use super::{Model, Parts};
use crate::settings::token_id;
use crate::{Error, Result};

pub fn read(checkpoint: &Checkpoint) -> Result<Parts> {
    let refuse = |problem: String| Error::model(checkpoint, problem);
    let setting = |name: &str| &checkpoint.config()[format!("tokenizer.ggml.{name}")];
    let model_name = setting("model").as_str().ok_or_else(|| missing(checkpoint, "model"))?;
    let pre = setting("pre").as_str().unwrap_or_default();
    let sentence_piece = |usual| {
        let prefixed = setting("add_space_prefix").as_bool().unwrap_or(usual);
        Style::SentencePiece(if prefixed { SpacePrefix::Always } else { SpacePrefix::Never })
    };
    let llama3 = matches!(pre, "llama-bpe" | "llama3" | "llama-v3");

    let (vocabulary, model) = match model_name {
        "gpt2" | "gemma4" => {
            let style = if model_name == "gemma4" || pre == "gemma4" {
                sentence_piece(false)
            } else {
                byte_level(pre)
                    .ok_or_else(|| refuse(format!("the pre-tokenizer {pre:?} is not supported")))?
            };
            let vocabulary = read_vocabulary(checkpoint, style.spelling())?;
            let merges = checkpoint
                .strings("tokenizer.ggml.merges")?
                .ok_or_else(|| missing(checkpoint, "merges"))?;
            let pairs = merges.iter().map(|merge| merge.split_once(' ').unwrap_or((merge, "")));
            let whole_words = llama3 || matches!(pre, "glm4" | "glm5");
            let bpe = Bpe::from_merges(&vocabulary, style, whole_words, pairs).map_err(refuse)?;
            (vocabulary, Model::Bpe(bpe.into()))
        }
        "llama" => {
            let vocabulary = read_vocabulary(checkpoint, Spelling::SentencePiece)?;
            let scores = per_token(
                checkpoint,
                "scores",
                checkpoint.floats("tokenizer.ggml.scores")?,
                vocabulary.len(),
            )?;
            let bpe = Bpe::from_scores(&vocabulary, sentence_piece(true), &scores);
            (vocabulary, Model::Bpe(bpe.into()))
        }
        "rwkv" => {
            let vocabulary = read_vocabulary(checkpoint, Spelling::Escaped)?;
            let model = Model::World(LongestMatch::new(&vocabulary));
            (vocabulary, model)
        }
        other => return Err(refuse(format!("the tokenizer model {other:?} is not supported"))),
    };
    let starts = setting("add_bos_token").as_bool().unwrap_or(llama3 || model_name == "llama");
    Ok(Parts {
        vocabulary,
        model,
        start_token: token_id(setting("bos_token_id")).filter(|_| starts),
    })
}

fn byte_level(pre: &str) -> Option<Style> {
    let splitter = match pre {
        "gpt-2" => Splitter::Gpt2,
        "smollm" => Splitter::SmolLm,
        "llama-bpe" | "llama3" | "llama-v3" | "smaug-bpe" | "glm4" | "glm5" | "chatglm-bpe" => {
            Splitter::Llama3
        }
        "qwen2" | "deepseek-r1-qwen" => Splitter::Qwen2,
        "qwen35" => Splitter::Qwen35,
        "deepseek-v3" | "joyai-llm" => Splitter::DeepSeek3,
        _ => return None,
    };
    // A GGUF records no normaliser, and its published test ids use none.
    Some(Style::ByteLevel { splitter, compose: false })
}

fn read_vocabulary(checkpoint: &Checkpoint, spelling: Spelling) -> Result<Vocabulary> {
    let tokens = checkpoint
        .strings("tokenizer.ggml.tokens")?
        .ok_or_else(|| missing(checkpoint, "tokens"))?;
    let types = per_token(
        checkpoint,
        "token_type",
        checkpoint.integers("tokenizer.ggml.token_type")?,
        tokens.len(),
    )?;
    let mut vocabulary = Vocabulary::default();
    for (spelled, token_type) in tokens.into_iter().zip(types) {
        let kind = match token_type {
            1 | 6 => Kind::Normal,
            2 | 3 => Kind::of_added(spelled, true),
            4 => Kind::of_added(spelled, false),
            5 => Kind::Unused,
            other => {
                return Err(Error::model(
                    checkpoint,
                    format!("the token {spelled:?} has unknown type {other}"),
                ));
            }
        };
        vocabulary
            .push_spelled(spelled, kind, spelling)
            .map_err(|problem| Error::model(checkpoint, problem))?;
    }
    Ok(vocabulary)
}

fn per_token<T>(
    checkpoint: &Checkpoint,
    name: &str,
    values: Option<Vec<T>>,
    tokens: usize,
) -> Result<Vec<T>> {
    let values = values.ok_or_else(|| missing(checkpoint, name))?;
    if values.len() != tokens {
        let problem =
            format!("tokenizer.ggml.{name} has {} entries for {tokens} tokens", values.len());
        return Err(Error::model(checkpoint, problem));
    }
    Ok(values)
}

fn missing(checkpoint: &Checkpoint, name: &str) -> Error {
    Error::model(checkpoint, format!("the file has no tokenizer.ggml.{name}"))
}
