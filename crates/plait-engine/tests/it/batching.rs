//! Requests that share an engine.

use std::fs;

use plait_engine::{Error, Model, Options, Request, Sampling, Setup, Speculation};
use serde_json::{Map, Value};

use crate::{
    desk::{Desk, request},
    every_model, model, noise, on_cpu,
};

#[test]
fn chats_that_join_and_leave_at_different_times_get_their_own_replies() {
    for model in every_model() {
        let mut desk = Desk::new(&model, &Options { step_rows: Some(32), ..on_cpu() });
        let ids = [0, 1, 2, 3, 4, 5].map(|chat| {
            let prompt = [noise(40, 99), noise(5 + 20 * chat, chat as u64)].concat();
            let id = desk.submit(request(&prompt, 45 - 7 * chat));
            (0..chat).for_each(|_| assert!(desk.step()));
            id
        });
        let replies = ids.map(|id| desk.finish(id).0);
        assert!(replies[1..].iter().all(|reply| !replies[0].starts_with(reply)));
    }
}

#[test]
fn a_common_prefix_is_computed_once_even_without_checkpoints() {
    for model in every_model() {
        for checkpoint_bytes in [None, Some(0)] {
            let mut desk = Desk::new(&model, &Options { checkpoint_bytes, ..on_cpu() });
            let [trunk, bough] = [noise(600, 0), noise(100, 1)];
            let tails =
                [&[3; 20][..], &[&bough[..], &[4]].concat(), &[&bough[..], &[5, 5]].concat()];
            let ids =
                [0, 1, 2, 0].map(|tail| desk.submit(request(&[&trunk, tails[tail]].concat(), 2)));
            assert_eq!(ids.map(|id| desk.finish(id).1.read), [620, 101, 2, 1]);
        }
    }
}

#[test]
fn a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let mut desk = Desk::new(&model("qwen3_5"), &on_cpu());
    let talker = desk.submit(request(&noise(1, 0), 100));
    let long = desk.submit(request(&noise(3000, 1), 1));
    for step in 1..=10 {
        desk.step();
        assert_eq!(desk.transcripts[&talker].tokens.len(), step);
        assert_eq!(desk.engine.usage(long).unwrap().read, 32 * step);
    }
    let short = desk.submit(request(&noise(30, 2), 1));
    (0..3).for_each(|_| assert!(desk.step()));
    assert_eq!(desk.transcripts[&short].tokens.len(), 1);
    [talker, long, short].into_iter().for_each(|id| drop(desk.finish(id)));
}

#[test]
fn under_memory_pressure_requests_pause_and_resume() {
    let mut paused = 0;
    for model in every_model() {
        let options = Options { context: Some(600), threads: Some(1), ..on_cpu() };
        let setup = Setup::new(&model, &options).unwrap();
        // Two fit at first, but if state grows, not to their ends. A twentieth is left free.
        let [early, late] = [128, 300].map(|tokens| 2 * setup.state_bytes(tokens));
        let memory = setup.total_bytes().max((setup.weight_bytes() + early).div_ceil(19) * 20);
        let mut desk = Desk::new(&model, &Options { memory: Some(memory), ..options });
        let is_tight = desk.engine.setup().state_budget() < late;
        let ids = [0, 1, 2].map(|seed| desk.submit(request(&noise(50, seed), 250)));
        let pauses: usize = ids.map(|id| desk.finish(id).1.pauses).iter().sum();
        assert!(pauses > 0 || !is_tight, "{}", model.path().display());
        paused += usize::from(pauses > 0);
    }
    assert!(paused >= 5, "{paused}");
}

#[test]
fn drafts_that_are_right_wrong_or_absent_change_no_token() {
    for model in every_model() {
        let mut desk = Desk::new(&model, &on_cpu());
        let sampling = Sampling { temperature: 1.0, presence_penalty: 0.3, ..Sampling::GREEDY };
        let fresh = Request { sampling, ..request(&noise(40, 0), 60) };
        let (reply, first) = desk.answer(fresh.clone());
        assert!(first.accepted < 20, "{first:?}");
        // The engine has seen this reply, and guesses it again.
        let (again, second) = desk.answer(fresh.clone());
        assert!(again == reply && second.accepted > 20, "{second:?}");

        // Now what it has seen goes another way halfway through.
        desk.engine.speculate(Speculation::Untimed, None).unwrap();
        let forced = [&reply[..30], &noise(30, 1)].concat();
        desk.engine.reply(Request { forced, ..fresh.clone() }).unwrap().rest().unwrap();
        let (again, third) = desk.answer(fresh.clone());
        assert!(again == reply && (1..third.drafted).contains(&third.accepted), "{third:?}");

        desk.engine.speculate(Speculation::Off, None).unwrap();
        let (again, off) = desk.answer(fresh);
        assert_eq!((again, off.drafted), (reply, 0));
    }
}

/// A copy of a model whose embedding of `token` is NaN, unless that table also gives the logits.
fn poisoned(model: &Model, token: u32, folder: &std::path::Path) -> Option<Model> {
    let mut file = fs::read(model.path().join("model.safetensors")).ok()?;
    let start = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: Map<String, Value> = serde_json::from_slice(&file[8..start]).unwrap();
    header.keys().find(|name| name.ends_with("head.weight"))?;
    let (_, table) = header.iter().find(|(name, _)| name.ends_with("embed_tokens.weight"))?;
    let [first, end] = [0, 1].map(|end| table["data_offsets"][end].as_u64().unwrap() as usize);
    let row = (end - first) / model.vocabulary();
    file[start + first + token as usize * row..][..row].fill(0xFF);
    fs::write(folder.join("model.safetensors"), file).unwrap();
    fs::copy(model.path().join("config.json"), folder.join("config.json")).unwrap();
    Some(Model::open(folder).unwrap())
}

#[test]
fn a_request_that_fails_harms_no_other_and_leaves_no_checkpoint() {
    const POISON: u32 = 2;
    let mut tested = Vec::new();
    for model in every_model() {
        let folder = tempfile::tempdir().unwrap();
        let Some(model) = poisoned(&model, POISON, folder.path()) else { continue };
        let mut desk = Desk::new(&model, &Options { step_rows: Some(64), ..on_cpu() });
        let bad = [&noise(20, 0)[..], &[POISON], &noise(300, 1)].concat();
        let ids =
            [&noise(90, 2), &bad, &noise(200, 3)].map(|prompt| desk.submit(request(prompt, 4)));
        [ids[0], ids[2]].into_iter().for_each(|id| drop(desk.finish(id)));
        assert!(matches!(desk.check(ids[1]).outcome, Some(Err(Error::NotFinite { .. }))));

        let cancelled = desk.submit(request(&bad, 4));
        desk.step();
        desk.engine.cancel(cancelled);
        assert!(desk.engine.restore(&bad).unwrap().tokens().len() <= 20);
        tested.push(model.family().to_owned());
    }
    assert!(tested.len() >= 2, "{tested:?}");
}
