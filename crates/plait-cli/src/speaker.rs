//! Prints replies and their statistics.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use plait_engine::{Engine, Finish, Miss, Prompt, Request, Usage};

use crate::terminal::{self, note};

pub struct Speaker {
    pub engine: Engine,
    /// The settings of every reply.
    pub request: Request,
    /// Whether the output has been closed.
    pub is_unheard: bool,
}

impl Speaker {
    /// Streams the reply to `prompt` until it ends or is interrupted, and returns its text.
    pub fn answer(&mut self, prompt: Prompt) -> Result<String> {
        let context = self.engine.setup().context();
        let mut reply = self.engine.reply(Request { prompt, ..self.request.clone() })?;
        let (mut out, mut whole) = (io::stdout().lock(), String::new());
        while !terminal::take_interrupt()
            && let Some(text) = reply.next_text()?
        {
            whole.push_str(text);
            if !print(&mut out, text)? {
                break;
            }
        }
        // What was said so far still belongs in the session.
        self.is_unheard = !print(&mut out, "\n")?;
        if self.is_unheard {
            return Ok(whole);
        }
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

    /// Finishes writing to the disk cache, and passes on what it has to report.
    pub fn flush(&mut self) {
        self.engine.flush();
        self.engine.take_notices().iter().for_each(|notice| note(format_args!("note: {notice}")));
    }
}

/// Returns whether anyone is still reading.
fn print(out: &mut impl Write, text: &str) -> io::Result<bool> {
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

fn statistics(usage: Usage) -> String {
    let Usage { cached, read, generated, drafted, accepted, .. } = usage;
    let speed = |tokens: usize, time: Duration| match tokens {
        0 => String::new(),
        _ => format!(" at {:.1}/s", tokens as f64 / time.as_secs_f64()),
    };
    // The first token comes with the prompt.
    let reading = speed(read, usage.prefill);
    let writing = speed(generated.saturating_sub(1), usage.decode);
    let mut line =
        format!("tokens: {cached} cached, {read} read{reading}, {generated} generated{writing}");
    if drafted > 0 {
        line += &format!(", {drafted} drafted, {accepted} accepted");
    }
    match usage.miss {
        None | Some(Miss::Off | Miss::Unseen) => line,
        Some(miss) => format!("{line} ({miss})"),
    }
}
