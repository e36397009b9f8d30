//! A decode step allocates nothing, on any thread: not in the scheduler, the drafter, the
//! program, the sampler or the text.

use std::{alloc::System, env, path::Path, sync::Arc};

use plait_engine::{CacheFormat, Device, Engine, Format, Model, Options, Request, Sampling, Setup};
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
    let mut drafted = 0;
    for path in folders.filter(|path| path.is_dir()) {
        let options = Options { threads: Some(2), device: Device::Cpu, ..Options::default() };
        let model = Model::open(&path).unwrap();
        drafted += decode(&model, &options, Sampling::GREEDY);
        drafted += decode(&model, &Options { exact: true, ..options.clone() }, sampled);
        let options = Options { cache: Some(CacheFormat::Q8), ..options };
        drafted += decode(&model.quantize(Format::Q4_0).unwrap(), &options, sampled);
    }
    assert!(drafted > 0, "no step had a draft");
    println!("test decoding_allocates_nothing ... ok");
}

/// Decodes two requests across the end of a page, as far as the first one's end.
fn decode(model: &Model, options: &Options, sampling: Sampling) -> usize {
    const STEPS: usize = 8;
    let mut engine = Engine::new(Setup::new(model, options).unwrap()).unwrap();
    engine.speculate(plait_engine::Speculation::Untimed, None).unwrap();
    let tokenizer = Some(Arc::new(model.tokenizer().unwrap()));
    let mut drafted = 0;
    // A random model may well stop early, so try prompts until a pair goes the whole way.
    let went_on = (10..40).any(|token| {
        // The second time, the first replies are there to draft from.
        (0..2).all(|round| {
            let ids = [token, token + 100].map(|token| {
                let request = Request::new(vec![token; 4 * PAGE_ENTRIES - STEPS / 2]);
                let (tokenizer, stop) = (tokenizer.clone(), vec!["no such".into()]);
                let max_tokens = Some(10 * STEPS);
                engine.submit(Request { sampling, max_tokens, tokenizer, stop, ..request }).unwrap()
            });
            let least = |engine: &Engine| {
                let [one, other] = ids.map(|id| engine.usage(id).map(|usage| usage.generated));
                Some(one?.min(other?))
            };
            let mut furthest = 0;
            while let Some(generated) = least(&engine) {
                let region = Region::new(ALLOCATOR);
                engine.step(|_, _| {});
                let change = region.change();
                // The step that ends a reply makes its checkpoint.
                if generated > 0 && least(&engine).is_some() {
                    let counts = (change.allocations, change.reallocations);
                    assert_eq!(counts, (0, 0), "{} with {options:?}", model.path().display());
                    drafted += engine.usage(ids[0]).unwrap().drafted;
                    furthest = least(&engine).unwrap();
                }
            }
            while engine.step(|_, _| {}) {}
            furthest > STEPS || round > 0
        })
    });
    assert!(went_on, "{} never reached the next page", model.path().display());
    drafted
}
