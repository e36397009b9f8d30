//! What is loaded is what was saved.

use std::env;

use plait_engine::CacheFormat;
use plait_plan::{HostMemory, Memory, StageTimes, StateLayout};

use super::*;

#[test]
fn every_family_goes_on_bit_for_bit_after_a_restart() {
    let paths = fixtures().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.is_dir()).collect();
    assert!(paths.len() >= 10);
    for path in paths {
        let (model, cache) = (Model::open(&path).unwrap(), Cache::new());
        let mut random = StdRng::seed_from_u64(1);
        for format in [CacheFormat::F16, CacheFormat::Q8, CacheFormat::F32] {
            let options = Options { cache: Some(format), ..options() };
            let mut run = Run::new(&cache.options, &model, &options);
            // Each text branches off an earlier one: at its end, or anywhere within.
            let mut texts = vec![tokens(1, 0), tokens(64, 0), tokens(128, 0)];
            for seed in 1..8 {
                let parent = &texts[random.random_range(1..texts.len())];
                let kept = random.random_range(1..=2 * parent.len()).min(parent.len());
                texts.push([&parent[..kept], &tokens(random.random_range(1..70), seed)].concat());
            }
            texts.iter().for_each(|text| run.store(text));
            run.is_clean();

            let other = Options { context: Some(700), step_rows: Some(19), ..options };
            let mut run = Run::new(&cache.options, &model, &other);
            for text in texts {
                let longer = [&text[..], &[1], &tokens(9, 99)].concat();
                assert_eq!(run.reused(&longer), text.len(), "{} in {format:?}", path.display());
            }
            run.is_clean();
        }
    }
}

#[test]
fn a_turn_adds_only_its_own_logs() {
    let (cache, text) = (Cache::new(), tokens(600, 0));
    let mut run = cache.start(&model("qwen3_5"));
    run.store(&text[..550]);
    let before = cache.bytes("logs");
    run.store(&text);
    run.store(&text);
    let added = run.program.storage().0.saved_log_bytes(550..600) as u64;
    assert!((added..added + 8192).contains(&(cache.bytes("logs") - before)));
    assert_eq!(cache.states(), 2);
}

#[test]
fn a_queued_state_is_offered_and_keeps_its_bits_while_its_sequence_goes_on() {
    let (cache, text) = (Cache::new(), tokens(300, 0));
    for name in ["qwen3_5", "gemma4_e"] {
        let mut run = cache.start(&model(name));
        let mut state = run.resume(&[]);
        run.read(&mut state, &text[..70]);
        run.disk.save(&text[..70], &state, &mut *run.program);
        run.read(&mut state, &text);
        assert_eq!(run.reused(&text), 70);
        while run.disk.pump(&mut *run.program) {
            assert!(!run.disk.can_wait(), "a save that has begun goes on");
            std::thread::yield_now();
        }
        assert_eq!(cache.start(&model(name)).reused(&text), 70);
        let idle = allocation_counter::measure(|| {
            assert!(!run.disk.pump(&mut *run.program) && run.disk.take_notices().is_empty());
        });
        assert_eq!(idle.count_total, 0);
    }
}

#[test]
fn a_full_queue_keeps_the_latest_and_says_so() {
    let (cache, text) = (Cache::new(), tokens(101, 0));
    let mut run = cache.start(&model("rwkv7"));
    (1..=100).for_each(|count| run.queue(&text[..count]));
    run.disk.flush(&mut *run.program);
    run.notices("fell behind");
    assert_eq!((cache.states(), run.reused(&text)), (32, 100));
    run.is_clean();
}

#[test]
fn only_whole_prefixes_within_the_context_are_offered() {
    let (cache, model, text) = (Cache::new(), model("llama"), tokens(100, 0));
    let mut run = cache.start(&model);
    run.store(&text[..30]);
    run.store(&text[..90]);
    let changed = |at: usize| [&text[..at], &[1], &text[at + 1..]].concat();
    let asked = [&text, &text[..89], &changed(89), &changed(90), &changed(0), &[]];
    assert_eq!(asked.map(|tokens| run.disk.longest(tokens)), [90, 30, 30, 90, 0, 0]);
    assert!(run.disk.load(&text[..50], &mut *run.program).is_none());
    let small = Options { context: Some(64), ..options() };
    assert_eq!(Run::new(&cache.options, &model, &small).disk.longest(&text), 30);
}

