//! Draft trees and shared state, on a plan with every kind of state.

use plait_plan::{
    Attention, CacheFormat, DRAFT_STEP_ROWS, DeltaRule, Error, HeadOrder, Interpreter, Op, Pool,
    PoolScores, Program, Ranking, Select, Source, Span, State, Visible, Wkv,
};
use rand::{RngExt, rngs::StdRng};

use crate::{
    backend::Backend,
    harness::{Case, bits, each},
};

const VOCABULARY: usize = 150;

/// Every output depends on every kind of state.
fn stateful(seed: u64, registers: bool) -> Case {
    let mut case = Case::new(seed, VOCABULARY);
    case.settings.context = 1000;
    let mut x = case.input(48, -0.3, 0.3);
    if registers {
        let (taps, history) = (case.vector(4 * 48, -0.7, 0.7), case.plan.add_register(3 * 48));
        x = case.push(Op::Convolve { taps, history }, &[x]);
        let [small, decay] = [(-0.2, 0.2), (0.7, 1.0)].map(|(low, high)| case.input(48, low, high));
        let (rate, state) = (case.input(1, 0.5, 1.0), case.plan.add_register(48 * 48));
        let order = HeadOrder::Grouped;
        let rule = DeltaRule {
            key_heads: 1,
            value_heads: 1,
            key_width: 48,
            value_width: 48,
            order,
            state,
        };
        x = case.push(Op::DeltaRule(rule), &[small, small, x, decay, rate]);
        let state = case.plan.add_register(48 * 24);
        x = case.push(Op::Wkv(Wkv { head: 24, state }), &[decay, small, x, decay, small, small]);
    }
    let (recent, all) = (case.log(x, 1, Some(9)), case.log(x, 1, None));
    let scores = Some(PoolScores { log: recent, bias: case.vector(4 * 48, -1.0, 1.0) });
    let pooled = case.push(Op::Pool(Pool { values: recent, stride: 4, blocks: 2, scores }), &[]);
    let pooled = case.push(Op::Concat(1), &[pooled, pooled]);
    let pooled = case.log(pooled, 4, None);
    let means = case.push(Op::Pool(Pool { values: all, stride: 8, blocks: 1, scores: None }), &[]);
    let means = case.log(means, 8, None);

    let (query, weights) = (case.input(3 * 48, -2.0, 2.0), case.input(3, 0.1, 1.0));
    let indexed = case.push(
        Op::Select(Select { keys: pooled, count: 5, ranking: Ranking::Indexer }),
        &[query, weights],
    );
    let whole = case.input(48, -1.0, 1.0);
    let chunks =
        case.push(Op::Select(Select { keys: means, count: 2, ranking: Ranking::Chunks }), &[whole]);
    let mut attend = |sources: &[(_, Visible)], inputs: &[_]| {
        let sources = sources
            .iter()
            .map(|&(log, visible)| Source { keys: log, values: log, visible })
            .collect();
        let attention =
            Attention { heads: 3, kv_heads: 1, value_width: 48, scale: 1.0, sinks: None, sources };
        case.push(Op::Attention(attention), inputs)
    };
    let outputs = [
        attend(&[(recent, Visible::All), (pooled, Visible::Selected(1))], &[query, indexed]),
        attend(&[(all, Visible::Selected(8))], &[query, chunks]),
        attend(&[(all, Visible::All)], &[query]),
    ];
    case.output(Op::Concat(1), &outputs);
    case
}

fn draw(rng: &mut StdRng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.random_range(0..VOCABULARY as u32)).collect()
}

/// Reads tokens in steps that change no bit on any backend.
fn read(program: &mut dyn Program, state: &mut State, tokens: &[u32], wanted: usize) {
    for tokens in tokens.chunks(DRAFT_STEP_ROWS) {
        program.step(&mut [Span::new(state, tokens, wanted)]).unwrap();
    }
}

/// The outputs of the last token, from an empty state.
fn cold(program: &mut dyn Program, tokens: &[u32]) -> Vec<u32> {
    let mut state = program.new_state().unwrap();
    read(program, &mut state, tokens, 1);
    program.release(state).unwrap();
    bits(&[program.output(0).to_vec()])
}

#[test]
fn every_kind_of_state_agrees_with_the_interpreter() {
    stateful(1, true).check("stateful", 1e-10);
}

/// Drafts two trees beside an ordinary span, and accepts a path of each.
fn draft_round(
    program: &mut dyn Program,
    alone: &mut dyn Program,
    rng: &mut StdRng,
    sequences: &mut [(State, Vec<u32>); 3],
) {
    let sizes = [(); 3].map(|()| rng.random_range(1..=16));
    let tokens = sizes.map(|size| draw(rng, size));
    let parents = sizes.map(|size| {
        Vec::from_iter(
            (1..size).map(|i| if rng.random_bool(0.7) { i - 1 } else { rng.random_range(0..i) }),
        )
    });
    let [(a, _), (b, _), (c, _)] = sequences;
    let mut spans = [
        Span::draft(a, &tokens[0], &parents[0]),
        Span::new(b, &tokens[1], 0),
        Span::draft(c, &tokens[2], &parents[2]),
    ];
    program.step(&mut spans).unwrap();
    let paths = [0, 2].map(|i| {
        Vec::from_iter(
            (0..sizes[i])
                .map(|last| Vec::from_iter(spans[i].lineage(last).map(|index| tokens[i][index]))),
        )
    });
    let outputs = bits(&[program.output(0).to_vec()]);
    let mut rows = outputs.chunks(outputs.len() / (sizes[0] + sizes[2]));
    for ((state, history), paths) in sequences.iter_mut().step_by(2).zip(paths) {
        let extended =
            |path: &Vec<u32>| Vec::from_iter(history.iter().chain(path.iter().rev()).copied());
        for path in &paths {
            let same = rows.next().unwrap() == cold(alone, &extended(path));
            assert!(same, "a path of {} after {} tokens differs", path.len(), history.len());
        }
        let last = rng.random_range(0..paths.len());
        program.accept(state, last).unwrap();
        *history = extended(&paths[last]);
    }
    sequences[1].1.extend(&tokens[1]);
    assert_eq!(bits(&[program.output(0).to_vec()]), outputs);
}

