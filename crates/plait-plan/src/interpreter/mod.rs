//! The definition of every operation: one token at a time, one number at a time, in `f64`.
//!
//! Values are rounded to `f32` between operations and in registers, and to the cache's format in
//! logs. Fast backends are tested against this one, and this one against upstream models.

mod rows;
mod sequence;

use std::{mem, sync::Arc, time::Instant};

use self::sequence::Sequence;
use crate::{
    Error, HostMemory, Memory, Node, Op, Plan, Program, Result, Settings, Span, StageTimes, State,
    StateLayout,
};

/// One token's row of each output.
type Outputs = Vec<Vec<f32>>;

/// Runs a plan slowly and plainly. Activations are always exact.
#[derive(Debug)]
pub struct Interpreter {
    plan: Arc<Plan>,
    layout: StateLayout,
    memory: HostMemory,
    outputs: Vec<Vec<f32>>,
    /// The tokens of each span of the last step.
    tokens: Vec<Vec<u32>>,
    times: StageTimes,
}

impl Interpreter {
    /// Prepares to run `plan`.
    pub fn new(plan: &Plan, settings: &Settings) -> Self {
        Self {
            plan: Arc::new(plan.clone()),
            layout: StateLayout::new(plan, settings),
            memory: HostMemory::default(),
            outputs: vec![Vec::new(); plan.outputs().len()],
            tokens: Vec::new(),
            times: StageTimes::default(),
        }
    }

    /// Reads `tokens`, and gives the outputs of the last `wanted`.
    fn read(&mut self, state: &State, tokens: &[u32], wanted: usize) -> Vec<Outputs> {
        let (plan, mut rows) = (Arc::clone(&self.plan), Vec::new());
        for (index, &token) in tokens.iter().enumerate() {
            let place = (state, state.position() + index);
            if index + wanted >= tokens.len() {
                rows.push(self.outputs_of(&plan, place, token));
            } else {
                self.run(&plan.nodes()[..plan.stateful_prefix()], place, token);
            }
        }
        rows
    }

    /// A draft token's outputs are those of its path, read by a copy of the state.
    fn read_draft(&mut self, span: &Span, last: usize) -> Result<Vec<Outputs>> {
        let mut path: Vec<u32> = span.lineage(last).map(|index| span.tokens[index]).collect();
        path.reverse();
        let copy = self.copy(span.state, path.len())?;
        let rows = self.read(&copy, &path, 1);
        self.release(copy).map(|()| rows)
    }

    /// A copy of a state, with room for some tokens.
    fn copy(&mut self, state: &State, tokens: usize) -> Result<State> {
        let mut copy = self.fork(state)?;
        copy.reserve(tokens, &self.layout, &mut self.memory).map(|()| copy)
    }

    fn outputs_of(&mut self, plan: &Plan, place: (&State, usize), token: u32) -> Outputs {
        let values = self.run(plan.nodes(), place, token);
        plan.outputs().iter().map(|value| narrow(&values[value.0])).collect()
    }

    fn run(
        &mut self,
        nodes: &[Node],
        (state, position): (&State, usize),
        token: u32,
    ) -> Vec<Vec<f64>> {
        let mut sequence =
            Sequence { layout: &self.layout, memory: &mut self.memory, state, position };
        let mut values: Vec<Vec<f64>> = Vec::with_capacity(nodes.len());
        for node in nodes {
            let start = Instant::now();
            let inputs: Vec<&[f64]> = node.inputs.iter().map(|value| &*values[value.0]).collect();
            let row = evaluate(&node.op, &inputs, token, &mut sequence);
            assert_eq!(row.len(), node.width, "the plan checked this width");
            values.push(widen(&narrow(&row)));
            self.times[node.stage as usize] += start.elapsed();
        }
        values
    }
}

