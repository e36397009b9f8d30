//! `plait run`

use std::{
    io::{self, IsTerminal, Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use plait_engine::{
    ChatOptions, Engine, Error, Finish, Message, Model, Request, Sampling, Sequence, Setup,
    Tokenizer, Usage,
};

use crate::{
    chat, input,
    load::{self, ModelArguments},
    terminal::{self, note},
};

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
    #[command(flatten)]
    sampling: SamplingArguments,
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
    let model = arguments.model.open()?;
    let sampling = arguments.sampling.resolve(&model)?;
    let setup = load::fit(&model, &arguments.model.engine.options()?)?;
    let mut messages: Vec<Message> = arguments.system.iter().map(Message::system).collect();

    let (engine, (tokenizer, template, prompt)) = load::pack_while(setup, |setup| {
        let tokenizer = model.tokenizer()?;
        let template = (!arguments.raw).then(|| model.chat_template(&tokenizer)).transpose()?;
        if interactive {
            return Ok((tokenizer, template, Vec::new()));
        }
        let text = prompt_text(arguments.prompt.as_deref(), &tokenizer, setup)?;
        let prompt = match &template {
            Some(template) => {
                messages.push(Message::user(text));
                template.encode(&tokenizer, &messages, &ChatOptions::default())?
            }
            None => encode_raw(&tokenizer, &text)?,
        };
        setup.check_prompt(prompt.len())?;
        Ok((tokenizer, template, prompt))
    })?;

    let stop = template.iter().flat_map(|template| template.stop_strings()).cloned().collect();
    let request = Request { sampling, max_tokens: arguments.max_tokens, stop };
    let mut speaker = Speaker { sequence: engine.sequence(), engine, tokenizer, request };
    match template {
        Some(template) if interactive => chat::main(speaker, &template, messages),
        _ => speaker.answer(&prompt).map(drop),
    }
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

/// Prints replies, and keeps what the model has read from one to the next.
pub struct Speaker {
    pub engine: Engine,
    pub tokenizer: Tokenizer,
    sequence: Sequence,
    request: Request,
}

impl Speaker {
    /// Streams the reply to `prompt` until it ends or is interrupted, and returns its text.
    pub fn answer(&mut self, prompt: &[u32]) -> Result<String> {
        let Self { engine, tokenizer, sequence, request } = self;
        let context = engine.setup().context();
        let mut reply = engine.reply(sequence, tokenizer, prompt, request)?;
        let (mut out, mut whole) = (io::stdout().lock(), String::new());
        while !terminal::take_interrupt()
            && let Some(text) = reply.next_text()?
        {
            out.write_all(text.as_bytes())?;
            out.flush()?;
            whole.push_str(text);
        }
        writeln!(out)?;
        match reply.finish() {
            Some(Finish::Stop) => {}
            Some(Finish::MaxTokens) => note("stopped: the reply reached --max-tokens"),
            Some(Finish::ContextFull) => {
                note(format_args!("stopped: the context of {context} tokens is full"));
            }
            None => note("stopped: interrupted"),
        }
        note(statistics(reply.usage()));
        Ok(whole)
    }
}

fn statistics(Usage { reused, read, generated, prefill, decode }: Usage) -> String {
    let speed = |tokens: usize, time: Duration| match tokens {
        0 => String::new(),
        _ => format!(" at {:.1}/s", tokens as f64 / time.as_secs_f64()),
    };
    // The first token comes with the prompt.
    let (reading, writing) = (speed(read, prefill), speed(generated.saturating_sub(1), decode));
    format!("tokens: {reused} reused, {read} read{reading}, {generated} generated{writing}")
}
