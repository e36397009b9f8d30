//! Choosing experts, and running them.

use plait_cpu::CpuOptions;
use plait_plan::{Activation, Expert, Experts, Gating, Op, Route, Scoring};
use plait_weights::Format::{self, *};
use rand::RngExt;

use crate::{
    backend::Backend,
    harness::{Case, EXACT, STEP_TOKENS, each},
};

#[test]
fn routes_agree_with_each_scoring_bias_and_table() {
    each([(6, 2), (128, 8), (256, 6), (384, 8)], |(experts, count)| {
        let mut case = Case::new(experts as u64, 75);
        let distinct = case.input(experts, -3.0, 3.0);
        let tied = case.vector(75 * experts, -3.0, 3.0);
        let tied = case.table(&Vec::from_iter(tied.iter().map(|logit| logit.round())));
        let listed = |case: &mut Case| {
            let first = case.rng.random_range(0..experts);
            (0..count).map(move |i| ((first + 5 * i) % experts) as u32)
        };
        let table: Vec<u32> = (0..75).flat_map(|_| listed(&mut case)).collect();
        for scoring in [Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus] {
            let (scale, bias) = (case.vector(experts, 0.5, 1.5), case.vector(experts, -0.2, 0.2));
            let plain = Route { count, scoring, bias: None, by_token: None, scale };
            let biased = Route { bias: Some(bias), ..plain.clone() };
            let tabled = Route { by_token: Some(table.as_slice().into()), ..plain.clone() };
            for (route, logits) in
                [(plain.clone(), tied), (plain, distinct), (biased, distinct), (tabled, distinct)]
            {
                // Apart, so that large indices hide no error in the weights.
                let route = case.push(Op::Route(route), &[logits]);
                for columns in [0..count, count..2 * count] {
                    case.output(Op::Slice { part: 2 * count, columns }, &[route]);
                }
            }
        }
        case.check(&format!("{count} of {experts}"), EXACT);
    });
}

pub fn mixture(tokens: usize, formats: [Format; 3], largest: f32, limit: Option<f32>) -> Case {
    let mut case = Case::new(tokens as u64, tokens);
    let (x, logits) = (case.input(256, -largest, largest), case.input(6, -2.0, 2.0));
    let scale = case.vector(6, 0.5, 1.5);
    let route = Route { count: 2, scoring: Scoring::Softmax, bias: None, by_token: None, scale };
    let route = case.push(Op::Route(route), &[logits]);
    let experts = (0..6).map(|_| {
        let [gate, up] = [0, 1].map(|i| case.matrix(formats[i], 256, 256));
        Expert { gate, up, down: case.matrix(formats[2], 40, 256) }
    });
    let gating = Gating { activation: Activation::Silu, limit };
    let experts = Experts { experts: experts.collect(), gating };
    case.output(Op::Experts(experts), &[x, route]);
    case
}

const FORMATS: [[Format; 3]; 4] =
    [[Q4K, Q4K, Q6K], [Q4K, Q4_0, Q8_0], [Iq2Xxs, Iq2Xxs, Q2K], [Mxfp4, BF16, Fp8]];

#[test]
fn experts_give_the_same_bits_packed_or_streamed() {
    each(FORMATS, |formats| {
        let mut case = mixture(21, formats, 1.0, Some(1.0));
        case.settings.exact = formats[1] == Q4_0;
        case.check(&format!("{formats:?}"), if case.settings.exact { EXACT } else { 1e-3 });
        for cpu in Backend::one_each(0).iter().filter_map(Backend::cpu) {
            let [packed, streamed] = [false, true].map(|stream_experts| {
                let backend = Backend::Cpu(CpuOptions { stream_experts, ..cpu });
                case.run(&mut *case.compile(&backend), &[5], false)
            });
            assert_eq!(streamed, packed);
        }
    });
}

#[test]
fn experts_agree_at_every_step_size() {
    each(FORMATS, |formats| {
        each([true, false], |exact| {
            let mut case = mixture(STEP_TOKENS, formats, 1.0, None);
            case.settings.exact = exact;
            let what = format!("{formats:?}, exact: {exact}");
            case.check_step_sizes(&what, if exact { EXACT } else { 1e-3 });
        });
    });
}

#[test]
fn experts_take_values_beyond_half_precision() {
    let mut case = mixture(STEP_TOKENS, FORMATS[0], 1e5, None);
    case.settings.exact = false;
    case.check_step_sizes("large values", 1e-3);
}

#[test]
fn narrow_experts_agree_beside_a_router_and_a_shared_expert() {
    each([false, true], |has_shared| {
        let mut case = Case::new(1, 5);
        let x = case.input(32, -1.0, 1.0);
        let linear = |case: &mut Case, x, rows| {
            let weights = case.matrix(BF16, rows, case.plan.width(x));
            case.output(Op::Linear { weights, groups: 1 }, &[x])
        };
        let (logits, scale) = (linear(&mut case, x, 4), case.vector(4, 0.5, 1.5));
        if has_shared {
            let inner = linear(&mut case, x, 32);
            linear(&mut case, inner, 32);
        }
        let route =
            Route { count: 2, scoring: Scoring::Softmax, bias: None, by_token: None, scale };
        let route = case.push(Op::Route(route), &[logits]);
        let experts = (0..4).map(|_| {
            let [gate, up, down] = [(); 3].map(|()| case.matrix(BF16, 32, 32));
            Expert { gate, up, down }
        });
        let gating = Gating { activation: Activation::Silu, limit: None };
        let experts = Experts { experts: experts.collect(), gating };
        case.output(Op::Experts(experts), &[x, route]);
        case.check(&format!("shared {has_shared}"), EXACT);
    });
}