/// Holds states but computes none, which lets them be large.
struct Shell(StateLayout, HostMemory);

impl Program for Shell {
    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory) {
        (&self.0, &mut self.1)
    }
    fn compute(&mut self, _: &[Span]) -> plait_plan::Result<()> {
        unreachable!()
    }
    fn replay(&mut self, _: &mut State, _: usize, _: &[usize]) -> plait_plan::Result<()> {
        unreachable!()
    }
    fn compute_head(&mut self, _: &Span) -> plait_plan::Result<&[f32]> {
        unreachable!()
    }
    fn output(&self, _: usize) -> &[f32] {
        unreachable!()
    }
    fn take_times(&mut self) -> StageTimes {
        unreachable!()
    }
}

/// Stores states of noise at each of `positions` in turn, and checks that the last comes back.
/// Gives the bytes that each added.
fn store_noise(cache: &Cache, model: &Model, positions: &[usize]) -> Vec<u64> {
    let text = tokens(*positions.last().unwrap(), 0);
    let options = Options { context: Some(text.len()), ..options() };
    let setup = Setup::closest(model, &options).unwrap();
    let layout = StateLayout::new(model.plan(), &settings(&setup, &options));
    let mut shell = Shell(layout, HostMemory::default());
    let mut disk = Disk::open(&cache.options, model, &setup).unwrap();
    let (mut state, mut random) = (shell.new_state().unwrap(), StdRng::seed_from_u64(0));
    let mut noise = |bytes| {
        let mut noise = vec![0_u8; bytes];
        blake3::Hasher::new_keyed(&random.random()).finalize_xof().fill(&mut noise);
        noise
    };
    let added = positions.iter().map(|&position| {
        let (before, Shell(layout, memory)) = (cache.bytes(""), &mut shell);
        let logs = noise(layout.saved_log_bytes(state.position()..position));
        state.load_logs(position, &logs, layout, memory).unwrap();
        state.load_registers(&noise(layout.register_bytes()), layout, memory).unwrap();
        disk.save(&text[..position], &state, &mut shell);
        disk.flush(&mut shell);
        cache.bytes("") - before
    });
    let added = added.collect();
    assert_eq!(disk.longest(&text), text.len());
    let [saved, loaded] = [state, disk.load(&text, &mut shell).unwrap()].map(|state| {
        let mut bytes = Vec::new();
        state.save_logs(0, &shell.0, &shell.1, &mut bytes).unwrap();
        state.save_registers(&shell.0, &shell.1, &mut bytes).unwrap();
        bytes
    });
    assert!(saved == loaded);
    added
}

#[test]
fn a_state_of_many_pieces_and_100_000_tokens_comes_back() {
    let added = store_noise(&Cache::new(), &model("qwen3_5"), &[1000, 99_950, 100_000]);
    assert!(added[1] > 12 << 20 && added[2] < 1 << 20, "{added:?}");
}

#[test]
fn a_chain_of_windows_starts_anew_before_it_is_slow_to_load() {
    let cache = Cache::new();
    let config = cache.copy("gemma4_moe", "wide windows").join("config.json");
    let text =
        fs::read_to_string(&config).unwrap().replace("\"head_dim\": 16", "\"head_dim\": 256");
    fs::write(&config, text).unwrap();
    let model = Model::random(config, "f16".parse().unwrap()).unwrap();
    store_noise(&cache, &model, &Vec::from_iter((1..=60).map(|turn| 4 * turn)));
    let roots = cache.files("logs").into_iter().filter(|path| name_of(path).contains("-0-0-"));
    assert!((2..6).contains(&roots.count()));
}

#[test]
#[ignore = "needs PLAIT_REFERENCE"]
fn a_turn_of_50_tokens_on_gemma_4_31b_adds_under_100_mb() {
    let config =
        Path::new(&env::var_os("PLAIT_REFERENCE").unwrap()).join("configs/gemma-4-31B.json");
    let model = Model::random(config, "q4_0".parse().unwrap()).unwrap();
    let added = store_noise(&Cache::new(), &model, &[150, 200]);
    println!("{added:?}");
    assert!(added[1] < 100_000_000, "{added:?}");
}
