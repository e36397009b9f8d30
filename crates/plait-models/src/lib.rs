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
    if checkpoint.container() == Container::ConfigOnly {
        return Err(Error::model(checkpoint, "there are settings here but no weights"));
    }
    loader::build(checkpoint, None)
}

/// A model with a checkpoint's settings and random weights, which takes as long to run.
pub fn random(checkpoint: &Checkpoint, recipe: Recipe) -> Result<Model> {
    loader::build(checkpoint, Some(recipe))
}
