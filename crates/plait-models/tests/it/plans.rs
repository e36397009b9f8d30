//! The interpreter's handling of steps and caches, and rewrites, on whole models.

use plait_plan::{Op, rewrite::quantize};
use plait_weights::Format;

use super::*;

#[test]
fn chunks_neighbours_and_unwanted_rows_change_no_bit() {
    for path in entries(&fixtures()) {
        let (plan, (tokens, _)) = (load(&path).unwrap().plan, expected(&path));
        let single = logits(&plan, CacheFormat::Q8, &tokens, 1);
        let rows: Vec<&[f32]> = single.chunks(plan.vocabulary()).collect();

        let count = tokens.len();
        let mut program = Interpreter::new(&plan, &settings(CacheFormat::Q8, count, count + 9));
        let (mut a, mut b) = (program.new_state().unwrap(), program.new_state().unwrap());
        let short = Span::new(&mut a, &tokens[..9], 1);
        program.step(&mut [short, Span::new(&mut b, &tokens, 2)]).unwrap();
        let wanted = [rows[8], rows[count - 2], rows[count - 1]].concat();
        assert_eq!(program.output(0), wanted, "{}", path.display());
    }
}

#[test]
fn narrower_caches_cost_a_little_accuracy() {
    let path = fixtures().join("llama");
    let (plan, (tokens, expected)) = (load(&path).unwrap().plan, expected(&path));
    let [full, half, byte] = [CacheFormat::F32, CacheFormat::F16, CacheFormat::Q8]
        .map(|cache| distance(&logits(&plan, cache, &tokens, 16), &expected));
    assert!(full < half && half < byte && byte < 0.2, "{full} {half} {byte}");
}

#[test]
fn quantizing_costs_a_little_accuracy() {
    let path = fixtures().join("llama");
    let (plan, (tokens, expected)) = (load(&path).unwrap().plan, expected(&path));
    let [q8, q4] = [Format::Q8_0, Format::Q4_0].map(|format| {
        distance(
            &logits(&quantize(&plan, format).unwrap(), CacheFormat::F32, &tokens, 16),
            &expected,
        )
    });
    assert!(1e-3 < q8 && q8 < 0.2 && q8 < q4 && q4 < 3.0, "{q8} {q4}");
}

#[test]
fn quantizing_spares_tables_routers_gates_and_smaller_formats() {
    let plan = load(&fixtures().join("qwen3_5_moe")).unwrap().plan;
    let q4 = quantize(&plan, Format::Q4_0).unwrap();
    for plan in [&q4, &quantize(&q4, Format::Q8_0).unwrap()] {
        assert_eq!(format_of(plan, "embed_tokens"), Format::BF16);
        assert_eq!(format_of(plan, "mlp.gate.weight"), Format::BF16);
        assert_eq!(format_of(plan, "shared_expert_gate"), Format::BF16);
        assert_eq!(format_of(plan, "in_proj_qkv"), Format::Q4_0);
        assert_eq!(format_of(plan, ".experts."), Format::Q4_0);
        assert_eq!(format_of(plan, "lm_head"), Format::Q8_0);
    }
}

#[test]
fn layers_that_share_a_cache_run_only_for_wanted_rows() {
    let plan = load(&fixtures().join("gemma4_e")).unwrap().plan;
    let late = &plan.nodes()[plan.stateful_prefix()..];
    // The two that share, and the last one that does not.
    assert_eq!(late.iter().filter(|node| matches!(node.op, Op::Attention(_))).count(), 3);
}
