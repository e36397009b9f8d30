//! Fitting models to memory.

use plait_engine::{Engine, Error, Model, Options, Setup, Stage};

use crate::{fixtures, model, on_cpu, read_all, tokens};

fn within(memory: usize, context: Option<usize>) -> Options {
    Options { memory: Some(memory), context, threads: Some(1), ..on_cpu() }
}

#[test]
fn the_default_context_is_the_models_own_or_the_most_that_fit() {
    let model = model("qwen3");
    let own = Setup::new(&model, &within(usize::MAX, None)).unwrap();
    assert_eq!(own.context(), model.context());
    let needed =
        |context| Setup::new(&model, &within(usize::MAX, Some(context))).unwrap().total_bytes();
    // A twentieth is left free.
    let shrunk = Setup::new(&model, &within(needed(2048).div_ceil(19) * 20, None)).unwrap();
    assert_eq!(shrunk.context(), 2048);
}

#[test]
fn a_context_that_was_asked_for_fits_or_is_refused() {
    let model = model("qwen3");
    let needed = Setup::new(&model, &within(usize::MAX, Some(3000))).unwrap().total_bytes();
    assert_eq!(Setup::new(&model, &within(needed, Some(3000))).unwrap().context(), 3000);
    let tight = within(needed - 1, Some(3000));
    assert!(matches!(Setup::new(&model, &tight), Err(Error::TooLarge { context: 3000, .. })));
    assert!(Engine::new(Setup::closest(&model, &tight).unwrap()).is_err());
    assert!(
        Setup::new(&model, &Options { sequences: Some(2), ..within(needed, Some(3000)) }).is_err()
    );
}

#[test]
fn experts_that_do_not_fit_are_streamed() {
    let (model, tokens) = (model("qwen3_5_moe"), tokens(20, 0));
    let resident = Setup::new(&model, &within(usize::MAX, Some(20))).unwrap();
    let streamed = Setup::new(&model, &within(resident.total_bytes() - 1, Some(20))).unwrap();
    assert!(streamed.streams_experts() && !resident.streams_experts());
    let [resident, streamed] =
        [resident, streamed].map(|setup| read_all(&mut Engine::new(setup).unwrap(), &tokens, 7));
    assert!(resident == streamed);
}

#[test]
fn work_counts_the_chosen_experts_and_the_wanted_rows() {
    let config = fixtures().join("qwen3_5_moe/config.json");
    let model = Model::random(config, "f16".parse().unwrap()).unwrap();
    let [none, one] = [0, 1].map(|wanted| model.work(Stage::FeedForward, 1, wanted).operations);
    // The last layer's network matters only to the logits. Two chosen experts and the shared one
    // have three matrices of 32 by 32 each, and the router and the shared gate have five rows.
    assert_eq!(one, 2.0 * none);
    assert!((0.0..=2.0 * 5.0 * 32.0).contains(&(none - 2.0 * 9.0 * 32.0 * 32.0)), "{none}");
}
