//! Rotary position embedding, and the ways of stretching it to longer contexts.

use std::f64::consts::TAU;

use plait_plan::{Op, Pairing, Rope, Value};

use crate::{
    Result,
    loader::{Config, Scope},
};

/// Angles, computed once for all layers, and where in a head they apply.
#[derive(Clone, Copy)]
pub struct Rotary {
    pub angles: Value,
    pub rope: Rope,
}

impl Rotary {
    /// The embedding that a model's settings describe, over the start of each head.
    pub fn new(model: Scope, head: usize, adjacent: bool) -> Result<Self> {
        let config = model.config();
        let share = config.number_or("partial_rotary_factor", 1.0)?.min(1.0);
        let width = config.size_or("qk_rope_head_dim", (head as f64 * share) as usize)?;
        let frequencies = stretched(model, config.number_or("rope_theta", 1e4)?, width)?;
        let pairing = if adjacent { Pairing::Adjacent } else { Pairing::Apart(width / 2) };
        let mut rotary = Self::with(model, frequencies, Rope { head, start: 0, pairing })?;
        if scaling(config).1 == Some("yarn") {
            let usual = 1.0 + 0.1 * config.number("factor")?.max(1.0).ln();
            let magnitude = config.number_or("attention_factor", usual)? as f32;
            rotary.angles = model.scale(rotary.angles, magnitude)?;
        }
        Ok(rotary)
    }

    pub fn with(model: Scope, frequencies: Vec<f64>, rope: Rope) -> Result<Self> {
        Ok(Self { angles: model.op(Op::Angles(frequencies.into()), &[])?, rope })
    }

    pub fn apply(self, scope: Scope, x: Value) -> Result<Value> {
        scope.op(Op::Rope(self.rope), &[x, self.angles])
    }
}

/// Radians per token, for each pair in `width` elements.
pub fn frequencies(base: f64, width: usize) -> Vec<f64> {
    (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64)).collect()
}

/// The key that names the model's scaling, and that name.
fn scaling<'a>(config: &Config<'a>) -> (&'static str, Option<&'a str>) {
    let key = if config.get("rope_type").is_some() { "rope_type" } else { "type" };
    // ds4's GGUF files need not name YaRN.
    let unnamed = match (config.get("beta_fast"), config.get("factor")) {
        (Some(_), _) => Some("yarn"),
        (None, Some(_)) => None,
        (None, None) => Some("default"),
    };
    (key, config.get(key).map_or(unnamed, |name| name.as_str()))
}

/// The frequencies after the model's scaling, which slows the slow ones down by `factor`.
pub fn stretched(model: Scope, base: f64, width: usize) -> Result<Vec<f64>> {
    let config = model.config();
    let mut frequencies = frequencies(base, width);
    let slowed_shares = match scaling(config) {
        (_, Some("default" | "none")) => return with_stored_divisors(model, frequencies),
        (_, Some("llama3")) => llama3(config, &frequencies)?,
        (_, Some("yarn")) => yarn(config, base, width)?,
        (key, _) => return Err(config.unsupported(key)),
    };
    let factor = config.number("factor")?;
    for (frequency, share) in frequencies.iter_mut().zip(slowed_shares) {
        *frequency *= 1.0 + share.clamp(0.0, 1.0) * (1.0 / factor - 1.0);
    }
    Ok(frequencies)
}

/// GGUF stores Llama 3's scaling, and Gemma 4's unturned pairs, as a divisor for each frequency.
pub fn with_stored_divisors(model: Scope, frequencies: Vec<f64>) -> Result<Vec<f64>> {
    if !model.has("rope_freqs") {
        return Ok(frequencies);
    }
    let divisors = model.vector("rope_freqs", frequencies.len())?;
    Ok(frequencies.iter().zip(&*divisors).map(|(x, &divisor)| x / f64::from(divisor)).collect())
}

/// A ramp over the number of turns that a pair makes in the original context.
fn llama3(config: &Config, frequencies: &[f64]) -> Result<Vec<f64>> {
    let context = config.number("original_max_position_embeddings")?;
    let (low, high) = (config.number("low_freq_factor")?, config.number("high_freq_factor")?);
    Ok(frequencies.iter().map(|x| (high - context * x / TAU) / (high - low)).collect())
}

/// A ramp over the pairs, between those that make two given numbers of turns.
fn yarn(config: &Config, base: f64, width: usize) -> Result<Vec<f64>> {
    config.require("mscale", &[])?;
    config.require("mscale_all_dim", &[])?;
    config.require("truncate", &[true.into()])?;
    let (context, size) = (config.number("original_max_position_embeddings")?, width as f64);
    let pair_making = |turns: f64| size / 2.0 * (context / (turns * TAU)).log(base);
    let first = pair_making(config.number_or("beta_fast", 32.0)?).floor().max(0.0);
    let last = pair_making(config.number_or("beta_slow", 1.0)?).ceil().min(size - 1.0);
    Ok((0..width / 2).map(|pair| (pair as f64 - first) / (last - first).max(1e-3)).collect())
}
