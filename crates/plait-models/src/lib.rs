//! Checkpoints to plans.
//!
//! Each file in `families` describes one model under the names of its original release, out of
//! the shared `layers`. The `loader` finds those settings and tensors in any kind of file, checks
//! them, or draws them at random.

mod error;
mod families;
mod layers;
mod loader;

use plait_plan::Plan;
use plait_weights::{Checkpoint, Container};

pub use error::{Error, Result};
pub use loader::Recipe;

/// A model, ready for a backend.
#[derive(Clone, Debug)]
pub struct Model {
    /// What it computes. Its first output is the logits.
    pub plan: Plan,
    /// The name of its family, such as `Qwen 3.5`.
    pub family: &'static str,
    /// The most tokens that it was made for.
    pub context: usize,
    /// The kind of each layer.
    pub layers: Vec<&'static str>,
}

/// The model in a checkpoint. Large matrices stay in their files.
pub fn load(checkpoint: &Checkpoint) -> Result<Model> {
    check_whole(checkpoint)?;
    loader::build(checkpoint, None, None)
}

/// The model in a checkpoint, with the multi-token head in `head`. If that is the same checkpoint,
/// it need not have one.
pub fn load_with_head(checkpoint: &Checkpoint, head: &Checkpoint) -> Result<Model> {
    check_whole(checkpoint)?;
    let model = loader::build(checkpoint, None, Some(head))?;
    if head.path() != checkpoint.path() && model.plan.head().is_none() {
        let problem = format!("this has no head for {}", checkpoint.path().display());
        return Err(Error::model(head, problem));
    }
    Ok(model)
}

fn check_whole(checkpoint: &Checkpoint) -> Result<()> {
    let problem = match checkpoint.container() {
        Container::ConfigOnly => "there are settings here but no weights",
        _ if is_head(checkpoint) => "this is only a head, which drafts for another model",
        _ => return Ok(()),
    };
    Err(Error::model(checkpoint, problem))
}

/// Whether a checkpoint holds only a multi-token head for another model: a Gemma 4 assistant, or
/// the GGUF file that llama.cpp's converter writes with `--mtp`.
pub fn is_head(checkpoint: &Checkpoint) -> bool {
    let config = checkpoint.config();
    let named = |key: &str| config[key].as_str().unwrap_or_default();
    let has = |name| checkpoint.tensor(name).is_some();
    let predicts = config.get(format!("{}.nextn_predict_layers", named("general.architecture")));
    matches!(named("model_type"), "gemma4_assistant" | "gemma4_unified_assistant")
        || named("general.architecture") == "gemma4-assistant"
        || (predicts.is_some() && !has("blk.0.attn_norm.weight"))
}

/// A model with a checkpoint's settings and random weights, which takes as long to run.
pub fn random(checkpoint: &Checkpoint, recipe: Recipe) -> Result<Model> {
    loader::build(checkpoint, Some(recipe), None)
}
