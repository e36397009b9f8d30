//! What is timed.

use std::{num::NonZeroUsize, str::FromStr};

use anyhow::{Context, Error, Result, bail};
use clap::Args;

#[derive(Args, Clone, Copy, Default)]
pub struct Case {
    /// Tokens to prefill; 0 skips that part
    #[arg(long, value_name = "N", default_value_t = 512)]
    pub prompt: usize,
    /// Tokens to decode; 0 skips that part
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub generate: usize,
    /// Tokens already in the context when each part starts
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub depth: usize,
    /// Run N sequences at once, each decoding after its own prompt; speeds are their total
    #[arg(long, value_name = "N")]
    pub sequences: Option<NonZeroUsize>,
}

impl Case {
    pub fn width(&self) -> usize {
        self.sequences.map_or(1, NonZeroUsize::get)
    }

    /// The tokens between the depth and the first that is decoded.
    pub fn lead(&self) -> usize {
        if self.sequences.is_some() { self.prompt } else { 0 }
    }

    /// The most tokens that a sequence reads.
    pub fn length(&self) -> usize {
        self.depth.saturating_add(self.prompt.max(self.lead().saturating_add(self.generate)))
    }

    /// The most states at once, since a repetition runs on copies.
    pub fn states(&self) -> usize {
        self.width().saturating_mul(if self.depth > 0 || self.lead() > 0 { 2 } else { 1 })
    }
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut case = Self::default();
        for setting in text.split(',') {
            let parsed = setting.split_once('=').and_then(|(key, n)| Some((key, n.parse().ok()?)));
            match parsed.with_context(|| format!("expected NAME=NUMBER, not `{setting}`"))? {
                ("prompt", tokens) => case.prompt = tokens,
                ("generate", tokens) => case.generate = tokens,
                ("depth", tokens) => case.depth = tokens,
                ("sequences", count) => {
                    case.sequences = Some(NonZeroUsize::new(count).context("sequences is 0")?);
                }
                (key, _) => bail!("`{key}` is not prompt, generate, depth or sequences"),
            }
        }
        Ok(case)
    }
}
