//! Multi-token heads against upstream's, as `tools/make_head_fixtures.py` recorded them.

use plait_plan::{Op, rewrite};
use plait_weights::Format;

use super::*;

/// Models, and the files that hold their heads.
const PAIRS: [(&str, &str); 12] = [
    ("qwen3_5", "qwen3_5"),
    ("qwen3_5.gguf", "qwen3_5.gguf"),
    ("qwen3_5_moe", "qwen3_5_moe"),
    ("qwen3_5_moe.gguf", "qwen3_5_moe.gguf"),
    ("glm_moe_dsa", "glm_moe_dsa"),
    ("glm_moe_dsa.gguf", "glm_moe_dsa.gguf"),
    ("deepseek_v4", "deepseek_v4"),
    ("deepseek_v4.gguf", "deepseek_v4-head.gguf"),
    ("gemma4_e", "gemma4_e-head"),
    ("gemma4_e", "gemma4_e-head.gguf"),
    ("gemma4_e.gguf", "gemma4_e-head"),
    ("gemma4_e.gguf", "gemma4_e-head.gguf"),
];

fn heads() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/heads")
}

fn with_head(model: &Path, head: &Path) -> plait_models::Result<Plan> {
    Ok(plait_models::load_with_head(&Checkpoint::open(model)?, &Checkpoint::open(head)?)?.plan)
}

fn pair(model: &str, head: &str) -> plait_models::Result<Plan> {
    with_head(&heads().join(model), &heads().join(head))
}

#[test]
fn heads_give_upstream_logits() {
    let check = |&(model, head): &(&str, &str)| {
        let (plan, (tokens, expected)) =
            (pair(model, head).unwrap(), expected(&heads().join(model)));
        let (prompt, guesses) = tokens.split_at(tokens.len() - expected.len() / plan.vocabulary());
        let mut program = Interpreter::new(&plan, &settings(CacheFormat::F32, 64, 64));
        let (mut state, mut found) = (program.new_state().unwrap(), Vec::new());
        program.step(&mut [Span::new(&mut state, prompt, 1)]).unwrap();
        let mut later = guesses[1..].iter().copied();
        let mut choose = |logits: &[f32]| {
            found.extend(logits);
            later.next()
        };
        program.guess(&mut state, guesses[0], &mut choose).unwrap();
        let error = distance(&found, &expected);
        println!("{model} with {head}: {error}");
        error < 2e-3
    };
    let failed: Vec<_> = PAIRS.iter().filter(|pair| !check(pair)).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn a_head_leaves_the_logits_alone() {
    for (model, head) in PAIRS {
        let plans = [pair(model, head).unwrap(), load(&heads().join(model)).unwrap().plan];
        let [with, without] = plans.map(|plan| logits(&plan, CacheFormat::F16, &[5, 9, 200], 2));
        assert_eq!(with, without, "{model}");
    }
}

#[test]
fn an_assistant_adds_no_work_to_a_prompt() {
    let plans = [pair("gemma4_e", "gemma4_e-head"), pair("gemma4_e", "gemma4_e")];
    let [with, without] = plans.map(|plan| plan.unwrap().stateful_prefix());
    assert_eq!(with, without);
}

#[test]
fn the_output_matrix_stays_shared_when_rounded() {
    let output = |plan: &Plan| match &plan.nodes()[plan.outputs()[0].0].op {
        Op::Linear { weights, .. } => weights.clone(),
        op => panic!("the logits come from {op:?}"),
    };
    for (model, head) in &PAIRS[..8] {
        let plan = rewrite::quantize(&pair(model, head).unwrap(), Format::Q4_0).unwrap();
        assert!(output(&plan).is(&output(plan.head().unwrap())), "{model}");
    }
}

#[test]
fn a_head_goes_only_with_its_own_model() {
    let message = load(&heads().join("gemma4_e-head")).unwrap_err().to_string();
    assert!(message.contains("only a head"), "{message}");
    let message = pair("qwen3_5", "gemma4_e-head").unwrap_err().to_string();
    assert!(message.contains("has no head for"), "{message}");
    let other_heads = with_head(&fixtures().join("gemma4_moe"), &heads().join("gemma4_e-head"));
    assert!(other_heads.is_err());
}

fn check_headless(folder: &Path) {
    for path in entries(folder) {
        assert!(with_head(&path, &path).unwrap().head().is_none(), "{}", path.display());
    }
}

#[test]
fn other_checkpoints_have_no_head() {
    check_headless(&fixtures());
}

#[test]
#[ignore = "needs PLAIT_REFERENCE"]
fn a_stand_in_tensor_is_no_head() {
    check_headless(&reference().join("checkpoints"));
}
