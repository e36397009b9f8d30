//! The small model of each family, whole.

use std::path::{Path, PathBuf};

use plait_plan::{CacheFormat, Interpreter, Program, Span, rewrite};
use plait_weights::{Checkpoint, Format};

use crate::{
    backend::Backend,
    drafts::check_trees,
    harness::{Case, assert_close, each},
};

const TOKENS: usize = 150;

/// A folder of the repository. A binary that was copied elsewhere runs from the repository's root.
fn folder(path: &str) -> PathBuf {
    let built_in = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path);
    if built_in.is_dir() { built_in } else { path.into() }
}

pub fn fixture(name: &str) -> Case {
    let checkpoint = Checkpoint::open(&folder("fixtures").join(name)).unwrap();
    Case { plan: plait_models::load(&checkpoint).unwrap().plan, ..Case::new(1, TOKENS) }
}

/// The settings that people use.
pub fn rounded(name: &str) -> Case {
    let mut case = fixture(name);
    case.plan = rewrite::quantize(&case.plan, Format::Q8_0).unwrap();
    (case.settings.exact, case.settings.cache) = (false, CacheFormat::F16);
    case
}

macro_rules! families {
    ($($module:ident: $name:literal,)*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn agrees_when_exact() {
                fixture($name).check($name, 1e-9);
            }

            #[test]
            fn agrees_when_rounded() {
                // Rounding changes some choices of experts and of entries to attend to.
                rounded($name).check($name, if $name.starts_with("glm") { 0.3 } else { 0.05 });
            }

            #[test]
            fn gives_trees_the_bits_of_their_paths() {
                let mut case = rounded($name);
                each(Backend::one_each(0), |backend| {
                    check_trees([(); 2].map(|()| case.compile(&backend)), &mut case.rng, 4);
                });
            }
        }
    )*};
}

families! {
    deepseek_v4: "deepseek_v4",
    gemma4_e: "gemma4_e",
    gemma4_moe: "gemma4_moe",
    glm_moe_dsa: "glm_moe_dsa",
    llama: "llama",
    qwen3: "qwen3",
    qwen3_5: "qwen3_5",
    qwen3_5_gguf: "qwen3_5.gguf",
    qwen3_5_moe: "qwen3_5_moe",
    rwkv7: "rwkv7",
    rwkv_x: "rwkv_x",
}

/// A head's logits for four guesses after a prompt, after a token and after an accepted draft.
fn guesses(program: &mut dyn Program) -> Vec<f32> {
    let (mut state, mut logits) = (program.new_state().unwrap(), Vec::new());
    let prompt: Vec<u32> = (0..70).collect();
    for tokens in [&prompt[..], &[9], &[5, 6, 7]] {
        if tokens.len() == 3 {
            program.step(&mut [Span::draft(&mut state, tokens, &[0, 0])]).unwrap();
            program.accept(&mut state, 2).unwrap();
        } else {
            program.step(&mut [Span::new(&mut state, tokens, 1)]).unwrap();
        }
        let mut later = 20..23;
        let mut choose = |guess: &[f32]| {
            logits.extend(guess);
            later.next()
        };
        program.guess(&mut state, 3, &mut choose).unwrap();
    }
    logits
}

#[test]
fn heads_agree() {
    let own = ["qwen3_5", "qwen3_5_moe", "glm_moe_dsa", "deepseek_v4"].map(|name| [name; 2]);
    each(own.into_iter().chain([["gemma4_e", "gemma4_e-head"]]), |names| {
        let heads = folder("crates/plait-models/tests/heads");
        let [model, head] = names.map(|name| Checkpoint::open(&heads.join(name)).unwrap());
        let plan = plait_models::load_with_head(&model, &head).unwrap().plan;
        let case = Case { plan, ..Case::new(1, TOKENS) };
        let expected = guesses(&mut Interpreter::new(&case.plan, &case.settings));
        each(Backend::all(), |backend| {
            let what = format!("{}, {backend}", names[0]);
            assert_close(&guesses(&mut *case.compile(&backend)), &expected, 1e-9, &what);
        });
    });
}
