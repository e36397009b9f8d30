use std::path::Path;

use plait_plan::{Op, Plan, rewrite};
use plait_weights::Matrix;

use crate::{ChatTemplate, Checkpoint, Format, Recipe, Result, Tokenizer};

/// A checkpoint and the plan that runs it. Opening one reads little more than its headers.
#[derive(Debug)]
pub struct Model {
    checkpoint: Checkpoint,
    described: plait_models::Model,
    is_random: bool,
    /// What [`Self::quantize`] rounded to.
    rounded: Option<Format>,
}

impl Model {
    /// Opens a GGUF file, a safetensors folder or a `.pth` file. [`crate::hub::resolve`] gives the
    /// path of a model on Hugging Face.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::open(path.as_ref())?;
        let described = plait_models::load(&checkpoint)?;
        Ok(Self { checkpoint, described, is_random: false, rounded: None })
    }

    /// A model with the shapes of a `config.json` and random weights, for timing.
    pub fn random(config: impl AsRef<Path>, recipe: Recipe) -> Result<Self> {
        let checkpoint = Checkpoint::open(config.as_ref())?;
        let described = plait_models::random(&checkpoint, recipe)?;
        Ok(Self { checkpoint, described, is_random: true, rounded: None })
    }

    /// Rounds the weights to `format` when they are packed.
    pub fn quantize(mut self, format: Format) -> Result<Self> {
        self.described.plan = rewrite::quantize(&self.described.plan, format)?;
        Ok(Self { rounded: Some(format), ..self })
    }

    /// Adds the checkpoint's multi-token head, if it has one, for speculation to draft with.
    pub fn with_head(self) -> Result<Self> {
        if self.is_random {
            return Ok(self);
        }
        let described = plait_models::load_with_head(&self.checkpoint, &self.checkpoint)?;
        self.redescribed(described)
    }

    /// Whether `path` holds only a multi-token head, such as a Gemma 4 assistant.
    pub fn is_head(path: impl AsRef<Path>) -> Result<bool> {
        Ok(plait_models::is_head(&Checkpoint::open(path.as_ref())?))
    }

    /// Adds a multi-token head that is published apart from its model.
    pub fn with_head_from(self, path: impl AsRef<Path>) -> Result<Self> {
        let head = Checkpoint::open(path.as_ref())?;
        let described = plait_models::load_with_head(&self.checkpoint, &head)?;
        self.redescribed(described)
    }

    fn redescribed(self, described: plait_models::Model) -> Result<Self> {
        let model = Self { described, is_random: false, ..self };
        model.rounded.into_iter().try_fold(model, Self::quantize)
    }

    /// Loads the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(Tokenizer::load(&self.checkpoint)?)
    }

    /// Loads the model's chat template.
    pub fn chat_template(&self, tokenizer: &Tokenizer) -> Result<ChatTemplate> {
        Ok(ChatTemplate::load(&self.checkpoint, tokenizer)?)
    }

    /// Where it was opened.
    pub fn path(&self) -> &Path {
        self.checkpoint.path()
    }

    /// Its files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its operations and state.
    pub fn plan(&self) -> &Plan {
        &self.described.plan
    }

    /// The name of its architecture.
    pub fn family(&self) -> &str {
        self.described.family
    }

    /// The kind of each layer.
    pub fn layers(&self) -> &[&str] {
        &self.described.layers
    }

    /// Its weight matrices. One that is both the embedding and the output head comes once.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let ops = || self.plan().nodes().iter().map(|node| &node.op);
        let is_head = move |table: &Matrix| {
            ops().any(
                |op| matches!(op, Op::Linear { weights, .. } if weights.name() == table.name()),
            )
        };
        ops().filter(move |op| !matches!(op, Op::Embed(t) if is_head(t))).flat_map(Op::matrices)
    }

    /// The context it was trained for.
    pub fn context(&self) -> usize {
        self.described.context
    }

    /// The number of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.plan().width(self.plan().outputs()[0])
    }
}
