//! Gated feed-forward networks, alone and as mixtures of experts.

use plait_plan::{Activation, Expert, Experts, Gating, Op, Route, Scoring, Value};
use plait_weights::Matrix;

use crate::{Result, loader::Scope};

const MAX_EXPERTS: usize = 2048;

/// `down(gating(gate x, up x))`
#[derive(Clone, Copy)]
pub struct Mlp {
    /// The names of the gate, up and down projections.
    pub names: [&'static str; 3],
    pub inner: usize,
    pub gating: Gating,
}

impl Mlp {
    pub fn new(activation: Activation, inner: usize) -> Self {
        let gating = Gating { activation, limit: None };
        Self { names: ["gate_proj", "up_proj", "down_proj"], inner, gating }
    }

    /// SwiGLU, as wide as the setting `key` says.
    pub fn swiglu(model: Scope, key: &str) -> Result<Self> {
        model.config().require("hidden_act", &["silu".into(), "swish".into()])?;
        Ok(Self::new(Activation::Silu, model.config().size(key)?))
    }

    pub fn apply(self, layer: Scope, stem: &str, x: Value) -> Result<Value> {
        let layer = layer.feed_forward();
        let [gate, up, down] = self.names.map(|name| format!("{stem}.{name}"));
        let halves = layer.linears([(&gate, self.inner), (&up, self.inner)], x)?;
        layer.linear(&down, layer.width(x), layer.op(Op::Gate(self.gating), &halves)?)
    }
}

/// Many networks, of which each token uses a few.
#[derive(Clone)]
pub struct Mixture {
    pub each: Mlp,
    pub route: Route,
}

impl Mixture {
    /// The settings under the two `keys` count all experts and the chosen ones.
    pub fn new(model: Scope, each: Mlp, keys: [&str; 2], scoring: Scoring) -> Result<Self> {
        let config = model.config();
        config.require("norm_topk_prob", &[true.into()])?;
        config.require("n_group", &[0.into(), 1.into()])?;
        // As config.json and as GGUF give it.
        let (name, code) = match scoring {
            Scoring::Softmax => ("softmax", 1),
            Scoring::Sigmoid => ("sigmoid", 2),
            Scoring::SqrtSoftplus => ("sqrtsoftplus", 4),
        };
        config.require("scoring_func", &[name.into(), code.into()])?;
        let experts = config.within(keys[0], 1..=MAX_EXPERTS)?;
        let count = config.within(keys[1], 1..=experts)?;
        let scale = match scoring {
            Scoring::Softmax => 1.0,
            _ => config.number("routed_scaling_factor")? as f32,
        };
        let scale = vec![scale; experts].into();
        Ok(Self { each, route: Route { count, scoring, bias: None, by_token: None, scale } })
    }

    pub fn experts(&self) -> usize {
        self.route.scale.len()
    }

    /// The router's logits.
    pub fn score(&self, layer: Scope, name: &str, x: Value) -> Result<Value> {
        let layer = layer.feed_forward();
        layer.product(layer.matrix(name, self.experts(), layer.width(x))?, x)
    }

    pub fn apply(&self, layer: Scope, stem: &str, logits: Value, x: Value) -> Result<Value> {
        let route = layer.op(Op::Route(self.route.clone()), &[logits])?;
        let experts = self.load(layer, stem, layer.width(x))?;
        let experts = Experts { experts, gating: self.each.gating };
        layer.feed_forward().op(Op::Experts(experts), &[x, route])
    }

    /// DeepSeek's form: the chosen experts, plus some that every token uses.
    pub fn with_shared_experts(&self, layer: Scope, stem: &str, x: Value) -> Result<Value> {
        let inner = self.each.inner * layer.config().size("n_shared_experts")?;
        let logits = self.score(layer, &format!("{stem}.gate"), x)?;
        let shared =
            Mlp { inner, ..self.each }.apply(layer, &format!("{stem}.shared_experts"), x)?;
        layer.add(self.apply(layer, &format!("{stem}.experts"), logits, x)?, shared)
    }

    fn load(&self, layer: Scope, stem: &str, width: usize) -> Result<Vec<Expert>> {
        let Mlp { names: [gate, up, down], inner, .. } = self.each;
        // Files hold a tensor per expert, or one stack of them all.
        let all = |name: &str, rows: usize, columns: usize| -> Result<Vec<Matrix>> {
            let experts = 0..self.experts();
            if layer.has(&format!("{stem}.0.{name}")) {
                return experts
                    .map(|e| layer.matrix(&format!("{stem}.{e}.{name}"), rows, columns))
                    .collect();
            }
            let stack = layer.matrix(&format!("{stem}.{name}"), experts.len() * rows, columns)?;
            Ok(experts.map(|e| stack.slice_rows(e * rows..(e + 1) * rows)).collect())
        };
        let pairs: Vec<(Matrix, Matrix)> = if layer.has(&format!("{stem}.gate_up_proj")) {
            let split =
                |both: &Matrix| (both.slice_rows(0..inner), both.slice_rows(inner..2 * inner));
            all("gate_up_proj", 2 * inner, width)?.iter().map(split).collect()
        } else {
            all(gate, inner, width)?.into_iter().zip(all(up, inner, width)?).collect()
        };
        let triples = pairs.into_iter().zip(all(down, width, inner)?);
        Ok(triples.map(|((gate, up), down)| Expert { gate, up, down }).collect())
    }
}
