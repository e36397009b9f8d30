//! `plait capture`

use std::{
    io::Write,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use plait_engine::{Checkpoint, Engine, Options};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use tempfile::NamedTempFile;

use crate::{
    input,
    load::{self, ModelArguments},
    terminal,
};

#[derive(Args)]
#[command(group(ArgGroup::new("input").required(true)))]
pub struct Arguments {
    /// A safetensors file with an int32 tensor named `tokens`
    #[arg(long, value_name = "FILE", group = "input")]
    tokens: Option<PathBuf>,
    /// A text file to tokenize
    #[arg(long, value_name = "FILE", group = "input")]
    text: Option<PathBuf>,
    /// Capture the logits
    #[arg(long, required = true)]
    logits: bool,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Read this many tokens at a time; on the CPU, the logits do not depend on it
    #[arg(long, value_name = "N")]
    chunk: Option<NonZeroUsize>,
    #[command(flatten)]
    model: ModelArguments,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let model = arguments.model.open()?;
    if let Ok(out) = arguments.out.canonicalize() {
        let given = arguments.tokens.iter().chain(&arguments.text).map(PathBuf::as_path);
        let mut inputs = given.chain(model.checkpoint().files().iter().map(|file| file.path()));
        ensure!(
            !inputs.any(|input| input.canonicalize().is_ok_and(|input| input == out)),
            "--out would overwrite {}, which is being read",
            arguments.out.display()
        );
    }
    let tokens = match (&arguments.tokens, &arguments.text) {
        (Some(path), _) => read_tokens(path, model.vocabulary())?,
        (_, Some(path)) => input::encode_document(&model.tokenizer()?, &input::read_file(path)?)?,
        _ => unreachable!("the arguments' group requires one of them"),
    };
    let step_rows = arguments.chunk.map(|chunk| chunk.get().min(tokens.len().max(1)));
    let setup = load::fit(&model, &Options { step_rows, ..arguments.model.engine.options()? })?;
    setup.check_prompt(tokens.len())?;
    let rows = setup.step_rows().min(tokens.len());
    let (logit_bytes, left) = (rows * model.vocabulary() * size_of::<f32>(), setup.spare_bytes());
    ensure!(
        logit_bytes <= left,
        "the logits of {rows} tokens take {}, and {} is left; use a smaller --chunk or --context",
        terminal::size(logit_bytes),
        terminal::size(left)
    );

    let cannot_write = || format!("cannot write {}", arguments.out.display());
    // Ctrl-C must get to remove the unfinished file.
    terminal::catch_interrupts()?;
    let mut file = create_beside(&arguments.out).with_context(cannot_write)?;
    file.write_all(&start_of_file(&tokens, model.vocabulary())?).with_context(cannot_write)?;
    let mut engine = Engine::new(setup)?;
    let (mut sequence, bar) = (engine.sequence(), terminal::progress("tokens", tokens.len()));
    for chunk in tokens.chunks(engine.setup().step_rows()) {
        ensure!(!terminal::take_interrupt(), "interrupted");
        let logits = engine.read(&mut sequence, chunk, chunk.len())?;
        file.write_all(bytemuck::cast_slice(logits)).with_context(cannot_write)?;
        bar.inc(chunk.len() as u64);
    }
    file.persist(&arguments.out).map_err(|failed| failed.error).with_context(cannot_write)?;
    Ok(())
}

fn read_tokens(path: &Path, vocabulary: usize) -> Result<Vec<u32>> {
    let (file, name) = (Checkpoint::open(path)?, path.display());
    let tensor = file.tensor("tokens").with_context(|| format!("{name} has no tensor `tokens`"))?;
    let shape = tensor.shape();
    ensure!(
        shape.iter().rev().skip(1).all(|&size| size == 1),
        "`tokens` in {name} has the shape {shape:?}, and must be one sequence"
    );
    let checked = tensor.to_integers()?.into_iter().map(|token| {
        let known = u32::try_from(token).ok().filter(|&token| (token as usize) < vocabulary);
        known.with_context(|| {
            format!("token {token} in {name} is outside the model's vocabulary of {vocabulary}")
        })
    });
    checked.collect()
}

/// A file that takes the place of `path` once it is whole.
fn create_beside(path: &Path) -> Result<NamedTempFile> {
    ensure!(!path.exists() || path.is_file(), "it is not a regular file");
    let mut builder = tempfile::Builder::new();
    // As for any new file, the umask decides.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    Ok(builder.prefix(".plait-").tempfile_in(path.parent().context("it names no file")?)?)
}

/// All of the file that comes before the logits, which can then be written as they are computed.
fn start_of_file(tokens: &[u32], vocabulary: usize) -> Result<Vec<u8>> {
    let (rows, ids) = (tokens.len(), size_of_val(tokens));
    let tensors = [
        ("tokens", Dtype::I32, vec![rows], (0, ids)),
        ("logits", Dtype::F32, vec![rows, vocabulary], (ids, ids + ids * vocabulary)),
    ];
    let tensors = tensors.map(|(name, dtype, shape, data_offsets)| {
        (name.to_owned(), TensorInfo { dtype, shape, data_offsets })
    });
    let mut header = serde_json::to_vec(&Metadata::new(None, tensors.into())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok([&(header.len() as u64).to_le_bytes(), &header[..], bytemuck::cast_slice(tokens)].concat())
}
