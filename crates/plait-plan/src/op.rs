//! The operations. Each reads rows of `f32`, one row per token, and writes one such row.

use std::{ops::Range, sync::Arc};

use plait_weights::Matrix;

use crate::{Log, LogId, Pool, RegisterId, Route, Select, Sinkhorn};

/// A small constant, such as a norm's gain.
pub type Vector = Arc<[f32]>;

/// One coarse operation. The inputs are named in each description, in order.
#[derive(Clone, Debug)]
pub enum Op {
    /// No input: the token's row of the table.
    Embed(Matrix),
    /// `x`: the product with the weights.
    Linear {
        /// One row per output.
        weights: Matrix,
        /// Equal parts of `x`, each of which meets its own equal share of the rows.
        groups: usize,
    },
    /// `x`: normalised.
    Norm(Norm),
    /// `x`: a function of each element.
    Activate(Activation),
    /// `gate`, `x`: `x` times a function of `gate`.
    Gate(Gating),
    /// `a`, `b`: their sum.
    Add,
    /// `a`, `b`: their product. A narrower `b` scales equal runs of `a`, an element each.
    Multiply,
    /// `x`: `x * scale + bias`. Both constants repeat to fill the row.
    Affine {
        /// The factors.
        scale: Vector,
        /// What is added afterwards.
        bias: Vector,
    },
    /// `x`: some columns of each of its equal parts, such as heads.
    Slice {
        /// The width of a part.
        part: usize,
        /// The columns to keep from each part.
        columns: Range<usize>,
    },
    /// Any inputs, each cut into this many equal parts: their first parts, then their second...
    Concat(usize),
    /// `x`: the sum of each part of this width.
    Sum(usize),
    /// `weights`, then inputs cut into parts of this width: weighted sums of all those parts.
    /// The weights have a row for each part read, and a column for each part written.
    Mix(usize),
    /// `logits`: balanced weights for a [`Op::Mix`].
    Sinkhorn(Sinkhorn),
    /// No input: the cosines, then the sines, of the position times each of these frequencies.
    Angles(Arc<[f64]>),
    /// `x`, `angles`: rotary position embedding.
    Rope(Rope),
    /// `x`: a causal convolution of each channel over time.
    Convolve {
        /// One row of factors per token, the current token's last.
        taps: Vector,
        /// The earlier inputs, oldest first.
        history: RegisterId,
    },
    /// `x`: no output. Leaves the row in a register, if its outputs are wanted.
    Keep(RegisterId),
    /// No input: in a head, the register for the first guess, and after that the head's second
    /// output for the guess before.
    Recall(RegisterId),
    /// `query`, `key`, `value`, `decay`, `rate`: the gated delta rule.
    DeltaRule(DeltaRule),
    /// `query`, `key`, `value`, `decay`, `probe`, `erase`: RWKV-7's generalised delta rule.
    Wkv(Wkv),
    /// `entry`: no output. Adds the row to a log, if the token ends one of the log's strides.
    Append(LogId),
    /// No input: a summary of the latest tokens in a log.
    Pool(Pool),
    /// `query`, and `weights` for an indexer: a selection for [`Op::Attention`].
    Select(Select),
    /// `query`, and `selection` if a source is [`Visible::Selected`]: softmax attention.
    Attention(Attention),
    /// `logits`: the chosen experts' indices in ascending order, then their weights.
    Route(Route),
    /// `x`, `route`: the weighted sum of the chosen experts' outputs.
    Experts(Experts),
}

impl Op {
    /// Whether it changes a log or a register.
    pub fn writes_state(&self) -> bool {
        self.needs_every_row() || matches!(self, Op::Keep(_))
    }

    /// Whether later tokens depend on this operation, so that it must see every row of a step.
    pub fn needs_every_row(&self) -> bool {
        matches!(self, Op::Convolve { .. } | Op::DeltaRule(_) | Op::Wkv(_) | Op::Append(_))
    }

    /// The first of [`Self::matrices`], which is enough to tell two operations of a kind apart.
    pub fn first_matrix(&self) -> Option<&Matrix> {
        match self {
            Op::Embed(weights) | Op::Linear { weights, .. } => Some(weights),
            Op::Experts(all) => all.experts.first().map(|expert| &expert.gate),
            _ => None,
        }
    }

    /// The matrices that this operation holds.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Op::Embed(weights) | Op::Linear { weights, .. } => vec![weights],
            Op::Experts(all) => {
                all.experts.iter().flat_map(|e| [&e.gate, &e.up, &e.down]).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `x * sigmoid(x)`
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// The hyperbolic tangent.
    Tanh,
    /// `max(x, 0)` squared.
    ReluSquared,
    /// `exp(x)`
    Exp,
    /// `ln(1 + exp(x))`
    Softplus,
}

/// `activation(gate) * x`, as in SwiGLU.
#[derive(Clone, Copy, Debug)]
pub struct Gating {
    /// Applied to the gate.
    pub activation: Activation,
    /// First clamps the gate from above and `x` on both sides.
    pub limit: Option<f32>,
}

/// What a [`Norm`] divides by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// `sqrt(mean(x²) + epsilon)`
    Rms,
    /// The same, after subtracting the mean.
    Layer,
    /// `sqrt(sum(x²) + epsilon)`
    Unit,
}

