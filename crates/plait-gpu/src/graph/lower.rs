//! From a plan's operations to tasks.

use std::collections::{BTreeSet, HashMap};

use plait_plan::{DRAFT_STEP_ROWS, Experts, LogId, Op, PEAK_RUN, Plan, Stage, StateLayout};

use super::{Encoding, Graph, Mode, Node, Precision, Product, Task};
use crate::{
    constants::Constants,
    device::Traits,
    kernels::attention::Division,
    trace::Piece,
    weights::{Stack, Weights},
};

/// What every graph of a program is made from.
pub struct Ingredients<'a> {
    pub layout: &'a StateLayout,
    pub traits: Traits,
    pub weights: &'a Weights,
    /// The host's number for an operation that it computes.
    pub hosted: &'a dyn Fn(&Op) -> Option<usize>,
}

/// The nodes of a plan that a graph has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Whole,
    /// Those that must see every row.
    Prefix,
    /// The others.
    Suffix,
    /// All of a head's, which then keeps its hidden row for the next guess.
    Head,
}

/// The values of the prefix that the suffix reads or that are outputs.
fn carried(plan: &Plan) -> BTreeSet<usize> {
    let later = plan.nodes()[plan.stateful_prefix()..].iter().flat_map(|node| &node.inputs);
    later
        .chain(plan.outputs())
        .map(|value| value.0)
        .filter(|&value| value < plan.stateful_prefix())
        .collect()
}

struct Lowering<'a> {
    from: &'a Ingredients<'a>,
    mode: Mode,
    nodes: Vec<Node>,
    encoded: HashMap<(usize, Encoding), usize>,
    writers: HashMap<usize, usize>,
    stage: Stage,
}

impl Graph {
    /// Its memory begins at word `start`.
    pub fn new(
        plan: &Plan,
        (part, mode): (Part, Mode),
        from: &Ingredients,
        constants: &mut Constants,
        start: usize,
    ) -> Self {
        let mut lowering = Lowering {
            from,
            mode,
            nodes: Vec::new(),
            encoded: HashMap::new(),
            writers: HashMap::new(),
            stage: Stage::Rest,
        };
        let (split, all, mut values) = (plan.stateful_prefix(), plan.nodes().len(), HashMap::new());
        let (range, carried) = match part {
            Part::Whole | Part::Head => (0..all, BTreeSet::new()),
            Part::Prefix => (0..split, carried(plan)),
            Part::Suffix => (split..all, carried(plan)),
        };
        for &value in carried.iter().filter(|_| part == Part::Suffix) {
            values.insert(value, lowering.push(Task::Given, &[], plan.nodes()[value].width));
        }
        for (index, node) in range.clone().zip(&plan.nodes()[range]) {
            let inputs: Vec<usize> = node.inputs.iter().map(|input| values[&input.0]).collect();
            constants.add(&node.op);
            lowering.stage = node.stage;
            values.insert(index, lowering.lower(&node.op, &inputs, node.width));
        }
        let outputs = plan.outputs().iter().filter(|_| part != Part::Prefix);
        let mut outputs: Vec<usize> = outputs.map(|output| values[&output.0]).collect();
        if part == Part::Head {
            lowering.push(Task::Row(Op::Keep(plan.recalled())), &[outputs.remove(1)], 0);
        } else if let Some(&logits) = outputs.first() {
            outputs.push(lowering.push(
                Task::Peaks,
                &[logits],
                lowering.nodes[logits].width.div_ceil(PEAK_RUN),
            ));
        }
        let most = from.layout.settings().max_rows;
        let mut graph = Self {
            mode,
            capacity: if mode == Mode::Few { most.min(DRAFT_STEP_ROWS) } else { most },
            nodes: lowering.nodes,
            slots: Vec::new(),
            carried: carried.iter().map(|value| values[value]).collect(),
            outputs,
            end: start,
        };
        graph.arrange(from.layout, constants);
        graph
    }
}

