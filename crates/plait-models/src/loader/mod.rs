//! What a family is written against: settings, tensors and a growing plan.

mod config;
mod names;
mod ops;
mod recipe;
mod tensors;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};

use plait_plan::{Plan, Stage, Value};
use plait_weights::{Checkpoint, Container, Matrix, Tensor};

pub use self::{config::Config, names::Names, recipe::Recipe};
use crate::{Error, Model, Result, families};

const MAX_LAYERS: usize = 512;
/// Selections number tokens in `f32`, which counts exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// Where settings and tensors are looked for.
struct Files<'a> {
    checkpoint: &'a Checkpoint,
    config: Config<'a>,
}

impl<'a> Files<'a> {
    fn new(checkpoint: &'a Checkpoint, names: Names) -> Result<Self> {
        let config = Config::new(checkpoint, names);
        config.require("quantization_config.quant_method", &["fp8".into()])?;
        config.require("quantization_config.weight_block_size", &[[128, 128].into()])?;
        Ok(Self { checkpoint, config })
    }
}

/// What the scopes of one model share.
struct Draft<'a> {
    /// Where to look for a multi-token head, if one is wanted.
    head_files: Option<Files<'a>>,
    /// The head's first node, and its outputs.
    head: Cell<Option<(Value, [Value; 2])>>,
    names: Names,
    recipe: Option<Recipe>,
    /// The number of random tensors so far, which seeds the next one.
    drawn: Cell<u64>,
    /// By tensor, so that a matrix that is asked for twice is known to be the same one.
    matrices: RefCell<HashMap<*const Tensor, Matrix>>,
    plan: RefCell<Plan>,
    layers: RefCell<Vec<&'static str>>,
}

/// A model or one of its layers: finds tensors by their names within it, and adds to the plan.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    draft: &'a Draft<'a>,
    files: &'a Files<'a>,
    /// The name of a list of layers, and an index in it.
    layer: Option<(&'static str, usize)>,
    /// How a port of the model, other than GGUF, names its tensors.
    renames: Names,
    /// Where matrix products are counted.
    stage: Stage,
}

pub fn build(
    checkpoint: &Checkpoint,
    recipe: Option<Recipe>,
    head: Option<&Checkpoint>,
) -> Result<Model> {
    let family = families::of(checkpoint)?;
    let files = Files::new(checkpoint, family.gguf_names)?;
    let draft = Draft {
        head_files: head.map(|head| Files::new(head, family.gguf_names)).transpose()?,
        head: Cell::default(),
        names: family.gguf_names,
        recipe,
        drawn: Cell::new(0),
        matrices: RefCell::default(),
        plan: RefCell::default(),
        layers: RefCell::default(),
    };
    let context = match &family.bare {
        Some(bare) => bare.context,
        None => files.config.within("max_position_embeddings", 1..=MAX_CONTEXT)?,
    };
    let logits = (family.build)(Scope {
        draft: &draft,
        files: &files,
        layer: None,
        renames: &[],
        stage: Stage::Projections,
    })?;
    let mut plan = draft.plan.take();
    plan.add_output(logits);
    if let Some((start, outputs)) = draft.head.get() {
        plan = plan.split_head(start, outputs).map_err(|error| Error::model(checkpoint, error))?;
    }
    Ok(Model { plan, family: family.name, context, layers: draft.layers.take() })
}

impl<'a> Scope<'a> {
    pub fn config(self) -> &'a Config<'a> {
        &self.files.config
    }

    /// Whether tensors follow llama.cpp's conventions rather than the original release's.
    /// Random ones do.
    pub fn is_gguf(self) -> bool {
        self.draft.recipe.is_some() || self.files.checkpoint.container() == Container::Gguf
    }

    pub fn layer(self, list: &'static str, index: usize) -> Self {
        Self { layer: Some((list, index)), ..self }
    }

    /// The top of the files that may hold a multi-token head, if one is wanted.
    pub fn head_files(self) -> Option<Self> {
        Some(Self { files: self.draft.head_files.as_ref()?, layer: None, ..self })
    }

    /// Makes a head of the nodes from `start` to these two, as [`Plan::split_head`] describes.
    pub fn declare_head(self, start: Value, logits: Value, hidden: Value) {
        self.draft.head.set(Some((start, [logits, hidden])));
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
        Ok(self.kept_of(stated))
    }

    fn kept_of(self, layers: usize) -> usize {
        self.draft.recipe.map_or(layers, |recipe| layers.min(recipe.layers()))
    }

    /// The number of layers, without those that only predict further tokens.
    pub fn layer_count(self) -> Result<usize> {
        let stated = self.config().within("num_hidden_layers", 1..=MAX_LAYERS)?;
        let predicts = |index| self.layer("layers", index).has("enorm");
        let next = self.layer("layers", stated);
        if !predicts(stated) && (next.has("input_layernorm") || next.has("attn_norm")) {
            return Err(self.error(format!("there are more layers than the {stated} stated")));
        }
        Ok((0..self.kept_of(stated)).take_while(|&index| !predicts(index)).count())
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
        Error::model(self.files.checkpoint, problem)
    }
}
