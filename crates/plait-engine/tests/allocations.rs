//! A decode step allocates nothing, on any thread: not in the program, the sampler or the text.

use std::{alloc::System, env, path::Path};

use plait_engine::{CacheFormat, Engine, Format, Model, Options, Request, Sampling, Setup};
use plait_plan::PAGE_ENTRIES;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() {
    // Test runners such as nextest first ask for the names of the tests.
    if env::args().any(|argument| argument == "--list") {
        if !env::args().any(|argument| argument == "--ignored") {
            println!("decoding_allocates_nothing: test");
        }
        return;
    }
    let sampled = Sampling {
        temperature: 0.8,
        top_k: 40,
        top_p: 0.9,
        min_p: 0.01,
        repetition_penalty: 1.1,
        frequency_penalty: 0.1,
        ..Sampling::GREEDY
    };
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures");
    let folders = fixtures.read_dir().unwrap().map(|entry| entry.unwrap().path());
    for path in folders.filter(|path| path.is_dir()) {
        let options = Options { threads: Some(2), ..Options::default() };
        let model = Model::open(&path).unwrap();
        decode(&model, &options, Sampling::GREEDY);
        decode(&model, &Options { exact: true, ..options.clone() }, sampled);
        let options = Options { cache: Some(CacheFormat::Q8), ..options };
        decode(&model.quantize(Format::Q4_0).unwrap(), &options, sampled);
    }
    println!("test decoding_allocates_nothing ... ok");
}

/// Decodes across the end of a page.
fn decode(model: &Model, options: &Options, sampling: Sampling) {
    const STEPS: usize = 8;
    let mut engine = Engine::new(Setup::new(model, options).unwrap()).unwrap();
    let tokenizer = model.tokenizer().unwrap();
    let request = Request { sampling, max_tokens: Some(STEPS + 1), stop: vec!["no such".into()] };
    // A random model may well stop early, so try prompts until one goes the whole way.
    let went_on = (10..30).any(|token| {
        let (prompt, mut sequence) = (vec![token; PAGE_ENTRIES - STEPS / 2], engine.sequence());
        let mut reply = engine.reply(&mut sequence, &tokenizer, &prompt, &request).unwrap();
        while reply.usage().generated == 0 {
            reply.next_text().unwrap();
        }
        let region = Region::new(ALLOCATOR);
        while reply.next_text().unwrap().is_some() {}
        let change = region.change();
        let counts = (change.allocations, change.reallocations);
        assert_eq!(counts, (0, 0), "{} with {options:?}", model.path().display());
        reply.usage().generated > STEPS
    });
    assert!(went_on, "{} never reached the next page", model.path().display());
}
