//! The model of a benchmark, and room for its cases.

use std::{num::NonZeroUsize, path::Path, str::FromStr};

use anyhow::{Result, ensure};
use plait_engine::{Model, Options, Setup};

use super::{Arguments, case::Case};
use crate::load;

/// The engine runs a request only if it has room for somewhat more tokens than it holds.
const ROOM_TO_RUN: usize = 128;

/// How many of a random model's layers run.
#[derive(Clone, Copy)]
pub enum Layers {
    First(NonZeroUsize),
    /// As many as the device holds by itself.
    Fit,
}

impl FromStr for Layers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count =
            || text.parse().map(Self::First).map_err(|_| "expected `fit` or a number from 1");
        if text == "fit" { Ok(Self::Fit) } else { count() }
    }
}

pub fn model(arguments: &Arguments, path: &Path, cases: &[Case]) -> Result<(Model, Setup)> {
    let open = |layers: NonZeroUsize| {
        arguments.model.quantized(match arguments.random {
            Some(recipe) => Model::random(path, recipe.with_layers(layers))?,
            None => Model::open(path)?,
        })
    };
    let layers = match arguments.layers {
        None => NonZeroUsize::MAX,
        Some(Layers::First(layers)) => layers,
        Some(Layers::Fit) => {
            let fits = |layers| -> Result<bool> {
                let model = open(layers)?;
                let setup = Setup::closest(&model, &options(arguments, &model, cases)?)?;
                let is_whole = setup.hosted().is_none() && !setup.streams_experts();
                Ok(is_whole && setup.notes().is_empty() && setup.check_memory().is_ok())
            };
            let all = open(NonZeroUsize::MAX)?.layers().len();
            let counts: Vec<_> = (1..=all).filter_map(NonZeroUsize::new).collect();
            // An error comes again below.
            let fitting = counts.partition_point(|&layers| fits(layers).unwrap_or(false));
            counts[fitting.saturating_sub(1)]
        }
    };
    let model = open(layers)?;
    let setup = load::fit(&model, &options(arguments, &model, cases)?)?;
    Ok((model, setup))
}

fn options(arguments: &Arguments, model: &Model, cases: &[Case]) -> Result<Options> {
    let options = arguments.model.engine.options()?;
    let needed = cases.iter().map(Case::length).max().unwrap_or(0);
    let context = options.context.unwrap_or(needed);
    ensure!(needed <= context, "the run needs {needed} tokens, more than the context of {context}");
    // The last token that is sampled takes a place too.
    let context = context.max(needed.saturating_add(1));
    let options = Options { context: Some(context), ..options };
    let sequences = if let [only] = cases {
        only.states()
    } else {
        // Many short sequences need the room of a few long ones.
        let sizes = Setup::closest(model, &options)?;
        let full_ones = |case: &Case| {
            let tokens = context.min(case.length() + ROOM_TO_RUN);
            let bytes = case.states().saturating_mul(sizes.state_bytes(tokens));
            bytes.div_ceil(sizes.state_bytes(context).max(1))
        };
        cases.iter().map(full_ones).max().unwrap_or(1)
    };
    Ok(Options { sequences: Some(sequences), ..options })
}