/// Normalises each equal part of a row.
#[derive(Clone, Debug)]
pub struct Norm {
    /// The divisor.
    pub kind: NormKind,
    /// The width of a part: a head's, or the whole row's.
    pub part: usize,
    /// Added under the root.
    pub epsilon: f32,
    /// Multiplies the result. It is as wide as a part or as the row.
    pub gain: Option<Vector>,
}

/// Which two elements of a head form pair `i` of a [`Rope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i` plus this distance.
    Apart(usize),
}

/// Turns one pair of each head per angle, and leaves the other elements as they are.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// The width of a head.
    pub head: usize,
    /// Where in a head the pairs start.
    pub start: usize,
    /// Which elements turn together.
    pub pairing: Pairing,
}

/// Which key head a value head reads, when there are fewer of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Neighbouring value heads share a key head.
    Grouped,
    /// The value heads go round the key heads.
    Cyclic,
}

/// Per value head, with a state `S` of `key_width` rows and `value_width` columns:
///
/// ```text
/// S = diag(decay) S;   S += key (rate * (value - Sᵀ key))ᵀ;   output = Sᵀ query
/// ```
///
/// `rate` has one element per value head. `decay` has one too, or `key_width` of them.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    /// Heads in the query and the key.
    pub key_heads: usize,
    /// Heads in the value and the output.
    pub value_heads: usize,
    /// The width of a query or key head.
    pub key_width: usize,
    /// The width of a value head.
    pub value_width: usize,
    /// How value heads share key heads.
    pub order: HeadOrder,
    /// Every head's `S`, in an order that the backend chooses.
    pub state: RegisterId,
}

impl DeltaRule {
    /// The key head that a value head reads.
    pub fn key_head(&self, value_head: usize) -> usize {
        match self.order {
            HeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            HeadOrder::Cyclic => value_head % self.key_heads,
        }
    }
}

/// Per head, with a square state `S` whose rows follow the key and whose columns the value:
///
/// ```text
/// S = diag(decay) S - erase (Sᵀ probe)ᵀ + key valueᵀ;   output = Sᵀ query
/// ```
///
/// All six inputs have the same width.
#[derive(Clone, Copy, Debug)]
pub struct Wkv {
    /// The width of a head.
    pub head: usize,
    /// Every head's `S`, in an order that the backend chooses.
    pub state: RegisterId,
}

/// Which of the entries logged so far, its own included, a token attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visible {
    /// All of them, or all in the log's window if it has one.
    All,
    /// The same but for its own, which a head that reads another model's log does not have.
    Earlier,
    /// Those in the runs that the `selection` input numbers, in ascending order and padded with
    /// negative numbers. Run `i` is this many entries, starting at `i` times as many.
    Selected(usize),
}

/// Keys and values to attend to. The two logs may be the same one.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// Entries of `kv_heads` keys.
    pub keys: LogId,
    /// Entries of `kv_heads` equal parts, each of which starts with a value.
    pub values: LogId,
    /// The entries that count.
    pub visible: Visible,
}

impl Source {
    /// Whether it needs a selection.
    pub fn selects(&self) -> bool {
        matches!(self.visible, Visible::Selected(_))
    }

    /// The entries of its `log` that the token at `position` sees, before any selection.
    pub fn logged(&self, log: &Log, position: usize) -> Range<usize> {
        let all = log.visible(position);
        if self.visible == Visible::Earlier { all.start..position / log.stride } else { all }
    }
}

/// Grouped-query attention with one softmax over all its sources.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Heads in the query and the output.
    pub heads: usize,
    /// Heads in a log's entry. Neighbouring query heads share one.
    pub kv_heads: usize,
    /// The width of an output head.
    pub value_width: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Per head, one more score, which takes its share of the softmax and has no value.
    pub sinks: Option<Vector>,
    /// What is attended to.
    pub sources: Vec<Source>,
}

/// One gated feed-forward network: `down(gating(gate x, up x))`.
#[derive(Clone, Debug)]
pub struct Expert {
    /// Feeds the activation.
    pub gate: Matrix,
    /// Is gated.
    pub up: Matrix,
    /// Projects back.
    pub down: Matrix,
}

/// A mixture of experts, all of one shape.
#[derive(Clone, Debug)]
pub struct Experts {
    /// In the order that the route numbers them.
    pub experts: Vec<Expert>,
    /// The activation inside each.
    pub gating: Gating,
}
