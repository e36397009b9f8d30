//! Normalisation.

use plait_plan::{Norm, NormKind, Op, Value, Vector};

use crate::{Result, loader::Scope};

/// How a model applies RMS norms.
#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub epsilon: f32,
    /// Added to the stored gains.
    pub offset: f32,
}

impl RmsNorm {
    pub fn new(model: Scope) -> Result<Self> {
        Ok(Self { epsilon: model.config().number("rms_norm_eps")? as f32, offset: 0.0 })
    }

    pub fn row(self, scope: Scope, name: &str, x: Value) -> Result<Value> {
        self.heads(scope, name, scope.width(x), x)
    }

    /// Normalises each head by itself, with gains that all heads share.
    pub fn heads(self, scope: Scope, name: &str, head: usize, x: Value) -> Result<Value> {
        let gain = scope.vector(name, head)?.iter().map(|gain| gain + self.offset).collect();
        self.with_gain(scope, Some(gain), head, x)
    }

    pub fn with_gain(
        self,
        scope: Scope,
        gain: Option<Vector>,
        part: usize,
        x: Value,
    ) -> Result<Value> {
        scope.op(Op::Norm(Norm { kind: NormKind::Rms, part, epsilon: self.epsilon, gain }), &[x])
    }
}

/// A layer norm over each `part`, with a gain and a bias for every element of the row.
pub fn layer_norm(scope: Scope, name: &str, part: usize, epsilon: f32, x: Value) -> Result<Value> {
    let gain = Some(scope.vector(name, scope.width(x))?);
    let x = scope.op(Op::Norm(Norm { kind: NormKind::Layer, part, epsilon, gain }), &[x])?;
    scope.add_bias(&format!("{name}.bias"), x)
}

/// Gives each head the same `length`.
pub fn to_length(scope: Scope, length: f32, head: usize, epsilon: f32, x: Value) -> Result<Value> {
    let gain = (length != 1.0).then(|| vec![length; head].into());
    scope.op(Op::Norm(Norm { kind: NormKind::Unit, part: head, epsilon, gain }), &[x])
}
