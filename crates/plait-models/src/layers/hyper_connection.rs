//! Hyper-connections: several residual streams, which each block reads, mixes and adds to with
//! weights that depend on the token.

use std::{iter::repeat_n, ops::Range};

use plait_plan::{Activation, Op, Sinkhorn, Value, Vector};

use super::norm::RmsNorm;
use crate::{Result, loader::Scope};

pub struct HyperConnections {
    /// Its size is the number of streams.
    sinkhorn: Sinkhorn,
    norm: RmsNorm,
}

impl HyperConnections {
    pub fn new(model: Scope) -> Result<Self> {
        let config = model.config();
        let sinkhorn = Sinkhorn {
            size: config.within("hc_mult", 1..=64)?,
            rounds: config.size("hc_sinkhorn_iters")?,
            epsilon: config.number("hc_eps")? as f32,
        };
        Ok(Self { sinkhorn, norm: RmsNorm::new(model)? })
    }

    /// Starts every stream as a copy of `x`.
    pub fn spread(&self, model: Scope, x: Value) -> Result<Value> {
        model.op(Op::Concat(1), &vec![x; self.sinkhorn.size])
    }

    /// Takes the place of `x + block(x)`.
    pub fn around(
        &self,
        layer: Scope,
        stem: &str,
        streams: Value,
        block: impl FnOnce(Value) -> Result<Value>,
    ) -> Result<Value> {
        let count = self.sinkhorn.size;
        let logits = self.logits(layer, stem, &[count, count, count * count], streams)?;
        let all = layer.width(logits);
        let part = |columns: Range<usize>| layer.slice(logits, all, columns);
        let writing =
            layer.scale(layer.activate(Activation::Sigmoid, part(count..2 * count)?)?, 2.0)?;
        let mixing = layer.op(Op::Sinkhorn(self.sinkhorn), &[part(2 * count..all)?])?;
        let weights = layer.op(Op::Concat(1), &[mixing, writing])?;
        let change = block(self.read(layer, part(0..count)?, streams)?)?;
        layer.op(Op::Mix(layer.width(change)), &[weights, streams, change])
    }

    /// The one stream that the output head reads.
    pub fn collapse(&self, model: Scope, stem: &str, streams: Value) -> Result<Value> {
        self.read(model, self.logits(model, stem, &[self.sinkhorn.size], streams)?, streams)
    }

    fn read(&self, scope: Scope, logits: Value, streams: Value) -> Result<Value> {
        let weights = scope.activate(Activation::Sigmoid, logits)?;
        let weights = scope.affine(weights, [1.0], [self.sinkhorn.epsilon])?;
        scope.op(Op::Mix(scope.width(streams) / self.sinkhorn.size), &[weights, streams])
    }

    /// Groups of logits with these `sizes`, each with its own scale.
    fn logits(&self, scope: Scope, stem: &str, sizes: &[usize], streams: Value) -> Result<Value> {
        let (all, scales) =
            (sizes.iter().sum(), scope.vector(&format!("{stem}_scale"), sizes.len())?);
        let scales: Vector =
            scales.iter().zip(sizes).flat_map(|(&scale, &size)| repeat_n(scale, size)).collect();
        let normalised = self.norm.with_gain(scope, None, scope.width(streams), streams)?;
        let logits = scope.linear(&format!("{stem}_fn"), all, normalised)?;
        scope.affine(logits, scales, scope.vector(&format!("{stem}_base"), all)?)
    }
}
