//! Short ways to add operations to the plan.

use std::{iter::repeat_n, ops::Range};

use plait_plan::{Activation, Gating, Log, LogId, Op, RegisterId, Stage, Value, Vector};
use plait_weights::Matrix;

use super::Scope;
use crate::Result;

impl Scope<'_> {
    pub fn op(self, op: Op, inputs: &[Value]) -> Result<Value> {
        let stage = match op {
            Op::Linear { .. } | Op::Experts(_) => self.stage,
            Op::DeltaRule(_) | Op::Wkv(_) => Stage::Recurrence,
            Op::Attention(_) | Op::Select(_) => Stage::Attention,
            _ => Stage::Rest,
        };
        self.draft.plan.borrow_mut().push(op, inputs, stage).map_err(|error| self.error(error))
    }

    pub fn width(self, x: Value) -> usize {
        self.draft.plan.borrow().width(x)
    }

    pub fn register(self, elements: usize) -> RegisterId {
        self.draft.plan.borrow_mut().add_register(elements)
    }

    /// Declares a log and appends `entry` to it.
    pub fn log(self, log: Log, entry: Value) -> Result<LogId> {
        let id = self.draft.plan.borrow_mut().add_log(log).map_err(|error| self.error(error))?;
        self.op(Op::Append(id), &[entry])?;
        Ok(id)
    }

    pub fn product(self, weights: Matrix, x: Value) -> Result<Value> {
        self.op(Op::Linear { weights, groups: 1 }, &[x])
    }

    /// Projects `x` by each named matrix to that many outputs, adding biases if the file has them.
    /// The products come first, because backends run neighbouring ones as one job.
    pub fn linears<const N: usize>(
        self,
        parts: [(&str, usize); N],
        x: Value,
    ) -> Result<[Value; N]> {
        let mut outputs = [x; N];
        for (output, (name, rows)) in outputs.iter_mut().zip(parts) {
            *output = self.product(self.matrix(name, rows, self.width(x))?, x)?;
        }
        for (output, (name, _)) in outputs.iter_mut().zip(parts) {
            let bias = format!("{name}.bias");
            if self.has(&bias) {
                *output = self.add_bias(&bias, *output)?;
            }
        }
        Ok(outputs)
    }

    pub fn linear(self, name: &str, rows: usize, x: Value) -> Result<Value> {
        Ok(self.linears([(name, rows)], x)?[0])
    }

    pub fn affine(
        self,
        x: Value,
        scale: impl Into<Vector>,
        bias: impl Into<Vector>,
    ) -> Result<Value> {
        self.op(Op::Affine { scale: scale.into(), bias: bias.into() }, &[x])
    }

    pub fn add_bias(self, name: &str, x: Value) -> Result<Value> {
        self.affine(x, [1.0], self.vector(name, self.width(x))?)
    }

    pub fn scale(self, x: Value, factor: f32) -> Result<Value> {
        self.affine(x, [factor], [0.0])
    }

    pub fn add(self, a: Value, b: Value) -> Result<Value> {
        self.op(Op::Add, &[a, b])
    }

    pub fn multiply(self, a: Value, b: Value) -> Result<Value> {
        self.op(Op::Multiply, &[a, b])
    }

    pub fn activate(self, activation: Activation, x: Value) -> Result<Value> {
        self.op(Op::Activate(activation), &[x])
    }

    /// `activation(gate) * x`
    pub fn gate(self, activation: Activation, gate: Value, x: Value) -> Result<Value> {
        self.op(Op::Gate(Gating { activation, limit: None }), &[gate, x])
    }

    /// Some `columns` of every `part` of `x`.
    pub fn slice(self, x: Value, part: usize, columns: Range<usize>) -> Result<Value> {
        self.op(Op::Slice { part, columns }, &[x])
    }

    /// The previous token's row, and zeros for the first token.
    pub fn previous(self, x: Value) -> Result<Value> {
        let taps = [1.0, 0.0].into_iter().flat_map(|tap| repeat_n(tap, self.width(x)));
        self.convolve(taps.collect(), x)
    }

    /// A causal convolution, with a row of `taps` per token and the current token's last.
    pub fn convolve(self, taps: Vector, x: Value) -> Result<Value> {
        let history = self.register(taps.len() - self.width(x));
        self.op(Op::Convolve { taps, history }, &[x])
    }
}
