//! `plait run`

use std::{
    io::{self, IsTerminal, Read},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use plait_engine::{Error, Message, Prompt, Request, Sampling, Setup, Tokenizer};

use crate::{
    cache::DiskFlags,
    chat::{self, Conversation},
    generation::{Fitted, GenerationArguments},
    input,
    load::{self, ModelArguments},
    speaker::Speaker,
    terminal::note,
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
    /// Resume the chat in this file, if there is one, and save it there
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    session: Option<PathBuf>,
    #[command(flatten)]
    generation: GenerationArguments,
    /// The same seed gives the same reply
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    disk: DiskFlags,
    #[command(flatten)]
    model: ModelArguments,
    /// What to answer; piped input is added to it. With neither, starts a chat
    #[arg(help_heading = None)]
    prompt: Option<String>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let interactive = arguments.prompt.is_none() && io::stdin().is_terminal();
    ensure!(!(interactive && arguments.raw), "--raw needs a prompt or piped input");
    let mut conversation =
        Conversation::open(arguments.session.as_deref(), arguments.system.as_deref())?;
    let Fitted { model, setup, draft, sampling } =
        arguments.generation.fit(&arguments.model, interactive)?;

    let (mut engine, (tokenizer, template, prompt)) = load::pack_while(setup, |setup| {
        let tokenizer = model.tokenizer()?;
        let template = (!arguments.raw).then(|| model.chat_template(&tokenizer)).transpose()?;
        if interactive {
            return Ok((tokenizer, template, Prompt::default()));
        }
        let text = prompt_text(arguments.prompt.as_deref(), &tokenizer, setup)?;
        let prompt = match &template {
            Some(template) => conversation.ask(Message::user(text), template, &tokenizer)?,
            None => tokenizer.encode_document(&text)?.into(),
        };
        setup.check_prompt(prompt.tokens.len())?;
        Ok((tokenizer, template, prompt))
    })?;
    engine.speculate(arguments.generation.speculate, draft)?;
    let uses_disk = arguments.session.is_some() || arguments.disk.names_folder();
    if let Some(options) = arguments.disk.options().filter(|_| uses_disk) {
        engine.use_disk(&options, &model)?;
        arguments.disk.start_up_line().into_iter().for_each(note);
    }

    let tokenizer = Arc::new(tokenizer);
    let request = Request {
        sampling: Sampling { seed: arguments.seed, ..sampling },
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
