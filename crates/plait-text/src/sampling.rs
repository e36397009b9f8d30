use plait_weights::Checkpoint;

use crate::settings::{is_gguf, sidecar};
use crate::{Error, Result};

/// The sampling settings that a model's publisher recommends; `None` where the model names none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    /// Zero means greedy.
    pub temperature: Option<f32>,
    /// Zero means no limit.
    pub top_k: Option<usize>,
    /// The probability mass that sampling keeps.
    pub top_p: Option<f32>,
    /// The least probability kept, relative to the likeliest token's.
    pub min_p: Option<f32>,
    /// One means no penalty.
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    /// Reads `generation_config.json`, or a GGUF's `general.sampling.*` keys.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let generation = sidecar(checkpoint, "generation_config.json")?;
        let number = |json_key: &str, gguf_key: &str| {
            let value = if is_gguf(checkpoint) {
                &checkpoint.config()[format!("general.sampling.{gguf_key}")]
            } else {
                &generation[json_key]
            };
            match value.as_f64() {
                None if !value.is_null() => {
                    Err(Self::blame(checkpoint, format!("{json_key} is {value}, not a number")))
                }
                number => Ok(number.map(|number| number as f32)),
            }
        };
        let greedy = generation["do_sample"] == false;
        Ok(Self {
            temperature: if greedy { Some(0.0) } else { number("temperature", "temp")? },
            // Some publishers write -1 for no limit, which the cast turns into zero.
            top_k: number("top_k", "top_k")?.map(|k| k as usize),
            top_p: number("top_p", "top_p")?,
            min_p: number("min_p", "min_p")?,
            repetition_penalty: number("repetition_penalty", "penalty_repeat")?,
        })
    }

    /// An error that names where a setting with this `problem` was read.
    pub fn blame(checkpoint: &Checkpoint, problem: impl std::fmt::Display) -> Error {
        let place = if is_gguf(checkpoint) { "general.sampling" } else { "generation_config.json" };
        Error::model(checkpoint, format!("in {place}, {problem}"))
    }
}
