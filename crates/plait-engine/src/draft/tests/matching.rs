//! Suffix matching and sizing, on replies that are written beforehand.

use std::time::Duration;

use proptest::prelude::*;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::draft::{
    corpus::Corpus,
    cost::{Budget, Costs},
    suffix::{Matcher, Text},
    tree::{Grower, Tree},
};

fn words(count: usize, vocabulary: u32, seed: u64) -> Vec<u32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(0..vocabulary)).collect()
}

fn draft(matcher: &Matcher, text: &Text, root: u32, budget: Budget) -> Tree {
    let mut tree = Tree::new();
    tree.restart(root);
    Grower::new().grow(&mut tree, matcher, text, budget);
    assert!(tree.tokens.len() <= budget.most && tree.tokens.len() == tree.parents.len() + 1);
    assert!(tree.parents.iter().enumerate().all(|(before, &parent)| parent <= before));
    tree
}

/// How many times faster than with no drafts `reply` is written, if steps take `seconds`.
fn speed(matcher: &mut Matcher, prompt: &[u32], reply: &[u32], seconds: fn(usize) -> f32) -> f32 {
    let (all, mut text, mut costs) =
        ([prompt, reply].concat(), Text::new(prompt, 1 << 20), Costs::new());
    let (mut known, mut spent) = (prompt.len(), 0.0);
    while known < all.len() {
        matcher.catch_up(&mut text, &all[..known]);
        let budget = Budget { costs: &costs, most: 64, others: 0 };
        let Tree { tokens, parents } = draft(matcher, &text, all[known - 1], budget);
        let mut node = Some(0);
        while let (Some(parent), Some(&token)) = (node, all.get(known)) {
            node = (1..tokens.len()).find(|&at| (parents[at - 1], tokens[at]) == (parent, token));
            known += 1;
        }
        costs.record(tokens.len(), Duration::from_secs_f32(seconds(tokens.len())));
        spent += seconds(tokens.len());
    }
    reply.len() as f32 * seconds(1) / spent
}

/// Four rows are nearly free.
fn usual(rows: usize) -> f32 {
    (0.95 + 0.05 * rows as f32).max(0.22 * rows as f32)
}

#[test]
fn a_copy_is_drafted_from_the_first_request() {
    let prompt = words(600, 300, 1);
    assert!(speed(&mut Matcher::new(), &prompt, &prompt[100..400], usual) > 3.5);
}

#[test]
fn a_copy_resumes_after_each_kind_of_edit() {
    let prompt = words(1200, 60, 2);
    for (removed, added) in [(1, 1), (0, 1), (1, 0), (2, 3), (5, 0)] {
        let fresh = words(1200, 1000, 3);
        let edited = |(run, new): (&[u32], &[u32])| [&run[removed..], &new[..added]].concat();
        let reply: Vec<_> = prompt.chunks(20).zip(fresh.chunks(20)).flat_map(edited).collect();
        let speed = speed(&mut Matcher::new(), &prompt, &reply, usual);
        assert!(speed > 1.9, "{speed} with {removed} removed and {added} added");
    }
}

#[test]
fn a_renaming_is_learned() {
    let mut prompt = words(800, 5000, 4);
    prompt.iter_mut().step_by(8).for_each(|token| *token = 9000);
    let reply: Vec<_> = prompt.iter().map(|&token| token + u32::from(token == 9000)).collect();
    assert!(speed(&mut Matcher::new(), &prompt, &reply, usual) > 3.5);
}

#[test]
fn unrelated_text_costs_next_to_nothing() {
    for vocabulary in [30, 300, 30_000] {
        let (prompt, reply) = (words(500, vocabulary, 5), words(1000, vocabulary, 6));
        assert!(speed(&mut Matcher::new(), &prompt, &reply, usual) > 0.99);
    }
}

#[test]
fn drafting_stops_where_every_row_costs_a_step() {
    let prompt = words(2000, 300, 7);
    let mut reply = prompt.clone();
    reply.iter_mut().step_by(6).zip(words(2000, 300, 8)).for_each(|(token, new)| *token = new);
    assert!(speed(&mut Matcher::new(), &prompt, &reply, |rows| rows as f32) > 0.95);
}

#[test]
fn earlier_replies_are_matched() {
    let (mut matcher, reply) = (Matcher::new(), words(300, 300, 9));
    matcher.remember(&reply);
    matcher.remember(&words(300, 300, 10));
    assert!(speed(&mut matcher, &[1, 2], &reply, usual) > 3.5);
}

#[test]
fn a_draft_branches_where_continuations_differ() {
    let prompt = [&[1, 2, 3, 4, 50, 7][..], &[1, 2, 3, 4, 60, 8], &[1, 2, 3, 4]].concat();
    let budget = Budget { costs: &Costs::new(), most: 16, others: 0 };
    let tree = draft(&Matcher::new(), &Text::new(&prompt, 100), 4, budget);
    let children = tree.tokens[1..].iter().zip(&tree.parents).filter(|(_, parent)| **parent == 0);
    assert_eq!(children.map(|(&token, _)| token).collect::<Vec<_>>(), [60, 50]);
}

#[test]
fn a_full_batch_gets_smaller_drafts() {
    let prompt = words(50, 300, 11).repeat(2);
    let (text, costs) = (Text::new(&prompt[..55], 100), Costs::new());
    let rows = |others| {
        let budget = Budget { costs: &costs, most: 16, others };
        draft(&Matcher::new(), &text, prompt[54], budget).tokens.len()
    };
    assert!(rows(0) > 1 && rows(24) == 1);
}

#[test]
fn equal_tokens_have_few_places_to_try() {
    let mut corpus = Corpus::new(1 << 18);
    (0..200_000).for_each(|_| corpus.push(7));
    assert!(corpus.places(corpus.tail()).count() < 64);
    assert!(speed(&mut Matcher::new(), &vec![7; 200_000], &[7; 500], usual) > 3.5);
}

proptest! {
    #[test]
    fn a_ring_offers_only_what_it_still_holds(tokens in prop::collection::vec(0..4_u32, 1..200)) {
        let mut corpus = Corpus::new(16);
        tokens.iter().for_each(|&token| corpus.push(token));
        for place in corpus.places(corpus.tail()) {
            prop_assert_eq!(corpus.token(place), Some(tokens[place]));
            let matched = corpus.matched(place, corpus.tail());
            prop_assert!(tokens.ends_with(&tokens[place - matched..place]));
        }
    }
}
