//! Draft models and heads, on the CPU backend.

use std::path::{Path, PathBuf};

use plait_plan::{Interpreter, Program, Span, State};

use crate::{
    Device, Model, Options, Sampler, Sampling, Setup, Speculation,
    draft::{Slot, Speculator, chain::Record, network::Network},
};

fn path(from_crates: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(from_crates)
}

fn setup(model: &Model) -> Setup {
    let options = Options {
        exact: true,
        threads: Some(2),
        step_rows: Some(32),
        device: Device::Cpu,
        ..Options::default()
    };
    Setup::new(model, &options).unwrap()
}

fn fixture(name: &str) -> Setup {
    setup(&Model::open(path("../fixtures").join(name)).unwrap())
}

fn with_heads() -> impl Iterator<Item = Model> {
    let open = |name| Model::open(path("plait-models/tests/heads").join(name)).unwrap();
    let apart = |name, head| open(name).with_head_from(path("plait-models/tests/heads").join(head));
    let own = ["qwen3_5", "qwen3_5_moe.gguf", "glm_moe_dsa", "deepseek_v4"];
    let others =
        [apart("gemma4_e", "gemma4_e-head"), apart("deepseek_v4.gguf", "deepseek_v4-head.gguf")];
    own.map(|name| open(name).with_head()).into_iter().chain(others).map(Result::unwrap)
}

fn compile(setup: &Setup) -> Box<dyn Program> {
    plait_cpu::compile(&setup.plan, &setup.settings, &setup.cpu).unwrap()
}

/// No token comes twice, so there is nothing to match.
fn prompt(tokens: u32) -> Vec<u32> {
    (0..tokens).map(|index| 3 + index * 7 % 251).collect()
}

fn read(program: &mut dyn Program, tokens: &[u32]) -> State {
    let mut state = program.new_state().unwrap();
    for tokens in tokens.chunks(13) {
        program.step(&mut [Span::new(&mut state, tokens, 1)]).unwrap();
    }
    state
}

/// The head's logits along a chain of tokens.
fn guesses(program: &mut dyn Program, state: &mut State, chain: &[u32]) -> Vec<f32> {
    let (mut all, mut later) = (Vec::new(), chain[1..].iter().copied());
    let mut choose = |logits: &[f32]| {
        all.extend(logits);
        later.next()
    };
    program.guess(state, chain[0], &mut choose).unwrap();
    all
}

#[test]
fn heads_match_the_interpreter_across_a_page() {
    for setup in with_heads().map(|model| setup(&model)) {
        let mut interpreter = Interpreter::new(&setup.plan, &setup.settings);
        let programs: [&mut dyn Program; 2] = [&mut interpreter, &mut *compile(&setup)];
        let [slow, fast] = programs.map(|program| {
            let mut state = read(program, &prompt(62));
            guesses(program, &mut state, &[9, 100, 31, 8])
        });
        let error = slow.iter().zip(&fast).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
        assert!(slow.len() == fast.len() && error.unwrap() < 1e-3, "{error:?}: {:?}", setup.path);
    }
}

#[test]
fn a_head_follows_an_accepted_draft_and_changes_nothing() {
    for setup in with_heads().map(|model| setup(&model)) {
        let (program, tokens) = (&mut *compile(&setup), prompt(23));
        let mut plain = read(program, &tokens);
        let expected = guesses(program, &mut plain, &[9, 100]);

        let (mut drafted, mut other) = (read(program, &tokens[..20]), read(program, &[4]));
        guesses(program, &mut drafted, &[1, 2, 3]);
        let tree = [tokens[20], 77, tokens[21], tokens[22], 78];
        let spans = &mut [
            Span::new(&mut other, &[5, 6], 0),
            Span::draft(&mut drafted, &tree, &[0, 0, 2, 3]),
        ];
        program.step(spans).unwrap();
        program.accept(&mut drafted, 3).unwrap();
        assert_eq!(guesses(program, &mut drafted, &[9, 100]), expected, "{:?}", setup.path);
    }
}

#[test]
fn a_guess_ends_the_last_steps_drafts() {
    let program = &mut *compile(&setup(&with_heads().next().unwrap()));
    let mut state = read(program, &prompt(5));
    program.step(&mut [Span::draft(&mut state, &[7, 8], &[0])]).unwrap();
    guesses(program, &mut state, &[7]);
    assert!(program.accept(&mut state, 1).is_err());
}

#[test]
fn a_head_shares_the_packed_output_matrix() {
    let open = || Model::open(path("plait-models/tests/heads/qwen3_5_moe")).unwrap();
    let packed = |setup: Setup| plait_cpu::packed_bytes(&setup.plan, &setup.settings, &setup.cpu);
    let (model, without) = (open().with_head().unwrap(), packed(setup(&open())));
    let own = model.plan().head().unwrap().nodes().iter().flat_map(|node| node.op.matrices());
    let own: usize = own.filter(|m| m.name().starts_with("mtp.")).map(|m| m.bytes()).sum();
    let added = packed(setup(&model)) - without;
    assert!(added.abs_diff(own) < model.vocabulary() * 32, "{added} bytes for {own}");
}

