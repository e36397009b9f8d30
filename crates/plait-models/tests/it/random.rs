use std::collections::BTreeSet;

use plait_plan::{Op, StateLayout};
use plait_weights::Format;
use serde_json::json;

use super::*;

fn random(path: &Path, recipe: &str) -> Model {
    plait_models::random(&Checkpoint::open(path).unwrap(), recipe.parse().unwrap()).unwrap()
}

#[test]
fn random_models_stay_finite_and_use_all_experts() {
    let folder = tempfile::tempdir().unwrap();
    let rwkv = folder.path().join("config.json");
    let sizes = json!({
        "model_type": "rwkv_x", "vocab_size": 272, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 2, "head_dim": 32, "n_moba_layer": 1, "decay_low_rank_dim": 8,
        "a_low_rank_dim": 8, "v_low_rank_dim": 8, "gate_low_rank_dim": 8,
    });
    fs::write(&rwkv, sizes.to_string()).unwrap();
    let others = ["llama", "qwen3_5_moe", "gemma4_e", "gemma4_moe", "deepseek_v4", "glm_moe_dsa"];
    for path in
        others.map(|family| fixtures().join(family).join("config.json")).iter().chain([&rwkv])
    {
        let mut plan = random(path, "q4_k_m").plan;
        let routes =
            plan.nodes().iter().enumerate().filter(|(_, node)| matches!(node.op, Op::Route(_)));
        let routes: Vec<_> = routes.map(|(index, _)| plait_plan::Value(index)).collect();
        let routes: Vec<_> = routes.into_iter().map(|route| plan.add_output(route)).collect();

        let tokens: Vec<u32> = (0..64).collect();
        let mut program = Interpreter::new(&plan, &settings(CacheFormat::F16, 64, 64));
        let state = &mut program.new_state().unwrap();
        program.step(&mut [Span::new(state, &tokens, 64)]).unwrap();
        let peak = distance(program.output(0), &vec![0.0; 64 * plan.vocabulary()]);
        assert!((1.0..20.0).contains(&peak), "{}: {peak}", path.display());
        for route in routes {
            // Two of four experts, then their weights.
            let chosen = program.output(route).chunks(4).flat_map(|row| &row[..2]);
            assert_eq!(
                chosen.map(|&e| e as u8).collect::<BTreeSet<_>>().len(),
                4,
                "{}",
                path.display()
            );
        }
    }
}

#[test]
fn recipes_choose_formats_by_role_and_width() {
    let copy = Edited::of("qwen3_5_moe");
    copy.set("/hidden_size", json!(256));
    let plan = random(copy.path(), "q4_k_m").plan;
    let formats = ["attn_k", "attn_v", "0.ffn_down_exps", "1.ffn_down_exps", "ffn_gate_inp"];
    let expected = [Format::Q4K, Format::Q6K, Format::Q5_0, Format::Q8_0, Format::F32];
    assert_eq!(formats.map(|name| format_of(&plan, name)), expected);

    let plan = random(copy.path(), "iq2_xxs+q8_0").plan;
    let formats = ["ffn_up_exps", "ffn_down_exps", "ffn_up_shexp"];
    let expected = [Format::Iq2Xxs, Format::Iq4Nl, Format::Q8_0];
    assert_eq!(formats.map(|name| format_of(&plan, name)), expected);
    assert!("q4_k_m+q9".parse::<plait_models::Recipe>().is_err());
}

/// The sizes of state in the manual come from here.
#[test]
#[ignore = "needs PLAIT_REFERENCE"]
fn real_configs_have_their_documented_state() {
    let manual = fs::read_to_string(fixtures().join("../docs/models.md")).unwrap();
    let row = |path: PathBuf| {
        let model = random(&path, "q4_k_m");
        let layout = StateLayout::new(&model.plan, &settings(CacheFormat::F16, 1 << 18, 512));
        let (short, long) = (layout.bytes_for(1 << 17), layout.bytes_for(1 << 18));
        let (per_token, fixed) =
            ((long - short) >> 17, (2 * short - long) as f64 / f64::from(1 << 20));
        let name = path.file_stem().unwrap().display().to_string();
        format!("| {name} | {} | {per_token} | {fixed:.1} |", model.layers.len())
    };
    let rows = entries(&reference().join("configs")).into_iter().map(row);
    let missing: Vec<String> = rows.filter(|row| !manual.contains(row)).collect();
    assert!(missing.is_empty(), "the manual lacks:\n{}", missing.join("\n"));
}
