//! The indexer of DeepSeek's sparse attention: a cheap scan that picks the entries to attend to.

use plait_plan::{LogId, Op, Ranking, Select, Value};

use super::rotary::Rotary;
use crate::{Result, loader::Scope};

pub struct Indexer {
    heads: usize,
    /// The width of a key.
    pub width: usize,
    count: usize,
}

impl Indexer {
    pub fn new(model: Scope) -> Result<Self> {
        let size = |key| model.config().size(key);
        Ok(Self {
            heads: size("index_n_heads")?,
            width: size("index_head_dim")?,
            count: size("index_topk")?,
        })
    }

    /// Ranks `keys` with queries made from attention's `low`-rank query, and head weights from `x`.
    /// Upstream also scales the scores, which cannot change their order.
    pub fn select(
        &self,
        layer: Scope,
        stem: &str,
        keys: LogId,
        rotary: Rotary,
        low: Value,
        x: Value,
    ) -> Result<Value> {
        let weights = layer.linear(&format!("{stem}.weights_proj"), self.heads, x)?;
        let query = layer.linear(&format!("{stem}.wq_b"), self.heads * self.width, low)?;
        let select = Select { keys, count: self.count, ranking: Ranking::Indexer };
        layer.op(Op::Select(select), &[rotary.apply(layer, query)?, weights])
    }
}
