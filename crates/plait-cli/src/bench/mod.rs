//! `plait bench`, which measures as `llama-bench` does.

mod report;

use std::{
    hint::black_box,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use plait_engine::{
    Engine, Model, Options, Recipe, Sampler, Sampling, Sequence, Stage, StageTimes, Work,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::load::{self, ModelArguments};

#[derive(Args)]
pub struct Arguments {
    /// Tokens to prefill; 0 skips that part
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt: usize,
    /// Tokens to decode; 0 skips that part
    #[arg(long, value_name = "N", default_value_t = 128)]
    generate: usize,
    /// Tokens already in the context when each part starts
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// How many times to run each part
    #[arg(long, value_name = "N", default_value = "3")]
    repetitions: NonZeroUsize,
    /// Use random weights in this format, such as q4_k_m; MODEL may then be a bare config.json
    #[arg(long, value_name = "FORMAT")]
    random: Option<Recipe>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

/// The timings of prefill or of decode.
struct Part {
    tokens: usize,
    /// The time of each repetition.
    times: Vec<Duration>,
    /// The time in each stage, over all repetitions.
    stages: StageTimes,
    /// The work in each stage of one repetition.
    work: [Work; Stage::ALL.len()],
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let &Arguments { prompt, generate, depth, .. } = arguments;
    ensure!(prompt > 0 || generate > 0, "--prompt and --generate are both 0");
    let path = load::fetch(&arguments.model.model)?;
    let start = Instant::now();
    let model = match arguments.random {
        Some(recipe) => Model::random(path, recipe)?,
        None => Model::open(path)?,
    };
    let model = arguments.model.quantized(model)?;
    let (options, needed) =
        (arguments.model.engine.options()?, depth.saturating_add(prompt.max(generate)));
    let context = options.context.or(Some(needed));
    let sequences = Some(if depth > 0 { 2 } else { 1 });
    let setup = load::fit(&model, &Options { context, sequences, ..options })?;
    setup.check_prompt(needed)?;
    let engine = Engine::new(setup)?;
    let load = start.elapsed();

    let mut bench = Bench {
        sampler: Sampler::new(Sampling::GREEDY, model.vocabulary(), &[])?,
        random: Xoshiro256PlusPlus::seed_from_u64(0),
        model: &model,
        engine,
    };
    // A first pass touches every buffer.
    bench.time(
        &mut bench.engine.sequence(),
        prompt.min(bench.engine.setup().step_rows()),
        prompt,
    )?;
    bench.time(&mut bench.engine.sequence(), generate.min(1), 1)?;
    let mut filled = bench.engine.sequence();
    bench.time(&mut filled, depth, depth)?;
    let repetitions = arguments.repetitions.get();
    let prefill = bench.measure(&filled, prompt, prompt, repetitions)?;
    let decode = bench.measure(&filled, generate, 1, repetitions)?;
    Ok(report::print(arguments, bench.engine.setup(), load, [prefill, decode])?)
}

struct Bench<'a> {
    model: &'a Model,
    engine: Engine,
    sampler: Sampler,
    random: Xoshiro256PlusPlus,
}

impl Bench<'_> {
    /// Times each repetition from its own copy of `start`.
    fn measure(
        &mut self,
        start: &Sequence,
        tokens: usize,
        at_once: usize,
        repetitions: usize,
    ) -> Result<Option<Part>> {
        if tokens == 0 {
            return Ok(None);
        }
        self.engine.take_times();
        let times = (0..repetitions).map(|_| {
            let mut sequence = self.engine.fork(start)?;
            self.time(&mut sequence, tokens, at_once)
        });
        let times = times.collect::<Result<_>>()?;
        let work = Stage::ALL.map(|stage| self.work(stage, at_once) * (tokens / at_once));
        Ok(Some(Part { tokens, times, stages: self.engine.take_times(), work }))
    }

    /// Reads random tokens, and samples after every `at_once` of them. What is sampled is not fed
    /// back, since a model that repeats itself would keep meeting the same experts.
    fn time(&mut self, sequence: &mut Sequence, tokens: usize, at_once: usize) -> Result<Duration> {
        let vocabulary = self.model.plan().vocabulary() as u32;
        let tokens: Vec<u32> =
            (0..tokens).map(|_| self.random.random_range(0..vocabulary)).collect();
        let start = Instant::now();
        for mut unread in tokens.chunks(at_once.max(1)) {
            while !unread.is_empty() {
                black_box(self.engine.advance(sequence, &mut unread, &mut self.sampler)?);
            }
        }
        Ok(start.elapsed())
    }

    /// The work of reading `tokens` tokens and sampling once.
    fn work(&self, stage: Stage, tokens: usize) -> Work {
        let rows = self.engine.setup().step_rows();
        let earlier_steps = (tokens - 1) / rows;
        self.model.work(stage, rows, 0) * earlier_steps
            + self.model.work(stage, tokens - earlier_steps * rows, 1)
    }
}
