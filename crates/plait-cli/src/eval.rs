//! `plait eval`

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use plait_engine::{Engine, Error, Model, Options, Quality};
use serde_json::json;

use crate::{
    input,
    load::{self, ModelArguments},
    terminal::{self, note, row},
};

const WINDOW: usize = 512;
/// The second half of a smaller window predicts nothing.
const LEAST_WINDOW: usize = 3;

#[derive(Args)]
pub struct Arguments {
    /// The text to predict
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// A model to compare with, which runs exact
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    /// The most windows to score. A window has 512 tokens, or the context if that is less
    #[arg(long, value_name = "N", default_value = "16")]
    chunks: NonZeroUsize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let text = input::read_file(&arguments.text)?;
    let model = arguments.model.open()?;
    let reference = arguments.against.as_deref().map(load::fetch).transpose()?;
    let reference = reference.map(Model::open).transpose()?;

    let mut options = arguments.model.engine.options()?;
    let window = options.context.unwrap_or(model.context()).min(WINDOW);
    ensure!(window >= LEAST_WINDOW, "scoring needs a context of at least {LEAST_WINDOW} tokens");
    options.context = Some(window);
    let setup = load::fit(&model, &options)?;
    let reference_setup = reference.as_ref().map(|reference| {
        let sizes = (model.vocabulary(), reference.vocabulary());
        ensure!(sizes.0 == sizes.1, Error::DifferentVocabularies(sizes.0, sizes.1));
        load::fit(reference, &Options { exact: true, cache: None, ..options.beside(&setup) })
    });
    let reference_setup = reference_setup.transpose()?;

    let (mut engine, windows) =
        load::pack_while(setup, |_| cut(arguments, &text, window, &model, reference.as_ref()))?;
    let mut reference = reference_setup.map(Engine::new).transpose()?;
    let mut quality = Quality::default();
    for window in terminal::progress("windows", windows.len()).wrap_iter(windows.iter()) {
        quality.add_window(window, &mut engine, reference.as_mut())?;
    }
    print(&quality, windows.len(), window, arguments.json)
}

/// The text's first windows, as `llama-perplexity` cuts them.
fn cut(
    arguments: &Arguments,
    text: &str,
    window: usize,
    model: &Model,
    reference: Option<&Model>,
) -> Result<Vec<Vec<u32>>> {
    let (text, name) = (text.strip_suffix('\n').unwrap_or(text), arguments.text.display());
    let tokenizer = model.tokenizer()?;
    let tokens = input::encode_document(&tokenizer, text)?;
    ensure!(
        tokens.len() >= window,
        "{name} has {} tokens, too few for one window of {window}",
        tokens.len()
    );
    let chunks = tokens.chunks_exact(window).take(arguments.chunks.get());
    let mut windows: Vec<Vec<u32>> = chunks.map(Vec::from).collect();
    if windows.len() < arguments.chunks.get() {
        note(format_args!("note: {name} fills {} of {} windows", windows.len(), arguments.chunks));
    }
    if let Some(reference) = reference {
        let theirs = reference.tokenizer()?;
        let same = |&token: &u32| tokenizer.token_bytes(token) == theirs.token_bytes(token);
        if let Some(token) = tokens.iter().find(|token| !same(token)) {
            anyhow::bail!("the models have different vocabularies: they differ on token {token}");
        }
    }
    if let Some(start) = tokenizer.start_token() {
        windows.iter_mut().for_each(|window| window[0] = start);
    }
    Ok(windows)
}

fn print(quality: &Quality, chunks: usize, window: usize, json: bool) -> Result<()> {
    let (perplexity, scored) = (quality.perplexity(), quality.scored());
    let mut object =
        json!({ "perplexity": perplexity, "chunks": chunks, "window": window, "scored": scored });
    let mut rows = vec![
        row!["scored", format!("{scored} tokens in {chunks} windows of {window}")],
        row!["perplexity", format!("{perplexity:.4}")],
    ];
    if let Some((kl, top1)) = quality.kl().zip(quality.top1()) {
        (object["kl"], object["top1"]) = (kl.into(), top1.into());
        rows.push(row!["KL divergence", format!("{kl:.6} nats")]);
        rows.push(row!["same top token", format!("{:.2}%", 100.0 * top1)]);
    }
    Ok(if json { terminal::print_json(&object) } else { terminal::print_table(&rows) }?)
}
