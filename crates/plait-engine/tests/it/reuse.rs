//! What is not computed twice, and what is said when it must be.

use std::{fs, path::Path};

use plait_engine::{DiskOptions, Error, Miss, Model, Options, Prompt, Request, Setup};

use crate::{
    desk::{Desk, request},
    every_model, model, noise, on_cpu,
};

fn desks() -> impl Iterator<Item = Desk> {
    every_model().into_iter().map(|model| Desk::new(&model, &on_cpu()))
}

#[test]
fn prompts_that_differ_in_a_closing_timestamp_share_the_rest() {
    let body = noise(1990, 0);
    for mut desk in desks() {
        let [first, second, third] =
            [3, 4, 5].map(|stamp| desk.answer(request(&[&body[..], &[stamp; 10]].concat(), 3)).1);
        assert_eq!((first.cached, first.miss), (0, Some(Miss::Unseen)));
        assert!(second.cached >= 2000 - 256, "{second:?}");
        assert_eq!((second.miss, third.cached), (Some(Miss::Diverged { at: 1990 }), 1990));
    }
}

#[test]
fn the_same_prompt_reads_only_its_last_token() {
    for mut desk in desks() {
        let [_, again] = [(); 2].map(|()| desk.answer(request(&noise(150, 0), 80)).1);
        assert_eq!((again.read, again.miss), (1, None));
    }
}

#[test]
fn a_turn_reads_only_what_is_new_whether_or_not_the_last_reply_is_rewritten() {
    const OPENING: [u32; 3] = [3, 4, 5];
    for mut desk in desks() {
        let (mut history, mut boundaries) = (noise(300, 0), vec![300]);
        let mut known = 0;
        for turn in 1..7 {
            history.extend(noise(20, turn));
            boundaries.push(history.len());
            let tokens = [&history[..], &OPENING].concat();
            let prompt = Prompt { tokens, boundaries: boundaries.clone() };
            let (reply, usage) = desk.answer(Request { prompt, ..request(&[], 70) });
            assert_eq!(usage.cached, known, "turn {turn}");
            // Odd turns lose their reasoning. A reply's last token was never read.
            known = history.len() + if turn % 2 == 1 { 0 } else { OPENING.len() + 69 };
            history.extend(if turn % 2 == 1 { [6, 7, 8] } else { OPENING });
            history.extend(&reply[if turn % 2 == 1 { 60 } else { 0 }..]);
        }
        // Another conversation shares the instructions.
        let other = [&history[..300], &[2, 2]].concat();
        assert_eq!(desk.answer(request(&other, 1)).1.cached, 300);
    }
}

#[test]
fn a_cancelled_prompt_resumes_from_the_work_done() {
    let prompt = request(&noise(1000, 0), 3);
    for mut desk in desks() {
        let id = desk.submit(prompt.clone());
        assert!(desk.step());
        let done = desk.engine.cancel(id).unwrap().read;
        assert!(!desk.step() && desk.engine.cancel(id).is_none());
        assert_eq!((done, desk.check(id).heartbeats), (256, 1));
        assert!(desk.answer(prompt.clone()).1.cached >= done);
    }
}

#[test]
fn checkpoints_add_few_steps_to_a_prompt() {
    let mut desk = Desk::new(&model("qwen3_5"), &on_cpu());
    let prompt = Prompt { tokens: noise(4000, 0), boundaries: (30..4000).step_by(30).collect() };
    desk.submit(Request { prompt, ..request(&[], 1) });
    // Sixteen would do, and each further step costs about as much as sixteen tokens.
    let steps = 1 + std::iter::from_fn(|| desk.step().then_some(())).count();
    assert!(steps <= 16 + 9, "{steps}");
}

