//! The flags of the commands that write replies.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use plait_engine::{Model, Options, Sampling, Setup, Speculation};

use crate::{
    cache,
    load::{self, ModelArguments},
};

/// Unless `--context` says otherwise, a draft model guesses only this far into a text.
const DRAFT_CONTEXT: usize = 32 << 10;

#[derive(Args)]
pub struct GenerationArguments {
    /// Whether to guess tokens ahead, which never changes the reply: auto or off
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub speculate: Speculation,
    /// What to guess with: a smaller model with the same vocabulary, or this one's separate head
    #[arg(long, value_name = "MODEL")]
    draft: Option<String>,
    /// The most memory for checkpoints, such as 2GB [default: half of what the weights leave]
    #[arg(long, value_name = "SIZE", value_parser = cache::size)]
    cache_memory: Option<ByteSize>,
    #[command(flatten)]
    sampling: SamplingArguments,
}

/// A model that is ready to be packed.
pub struct Fitted {
    pub model: Model,
    pub setup: Setup,
    pub draft: Option<Setup>,
    pub sampling: Sampling,
}

impl GenerationArguments {
    /// Opens the model, and fits it into the memory that the draft model, if any, leaves.
    pub fn fit(&self, arguments: &ModelArguments, keeps_checkpoints: bool) -> Result<Fitted> {
        let speculates = self.speculate == Speculation::Auto;
        ensure!(speculates || self.draft.is_none(), "--draft has no use with --speculate off");
        let model = arguments.open()?;
        let (model, draft) = match self.draft.as_deref().map(load::fetch).transpose()? {
            Some(path) if Model::is_head(&path)? => (model.with_head_from(path)?, None),
            Some(path) => (model, Some(Model::open(path)?)),
            None if speculates => (model.with_head()?, None),
            None => (model, None),
        };
        let sampling = self.sampling.resolve(&model)?;
        let mut options = arguments.engine.options()?;
        let draft = draft.map(|draft| {
            let context = options.context.or(Some(draft.context().min(DRAFT_CONTEXT)));
            Setup::new(&draft, &Options { context, ..options.clone() })
        });
        let draft = draft.transpose()?;
        options = draft.iter().fold(options, Options::beside);
        if keeps_checkpoints {
            options.checkpoint_bytes = self.cache_memory.map(|size| size.0 as usize);
        }
        Ok(Fitted { setup: load::fit(&model, &options)?, model, draft, sampling })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (by default, as the model recommends)")]
struct SamplingArguments {
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "X")]
    temperature: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Keep the tokens at least X times as likely as the likeliest
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Above 1, discourages tokens of the prompt and the reply
    #[arg(long, value_name = "X", alias = "repeat-penalty")]
    repetition_penalty: Option<f32>,
    /// Subtracted from the logit of each token in the reply
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    presence_penalty: f32,
    /// Subtracted from a token's logit for each time it is in the reply
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    frequency_penalty: f32,
}

impl SamplingArguments {
    fn resolve(&self, model: &Model) -> Result<Sampling> {
        let &Self { temperature, top_k, top_p, min_p, repetition_penalty, .. } = self;
        let chosen =
            plait_engine::SamplingDefaults { temperature, top_k, top_p, min_p, repetition_penalty };
        let sampling = Sampling {
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: 0,
            ..Sampling::recommended_except(model, chosen)?
        };
        sampling.check()?;
        Ok(sampling)
    }
}
