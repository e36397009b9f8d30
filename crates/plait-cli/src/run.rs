//! `plait run`

use std::{
    io::{self, IsTerminal, Read},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use plait_engine::{
    Error, Message, Model, Options, Prompt, Request, Sampling, Setup, Speculation, Tokenizer,
};

use crate::{
    cache::{self, DiskFlags},
    chat::{self, Conversation},
    input,
    load::{self, ModelArguments},
    speaker::Speaker,
    terminal::note,
};

/// Unless `--context` says otherwise, a draft model guesses only this far into a text.
const DRAFT_CONTEXT: usize = 32 << 10;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in a reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Resume the chat in this file, if there is one, and save it there
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    session: Option<PathBuf>,
    /// Whether to guess tokens ahead, which never changes the reply: auto or off
    #[arg(long, value_name = "MODE", default_value = "auto")]
    speculate: Speculation,
    /// What to guess with: a smaller model with the same vocabulary, or this one's separate head
    #[arg(long, value_name = "MODEL")]
    draft: Option<String>,
    /// The most memory for a chat's checkpoints, such as 2GB [default: half of what the weights
    /// leave]
    #[arg(long, value_name = "SIZE", value_parser = cache::size)]
    cache_memory: Option<ByteSize>,
    #[command(flatten)]
    sampling: SamplingArguments,
    #[command(flatten)]
    disk: DiskFlags,
    #[command(flatten)]
    model: ModelArguments,
    /// What to answer; piped input is added to it. With neither, starts a chat
    #[arg(help_heading = None)]
    prompt: Option<String>,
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
    /// The same seed gives the same reply
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl SamplingArguments {
    fn resolve(&self, model: &Model) -> Result<Sampling> {
        let recommended = Sampling::recommended(model)?;
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(recommended.temperature),
            top_k: self.top_k.unwrap_or(recommended.top_k),
            top_p: self.top_p.unwrap_or(recommended.top_p),
            min_p: self.min_p.unwrap_or(recommended.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(recommended.repetition_penalty),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        };
        sampling.check()?;
        Ok(sampling)
    }
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let interactive = arguments.prompt.is_none() && io::stdin().is_terminal();
    ensure!(!(interactive && arguments.raw), "--raw needs a prompt or piped input");
    let speculates = arguments.speculate == Speculation::Auto;
    ensure!(speculates || arguments.draft.is_none(), "--draft has no use with --speculate off");
    let mut conversation =
        Conversation::open(arguments.session.as_deref(), arguments.system.as_deref())?;
    let model = arguments.model.open()?;
    let (model, draft) = match arguments.draft.as_deref().map(load::fetch).transpose()? {
        Some(path) if Model::is_head(&path)? => (model.with_head_from(path)?, None),
        Some(path) => (model, Some(Model::open(path)?)),
        None if speculates => (model.with_head()?, None),
        None => (model, None),
    };
    let sampling = arguments.sampling.resolve(&model)?;
    let (setup, draft) = fit(arguments, &model, draft, interactive)?;

    let (mut engine, (tokenizer, template, prompt)) = load::pack_while(setup, |setup| {
        let tokenizer = model.tokenizer()?;
        let template = (!arguments.raw).then(|| model.chat_template(&tokenizer)).transpose()?;
        if interactive {
            return Ok((tokenizer, template, Prompt::default()));
        }
        let text = prompt_text(arguments.prompt.as_deref(), &tokenizer, setup)?;
        let prompt = match &template {
            Some(template) => conversation.ask(Message::user(text), template, &tokenizer)?,
            None => encode_raw(&tokenizer, &text)?.into(),
        };
        setup.check_prompt(prompt.tokens.len())?;
        Ok((tokenizer, template, prompt))
    })?;
    engine.speculate(arguments.speculate, draft)?;
    let uses_disk = arguments.session.is_some() || arguments.disk.names_folder();
    if let Some(options) = arguments.disk.options().filter(|_| uses_disk) {
        engine.use_disk(&options, &model)?;
        arguments.disk.start_up_line().into_iter().for_each(note);
    }

    let tokenizer = Arc::new(tokenizer);
    let request = Request {
        sampling,
        max_tokens: arguments.max_tokens,
        tokenizer: Some(Arc::clone(&tokenizer)),
        stop: template.iter().flat_map(|template| template.stop_strings()).cloned().collect(),
        ..Request::new(Prompt::default())
    };
    let mut speaker = Speaker { engine, request, is_unheard: false };
    match template {
        Some(template) if interactive => chat::main(speaker, &template, &tokenizer, conversation),
        _ => {
            if arguments.session.is_some() {
                crate::terminal::catch_interrupts()?;
            }
            conversation.hear(speaker.answer(prompt)?)?;
            speaker.flush();
            Ok(())
        }
    }
}

/// Fits the model into the memory that the draft model, if any, leaves.
fn fit(
    arguments: &Arguments,
    model: &Model,
    draft: Option<Model>,
    interactive: bool,
) -> Result<(Setup, Option<Setup>)> {
    let mut options = arguments.model.engine.options()?;
    let draft = draft.map(|draft| {
        let context = options.context.or(Some(draft.context().min(DRAFT_CONTEXT)));
        Setup::new(&draft, &Options { context, ..options.clone() })
    });
    let draft = draft.transpose()?;
    options.memory = draft.as_ref().map(Setup::spare_bytes);
    if interactive {
        options.checkpoint_bytes = arguments.cache_memory.map(|size| size.0 as usize);
    }
    Ok((load::fit(model, &options)?, draft))
}

/// The prompt argument and the piped input, with a blank line between them.
fn prompt_text(argument: Option<&str>, tokenizer: &Tokenizer, setup: &Setup) -> Result<String> {
    let mut piped = Vec::new();
    if !io::stdin().is_terminal() {
        // Input may be endless, so stop reading where no tokens could cover it.
        let tokens = 0..tokenizer.vocabulary_size() as u32;
        let longest = tokens.map(|token| tokenizer.token_bytes(token).len()).max().unwrap_or(1);
        let (context, most) = (setup.context(), setup.context().saturating_mul(longest));
        io::stdin().take(most as u64 + 1).read_to_end(&mut piped).context(CANNOT_READ)?;
        ensure!(
            piped.len() <= most,
            "the piped input is over {most} bytes, too long for the context of {context} tokens"
        );
    }
    let piped = input::decode(&piped).context(CANNOT_READ)?;
    // The last line end belongs to the pipe, not to the text.
    let parts = [argument.unwrap_or(""), piped.strip_suffix('\n').unwrap_or(&piped)];
    let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
    ensure!(!text.is_empty(), Error::EmptyPrompt);
    Ok(text)
}

const CANNOT_READ: &str = "cannot read the piped input";

fn encode_raw(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let tokens = tokenizer.encode_raw(text)?;
    let start = tokenizer.start_token().filter(|start| tokens.first() != Some(start));
    Ok(start.into_iter().chain(tokens).collect())
}