impl Program for Interpreter {
    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory) {
        (&self.layout, &mut self.memory)
    }

    fn compute(&mut self, spans: &[Span]) -> Result<()> {
        self.outputs.iter_mut().for_each(Vec::clear);
        self.tokens = spans.iter().map(|span| span.tokens.to_vec()).collect();
        let mut rows = Vec::new();
        for span in spans {
            if span.parents.is_none() {
                rows.extend(self.read(span.state, span.tokens, span.wanted));
                continue;
            }
            for last in 0..span.tokens.len() {
                rows.extend(self.read_draft(span, last)?);
            }
        }
        for row in rows {
            self.outputs.iter_mut().zip(row).for_each(|(all, part)| all.extend(part));
        }
        Ok(())
    }

    fn replay(&mut self, state: &mut State, span: usize, path: &[usize]) -> Result<()> {
        let tokens: Vec<u32> = path.iter().map(|&index| self.tokens[span][index]).collect();
        self.read(state, &tokens, 1);
        Ok(())
    }

    /// A copy of the state reads the whole chain, and keeps each hidden row for the next token.
    fn compute_head(&mut self, chain: &Span) -> Result<&[f32]> {
        let plan = Arc::clone(&self.plan);
        let head = plan.head().ok_or(Error::NoHead)?;
        let copy = self.copy(chain.state, chain.tokens.len())?;
        for (index, &token) in chain.tokens.iter().enumerate() {
            let (state, position) = (&copy, head.guess_position(chain, index));
            let mut outputs = self.outputs_of(head, (state, position), token);
            let mut sequence =
                Sequence { layout: &self.layout, memory: &mut self.memory, state, position };
            sequence.register(head.recalled()).copy_from_slice(&outputs[1]);
            self.outputs[0] = outputs.swap_remove(0);
        }
        self.release(copy)?;
        Ok(&self.outputs[0])
    }

    fn output(&self, index: usize) -> &[f32] {
        &self.outputs[index]
    }

    fn take_times(&mut self) -> StageTimes {
        mem::take(&mut self.times)
    }
}

fn evaluate(op: &Op, inputs: &[&[f64]], token: u32, sequence: &mut Sequence) -> Vec<f64> {
    let x = inputs.first().copied().unwrap_or_default();
    match op {
        Op::Embed(table) => rows::matrix_row(table, token as usize),
        Op::Linear { weights, groups } => rows::linear(weights, *groups, x),
        Op::Norm(norm) => rows::norm(norm, x),
        Op::Activate(activation) => x.iter().map(|&x| rows::activate(*activation, x)).collect(),
        Op::Gate(gating) => rows::gate(*gating, x, inputs[1]),
        Op::Add => x.iter().zip(inputs[1]).map(|(a, b)| a + b).collect(),
        Op::Multiply => (0..x.len()).map(|i| x[i] * stretched(inputs[1], x.len(), i)).collect(),
        Op::Affine { scale, bias } => {
            (0..x.len()).map(|i| x[i] * repeated(scale, i) + repeated(bias, i)).collect()
        }
        Op::Slice { part, columns } => {
            x.chunks(*part).flat_map(|part| &part[columns.clone()]).copied().collect()
        }
        Op::Concat(parts) => rows::concat(*parts, inputs),
        Op::Sum(part) => x.chunks(*part).map(|part| part.iter().sum()).collect(),
        Op::Mix(part) => rows::mix(*part, x, &inputs[1..].concat()),
        Op::Sinkhorn(sinkhorn) => {
            let mut weights = vec![0.0; x.len()];
            sinkhorn.apply(&narrow(x), &mut weights);
            widen(&weights)
        }
        Op::Angles(frequencies) => {
            let angles = frequencies.iter().map(|frequency| frequency * sequence.position as f64);
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).collect()
        }
        Op::Rope(rope) => rows::rope(*rope, x, inputs[1]),
        Op::Convolve { taps, history } => sequence.convolve(taps, *history, x),
        Op::Keep(register) => {
            sequence.register(*register).copy_from_slice(&narrow(x));
            Vec::new()
        }
        Op::Recall(register) => widen(sequence.register(*register)),
        Op::DeltaRule(rule) => sequence.delta_rule(rule, inputs),
        Op::Wkv(wkv) => sequence.wkv(*wkv, inputs),
        Op::Append(log) => {
            sequence.append(*log, x);
            Vec::new()
        }
        Op::Pool(pool) => sequence.pool(pool),
        Op::Select(select) => sequence.select(select, x, inputs.get(1).copied()),
        Op::Attention(attention) => sequence.attend(attention, x, inputs.get(1).copied()),
        Op::Route(route) => {
            let mut chosen = vec![0.0; 2 * route.count];
            route.apply(token, &narrow(x), &mut vec![0.0; x.len()], &mut chosen);
            widen(&chosen)
        }
        Op::Experts(experts) => rows::experts(experts, x, inputs[1]),
    }
}

fn widen(row: &[f32]) -> Vec<f64> {
    row.iter().map(|&x| f64::from(x)).collect()
}

fn narrow(row: &[f64]) -> Vec<f32> {
    row.iter().map(|&x| x as f32).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(total: &mut [f64], weight: f64, row: &[f64]) {
    total.iter_mut().zip(row).for_each(|(total, x)| *total += weight * x);
}

/// Element `i` of a constant that repeats to fill a row.
fn repeated(constant: &[f32], i: usize) -> f64 {
    f64::from(constant[i % constant.len()])
}

/// Element `i` of a row whose elements each cover an equal run of `width`.
fn stretched(row: &[f64], width: usize, i: usize) -> f64 {
    row[i / (width / row.len())]
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let peak = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
    scores.iter().map(|score| (score - peak).exp() / total).collect()
}
