//! What a family is written against: settings, tensors and a growing plan.

mod config;
mod names;
mod ops;
mod recipe;
mod tensors;

use std::cell::{Cell, RefCell};

use plait_plan::{Plan, Stage};
use plait_weights::{Checkpoint, Container};

pub use self::{config::Config, names::Names, recipe::Recipe};
use crate::{Error, Model, Result, families};

const MAX_LAYERS: usize = 512;
/// Selections number tokens in `f32`, which counts exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// What the scopes of one model share.
struct Draft<'a> {
    checkpoint: &'a Checkpoint,
    config: Config<'a>,
    names: Names,
    recipe: Option<Recipe>,
    /// The number of random tensors so far, which seeds the next one.
    drawn: Cell<u64>,
    plan: RefCell<Plan>,
    layers: RefCell<Vec<&'static str>>,
}

/// A model or one of its layers: finds tensors by their names within it, and adds to the plan.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    draft: &'a Draft<'a>,
    /// The name of a list of layers, and an index in it.
    layer: Option<(&'static str, usize)>,
    /// How a port of the model, other than GGUF, names its tensors.
    renames: Names,
    /// Where matrix products are counted.
    stage: Stage,
}

pub fn build(checkpoint: &Checkpoint, recipe: Option<Recipe>) -> Result<Model> {
    let family = families::of(checkpoint)?;
    let draft = Draft {
        checkpoint,
        config: Config::new(checkpoint, family.gguf_names),
        names: family.gguf_names,
        recipe,
        drawn: Cell::new(0),
        plan: RefCell::default(),
        layers: RefCell::default(),
    };
    draft.config.require("quantization_config.quant_method", &["fp8".into()])?;
    draft.config.require("quantization_config.weight_block_size", &[[128, 128].into()])?;
    let context = match &family.bare {
        Some(bare) => bare.context,
        None => draft.config.within("max_position_embeddings", 1..=MAX_CONTEXT)?,
    };
    let logits = (family.build)(Scope {
        draft: &draft,
        layer: None,
        renames: &[],
        stage: Stage::Projections,
    })?;
    let mut plan = draft.plan.take();
    plan.add_output(logits);
    Ok(Model { plan, family: family.name, context, layers: draft.layers.take() })
}

impl<'a> Scope<'a> {
    pub fn config(self) -> &'a Config<'a> {
        &self.draft.config
    }

    /// Whether tensors follow llama.cpp's conventions rather than the original release's.
    /// Random ones do.
    pub fn is_gguf(self) -> bool {
        self.draft.recipe.is_some() || self.draft.checkpoint.container() == Container::Gguf
    }

    pub fn layer(self, list: &'static str, index: usize) -> Self {
        Self { layer: Some((list, index)), ..self }
    }

    pub fn renamed(self, renames: Names) -> Self {
        Self { renames, ..self }
    }

    /// The length of a `list` of layers: the setting `key`, or else how many have a `tensor`.
    pub fn length_of(self, list: &'static str, key: &str, tensor: &str) -> Result<usize> {
        let found = (0..).take_while(|&index| self.layer(list, index).has(tensor)).count();
        let stated = match self.config().get(key) {
            None if found > 0 => found,
            _ => self.config().within(key, 1..=MAX_LAYERS)?,
        };
        if found > stated {
            return Err(self.error(format!("there are {found} layers, but {key} is {stated}")));
        }
        Ok(stated)
    }

    /// The number of layers, without those that only predict further tokens.
    pub fn layer_count(self) -> Result<usize> {
        let stated = self.config().within("num_hidden_layers", 1..=MAX_LAYERS)?;
        let predicts = |index| self.layer("layers", index).has("enorm");
        let next = self.layer("layers", stated);
        if !predicts(stated) && (next.has("input_layernorm") || next.has("attn_norm")) {
            return Err(self.error(format!("there are more layers than the {stated} stated")));
        }
        Ok((0..stated).take_while(|&index| !predicts(index)).count())
    }

    /// Lists the next layer's kind in [`Model::layers`].
    pub fn describe(self, kind: &'static str) {
        self.draft.layers.borrow_mut().push(kind);
    }

    /// The same scope, with its matrix products counted as a feed-forward network's.
    pub fn feed_forward(self) -> Self {
        Self { stage: Stage::FeedForward, ..self }
    }

    pub fn error(self, problem: impl ToString) -> Error {
        Error::model(self.draft.checkpoint, problem)
    }
}
