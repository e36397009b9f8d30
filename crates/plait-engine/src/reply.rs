//! One request at a time, as a stream.

use crate::{Engine, Event, Finish, Request, RequestId, Result, Usage};

/// A reply in the making. Nothing is computed between calls, and dropping it cancels it.
pub struct Reply<'a> {
    engine: &'a mut Engine,
    id: RequestId,
    tokens: Vec<u32>,
    text: String,
    finish: Option<Finish>,
    usage: Usage,
}

impl Engine {
    /// Starts the reply to a request, on an engine that has no others. For several at once, use
    /// [`Self::submit`] and [`Self::step`], as this does.
    pub fn reply(&mut self, request: Request) -> Result<Reply<'_>> {
        self.check_idle()?;
        Ok(Reply {
            id: self.submit(request)?,
            tokens: Vec::with_capacity(self.setup.context()),
            text: String::with_capacity(16 << 10),
            engine: self,
            finish: None,
            usage: Usage::default(),
        })
    }
}

impl Reply<'_> {
    /// Computes one step and gives the text that it adds, or `None` once the reply is over. The
    /// text is empty while the prompt is being read, or when a token leaves a character unfinished.
    pub fn next_text(&mut self) -> Result<Option<&str>> {
        if self.engine.usage(self.id).is_none() {
            return Ok(None);
        }
        let mut result = Ok(());
        self.text.clear();
        self.engine.step(|_, event| match event {
            Event::Started(_) | Event::Reading(_) => {}
            Event::Token { id, .. } => self.tokens.push(id),
            Event::Text(text) => self.text.push_str(text),
            Event::Finished(finish, usage) => (self.finish, self.usage) = (Some(finish), usage),
            Event::Failed(error) => result = Err(error),
        });
        self.usage = self.engine.usage(self.id).unwrap_or(self.usage);
        result.map(|()| Some(self.text.as_str()))
    }

    /// Computes the rest of the reply, and gives its text.
    pub fn rest(&mut self) -> Result<String> {
        let mut rest = String::new();
        while let Some(text) = self.next_text()? {
            rest.push_str(text);
        }
        Ok(rest)
    }

    /// The tokens chosen so far, a stop token included.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Why it ended, if it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// Its counts and times.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.engine.cancel(self.id);
        }
    }
}
