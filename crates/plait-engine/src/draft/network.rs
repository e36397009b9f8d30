//! A drafter that computes its guesses: a draft model, or the model's own multi-token head.

use plait_plan::{Op, Plan, Program, State};

use super::{Slot, chain::Record, model::DraftModel};
use crate::{Result, Sampler, Sampling, Setup, logits};

pub struct Network {
    /// `None` for the head.
    pub model: Option<DraftModel>,
    pub record: Record,
    /// Draws as the request's sampler will, so that like logits give the same token.
    sampler: Sampler,
}

/// The bytes of the weights that every token reads, which is what a step mostly waits for.
fn bytes_read(plan: &Plan) -> f32 {
    let products = plan.nodes().iter().filter(|node| matches!(node.op, Op::Linear { .. }));
    products.flat_map(|node| node.op.matrices()).map(|matrix| matrix.bytes() as f32).sum()
}

impl Network {
    pub fn new(draft: Option<Setup>, setup: &Setup) -> Result<Option<Self>> {
        let Some(plan) = draft.as_ref().map(|draft| &draft.plan).or(setup.plan.head()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            record: Record::new(bytes_read(plan) / bytes_read(&setup.plan)),
            model: draft.map(|draft| DraftModel::new(draft, setup)).transpose()?,
            sampler: Sampler::new(Sampling::GREEDY, setup.vocabulary, &[])?,
        }))
    }

    /// Whether it is ready to guess after `history`, once it has worked towards that.
    pub fn approach(&mut self, slot: &mut Slot, history: &[u32]) -> Result<bool> {
        let Some(model) = &mut self.model else { return Ok(true) };
        Ok(model.has_room(history.len())
            && model.approach(&mut slot.state, history, slot.prompt)?)
    }

    /// Adds a chain of up to `depth` guesses to the slot's lone root. Damaged weights only end it
    /// early, since no reply depends on them.
    pub fn guess(
        &mut self,
        slot: &mut Slot,
        history: &[u32],
        (state, program): (&mut State, &mut dyn Program),
        sampler: &Sampler,
        depth: usize,
    ) -> Result<()> {
        self.sampler.imitate(sampler);
        let (tree, root) = (&mut slot.tree, history[history.len() - 1]);
        let choose = &mut |row: &[f32]| {
            let guessed = tree.parents.len();
            let token = logits::all_finite(row)
                .then(|| self.sampler.sample(row, history.len() + guessed))?;
            tree.push(guessed, token);
            (guessed + 1 < depth).then_some(token)
        };
        match (&mut self.model, &mut slot.state) {
            (Some(model), Some(own)) => model.guess(own, history, choose),
            _ => Ok(program.guess(state, root, choose)?),
        }
    }
}