#[test]
fn each_miss_has_its_reason() {
    let (model, text) = (model("rwkv7"), noise(100, 0));
    let mut off = Desk::new(&model, &Options { checkpoint_bytes: Some(0), ..on_cpu() });
    assert_eq!(off.answer(request(&text, 1)).1.miss, Some(Miss::Off));
    assert_eq!(off.engine.memory_use().state, 0);

    let mut desk = Desk::new(&model, &on_cpu());
    desk.answer(request(&text, 1));
    assert_eq!(desk.answer(request(&text[..50], 1)).1.miss, Some(Miss::Shortened));
    desk.engine.trim_checkpoints(0).unwrap();
    assert_eq!(desk.answer(request(&text, 1)).1.miss, Some(Miss::Evicted { at: 99 }));
}

#[test]
fn unrelated_prompts_level_off_and_spare_what_is_in_use() {
    for model in ["gemma4_moe", "qwen3_5", "rwkv7", "llama"].map(model) {
        let options = Options { context: Some(400), ..on_cpu() };
        let budget = 12 * Setup::new(&model, &options).unwrap().state_bytes(400);
        // The desk checks the budget after each step.
        let mut desk = Desk::new(&model, &Options { checkpoint_bytes: Some(budget), ..options });
        let (forgotten, favourite) = (noise(390, 1000), noise(300, 1001));
        desk.answer(request(&forgotten, 1));
        for seed in 0..200 {
            if seed % 3 == 0 {
                let usage = desk.answer(request(&favourite, 1)).1;
                assert!(seed == 0 || usage.cached >= 256, "{usage:?} at {seed}");
            }
            desk.submit(request(&noise(300, seed), 1));
            while desk.step() {}
        }
        let used = desk.engine.memory_use();
        assert!(budget / 2 < used.state && used.state <= budget, "{used:?} of {budget}");
        // It could save the most, but it has aged.
        assert_eq!(desk.answer(request(&forgotten, 1)).1.cached, 0);
    }
}

#[test]
fn a_budget_that_cannot_fit_is_refused_with_its_numbers() {
    let (memory, checkpoint_bytes) = (Some(1 << 30), Some(2 << 30));
    let options = Options { memory, checkpoint_bytes, ..on_cpu() };
    let error = Setup::new(&model("gemma4_e"), &options).unwrap_err();
    assert!(matches!(error, Error::BudgetTooLarge { .. }));
    assert!(error.to_string().contains("2.0 GiB") && error.to_string().contains("1.0 GiB"));
}

fn restart(model: &Model, folder: &Path) -> Desk {
    let mut desk = Desk::new(model, &on_cpu());
    let disk = DiskOptions { folder: folder.into(), ..DiskOptions::default() };
    desk.engine.use_disk(&disk, model).unwrap();
    desk
}

fn cut_files_short(path: &Path) {
    match path.read_dir() {
        Ok(entries) => entries.for_each(|entry| cut_files_short(&entry.unwrap().path())),
        // The small ones only name the model.
        Err(_) if path.metadata().unwrap().len() < 1000 => {}
        Err(_) => fs::write(path, &fs::read(path).unwrap()[..900]).unwrap(),
    }
}

#[test]
fn a_chat_goes_on_after_a_restart_unless_its_files_are_cut_off_or_foreign() {
    let (folder, first) = (tempfile::tempdir().unwrap(), noise(200, 0));
    for model in every_model() {
        // The folder holds the earlier models' states of these same tokens.
        let (reply, usage) = restart(&model, folder.path()).answer(request(&first, 10));
        assert_eq!((usage.cached, usage.miss), (0, Some(Miss::Unseen)));
        let second = [&first[..], &reply, &noise(15, 1)].concat();
        let usage = restart(&model, folder.path()).answer(request(&second, 10)).1;
        assert_eq!((usage.cached, usage.miss), (209, None));
    }
    cut_files_short(folder.path());
    let mut desk = restart(&model("qwen3_5"), folder.path());
    let usage = desk.answer(request(&first, 10)).1;
    assert_eq!((usage.cached, usage.miss), (0, Some(Miss::Unreadable)));
    assert!(!desk.engine.take_notices().is_empty());
}
