//! The families, and how a checkpoint names its own.

mod llama;
mod qwen3_5;

use plait_plan::Value;
use plait_weights::{Checkpoint, Container};

use crate::{
    Error, Result,
    loader::{Names, Scope},
};

const ALL: &[Family] = &[llama::LLAMA, llama::QWEN3, qwen3_5::FAMILY];

pub struct Family {
    pub name: &'static str,
    /// Its values of `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// Its values of `general.architecture` in GGUF.
    pub architectures: &'static [&'static str],
    /// GGUF's names for its settings and tensors, beyond the shared ones.
    pub gguf_names: Names,
    /// The context of a file that states none.
    pub default_context: usize,
    /// Adds the model to the plan and returns its logits.
    pub build: fn(Scope) -> Result<Value>,
}

pub fn of(checkpoint: &Checkpoint) -> Result<&'static Family> {
    let gguf = checkpoint.container() == Container::Gguf;
    let key = if gguf { "general.architecture" } else { "model_type" };
    let names = |family: &Family| if gguf { family.architectures } else { family.model_types };
    let Some(name) = checkpoint.config()[key].as_str() else {
        let problem = format!("the architecture is unknown, because no settings give {key}");
        return Err(Error::model(checkpoint, problem));
    };
    ALL.iter().find(|family| names(family).contains(&name)).ok_or_else(|| {
        let known = ALL.iter().flat_map(names).copied().collect::<Vec<_>>().join(", ");
        Error::model(
            checkpoint,
            format!("unknown architecture {name:?}; the known ones are {known}"),
        )
    })
}
