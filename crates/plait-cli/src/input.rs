//! Reading the user's text.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use plait_engine::Tokenizer;

/// UTF-8 as text, the same whether or not it has a byte order mark or Windows line ends.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).context("it is not UTF-8 text")?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n"))
}

pub fn read_file(path: &Path) -> Result<String> {
    let read = || decode(&fs::read(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A document's tokens, after the start token if the model wants one.
pub fn encode_document(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.start_token().into_iter().chain(tokenizer.encode_text(text)?).collect())
}
