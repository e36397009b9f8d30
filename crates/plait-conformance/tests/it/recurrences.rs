use plait_plan::{DeltaRule, HeadOrder, Op, Wkv};

use crate::harness::{Case, each};

#[test]
fn convolutions_remember_across_chunks() {
    let mut case = Case::new(1, 90);
    let mut x = case.input(37, -1.0, 1.0);
    for kernel in [4, 2, 1] {
        let (taps, history) =
            (case.vector(kernel * 37, -1.0, 1.0), case.plan.add_register((kernel - 1) * 37));
        x = case.output(Op::Convolve { taps, history }, &[x]);
    }
    case.check("convolution", 1e-12);
}

#[test]
fn the_delta_rule_agrees_with_scalar_and_per_channel_gates() {
    let shapes = [(2, 4, 128, 128), (2, 6, 24, 40), (1, 1, 7, 5)];
    each(
        shapes.into_iter().enumerate(),
        |(seed, (key_heads, value_heads, key_width, value_width))| {
            each([(HeadOrder::Grouped, 1), (HeadOrder::Cyclic, key_width)], |(order, decays)| {
                let mut case = Case::new(seed as u64, 83);
                let unit = (key_width as f32).sqrt().recip();
                let [query, key] = [(); 2].map(|()| case.input(key_heads * key_width, -unit, unit));
                let value = case.input(value_heads * value_width, -1.0, 1.0);
                let [decay, rate] =
                    [decays, 1].map(|width| case.input(value_heads * width, 0.5, 1.0));
                let state = case.plan.add_register(value_heads * value_width * key_width);
                let rule =
                    DeltaRule { key_heads, value_heads, key_width, value_width, order, state };
                case.output(Op::DeltaRule(rule), &[query, key, value, decay, rate]);
                case.check(&format!("{rule:?}"), 1e-11);
                case.settings.exact = false;
                case.check(&format!("{rule:?}, not exact"), 1e-5);
            });
        },
    );
}

#[test]
fn the_generalised_delta_rule_agrees() {
    each([(3, 64), (2, 24)], |(heads, head)| {
        let mut case = Case::new(head as u64, 150);
        let unit = (head as f32).sqrt().recip();
        let [query, key, value, probe, erase] =
            [(); 5].map(|()| case.input(heads * head, -unit, unit));
        let decay = case.input(heads * head, 0.55, 1.0);
        let wkv = Wkv { head, state: case.plan.add_register(heads * head * head) };
        case.output(Op::Wkv(wkv), &[query, key, value, decay, probe, erase]);
        case.check(&format!("{wkv:?}"), 1e-11);
        case.settings.exact = false;
        case.check(&format!("{wkv:?}, not exact"), 1e-5);
    });
}
