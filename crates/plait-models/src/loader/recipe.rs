//! The formats and typical values of random weights, by their GGUF names.

use std::str::FromStr;

use plait_weights::Format;

/// The weight formats of a random model.
///
/// It parses from a format's name, from `q4_k_m` (Q4_K, with Q6_K for the output head, the values
/// and every other down projection), or from two of those joined by `+`: the first for routed
/// experts and the second for the rest. Routers are always F32 and low-rank pairs F16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    experts: Mix,
    rest: Mix,
    layers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mix {
    usual: Format,
    precise: Format,
}

impl FromStr for Recipe {
    type Err = plait_weights::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mix = |name: &str| {
            if name.eq_ignore_ascii_case("q4_k_m") {
                return Ok(Mix { usual: Format::Q4K, precise: Format::Q6K });
            }
            name.parse().map(|format| Mix { usual: format, precise: format })
        };
        let (experts, rest) = text.split_once('+').unwrap_or((text, text));
        Ok(Self { experts: mix(experts)?, rest: mix(rest)?, layers: usize::MAX })
    }
}

impl Recipe {
    /// The same for only a model's first `layers` layers, to time one that is too large.
    pub fn with_layers(self, layers: std::num::NonZeroUsize) -> Self {
        Self { layers: layers.get(), ..self }
    }

    pub(super) fn layers(self) -> usize {
        self.layers
    }

    pub(super) fn format(self, name: &str, layer: usize, tied: bool, columns: usize) -> Format {
        if name.starts_with("ffn_gate_inp") || name.ends_with("_fn") {
            return Format::F32;
        } else if name.starts_with("time_mix") && name.ends_with(['1', '2']) {
            return Format::F16;
        }
        let mix = if name.ends_with("_exps") { self.experts } else { self.rest };
        let precise = matches!(name, "output" | "attn_v")
            || (name == "token_embd" && tied)
            || (name.starts_with("ffn_down") && layer % 2 == 1);
        let wanted = if precise { mix.precise } else { mix.usual };
        let fits = |format: &Format| columns.is_multiple_of(format.block_len());
        [wanted, narrow(wanted)].into_iter().find(fits).unwrap_or(Format::F16)
    }
}

/// The format with blocks of 32 that llama.cpp turns to when blocks of 256 do not fit.
fn narrow(format: Format) -> Format {
    match format {
        Format::Q2K | Format::Q3K => Format::Q4_0,
        Format::Q4K => Format::Q5_0,
        Format::Q5K => Format::Q5_1,
        Format::Q6K => Format::Q8_0,
        _ => Format::Iq4Nl,
    }
}

/// A vector's mean, such that states decay and attention is not too sharp.
pub(super) fn mean(name: &str) -> f32 {
    match name {
        "ssm_a" | "time_mix_w0" => -0.7,
        "ssm_dt.bias" => -2.0,
        "attn_q_norm" | "attn_k_norm" | "ssm_conv1d" => 0.4,
        _ if name.contains("lerp") => 0.5,
        _ if [".bias", "0", "r_k", "_base", "_ape"].iter().any(|end| name.ends_with(end)) => 0.0,
        _ => 1.0,
    }
}