/// Checks that every path of some random trees gives what it would have given by itself.
pub fn check_trees(programs: [Box<dyn Program>; 2], rng: &mut StdRng, rounds: usize) {
    let [mut program, mut alone] = programs;
    let mut sequences = [(); 3].map(|()| (program.new_state().unwrap(), Vec::new()));
    for _ in 0..rounds {
        draft_round(&mut *program, &mut *alone, rng, &mut sequences);
    }
}

#[test]
fn trees_equal_their_paths_run_in_turn() {
    let caches = [CacheFormat::F32, CacheFormat::F16, CacheFormat::Q8];
    each(caches.into_iter().enumerate(), |(seed, cache)| {
        let mut case = stateful(seed as u64, true);
        (case.settings.cache, case.settings.exact) = (cache, cache == CacheFormat::F32);
        each(Backend::one_each(seed), |backend| {
            println!("{cache:?}, {backend}");
            let programs = [2, 1].map(|threads| case.compile(&backend.with_threads(threads)));
            check_trees(programs, &mut case.rng, 25);
        });
    });
    let mut case = stateful(9, true);
    let programs = [(); 2].map(|()| Box::new(Interpreter::new(&case.plan, &case.settings)) as _);
    check_trees(programs, &mut case.rng, 3);
}

#[test]
fn bad_drafts_are_refused() {
    each(Backend::one_each(0), |backend| {
        let mut program = stateful(1, true).compile(&backend);
        let [mut state, mut other] = [(); 2].map(|()| program.new_state().unwrap());
        for parents in [[0, 2], [1, 0], [0, usize::MAX]] {
            let refused = program.step(&mut [Span::draft(&mut state, &[1, 2, 3], &parents)]);
            assert!(matches!(refused, Err(Error::BadParent { .. })));
        }
        let refused = program.step(&mut [Span::draft(&mut state, &[1, 2, 3], &[0])]);
        assert!(matches!(refused, Err(Error::BadDraft { .. })));
        program.step(&mut [Span::draft(&mut state, &[1, 2], &[0])]).unwrap();
        assert!(matches!(program.accept(&mut state, 2), Err(Error::NoSuchDraft(2))));
        program.step(&mut [Span::draft(&mut other, &[1, 2], &[0])]).unwrap();
        assert!(matches!(program.accept(&mut state, 0), Err(Error::NoSuchDraft(0))));
        program.accept(&mut other, 1).unwrap();
        assert!(matches!(program.accept(&mut other, 1), Err(Error::NoSuchDraft(1))));
        assert_eq!([state.position(), other.position()], [0, 2]);
    });
}

#[test]
fn forks_rewinds_and_saves_equal_a_cold_run() {
    let runs =
        Backend::one_each(0).into_iter().flat_map(|b| [0, 1, 2, 3].map(|seed| (b.clone(), seed)));
    each(runs, |(backend, seed)| {
        let mut case = stateful(seed, seed % 2 == 0);
        let mut program = case.compile(&backend);
        let mut sequences = vec![(program.new_state().unwrap(), Vec::new())];
        for _ in 0..if backend.is_imitated() { 4 } else { 150 } {
            let (state, history) = &sequences[case.rng.random_range(0..sequences.len())];
            let (mut state, mut history) = (program.fork(state).unwrap(), history.clone());
            let earlier = history.len().saturating_sub(case.rng.random_range(0..70));
            let (layout, memory) = program.storage();
            if case.rng.random_bool(0.3) && state.rewind(earlier, layout, memory).is_ok() {
                history.truncate(earlier);
            }
            // The state moves on by computing, and its twin by loading what that saved.
            let (mut twin, since) = (program.fork(&state).unwrap(), history.len());
            let count = case.rng.random_range(1..90).min(999 - since);
            history.extend(draw(&mut case.rng, count));
            read(&mut *program, &mut state, &history[since..], 0);
            let ((layout, memory), mut logs, mut registers) =
                (program.storage(), Vec::new(), Vec::new());
            state.save_logs(since, layout, memory, &mut logs).unwrap();
            state.save_registers(layout, memory, &mut registers).unwrap();
            twin.load_logs(history.len(), &logs, layout, memory).unwrap();
            twin.load_registers(&registers, layout, memory).unwrap();

            let [mut a, mut b] = [&state, &twin].map(|state| program.fork(state).unwrap());
            program.step(&mut [Span::new(&mut a, &[7], 1), Span::new(&mut b, &[8], 1)]).unwrap();
            let both = bits(&[program.output(0).to_vec()]);
            let expected =
                [7, 8].map(|token| cold(&mut *program, &[&history[..], &[token]].concat()));
            assert!(both == expected.concat(), "{backend}, after {} tokens", history.len());
            sequences.extend([(state, history.clone()), (twin, history)]);
            [a, b].into_iter().try_for_each(|state| program.release(state)).unwrap();
            while sequences.len() > 6 {
                program.release(sequences.remove(case.rng.random_range(0..6)).0).unwrap();
            }
        }
        sequences.into_iter().try_for_each(|(state, _)| program.release(state)).unwrap();
        assert_eq!(program.storage().1.used_bytes(), 0);
    });
}
