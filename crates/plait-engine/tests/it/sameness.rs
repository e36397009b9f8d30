//! A token's logits depend on nothing but the tokens before it.

use plait_cpu::CpuOptions;
use plait_engine::{CacheFormat, Format, Instructions, Model, Options};
use plait_plan::{Settings, Span};

use crate::{bits, engine, every_model, on_cpu, read_all, tokens};

/// Each fixture with each kind of arithmetic.
fn variants() -> impl Iterator<Item = (Model, Options)> {
    let options = Options { step_rows: Some(100), context: Some(200), ..on_cpu() };
    let kinds = [
        (None, Options { exact: true, ..options.clone() }),
        (None, options.clone()),
        (Some(Format::Q8_0), options.clone()),
        (Some(Format::Q4_0), Options { cache: Some(CacheFormat::Q8), ..options }),
    ];
    kinds.into_iter().flat_map(|(format, options)| {
        every_model().into_iter().map(move |model| match format {
            Some(format) => (model.quantize(format).unwrap(), options.clone()),
            None => (model, options.clone()),
        })
    })
}

#[test]
fn chunks_and_threads_change_no_bit() {
    let tokens = tokens(80, 0);
    for (model, options) in variants() {
        for instructions in Instructions::available().into_iter().map(Some) {
            let [whole, others @ ..] =
                [(80, 1), (1, 2), (7, 3), (65, 2)].map(|(chunk, threads)| {
                    let options =
                        Options { threads: Some(threads), instructions, ..options.clone() };
                    read_all(&mut engine(&model, &options), &tokens, chunk)
                });
            assert!(
                others.iter().all(|other| *other == whole),
                "{:?} with {options:?}",
                model.path()
            );
        }
    }
}

#[test]
fn forks_skipped_rows_and_reused_memory_change_no_bit() {
    let (tokens, detour) = (tokens(80, 1), tokens(70, 2));
    for (model, options) in variants() {
        let mut engine = engine(&model, &options);
        let cold = read_all(&mut engine, &tokens, 80);
        let mut trunk = engine.sequence();
        engine.read(&mut trunk, &tokens[..70], 0).unwrap();
        let mut branch = engine.fork(&trunk).unwrap();
        engine.read(&mut trunk, &detour, 1).unwrap();
        drop(trunk);
        let logits = bits(engine.read(&mut branch, &tokens[70..], 3).unwrap());
        assert!(logits == cold[77 * model.vocabulary()..], "{:?} with {options:?}", model.path());
        assert_eq!(branch.tokens(), tokens);
    }
}

#[test]
fn batch_neighbours_change_no_bit() {
    let (ours, theirs) = (tokens(72, 3), tokens(90, 4));
    for (model, options) in variants() {
        let mut engine = engine(&model, &options);
        let alone = read_all(&mut engine, &ours, 72);
        let (exact, cache) = (options.exact, engine.setup().cache());
        let settings = Settings { exact, cache, context: 200, max_rows: 100 };
        let cpu =
            CpuOptions { threads: 2, instructions: Instructions::best(), stream_experts: false };
        let mut program = plait_cpu::compile(model.plan(), &settings, &cpu).unwrap();
        let [mut before, mut state, mut after] = [(); 3].map(|()| program.new_state().unwrap());
        let mut crowded = Vec::new();
        for (tokens, others) in ours.chunks(9).zip(theirs.chunks(11)) {
            let mut spans = [
                Span::new(&mut before, others, 0),
                Span::new(&mut state, tokens, tokens.len()),
                Span::new(&mut after, &others[..1], 1),
            ];
            program.step(&mut spans).unwrap();
            crowded.extend(bits(&program.output(0)[..tokens.len() * model.vocabulary()]));
        }
        assert!(crowded == alone, "{:?} with {options:?}", model.path());
    }
}
