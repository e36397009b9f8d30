//! The frame of a decoder: the embedding, residual blocks and the output head.

use plait_plan::{Op, Value};
use plait_weights::Matrix;

use super::norm::RmsNorm;
use crate::{Result, loader::Scope};

pub struct Decoder<'a> {
    model: Scope<'a>,
    table: Matrix,
    head: &'static str,
    pub norm: RmsNorm,
}

impl<'a> Decoder<'a> {
    pub fn new(model: Scope<'a>) -> Result<Self> {
        Self::named(model, "embed_tokens", "lm_head")
    }

    /// With other names for the embedding `table` and the output `head`.
    pub fn named(model: Scope<'a>, table: &str, head: &'static str) -> Result<Self> {
        let vocabulary = model.size_or_axis("vocab_size", table, 0)?;
        let table = model.matrix(table, vocabulary, model.config().size("hidden_size")?)?;
        Ok(Self { model, table, head, norm: RmsNorm::new(model)? })
    }

    pub fn vocabulary(&self) -> usize {
        self.table.rows()
    }

    pub fn embed(&self) -> Result<Value> {
        self.model.op(Op::Embed(self.table.clone()), &[])
    }

    /// A mixer and a feed-forward network, each of which reads the normalised stream and adds to it.
    pub fn block(
        &self,
        layer: Scope,
        x: Value,
        mixer: impl FnOnce(Value) -> Result<Value>,
        feed_forward: impl FnOnce(Value) -> Result<Value>,
    ) -> Result<Value> {
        let x = layer.add(x, mixer(self.norm.row(layer, "input_layernorm", x)?)?)?;
        layer.add(x, feed_forward(self.norm.row(layer, "post_attention_layernorm", x)?)?)
    }

    pub fn logits(&self, x: Value) -> Result<Value> {
        self.project(self.hidden(x)?)
    }

    /// The stream as the output head reads it.
    pub fn hidden(&self, x: Value) -> Result<Value> {
        self.norm.row(self.model, "norm", x)
    }

    /// The logits for a [`Self::hidden`] row.
    pub fn project(&self, hidden: Value) -> Result<Value> {
        let (model, config) = (self.model, self.model.config());
        // GGUF marks a tied head by leaving it out.
        if (config.is_gguf() && !model.has(self.head)) || config.flag("tie_word_embeddings")? {
            return model.product(self.table.clone(), hidden);
        }
        model.linear(self.head, self.table.rows(), hidden)
    }

    /// Adds a multi-token head if `scope` has one with these `names`: a `block` that reads the
    /// token's embedding beside the previous token's `hidden` row.
    pub fn predict_further(
        &self,
        scope: Scope,
        names: [&str; 4],
        hidden: Value,
        block: impl FnOnce(Value) -> Result<Value>,
    ) -> Result<()> {
        let [token_norm, hidden_norm, projection, final_norm] = names;
        if !(scope.has(token_norm) && scope.has(projection)) {
            return Ok(());
        }
        let previous = scope.previous(hidden)?;
        let token = self.norm.row(scope, token_norm, self.embed()?)?;
        let both =
            scope.op(Op::Concat(1), &[token, self.norm.row(scope, hidden_norm, previous)?])?;
        let x = block(scope.linear(projection, scope.width(hidden), both)?)?;
        let hidden = self.norm.row(scope, final_norm, x)?;
        scope.declare_head(previous, self.project(hidden)?, hidden);
        Ok(())
    }
}

/// The names for [`Decoder::predict_further`] in a head that is stored as one more layer.
pub const EXTRA_LAYER: [&str; 4] = ["enorm", "hnorm", "eh_proj", "shared_head.norm"];
