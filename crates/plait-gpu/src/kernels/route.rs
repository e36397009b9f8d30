//! Choosing experts, and listing each expert's visits.

use plait_plan::{Activation, Route, Scoring};

use super::{Job, Rows, Setting, rank_of, rows::activate, work};
use crate::{
    graph::Node,
    tables::{Pass, Row},
    trace::{
        B, Element, F, Shared, U, Var, await_inputs, barrier, block, each, float, parameter,
        prefix_sum, repeat, thread, when, word,
    },
};

const SORT_THREADS: usize = 256;

/// One block's work for one row.
pub fn choose(setting: Setting, node: &Node, op: &Route) {
    let (row, experts, count) = (block()[1], op.scale.len(), op.count);
    let token = Row::load(row).token;
    let scale = setting.constants.find(&op.scale);
    let bias = op.bias.as_ref().map(|bias| setting.constants.find(bias));
    bias.iter().chain([&scale]).for_each(|constant| constant.prefetch(word(0)));
    await_inputs();
    let logit = |expert: U| work(setting.input(node, 0).row(row) + expert).float();
    let score = |logit: F, peak: F| match op.scoring {
        Scoring::Softmax => (logit - peak).exp(),
        Scoring::Sigmoid => activate(Activation::Sigmoid, logit),
        Scoring::SqrtSoftplus => activate(Activation::Softplus, logit).sqrt(),
    };
    let chosen = Shared::<1>::new(Element::Word, count);
    if let Some(table) = &op.by_token {
        let listed = setting.constants.find(table).words() + token * count;
        each(count, |slot| chosen.at(slot).store((listed + slot).load()));
    } else {
        let ranks = Shared::<1>::new(Element::Word, experts);
        let peak = Var::new(float(F::LOWEST));
        if bias.is_some() && op.scoring == Scoring::Softmax {
            repeat(0, experts, 1, |expert| peak.update(|peak| peak.max(logit(expert))));
        }
        each(experts, |expert| {
            let biased =
                bias.map(|bias| score(logit(expert), peak.get()) + (bias.words() + expert).float());
            // Every scoring rises with the logit.
            ranks.at(expert).store([rank_of(biased.unwrap_or_else(|| logit(expert)))]);
        });
        barrier();
        each(experts, |expert| {
            let ([own], better) = (ranks.at(expert).load(), Var::new(word(0)));
            let unrolled = 1 << experts.trailing_zeros().min(4);
            repeat(0, experts, unrolled, |first| {
                let beats = |at: usize| {
                    let [other] = ranks.at(first).skip(at).load();
                    own.is_below(other) | (own.is(other) & (first + at).is_below(expert))
                };
                better.update(|better| {
                    (0..unrolled).fold(better, |sum, at| sum + beats(at).word(1, 0))
                });
            });
            when(better.get().is_below(count), || chosen.at(better.get()).store([expert]));
        });
    }
    barrier();
    each(count, |slot| {
        let ([own], all) = (chosen.at(slot).load(), (0..count).map(|at| chosen.at(at).word()));
        let all: Vec<(U, F)> = all.map(|expert| (expert, logit(expert))).collect();
        let is_before =
            |at: usize| all[at].0.is_below(own) | (all[at].0.is(own) & word(at).is_below(slot));
        let place =
            (0..count).fold(node.rows().row(row), |place, at| place + is_before(at).word(1, 0));
        let peak = all.iter().fold(float(F::LOWEST), |peak, other| peak.max(other.1));
        let total = all.iter().fold(float(1e-20), |total, other| total + score(other.1, peak));
        work(place).set([own.to_float()]);
        work(place + count).set([score(logit(own), peak) / total * (scale.words() + own).float()]);
    });
}

/// Writes each expert's first place in a list and its number of visits, and then that list. A visit
/// is a row's number times `slots`, plus a slot.
pub fn sort<'a>(routes: Rows, slots: usize, experts: usize, start: usize) -> Job<'a> {
    let body = move || {
        let (own, visits) = (block()[0], Pass::rows() * slots);
        await_inputs();
        let scan = |visit: &dyn Fn(U, U)| {
            repeat(thread(), visits, SORT_THREADS, |index| {
                visit(index, work(routes.row(index / slots) + index % slots).float().to_word());
            });
        };
        let count = |count: &Var<u32>, is: B| count.update(|count| count + is.word(1, 0));
        let (earlier, ours) = (Var::new(word(0)), Var::new(word(0)));
        scan(&|_, expert| {
            count(&earlier, expert.is_below(own));
            count(&ours, expert.is(own));
        });
        let ((_, first), (before, len)) = (prefix_sum(earlier.get()), prefix_sum(ours.get()));
        when(thread().is(0), || work(parameter(start) + own * 2).store([first, len]));
        ours.set(parameter(start) + 2 * experts + first + before);
        scan(&|index, expert| {
            when(expert.is(own), || work(ours.get()).store([index]));
            count(&ours, expert.is(own));
        });
    };
    Job::new("sort", SORT_THREADS, move |_| [experts, 1, 1], body)
}
