//! Whatever has happened to an engine, its logits are those of a cold run alone.

use plait_engine::{
    CacheFormat, DiskOptions, Model, Options, Prompt, Request, Sampling, Sequence, Setup,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{
    bits,
    desk::{Desk, request},
    every_model, fixtures, on_cpu,
};

const CONTEXT: usize = 320;
const LONGEST_TEXT: usize = 200;

/// How much of each kind of work was done, so that the test cannot pass by doing none.
#[derive(Debug, Default)]
struct Tally {
    cached: usize,
    accepted: usize,
    rejected: usize,
    restored: usize,
    restored_after_restart: usize,
}

struct History {
    desk: Desk,
    random: StdRng,
    sequences: Vec<Sequence>,
    /// Texts that the engine has met, for later ones to start like.
    texts: Vec<Vec<u32>>,
    requests: Vec<Request>,
}

impl History {
    fn fresh_tokens(&mut self, most: usize) -> Vec<u32> {
        (0..self.random.random_range(1..=most)).map(|_| self.random.random_range(3..12)).collect()
    }

    fn related_text(&mut self) -> Vec<u32> {
        let mut text = self.texts.choose(&mut self.random).cloned().unwrap_or_default();
        text.truncate(self.random.random_range(0..=2 * text.len()).min(LONGEST_TEXT));
        text.extend(self.fresh_tokens(70));
        text
    }

    fn request(&mut self, tokens: Vec<u32>) -> Request {
        let boundaries = (0..3).map(|_| self.random.random_range(0..=tokens.len())).collect();
        let temperature = *[0.0, 0.0, 0.3].choose(&mut self.random).unwrap();
        Request {
            prompt: Prompt { tokens, boundaries },
            sampling: Sampling { temperature, seed: self.random.random(), ..Sampling::GREEDY },
            ..request(&[], self.random.random_range(0..24))
        }
    }

    /// Appends to a sequence, which shows whether what was done to it before was right.
    fn append(&mut self, index: usize) {
        let tokens = self.fresh_tokens(20);
        let sequence = &mut self.sequences[index];
        if sequence.tokens().len() <= LONGEST_TEXT {
            let logits = bits(self.desk.engine.read(sequence, &tokens, 1).unwrap());
            assert!(logits == self.desk.cold_logits(sequence.tokens(), 1));
            self.texts.push(sequence.tokens().to_vec());
        }
    }

    fn act(&mut self, tally: &mut Tally) {
        let [one, other] = [(); 2].map(|()| self.random.random_range(0..self.sequences.len()));
        let engine = &mut self.desk.engine;
        match self.random.random_range(0..14) {
            0 => self.append(one),
            1 => self.sequences[other] = engine.fork(&self.sequences[one]).unwrap(),
            2 => {
                let tokens = self.sequences[one].tokens().to_vec();
                let position = tokens.len() - self.random.random_range(0..=tokens.len().min(30));
                engine.rewind(&mut self.sequences[one], position).unwrap();
                assert_eq!(self.sequences[one].tokens(), &tokens[..position]);
                self.append(one);
            }
            3 => engine.save(&self.sequences[one]).unwrap(),
            4 => {
                let text = self.related_text();
                self.sequences[one] = self.desk.engine.restore(&text).unwrap();
                assert!(text.starts_with(self.sequences[one].tokens()));
                tally.restored += self.sequences[one].tokens().len();
                self.append(one);
            }
            5 => {
                let bytes = self.random.random_range(0..=engine.memory_use().checkpoints);
                engine.trim_checkpoints(bytes).unwrap();
                assert!(engine.memory_use().checkpoints <= bytes);
            }
            6 | 7 => {
                let text = self.related_text();
                let request = self.request(text);
                self.requests.push(request.clone());
                self.desk.submit(request);
            }
            // A reply that has been seen before is drafted, and with another seed, wrongly.
            8 | 9 => {
                let Some(mut again) = self.requests.choose(&mut self.random).cloned() else {
                    return;
                };
                again.sampling.seed += self.random.random_range(0..2);
                self.desk.submit(again);
            }
            10 => {
                let more = self.fresh_tokens(20);
                let request = self.request([self.sequences[one].tokens(), &more].concat());
                let id = self.desk.engine.submit_from(&self.sequences[one], request.clone());
                self.desk.follow(id.unwrap(), request);
            }
            11 => {
                let Some(&id) = self.desk.transcripts.keys().nth(one) else { return };
                engine.cancel(id);
                self.desk.check(id);
            }
            _ => (0..self.random.random_range(1..30)).for_each(|_| _ = self.desk.step()),
        }
    }

    fn collect(&mut self, tally: &mut Tally) {
        let over = self.desk.transcripts.iter().filter(|(_, told)| told.outcome.is_some());
        for id in over.map(|(&id, _)| id).collect::<Vec<_>>() {
            let transcript = self.desk.check(id);
            let usage = transcript.outcome.unwrap().unwrap();
            tally.cached += usage.cached;
            tally.accepted += usage.accepted;
            tally.rejected += usage.drafted - usage.accepted;
            self.texts.push([transcript.request.prompt.tokens, transcript.tokens].concat());
        }
    }
}

/// Two runs of an engine, which on odd seeds share a disk cache.
fn live(model: &Model, seed: u64, tally: &mut Tally) {
    let mut random = StdRng::seed_from_u64(seed);
    let mut options = Options {
        context: Some(CONTEXT),
        step_rows: [5, 24, 64, 100].choose(&mut random).copied(),
        cache: Some(if seed % 3 == 2 { CacheFormat::Q8 } else { CacheFormat::F16 }),
        ..on_cpu()
    };
    let one_state = Setup::new(model, &options).unwrap().state_bytes(CONTEXT);
    options.checkpoint_bytes = [2, 50].choose(&mut random).map(|states| states * one_state);
    let (folder, mut texts) = (tempfile::tempdir().unwrap(), Vec::<Vec<u32>>::new());
    for run in 0..2 {
        let mut desk = Desk::new(model, &options);
        if seed % 2 == 1 {
            let disk = DiskOptions { folder: folder.path().into(), ..DiskOptions::default() };
            desk.engine.use_disk(&disk, model).unwrap();
        }
        let mut restore =
            || desk.engine.restore(texts.choose(&mut random).map_or(&[], |text| text));
        let sequences: Vec<_> = (0..3).map(|_| restore().unwrap()).collect();
        tally.restored_after_restart += sequences.iter().map(|s| s.tokens().len()).sum::<usize>();
        let random = StdRng::seed_from_u64(2 * seed + run);
        let mut history = History { desk, random, sequences, texts, requests: Vec::new() };
        for _ in 0..50 {
            history.act(tally);
            history.collect(tally);
        }
        while history.desk.step() {}
        history.collect(tally);

        let History { mut desk, sequences, .. } = history;
        drop(sequences);
        desk.engine.trim_checkpoints(0).unwrap();
        desk.engine.flush();
        assert_eq!(desk.engine.memory_use().state, 0, "a state has leaked");
        assert_eq!(desk.engine.take_notices(), [""; 0]);
        texts = history.texts;
    }
}

fn check(model: &Model) {
    let mut tally = Tally::default();
    for seed in 0..4 {
        println!("{} with seed {seed}", model.path().display());
        live(model, seed, &mut tally);
    }
    println!("{tally:?}");
    let Tally { cached, accepted, rejected, restored, restored_after_restart } = tally;
    assert!(![cached, accepted, rejected, restored, restored_after_restart].contains(&0));
}

#[test]
fn no_history_changes_a_bit() {
    every_model().iter().for_each(check);
}

#[test]
fn nor_does_one_with_a_multi_token_head() {
    let heads = fixtures().join("../crates/plait-models/tests/heads");
    let open = |name| Model::open(heads.join(name)).unwrap();
    for name in ["qwen3_5", "deepseek_v4", "glm_moe_dsa"] {
        check(&open(name).with_head().unwrap());
    }
    check(&open("gemma4_e").with_head_from(heads.join("gemma4_e-head")).unwrap());
}
