//! Generating text.

use std::time::{Duration, Instant};

use plait_text::TextStream;

use crate::{Engine, Result, Sampler, Sampling, Sequence, Tokenizer};

/// What kind of reply is wanted.
#[derive(Clone, Debug)]
pub struct Request {
    /// How its tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens to generate.
    pub max_tokens: Option<usize>,
    /// Texts that end the reply, and are left out of it.
    pub stop: Vec<String>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model wrote a stop token or a stop text.
    Stop,
    /// It reached [`Request::max_tokens`].
    MaxTokens,
    /// It and its prompt filled the context.
    ContextFull,
}

/// What a reply has taken so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Tokens of the prompt that the sequence had already read.
    pub reused: usize,
    /// Tokens of the prompt that were read for this reply.
    pub read: usize,
    /// Tokens chosen, a stop token included.
    pub generated: usize,
    /// The time to read the prompt and choose the first token.
    pub prefill: Duration,
    /// The time to choose the other tokens.
    pub decode: Duration,
}

/// A reply in the making. Nothing is computed between calls, so dropping it cancels it.
pub struct Reply<'a> {
    engine: &'a mut Engine,
    sequence: &'a mut Sequence,
    tokenizer: &'a Tokenizer,
    unread: &'a [u32],
    /// The latest token, which the next step reads.
    latest: Option<u32>,
    /// The most tokens to generate, and what reaching that means.
    limit: (usize, Finish),
    sampler: Sampler,
    stream: TextStream,
    stopped: bool,
    finish: Option<Finish>,
    usage: Usage,
}

impl Engine {
    /// Starts the reply to a whole `prompt`. If that extends what `sequence` has read, only the
    /// new tokens are computed; otherwise the sequence starts over.
    pub fn reply<'a>(
        &'a mut self,
        sequence: &'a mut Sequence,
        tokenizer: &'a Tokenizer,
        prompt: &'a [u32],
        request: &Request,
    ) -> Result<Reply<'a>> {
        let setup = self.setup();
        setup.check_prompt(prompt.len())?;
        let sampler = Sampler::new(request.sampling, setup.vocabulary, prompt)?;
        let room = setup.context() - prompt.len();
        let limit = match request.max_tokens {
            Some(most) if most <= room => (most, Finish::MaxTokens),
            _ => (room, Finish::ContextFull),
        };
        // The last token must be read again for its logits.
        if !prompt[..prompt.len() - 1].starts_with(sequence.tokens()) {
            sequence.clear();
        }
        let reused = sequence.tokens().len();
        Ok(Reply {
            engine: self,
            sequence,
            tokenizer,
            unread: &prompt[reused..],
            latest: None,
            limit,
            sampler,
            stream: TextStream::new(&request.stop),
            stopped: false,
            finish: None,
            usage: Usage { reused, ..Usage::default() },
        })
    }
}

impl Reply<'_> {
    /// Computes one step and gives the text that it adds, or `None` once the reply is over. The
    /// text is empty while the prompt is being read, or when a token leaves a character unfinished.
    pub fn next_text(&mut self) -> Result<Option<&str>> {
        if self.finish.is_some() {
            return Ok(None);
        }
        let stopped = self.stopped || self.stream.stopped();
        if stopped || self.usage.generated == self.limit.0 {
            self.finish = Some(if stopped { Finish::Stop } else { self.limit.1 });
            return Ok(Some(self.stream.finish()));
        }
        let Some(token) = self.advance()? else { return Ok(Some("")) };
        self.stopped = self.tokenizer.stop_tokens().contains(&token);
        let hidden = self.stopped || self.tokenizer.is_control(token);
        Ok(Some(if hidden { "" } else { self.stream.push(self.tokenizer.token_bytes(token)) }))
    }

    /// Why it ended, if it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// Its counts and times.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn advance(&mut self) -> Result<Option<u32>> {
        let Self { engine, sequence, unread, sampler, usage, .. } = self;
        let start = Instant::now();
        if let Some(token) = self.latest {
            self.latest = engine.advance(sequence, &mut &[token][..], sampler)?;
            usage.decode += start.elapsed();
        } else {
            self.latest = engine.advance(sequence, unread, sampler)?;
            usage.read = sequence.tokens().len() - usage.reused;
            usage.prefill += start.elapsed();
        }
        usage.generated += usize::from(self.latest.is_some());
        Ok(self.latest)
    }
}