/// A speculator that takes its network to cost nothing.
fn eager(draft: Option<Setup>, setup: &Setup) -> Speculator {
    let mut speculator = Speculator::new(Speculation::Auto, draft, setup).unwrap();
    speculator.network.as_mut().unwrap().record = Record::new(0.0);
    speculator
}

/// Adds `count` or more tokens to `history`. Returns the tokens that the network guessed, and how
/// many of them were right.
fn write(
    (speculator, slot): (&mut Speculator, &mut Slot),
    setup: &Setup,
    history: &mut Vec<u32>,
    count: usize,
) -> (usize, usize) {
    let sampling = Sampling { temperature: 1.5, seed: 5, ..Sampling::GREEDY };
    let mut sampler = Sampler::new(sampling, setup.vocabulary, history).unwrap();
    let (program, end) = (&mut *compile(setup), history.len() + count);
    let (mut state, mut guessed, mut right) = (read(program, &history[..history.len() - 1]), 0, 0);
    while history.len() < end {
        speculator.propose(slot, history, &mut state, program, &sampler, 16, 0).unwrap();
        program.step(&mut [Span::draft(&mut state, slot.tokens(), slot.parents())]).unwrap();
        let (mut node, mut last) = (Some(0), 0);
        while let Some(parent) = node {
            let logits = &program.output(0)[parent * setup.vocabulary..][..setup.vocabulary];
            let token = sampler.sample(logits, history.len());
            history.push(token);
            let is_next =
                |&at: &usize| (slot.parents()[at - 1], slot.tokens()[at]) == (parent, token);
            (node, last) = ((1..slot.tokens().len()).find(is_next), parent);
        }
        program.accept(&mut state, last).unwrap();
        speculator.observe(slot, last);
        if slot.is_chain {
            (guessed, right) = (guessed + slot.parents().len(), right + last);
        }
    }
    (guessed, right)
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_when_sampling() {
    for name in ["llama", "qwen3_5", "gemma4_e", "rwkv7", "deepseek_v4"] {
        let (setup, mut history) = (fixture(name), prompt(70));
        let mut speculator = eager(Some(setup.clone()), &setup);
        let mut slot = speculator.begin(&history);
        let (guessed, right) = write((&mut speculator, &mut slot), &setup, &mut history, 60);
        assert!(guessed > 30 && right == guessed, "{name}: {right} of {guessed}");
    }
}

#[test]
fn a_draft_model_resumes_a_chat_whose_reply_was_rewritten() {
    for (name, reused) in [("llama", 90), ("rwkv7", 74)] {
        let (setup, mut history) = (fixture(name), prompt(90));
        let mut speculator = eager(Some(setup.clone()), &setup);
        let mut slot = speculator.begin(&history);
        write((&mut speculator, &mut slot), &setup, &mut history, 20);
        speculator.end(slot, &history);

        let mut history = prompt(200);
        let mut slot = speculator.begin(&history);
        speculator.network.as_mut().unwrap().approach(&mut slot, &history).unwrap();
        assert_eq!(slot.state.as_ref().unwrap().position(), reused + setup.step_rows(), "{name}");
        let (guessed, right) = write((&mut speculator, &mut slot), &setup, &mut history, 30);
        assert!(guessed > 10 && right == guessed, "{name}: {right} of {guessed}");
    }
}

#[test]
fn a_head_that_guesses_badly_is_given_up_and_the_reply_is_the_same() {
    for setup in with_heads().map(|model| setup(&model)) {
        let off = Speculator::new(Speculation::Off, None, &setup).unwrap();
        let [(with, guessed), (without, _)] = [eager(None, &setup), off].map(|mut speculator| {
            let mut history = prompt(20);
            let mut slot = speculator.begin(&history);
            let (guessed, _) = write((&mut speculator, &mut slot), &setup, &mut history, 200);
            (history[..220].to_vec(), guessed)
        });
        assert_eq!(with, without);
        assert!((1..150).contains(&guessed), "{guessed}: {:?}", setup.path);
    }
}

#[test]
fn another_vocabulary_is_refused() {
    let (main, folder) = (fixture("llama"), tempfile::tempdir().unwrap());
    for file in main.path.read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let file = folder.path().join("tokenizer.json");
    let text = std::fs::read_to_string(&file).unwrap();
    std::fs::write(file, text.replace(r#""!":3,"\"":4"#, r#""!":4,"\"":3"#)).unwrap();
    let refusal = |draft| Network::new(Some(draft), &main).err().unwrap().to_string();
    let message = refusal(setup(&Model::open(folder.path()).unwrap()));
    assert!(message.contains("vocabularies differ, first at token 3"), "{message}");
    let mut larger = main.clone();
    larger.vocabulary = 300;
    assert!(refusal(larger).contains("272 and 300"));
}
