//! The families, and how a checkpoint names its own.

mod deepseek_v4;
mod gemma4;
mod glm5;
mod llama;
mod qwen3_5;
mod rwkv;

use plait_plan::Value;
use plait_weights::{Checkpoint, Container};

use crate::{
    Error, Result,
    loader::{Names, Scope},
};

const ALL: &[Family] = &[
    llama::LLAMA,
    llama::QWEN3,
    qwen3_5::FAMILY,
    gemma4::FAMILY,
    rwkv::RWKV7,
    rwkv::RWKV_X,
    deepseek_v4::FAMILY,
    glm5::FAMILY,
];

pub struct Family {
    pub name: &'static str,
    /// Its values of `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// Its values of `general.architecture` in GGUF.
    pub architectures: &'static [&'static str],
    /// GGUF's names for its settings and tensors, beyond the shared ones.
    pub gguf_names: Names,
    pub bare: Option<Bare>,
    /// Adds the model to the plan and returns its logits.
    pub build: fn(Scope) -> Result<Value>,
}

/// What stands in for the settings of a family that is released without any.
pub struct Bare {
    /// A tensor that no other family has.
    pub marker: &'static str,
    pub context: usize,
}

pub fn of(checkpoint: &Checkpoint) -> Result<&'static Family> {
    let gguf = checkpoint.container() == Container::Gguf;
    let key = if gguf { "general.architecture" } else { "model_type" };
    let names = |family: &Family| if gguf { family.architectures } else { family.model_types };
    let Some(name) = checkpoint.config()[key].as_str() else {
        let marked = |bare: &Bare| checkpoint.tensor(bare.marker).is_some();
        return ALL.iter().find(|family| family.bare.as_ref().is_some_and(marked)).ok_or_else(
            || Error::model(checkpoint, format!("unknown architecture, as no settings give {key}")),
        );
    };
    ALL.iter().find(|family| names(family).contains(&name)).ok_or_else(|| {
        let known = ALL.iter().flat_map(names).copied().collect::<Vec<_>>().join(", ");
        Error::model(
            checkpoint,
            format!("unknown architecture {name:?}; the known ones are {known}"),
        )
    })
}
