//! `plait bench`, which measures as `llama-bench` and `llama-batched-bench` do.

mod report;

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use plait_engine::{
    Engine, Event, Model, Options, Recipe, Request, Sequence, Speculation, Stage, StageTimes, Work,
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
    /// Run N sequences at once, each decoding after its own prompt; speeds are their total
    #[arg(long, value_name = "N")]
    sequences: Option<NonZeroUsize>,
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
    /// Of all sequences together.
    tokens: usize,
    /// The tokens that each sequence starts from.
    depth: usize,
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
    let sequences = arguments.sequences.map_or(1, NonZeroUsize::get);
    let lead = if arguments.sequences.is_some() { prompt } else { 0 };
    let needed = depth.saturating_add(prompt.max(lead.saturating_add(generate)));
    let options = arguments.model.engine.options()?;
    let context = options.context.unwrap_or(needed);
    ensure!(needed <= context, "the run needs {needed} tokens, more than the context of {context}");
    let options = Options {
        // The last token that is sampled takes a place too.
        context: Some(context.max(needed.saturating_add(1))),
        sequences: Some(sequences.saturating_mul(if depth + lead > 0 { 2 } else { 1 })),
        ..options
    };
    let setup = load::fit(&model, &options)?;
    let most = setup.most_running();
    ensure!(sequences <= most, "--sequences is {sequences}, but at most {most} run at once");
    let mut engine = Engine::new(setup)?;
    engine.speculate(Speculation::Off, None)?;
    let load = start.elapsed();

    let mut starts: Vec<_> = (0..sequences).map(|_| engine.sequence()).collect();
    let random = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut bench = Bench { model: &model, engine, random };
    // A first pass touches every buffer.
    let first_step = bench.engine.setup().step_rows().div_ceil(sequences);
    bench.measure(&starts, Shape::prefill(prompt.min(first_step)), 1)?;
    bench.measure(&starts, Shape::decode(generate.min(1)), 1)?;
    let repetitions = arguments.repetitions.get();
    bench.fill(&mut starts, depth)?;
    let prefill = bench.measure(&starts, Shape::prefill(prompt), repetitions)?;
    bench.fill(&mut starts, if generate > 0 { lead } else { 0 })?;
    let decode = bench.measure(&starts, Shape::decode(generate), repetitions)?;
    Ok(report::print(arguments, bench.engine.setup(), load, [prefill, decode])?)
}

/// What each sequence does in a timed part: it reads `at_once` tokens and samples, so many times.
#[derive(Clone, Copy)]
struct Shape {
    at_once: usize,
    samples: usize,
}

impl Shape {
    fn prefill(tokens: usize) -> Self {
        Self { at_once: tokens, samples: 1 }
    }

    fn decode(tokens: usize) -> Self {
        Self { at_once: 1, samples: tokens }
    }
}

struct Bench<'a> {
    model: &'a Model,
    engine: Engine,
    random: Xoshiro256PlusPlus,
}

impl Bench<'_> {
    fn draw(&mut self, tokens: usize) -> Vec<u32> {
        let vocabulary = self.model.plan().vocabulary() as u32;
        (0..tokens).map(|_| self.random.random_range(0..vocabulary)).collect()
    }

    fn fill(&mut self, starts: &mut [Sequence], tokens: usize) -> Result<()> {
        for start in starts.iter_mut().filter(|_| tokens > 0) {
            let tokens = self.draw(tokens);
            self.engine.read(start, &tokens, 0)?;
        }
        Ok(())
    }

    /// Times each repetition from its own copies of `starts`.
    fn measure(
        &mut self,
        starts: &[Sequence],
        shape: Shape,
        repetitions: usize,
    ) -> Result<Option<Part>> {
        let tokens = starts.len() * shape.at_once * shape.samples;
        if tokens == 0 {
            return Ok(None);
        }
        self.engine.take_times();
        let times = (0..repetitions).map(|_| self.time(starts, shape)).collect::<Result<_>>()?;
        let work = |stage| self.work(stage, starts.len(), shape.at_once) * shape.samples;
        let (work, depth) = (Stage::ALL.map(work), starts[0].tokens().len());
        Ok(Some(Part { tokens, depth, times, stages: self.engine.take_times(), work }))
    }

    /// Random tokens take the place of those sampled, since a model that repeats itself would keep
    /// meeting the same experts.
    fn time(&mut self, starts: &[Sequence], Shape { at_once, samples }: Shape) -> Result<Duration> {
        for start in starts {
            let request = Request::new([start.tokens(), &self.draw(at_once)].concat());
            let request =
                Request { max_tokens: Some(samples), forced: self.draw(samples), ..request };
            self.engine.submit_from(start, request)?;
        }
        let (start, mut failure) = (Instant::now(), None);
        while self.engine.step(|_, event| {
            if let Event::Failed(error) = event {
                failure = Some(error);
            }
        }) {}
        failure.map_or(Ok(start.elapsed()), |error| Err(error.into()))
    }

    /// The work of reading `tokens` tokens of each sequence, and sampling once for each.
    fn work(&self, stage: Stage, sequences: usize, tokens: usize) -> Work {
        let (rows, tokens) = (self.engine.setup().step_rows(), sequences * tokens);
        let earlier_steps = (tokens - 1) / rows;
        self.model.work(stage, rows, 0) * earlier_steps
            + self.model.work(stage, tokens - earlier_steps * rows, sequences)
    }
}
