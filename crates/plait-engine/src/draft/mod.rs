//! Guesses at a reply's next tokens, for the model to check in one step.
//!
//! Guesses never change what is written, only how many steps it takes. For each step, a request
//! gets the draft that promises the most tokens for the time, which is often none.

mod chain;
mod corpus;
mod cost;
mod model;
mod network;
mod rate;
mod suffix;
mod tree;

use std::{
    str::FromStr,
    time::{Duration, Instant},
};

use plait_plan::{DRAFT_STEP_ROWS, Program, State};

use self::{
    cost::{Budget, Costs},
    network::Network,
    suffix::{Matcher, Text},
    tree::{Grower, Tree},
};
use crate::{Error, Result, Sampler, Setup};

/// Whether to guess ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speculation {
    /// Whenever, and as far as, the measured costs and acceptance promise a gain.
    #[default]
    Auto,
    /// As `Auto`, but by assumed costs, so that the counts of drafts are the same in every run.
    Untimed,
    /// Never.
    Off,
}

impl FromStr for Speculation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => Err(Error::OutOfRange {
                name: "speculation",
                expected: "auto or off".into(),
                value: name.into(),
            }),
        }
    }
}

/// What the drafters know of one request, and its latest draft. Give it back to
/// [`Speculator::end`].
#[derive(Debug)]
pub struct Slot {
    tree: Tree,
    prompt: usize,
    /// `None` when speculation is off.
    text: Option<Text>,
    /// The draft model's.
    state: Option<State>,
    /// Whether the latest draft is a chain from a network, rather than a tree of matches.
    is_chain: bool,
}

impl Slot {
    /// The last token of the history, and then the guesses, if any.
    pub fn tokens(&self) -> &[u32] {
        &self.tree.tokens
    }

    /// The index of each guess's parent.
    pub fn parents(&self) -> &[usize] {
        &self.tree.parents
    }
}

/// The drafters of one model, and what has been measured of them.
pub struct Speculator {
    mode: Speculation,
    context: usize,
    step_rows: usize,
    costs: Costs,
    matcher: Matcher,
    grower: Grower,
    network: Option<Network>,
}

impl Speculator {
    /// Drafters for the model of `setup`. A `draft` model must have the same vocabulary, and takes
    /// the place of the model's own head.
    pub fn new(mode: Speculation, draft: Option<Setup>, setup: &Setup) -> Result<Self> {
        let network = if mode != Speculation::Off { Network::new(draft, setup)? } else { None };
        Ok(Self {
            mode,
            context: setup.context(),
            step_rows: setup.step_rows().min(DRAFT_STEP_ROWS),
            costs: Costs::new(),
            matcher: Matcher::new(),
            grower: Grower::new(),
            network,
        })
    }

    /// Starts on a request.
    pub fn begin(&mut self, prompt: &[u32]) -> Slot {
        let text = (self.mode != Speculation::Off).then(|| Text::new(prompt, self.context));
        Slot { tree: Tree::new(), prompt: prompt.len(), text, state: None, is_chain: false }
    }

    /// Leaves in `slot` a draft of at most `most` tokens, for a step with `batch_rows` other rows.
    ///
    /// `history` is the prompt and the reply so far, of which `state` has read all but the last
    /// token. This may run a step of `program`, so call it once the last step's outputs are used.
    #[allow(clippy::too_many_arguments, reason = "each is borrowed from a different owner")]
    pub fn propose(
        &mut self,
        slot: &mut Slot,
        history: &[u32],
        state: &mut State,
        program: &mut dyn Program,
        sampler: &Sampler,
        most: usize,
        batch_rows: usize,
    ) -> Result<()> {
        let root = *history.last().ok_or(Error::EmptyPrompt)?;
        slot.tree.restart(root);
        slot.is_chain = false;
        let Some(text) = &mut slot.text else { return Ok(()) };
        self.matcher.catch_up(text, history);
        let most = most
            .min(self.step_rows.saturating_sub(batch_rows))
            .min((self.context + 1).saturating_sub(history.len()));
        if most < 2 {
            return Ok(());
        }
        let budget = Budget { costs: &self.costs, most, others: batch_rows };
        let speed = self.grower.grow(&mut slot.tree, &self.matcher, text, budget);

        let Some(network) = &mut self.network else { return Ok(()) };
        let depth = network.record.depth(budget, speed, slot.tree.tokens.len());
        if depth > 0 && network.approach(slot, history)? {
            let started = Instant::now();
            slot.tree.restart(root);
            slot.is_chain = true;
            network.guess(slot, history, (state, program), sampler, depth)?;
            if let Some(steps) = self.costs.in_steps(started.elapsed()) {
                network.record.timed(depth, steps);
            }
        }
        Ok(())
    }

    /// Learns that the draft in `slot` was right as far as its token number `last`.
    pub fn observe(&mut self, slot: &mut Slot, last: usize) {
        if let Some(network) = self.network.as_mut().filter(|_| slot.is_chain) {
            network.record.judged(slot.tree.parents.len(), last);
        }
    }

    /// Learns how long a step took that read no prompt.
    pub fn timed(&mut self, rows: usize, elapsed: Duration) {
        if self.mode == Speculation::Auto {
            self.costs.record(rows, elapsed);
        }
    }

    /// Finishes a request, whose reply later ones may repeat.
    pub fn end(&mut self, slot: Slot, history: &[u32]) {
        if slot.text.is_some() && history.len() > slot.prompt {
            // With the prompt's last tokens, even the start of the reply can be matched.
            self.matcher.remember(&history[slot.prompt.saturating_sub(corpus::LONGEST)..]);
        }
        if let (Some(Network { model: Some(model), .. }), Some(state)) =
            (&mut self.network, slot.state)
        {
            model.keep(state, history);
        }
    }
}

#[cfg(test)]
mod tests;
