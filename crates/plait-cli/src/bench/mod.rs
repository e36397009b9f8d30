//! `plait bench`, which measures as `llama-bench` and `llama-batched-bench` do.

mod case;
mod fit;
mod report;

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use plait_engine::{
    Engine, Event, Model, Recipe, Request, Sequence, Speculation, Stage, StageTimes, Work,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use self::{case::Case, fit::Layers};
use crate::load::{self, ModelArguments};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    only: Case,
    /// Time this, such as generate=64,depth=8192; sizes not named are 0. Repeat it for more cases
    #[arg(long = "case", value_name = "SIZES")]
    #[arg(conflicts_with_all = ["prompt", "generate", "depth", "sequences"])]
    cases: Vec<Case>,
    /// How many times to run each part
    #[arg(long, value_name = "N", default_value = "3")]
    repetitions: NonZeroUsize,
    /// Use random weights in this format, such as q4_k_m; MODEL may then be a bare config.json
    #[arg(long, value_name = "FORMAT")]
    random: Option<Recipe>,
    /// With --random, run only the first N layers, or as many as fit on the device
    #[arg(long, value_name = "N|fit", requires = "random")]
    layers: Option<Layers>,
    /// Print one JSON object, or with --case a list of them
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

/// A case, and the timings of its prefill and its decode.
type Timed = (Case, [Option<Part>; 2]);

pub fn main(arguments: &Arguments) -> Result<()> {
    let cases = if arguments.cases.is_empty() { &[arguments.only][..] } else { &arguments.cases };
    let has_work = |case: &Case| case.prompt > 0 || case.generate > 0;
    ensure!(cases.iter().all(has_work), "--prompt and --generate are both 0");
    let path = load::fetch(&arguments.model.model)?;
    let start = Instant::now();
    let (model, setup) = fit::model(arguments, &path, cases)?;
    let (sequences, most) =
        (cases.iter().map(Case::width).max().unwrap_or(1), setup.most_running());
    ensure!(sequences <= most, "--sequences is {sequences}, but at most {most} run at once");
    let mut engine = Engine::new(setup)?;
    engine.speculate(Speculation::Off, None)?;
    let load = start.elapsed();

    let (random, repetitions) = (Xoshiro256PlusPlus::seed_from_u64(0), arguments.repetitions.get());
    let mut bench = Bench { model: &model, engine, random, repetitions };
    let timed = cases.iter().map(|&case| bench.run(case)).collect::<Result<Vec<_>>>()?;
    Ok(report::print(arguments, &model, bench.engine.setup(), load, &timed)?)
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
    repetitions: usize,
}

impl Bench<'_> {
    fn run(&mut self, case: Case) -> Result<Timed> {
        let mut starts: Vec<_> = (0..case.width()).map(|_| self.engine.sequence()).collect();
        self.fill(&mut starts, case.depth)?;
        let prefill = self.measure(&starts, Shape::prefill(case.prompt))?;
        self.fill(&mut starts, if case.generate > 0 { case.lead() } else { 0 })?;
        Ok((case, [prefill, self.measure(&starts, Shape::decode(case.generate))?]))
    }

    /// On the CPU, one step touches every buffer. A GPU compiles each kind of step as it comes.
    fn warm_up(&mut self, starts: &[Sequence], shape: Shape) -> Result<()> {
        let setup = self.engine.setup();
        let one_step = Shape::prefill(shape.at_once.min(setup.step_rows().div_ceil(starts.len())));
        self.time(starts, if setup.gpu().is_some() { shape } else { one_step }).map(drop)
    }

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
    fn measure(&mut self, starts: &[Sequence], shape: Shape) -> Result<Option<Part>> {
        let tokens = starts.len() * shape.at_once * shape.samples;
        if tokens == 0 {
            return Ok(None);
        }
        self.warm_up(starts, shape)?;
        self.engine.take_times();
        let times =
            (0..self.repetitions).map(|_| self.time(starts, shape)).collect::<Result<_>>()?;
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
