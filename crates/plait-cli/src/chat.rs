//! The conversation of `plait run`, and its interactive chat.

use std::path::Path;

use anyhow::{Result, ensure};
use plait_engine::{ChatOptions, ChatTemplate, Message, Prompt, Tokenizer};
use rustyline::{Config, DefaultEditor, config::Behavior, error::ReadlineError};

use crate::{
    session::Session,
    speaker::Speaker,
    terminal::{self, note},
};

/// The messages so far, and the file that keeps them.
pub struct Conversation {
    messages: Vec<Message>,
    session: Option<Session>,
}

impl Conversation {
    pub fn open(path: Option<&Path>, system: Option<&str>) -> Result<Self> {
        let session = path.map(Session::open).transpose()?;
        let mut messages = session.as_ref().map_or(&[][..], Session::messages).to_vec();
        match (system.map(Message::system), messages.first()) {
            (Some(system), Some(first)) => ensure!(
                *first == system,
                "the session did not begin with this --system; leave the flag out, or edit the file"
            ),
            (system, _) => messages.extend(system),
        }
        Ok(Self { messages, session })
    }

    /// Adds a message, and gives the prompt for its reply.
    pub fn ask(
        &mut self,
        message: Message,
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt> {
        self.messages.push(message);
        Ok(template.prompt(tokenizer, &self.messages, &ChatOptions::default())?)
    }

    /// Adds the reply to the last message. A message that gets no reply is left out.
    pub fn hear(&mut self, reply: String) -> Result<()> {
        if reply.is_empty() {
            self.messages.pop();
            return Ok(());
        }
        self.messages.push(Message::assistant(reply));
        self.session.as_mut().map_or(Ok(()), |session| session.save(&self.messages))
    }
}

/// Chats until the input ends.
pub fn main(
    mut speaker: Speaker,
    template: &ChatTemplate,
    tokenizer: &Tokenizer,
    mut conversation: Conversation,
) -> Result<()> {
    terminal::catch_interrupts()?;
    // Editing happens on the terminal even when replies are redirected.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config)?;
    let opening = conversation.messages.len();
    if conversation.session.as_ref().is_some_and(|session| !session.messages().is_empty()) {
        note(format_args!("resuming a chat of {opening} messages"));
    }
    note("Ctrl-C stops a reply, /clear starts over, and Ctrl-D leaves.");
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match line.trim() {
            "" => {}
            "/clear" if conversation.session.is_some() => {
                note("/clear would erase the session; to start over, use another --session file");
            }
            "/clear" => conversation.messages.truncate(opening),
            _ => {
                // One that came as the last reply ended is not meant for this one.
                terminal::take_interrupt();
                let prompt =
                    conversation.ask(Message::user(line), template, tokenizer).and_then(|prompt| {
                        speaker.engine.setup().check_prompt(prompt.tokens.len())?;
                        Ok(prompt)
                    });
                let reply = match prompt {
                    Ok(prompt) => speaker.answer(prompt)?,
                    Err(error) => {
                        note(format_args!("error: {error:#}; the message is left out"));
                        String::new()
                    }
                };
                conversation.hear(reply)?;
                speaker.flush();
                if speaker.is_unheard {
                    return Ok(());
                }
            }
        }
    }
}
