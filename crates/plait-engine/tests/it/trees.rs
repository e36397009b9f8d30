//! A draft tree gives what running each of its paths would, on each family's real plan.

use plait_cpu::CpuOptions;
use plait_engine::{CacheFormat, Instructions, Model};
use plait_plan::{Error, Program, Settings, Span, State};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{bits, every_model, tokens};

/// The fixtures have windows of 10 tokens, chunks of 8, and entries for every 4 and 128. A tree's
/// root is at each of these in turn, so that its paths cross each kind of edge, and a page's.
const ROOTS: [usize; 9] = [0, 7, 9, 23, 62, 72, 125, 127, 255];

fn compile(model: &Model, cache: CacheFormat) -> Box<dyn Program> {
    let settings = Settings { exact: false, cache, context: 300, max_rows: 128 };
    let cpu = CpuOptions { threads: 1, instructions: Instructions::best(), stream_experts: false };
    plait_cpu::compile(model.plan(), &settings, &cpu).unwrap()
}

/// The logits after `tokens`, read into a fork of `state`.
fn after(program: &mut dyn Program, state: &State, tokens: &[u32]) -> Vec<u32> {
    let mut fork = program.fork(state).unwrap();
    program.step(&mut [Span::new(&mut fork, tokens, 1)]).unwrap();
    program.release(fork).unwrap();
    bits(program.output(0))
}

fn check_tree(program: &mut dyn Program, trunk: &State, nodes: usize, random: &mut StdRng) {
    let draft = tokens(nodes, random.random_range(0..1000));
    // Half of the nodes extend the latest, so that paths run deep.
    let parent = |node| random.random_range(0..2 * node).min(node - 1);
    let parents: Vec<usize> = (1..nodes).map(parent).collect();
    let mut paths = vec![vec![draft[0]]];
    for (&parent, &token) in parents.iter().zip(&draft[1..]) {
        paths.push([&paths[parent][..], &[token]].concat());
    }
    let (mut state, last) = (program.fork(trunk).unwrap(), random.random_range(nodes / 2..nodes));
    program.step(&mut [Span::draft(&mut state, &draft, &parents)]).unwrap();
    let together = bits(program.output(0));
    program.accept(&mut state, last).unwrap();

    let place = format!("{parents:?} at {}", trunk.position());
    let in_turn: Vec<u32> = paths.iter().flat_map(|path| after(program, trunk, path)).collect();
    assert!(together == in_turn, "{place}");
    // Enough follows to complete an entry that the accepted path began.
    let next = tokens(9, 0);
    let whole = [&paths[last][..], &next].concat();
    assert!(after(program, &state, &next) == after(program, trunk, &whole), "{last} of {place}");
    program.release(state).unwrap();
}

#[test]
fn trees_of_up_to_sixteen_nodes_equal_their_paths() {
    let (text, mut random) = (tokens(300, 1), StdRng::seed_from_u64(0));
    for model in every_model() {
        for cache in [CacheFormat::F16, CacheFormat::Q8] {
            println!("{} with {cache:?}", model.path().display());
            let program = &mut *compile(&model, cache);
            let mut trunk = program.new_state().unwrap();
            for root in ROOTS {
                for chunk in text[trunk.position()..root].chunks(128) {
                    program.step(&mut [Span::new(&mut trunk, chunk, 0)]).unwrap();
                }
                (1..=16).for_each(|nodes| check_tree(program, &trunk, nodes, &mut random));
            }
        }
    }
}

#[test]
fn a_parent_must_precede_its_child() {
    for model in every_model() {
        let mut program = compile(&model, CacheFormat::F16);
        let mut state = program.new_state().unwrap();
        for parents in [[1, 0], [0, 2], [2, 0]] {
            let refused = program.step(&mut [Span::draft(&mut state, &[5, 6, 7], &parents)]);
            assert!(matches!(refused, Err(Error::BadParent { .. })));
        }
        assert_eq!(state.position(), 0);
    }
}
