//! The interactive chat of `plait run`.

use anyhow::Result;
use plait_engine::{ChatOptions, ChatTemplate, Message};
use rustyline::{Config, DefaultEditor, config::Behavior, error::ReadlineError};

use crate::{
    run::Speaker,
    terminal::{self, note},
};

/// Chats until the input ends. `messages` open every conversation.
pub fn main(
    mut speaker: Speaker,
    template: &ChatTemplate,
    mut messages: Vec<Message>,
) -> Result<()> {
    terminal::catch_interrupts()?;
    // Editing happens on the terminal even when replies are redirected.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config)?;
    let opening = messages.len();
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
            "/clear" => messages.truncate(opening),
            _ => take_turn(&mut speaker, template, &mut messages, line)?,
        }
    }
}

/// Adds `line` and its reply to the conversation. A message that gets no reply is left out.
fn take_turn(
    speaker: &mut Speaker,
    template: &ChatTemplate,
    messages: &mut Vec<Message>,
    line: String,
) -> Result<()> {
    // One that came as the last reply ended is not meant for this one.
    terminal::take_interrupt();
    messages.push(Message::user(line));
    let prompt = template.encode(&speaker.tokenizer, messages, &ChatOptions::default())?;
    let reply = match speaker.engine.setup().check_prompt(prompt.len()) {
        Ok(()) => speaker.answer(&prompt)?,
        Err(error) => {
            note(format_args!("error: {error}; /clear starts over"));
            String::new()
        }
    };
    if reply.is_empty() {
        messages.pop();
    } else {
        messages.push(Message::assistant(reply));
    }
    Ok(())
}
