//! Size, age, and what goes first.

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn two_runs_with_200_unrelated_long_prompts_stay_within_one_budget() {
    let mut cache = Cache::new();
    cache.options.max_bytes = 1 << 20;
    std::thread::scope(|scope| {
        for (name, seeds) in [("gemma4_e", 0..100), ("qwen3_5", 100..200)] {
            let cache = &cache;
            scope.spawn(move || {
                let mut run = cache.start(&model(name));
                for seed in seeds {
                    run.store(&tokens(300, seed));
                    let lock = File::open(cache.inner().join("lock")).unwrap();
                    lock.lock().unwrap();
                    assert!(cache.bytes("") <= cache.options.max_bytes);
                }
                run.is_clean();
            });
        }
    });
    assert!(cache.bytes("") > cache.options.max_bytes / 2);
    assert_eq!(cache.bytes(""), disk::list(&cache.options.folder).unwrap().bytes);
}

#[test]
fn whatever_is_left_of_random_chains_still_loads() {
    for (name, max_bytes) in [("qwen3_5", 400 << 10), ("gemma4_moe", 200 << 10)] {
        let (mut cache, mut random) = (Cache::new(), StdRng::seed_from_u64(0));
        cache.options.max_bytes = max_bytes;
        let (mut run, mut texts) = (cache.start(&model(name)), vec![Vec::new()]);
        for seed in 0..80 {
            let parent = &texts[random.random_range(0..texts.len())];
            let text = [&parent[..], &tokens(random.random_range(1..40), seed)].concat();
            run.store(&text);
            assert_eq!(run.disk.longest(&text), text.len());
            assert!(cache.bytes("") <= max_bytes);
            texts.push(text);
        }
        let is_whole = |text: &&Vec<u32>| run.reused(&[text, &[1][..]].concat()) == text.len();
        let left = texts[1..].iter().filter(is_whole).count();
        assert!(left == cache.states() && (3..80).contains(&left), "{left} of {name}");
        run.is_clean();
    }
}

#[test]
fn a_long_conversation_gives_up_early_registers_and_keeps_their_logs() {
    let (mut cache, text) = (Cache::new(), tokens(401, 0));
    cache.options.max_bytes = 800 << 10;
    let mut run = cache.start(&model("qwen3_5"));
    run.store(&text[..200]);
    (1..=50).for_each(|turn| run.store(&text[..200 + 4 * turn]));
    assert!(cache.files("logs").len() == 51 && cache.states() < 51, "{}", cache.states());
    // The system prompt saves the most, so it stays although it is the oldest.
    assert_eq!([run.reused(&text), run.reused(&text[..202])], [400, 200]);
}

/// Which of the stored `texts` are left once the limit is a byte less than they take.
fn survivors<const N: usize>(cache: &mut Cache, texts: [&[u32]; N]) -> [bool; N] {
    cache.options.max_bytes = cache.bytes("") - 1;
    let mut run = cache.start(&model("rwkv7"));
    run.disk.longest(&[]);
    drop(run);
    let mut run = cache.start(&model("rwkv7"));
    texts.map(|text| run.disk.longest(text) == text.len())
}

#[test]
fn the_least_work_per_byte_goes_first_and_among_equals_the_least_recently_used() {
    let (mut cache, [a, b, c]) = (Cache::new(), [0, 1, 2].map(|seed| tokens(200, seed)));
    let (mut run, short) = (cache.start(&model("rwkv7")), tokens(5, 3));
    for text in [&a, &b, &c, &short] {
        run.store(text);
        cache.let_pass(HOUR);
    }
    assert_eq!(survivors(&mut cache, [&a, &b, &c, &short]), [true, true, true, false]);
    assert_eq!(run.resume(&a).position(), 200);
    assert_eq!(survivors(&mut cache, [&a, &b, &c]), [true, false, true]);
}

#[test]
fn unused_states_expire_but_not_the_logs_that_others_build_on() {
    let (mut cache, text, other) = (Cache::new(), tokens(30, 0), tokens(30, 1));
    cache.options.max_age = 3 * HOUR;
    let (model, pass) = (model("qwen3_5"), || cache.let_pass(2 * HOUR));
    let mut run = cache.start(&model);
    [&text[..10], &other, &text[..20]].into_iter().for_each(|text| run.store(text));
    pass();
    assert_eq!(run.reused(&text), 20);
    pass();
    assert_eq!([&text, &text[..15], &other].map(|text| run.disk.longest(text)), [20, 0, 0]);
    assert_eq!(cache.start(&model).reused(&text), 20);
    assert_eq!((cache.files("logs").len(), cache.files("registers").len()), (2, 1));
}

#[test]
fn a_state_larger_than_the_limit_is_refused_and_evicts_nothing() {
    let (mut cache, short) = (Cache::new(), tokens(11, 0));
    cache.options.max_bytes = 64 << 10;
    let mut run = cache.start(&model("llama"));
    run.store(&short[..10]);
    run.store(&tokens(1000, 1));
    run.notices("no room in its limit of 64.0 KiB");
    assert_eq!(run.reused(&short), 10);
    run.is_clean();
}
