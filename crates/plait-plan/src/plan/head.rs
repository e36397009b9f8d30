//! A multi-token head: a second plan over the same state, which guesses further tokens.
//!
//! A head reads a token and the hidden row of the token before, and gives logits and a hidden row
//! of its own to go on from. The main plan keeps the head's logs up to date, so whatever is done to
//! a state is done to the head's too.

use super::{Node, Plan, RegisterId, Value};
use crate::{Error, Op, Result, Span};

impl Plan {
    /// Its multi-token head, whose outputs are the logits and the next hidden row.
    pub fn head(&self) -> Option<&Plan> {
        self.head.as_deref()
    }

    /// Moves to a head the nodes that lead from `start` to its `outputs`. Those that state depends
    /// on also stay here.
    ///
    /// `start` gives the previous token's hidden row: it is an [`Op::Recall`], or an
    /// [`Op::Convolve`] that only delays its input.
    pub fn split_head(&self, start: Value, outputs: [Value; 2]) -> Result<Plan> {
        let (Op::Recall(register) | Op::Convolve { history: register, .. }) =
            self.nodes[start.0].op
        else {
            return Err(Error::Shape("a head does not start from a register".into()));
        };
        let mut head = Plan { outputs: outputs.into(), ..self.clone() };
        head.nodes[start.0] =
            Node { op: Op::Recall(register), inputs: Vec::new(), ..self.nodes[start.0].clone() };
        let head = head.pruned(start.0)?;
        let widths = outputs.map(|output| self.width(output));
        let expected = [self.width(self.outputs[0]), self.registers[register.0]];
        if widths != expected {
            return Err(Error::Shape(format!("a head gives rows of {widths:?}, not {expected:?}")));
        }
        let only_appends =
            |node: &Node| matches!(node.op, Op::Append(_)) || !node.op.writes_state();
        if !head.nodes.iter().all(only_appends) {
            return Err(Error::Shape("a head writes to a register".into()));
        }
        Ok(Plan { head: Some(Box::new(head)), ..self.pruned(0)? })
    }

    /// Only the nodes that lead to an output, or to a write of state by a node from `first` on.
    fn pruned(&self, first: usize) -> Result<Plan> {
        let mut needed = vec![false; self.nodes.len()];
        self.outputs.iter().for_each(|output| needed[output.0] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            needed[index] |= index >= first && node.op.writes_state();
            if needed[index] {
                node.inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        let mut needed = needed.into_iter();
        self.rewrite(|plan, node| match needed.next() {
            Some(true) => plan.push(node.op, &node.inputs, node.stage),
            // No node that stays reads this.
            _ => Ok(Value(usize::MAX)),
        })
    }

    pub(crate) fn map_head(self, change: impl FnOnce(&Plan) -> Result<Plan>) -> Result<Plan> {
        Ok(Plan { head: self.head().map(change).transpose()?.map(Box::new), ..self })
    }

    /// The register that a head's first guess starts from.
    ///
    /// # Panics
    /// If this plan is not a head.
    pub fn recalled(&self) -> RegisterId {
        let register = |node: &Node| if let Op::Recall(id) = node.op { Some(id) } else { None };
        self.nodes.iter().find_map(register).expect("a head recalls a register")
    }

    /// Where a head takes token number `index` of a chain to be. One that logs nothing makes all its
    /// guesses from the first token's position.
    pub fn guess_position(&self, chain: &Span, index: usize) -> usize {
        chain.position(if self.stateful_prefix() > 0 { index } else { 0 })
    }
}
