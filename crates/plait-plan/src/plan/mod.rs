mod head;

use std::ops::Range;

use crate::{Error, Op, Result, shape};

/// The rows that a node writes. It is also that node's index in [`Plan::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

/// A log's index in [`Plan::logs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogId(pub usize);

/// A register's index in [`Plan::registers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterId(pub usize);

/// State that grows with the position, such as attention's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Log {
    /// Elements in an entry.
    pub width: usize,
    /// Tokens per entry.
    pub stride: usize,
    /// How many of the latest entries a token can see. Older ones are freed.
    pub window: Option<usize>,
    /// Keeps `f32` whatever the cache's format.
    pub exact: bool,
}

impl Log {
    /// A log of one entry per token, all of which stay visible.
    pub fn of_width(width: usize) -> Self {
        Self { width, stride: 1, window: None, exact: false }
    }

    /// The entries that the token at `position` can see.
    pub fn visible(&self, position: usize) -> Range<usize> {
        let end = (position + 1) / self.stride;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// Of the entries that some tokens wrote, those that the next token can see.
    pub fn still_visible(&self, tokens: Range<usize>) -> Range<usize> {
        let end = tokens.end / self.stride;
        (tokens.start / self.stride).max(self.visible(tokens.end).start).min(end)..end
    }

    /// The entry that the token at `position` writes, if it ends a stride.
    pub fn written_by(&self, position: usize) -> Option<usize> {
        (position + 1).is_multiple_of(self.stride).then(|| position / self.stride)
    }
}

/// The part of the model that a node's time is counted under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Matrix products around attention and recurrences, and the output head.
    Projections,
    /// Matrix products of dense and expert feed-forward networks.
    FeedForward,
    /// The delta rule and its kin.
    Recurrence,
    /// Attention over logs.
    Attention,
    /// Norms, activations and all else.
    Rest,
}

impl Stage {
    /// Every stage, in the order of their discriminants.
    pub const ALL: [Stage; 5] =
        [Self::Projections, Self::FeedForward, Self::Recurrence, Self::Attention, Self::Rest];
}

/// An operation in its place.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub inputs: Vec<Value>,
    /// The width of its output.
    pub width: usize,
    /// Where its time is counted.
    pub stage: Stage,
}

/// A model: operations in the order they run, and the state they keep.
///
/// Every addition is checked, so a backend can rely on the sizes of any plan it is given.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    nodes: Vec<Node>,
    logs: Vec<Log>,
    registers: Vec<usize>,
    outputs: Vec<Value>,
    head: Option<Box<Plan>>,
}

impl Plan {
    /// Adds an operation, if its sizes agree with its inputs' and its state's.
    pub fn push(&mut self, op: Op, inputs: &[Value], stage: Stage) -> Result<Value> {
        let widths: Vec<usize> = inputs.iter().map(|&input| self.width(input)).collect();
        let width = shape::output_width(self, &op, &widths).map_err(Error::Shape)?;
        self.nodes.push(Node { op, inputs: inputs.to_vec(), width, stage });
        Ok(Value(self.nodes.len() - 1))
    }

    /// Declares a log.
    pub fn add_log(&mut self, log: Log) -> Result<LogId> {
        shape::check_log(&log).map_err(Error::Shape)?;
        self.logs.push(log);
        Ok(LogId(self.logs.len() - 1))
    }

    /// Declares a register: this many `f32`, zero at first and overwritten by each token.
    pub fn add_register(&mut self, elements: usize) -> RegisterId {
        self.registers.push(elements);
        RegisterId(self.registers.len() - 1)
    }

    /// Makes a value readable after a step, and returns its index. The logits come first.
    pub fn add_output(&mut self, value: Value) -> usize {
        self.outputs.push(value);
        self.outputs.len() - 1
    }

    /// The operations.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The logs.
    pub fn logs(&self) -> &[Log] {
        &self.logs
    }

    /// The size of each register, in elements.
    pub fn registers(&self) -> &[usize] {
        &self.registers
    }

    /// The values that a step gives back.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The width of a value's rows.
    pub fn width(&self, value: Value) -> usize {
        self.nodes[value.0].width
    }

    /// The number of token ids that the plan can read.
    pub fn vocabulary(&self) -> usize {
        let limits = self.nodes.iter().filter_map(|node| match &node.op {
            Op::Embed(table) => Some(table.rows()),
            Op::Route(route) => route.by_token.as_ref().map(|table| table.len() / route.count),
            _ => None,
        });
        limits.min().unwrap_or(0)
    }

    /// The number of leading nodes that must see every row. Later ones need
    /// only the rows whose outputs are wanted.
    pub fn stateful_prefix(&self) -> usize {
        self.nodes.iter().rposition(|node| node.op.needs_every_row()).map_or(0, |last| last + 1)
    }

    /// Builds a plan with the same state and head, in which `replace` stands in for each node.
    ///
    /// It is given the new plan and the node with its inputs renumbered, pushes whatever should
    /// take the node's place, and returns the value that the node's readers should read.
    pub fn rewrite(
        &self,
        mut replace: impl FnMut(&mut Plan, Node) -> Result<Value>,
    ) -> Result<Plan> {
        let mut plan = Plan { head: self.head.clone(), ..self.with_no_nodes() };
        let mut renumbered: Vec<Value> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let inputs = node.inputs.iter().map(|input| renumbered[input.0]).collect();
            renumbered.push(replace(&mut plan, Node { inputs, ..node.clone() })?);
        }
        plan.outputs.splice(..0, self.outputs.iter().map(|output| renumbered[output.0]));
        Ok(plan)
    }

    fn with_no_nodes(&self) -> Plan {
        Plan { logs: self.logs.clone(), registers: self.registers.clone(), ..Plan::default() }
    }
}