impl Lowering<'_> {
    fn push(&mut self, task: Task, inputs: &[usize], width: usize) -> usize {
        let (inputs, stage) = (inputs.to_vec(), self.stage);
        self.nodes.push(Node {
            task,
            inputs,
            after: Vec::new(),
            width,
            stage,
            slot: 0,
            place: None,
        });
        self.nodes.len() - 1
    }

    /// Pushes a node that reads these logs.
    fn push_reader(&mut self, task: Task, inputs: &[usize], width: usize, logs: &[LogId]) -> usize {
        let index = self.push(task, inputs, width);
        self.nodes[index].after =
            logs.iter().filter_map(|log| self.writers.get(&log.0)).copied().collect();
        index
    }

    fn lower(&mut self, op: &Op, inputs: &[usize], width: usize) -> usize {
        if let Some(number) = (self.from.hosted)(op).filter(|_| !op.matrices().is_empty()) {
            return self.push(Task::Hosted(number), inputs, width);
        }
        let stacks = self.from.weights.of(op);
        match op {
            Op::Embed(_) => self.push(Task::Embed(stacks[0]), &[], width),
            Op::Linear { .. } => {
                let product = self.product(stacks[0], stacks[0].members, inputs[0], None);
                if stacks[0].is_cut { self.push(Task::Fold, &[product], width) } else { product }
            }
            Op::Experts(experts) => self.experts(experts, &stacks, inputs, width),
            Op::Route(route) => self.push(Task::Route(route.clone()), inputs, width),
            Op::DeltaRule(_) | Op::Wkv(_) => self.push(Task::Recur(op.clone()), inputs, width),
            Op::Select(select) => {
                self.push_reader(Task::Select(*select), inputs, width, &[select.keys])
            }
            Op::Attention(attention) => {
                let widths: Vec<usize> =
                    inputs.iter().map(|&input| self.nodes[input].width).collect();
                let division = Division::new(
                    attention,
                    &widths,
                    self.from.layout,
                    self.from.traits,
                    self.mode == Mode::Few,
                );
                let logs: Vec<LogId> = attention
                    .sources
                    .iter()
                    .flat_map(|source| [source.keys, source.values])
                    .collect();
                let stored = division.partials.map_or(width, |partials| partials.words());
                let node = self.push_reader(
                    Task::Attend(attention.clone(), division),
                    inputs,
                    stored,
                    &logs,
                );
                division
                    .partials
                    .map_or(node, |partials| self.push(Task::Merge(partials), &[node], width))
            }
            Op::Pool(pool) => {
                let logs =
                    [pool.values, pool.scores.as_ref().map_or(pool.values, |scores| scores.log)];
                self.push_reader(Task::Row(op.clone()), inputs, width, &logs)
            }
            _ => {
                if let Op::Append(log) = op {
                    self.writers.insert(log.0, self.nodes.len());
                }
                self.push(Task::Row(op.clone()), inputs, width)
            }
        }
    }

    fn product(
        &mut self,
        stack: Stack,
        slots: usize,
        input: usize,
        experts: Option<usize>,
    ) -> usize {
        let suits_library =
            experts.is_none() && (slots == 1 || stack.outputs.is_multiple_of(Piece::LEN));
        let precision = match self.mode {
            _ if self.from.layout.settings().exact => Precision::Single,
            Mode::Library if suits_library => Precision::Brain,
            _ if stack.is_tame => Precision::Half,
            _ => Precision::Single,
        };
        let encoding = Encoding {
            precision,
            slots: self.nodes[input].width / stack.inputs,
            inputs: stack.inputs,
        };
        let known = self.encoded.get(&(input, encoding)).copied();
        let encoded =
            known.unwrap_or_else(|| self.push(Task::Encode(encoding), &[input], encoding.width()));
        self.encoded.insert((input, encoding), encoded);
        let inputs: Vec<usize> = [encoded].into_iter().chain(experts).collect();
        self.push(Task::Product(Product { stack, slots }), &inputs, slots * stack.outputs)
    }

    /// A row holds all its visits side by side, so that what lies between products is row-wise.
    fn experts(&mut self, op: &Experts, stacks: &[Stack], inputs: &[usize], width: usize) -> usize {
        let (x, route) = (inputs[0], inputs[1]);
        let slots = self.nodes[route].width / 2;
        let chosen = match self.mode {
            Mode::Few => route,
            _ => self.push(Task::Sort { experts: op.experts.len() }, &[route], slots),
        };
        let halves = [0, 1].map(|half| self.product(stacks[half], slots, x, Some(chosen)));
        let inner = self.push(Task::Row(Op::Gate(op.gating)), &halves, self.nodes[halves[0]].width);
        let outputs = self.product(stacks[2], slots, inner, Some(chosen));
        let weights = self.push(
            Task::Row(Op::Slice { part: 2 * slots, columns: slots..2 * slots }),
            &[route],
            slots,
        );
        self.push(Task::Row(Op::Mix(width)), &[weights, outputs], width)
    }
}
