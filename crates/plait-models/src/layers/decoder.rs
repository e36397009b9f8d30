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
        let (model, config) = (self.model, self.model.config());
        let x = self.norm.row(model, "norm", x)?;
        // GGUF marks a tied head by leaving it out.
        if (config.is_gguf() && !model.has(self.head)) || config.flag("tie_word_embeddings")? {
            return model.product(self.table.clone(), x);
        }
        model.linear(self.head, self.table.rows(), x)
    }
}
