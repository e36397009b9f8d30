use plait_plan::{Activation::*, Gating, Norm, NormKind, Op, Pairing, Rope, Sinkhorn};
use rand::RngExt;

use crate::harness::{Case, each};

#[test]
fn operations_agree_at_odd_widths() {
    each(0..6, |seed| {
        let mut case = Case::new(seed, if seed == 5 { 75 } else { 11 });
        let (heads, head) = (case.rng.random_range(1..4), case.rng.random_range(12..80));
        let width = heads * head;
        let [a, b, per_head] = [width, width, heads].map(|width| case.input(width, -9.0, 9.0));
        for activation in [Sigmoid, Silu, Gelu, Tanh, ReluSquared, Exp, Softplus] {
            case.output(Op::Activate(activation), &[a]);
            case.output(
                Op::Gate(Gating { activation, limit: (seed % 2 == 0).then_some(3.0) }),
                &[a, b],
            );
        }
        for (kind, part, gain) in [
            (NormKind::Rms, width, width),
            (NormKind::Layer, head, width),
            (NormKind::Unit, head, head),
        ] {
            let gain = (seed > 0).then(|| case.vector(gain, 0.5, 1.5));
            case.output(Op::Norm(Norm { kind, part, epsilon: 0.01, gain }), &[a]);
        }
        // Chained, so that some values live only in a thread's scratch.
        let sum = case.push(Op::Add, &[a, b]);
        let scaled = case.push(Op::Multiply, &[sum, per_head]);
        let product = case.output(Op::Multiply, &[scaled, sum]);
        let (scale, bias) = (case.vector(1, 0.5, 2.0), case.vector(head, -1.0, 1.0));
        case.output(Op::Affine { scale, bias }, &[a]);
        let slice = case.push(Op::Slice { part: head, columns: 3..10 }, &[product]);
        case.output(Op::Concat(heads), &[slice, b, per_head]);
        let angles = case.push(Op::Angles([1.0, 0.3, 0.01, -0.5].into()), &[]);
        for pairing in [Pairing::Adjacent, Pairing::Apart(5)] {
            case.output(Op::Rope(Rope { head, start: 2, pairing }), &[a, angles]);
        }
        case.output(Op::Sum(head), &[a]);
        let logits = case.input(4 * heads * heads, -2.0, 2.0);
        let weights = case
            .push(Op::Sinkhorn(Sinkhorn { size: 2 * heads, rounds: 3, epsilon: 1e-6 }), &[logits]);
        case.output(Op::Mix(head), &[weights, a, b]);
        case.check(&format!("{heads} heads of {head}"), 1e-11);
    });
}
