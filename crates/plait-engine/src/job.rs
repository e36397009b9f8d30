//! One request on its way through the engine.

use std::{sync::Arc, time::Instant};

use plait_plan::{Span, State};
use plait_text::TextStream;

use crate::{
    Event, Finish, Grammar, Logprobs, Prompt, Request, RequestId, Result, Sampler, Setup,
    Tokenizer, Usage,
    checkpoints::{Marks, Odds},
    draft::{Slot, Speculator},
    error::require,
    logits::{self, Logits},
};

/// Takes each request's events.
pub(crate) type Listener<'a> = &'a mut dyn FnMut(RequestId, Event);

pub(crate) struct Job {
    pub id: RequestId,
    /// The prompt and the reply so far. The last has not been read.
    pub tokens: Vec<u32>,
    pub boundaries: Vec<usize>,
    /// `None` while it waits to start or to resume.
    pub state: Option<State>,
    pub has_started: bool,
    pub marks: Marks,
    pub turn: Turn,
    pub sampler: Sampler,
    pub slot: Slot,
    pub usage: Usage,
    pub outcome: Option<Result<Finish>>,
    /// The most tokens to generate, and what reaching that means.
    limit: (usize, Finish),
    forced: Vec<u32>,
    grammar: Option<Grammar>,
    /// How many of the likeliest tokens are wanted, and room for them.
    logprobs: Option<(usize, Vec<(u32, f32)>)>,
    wants_logits: bool,
    text: Option<(Arc<Tokenizer>, TextStream)>,
    submitted: Instant,
}

/// A job's part in the step at hand.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    pub rows: usize,
    /// How many of them give logits.
    pub wanted: usize,
    /// Whether the speculator was asked for them.
    pub proposed: bool,
    /// Whether they are the slot's draft.
    pub drafts: bool,
    /// Whether it leaves a checkpoint within the prompt.
    pub keeps: Option<Odds>,
}

impl Turn {
    pub fn proposed(rows: usize) -> Self {
        Self { rows, proposed: true, drafts: rows > 1, ..Self::default() }
    }
}

impl Job {
    pub fn new(
        id: RequestId,
        request: Request,
        setup: &Setup,
        speculator: &mut Speculator,
    ) -> Result<Self> {
        let Request {
            prompt,
            sampling,
            max_tokens,
            tokenizer,
            stop,
            forced,
            grammar,
            logit_bias,
            logprobs,
            wants_logits,
        } = request;
        let Prompt { mut tokens, mut boundaries } = prompt;
        setup.check_prompt(tokens.len())?;
        setup.check_tokens(&tokens)?;
        setup.check_tokens(&forced)?;
        let can_stop = stop.is_empty() || tokenizer.is_some();
        require(can_stop, "the number of stop texts", stop.len(), "0 without a tokenizer")?;
        let can_end = grammar.is_none() || tokenizer.is_some();
        require(can_end, "the number of grammars", 1, "0 without a tokenizer")?;
        let (alternatives, most) = (logprobs.unwrap_or(0), Request::MOST_LOGPROBS);
        let expected = format_args!("at most {most}");
        require(alternatives <= most, "the number of logprobs", alternatives, expected)?;
        logit_bias.iter().try_for_each(|&(token, _)| setup.check_tokens(&[token]))?;
        let sampler = Sampler::new(sampling, setup.vocabulary, &tokens)?.biased(logit_bias)?;
        let room = setup.context() - tokens.len();
        let limit = match max_tokens {
            Some(most) if most <= room => (most, Finish::MaxTokens),
            _ => (room, Finish::ContextFull),
        };
        tokens.reserve_exact(limit.0);
        boundaries.sort_unstable();
        Ok(Self {
            id,
            submitted: Instant::now(),
            slot: speculator.begin(&tokens),
            tokens,
            boundaries,
            state: None,
            has_started: false,
            marks: Marks::default(),
            turn: Turn::default(),
            sampler,
            usage: Usage::default(),
            outcome: None,
            limit,
            forced,
            grammar,
            logprobs: logprobs.map(|count| (count, Vec::with_capacity(count))),
            wants_logits,
            text: tokenizer.map(|tokenizer| (tokenizer, TextStream::new(&stop))),
        })
    }

    /// The tokens that a state may have read for it to start from there.
    pub fn skippable(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    pub fn position(&self) -> usize {
        self.state.as_ref().map_or(0, State::position)
    }

    /// The tokens that it could read in the next step, given the rows.
    pub fn readable(&self) -> usize {
        let Some(state) = self.state.as_ref().filter(|_| self.outcome.is_none()) else { return 0 };
        self.marks.next_stop(state.position()).unwrap_or(self.tokens.len()) - state.position()
    }

    /// Whether the next token that it reads gives it a new one.
    pub fn is_decoding(&self) -> bool {
        self.readable() == 1 && self.position() + 1 == self.tokens.len()
    }

    /// Whether choosing a token, or telling of it, takes more than [`Sampling`](crate::Sampling)'s
    /// filters and draw.
    pub fn needs_whole_row(&self) -> bool {
        self.wants_logits
            || self.logprobs.is_some()
            || self.grammar.is_some()
            || self.sampler.adjusts()
    }

    /// The most rows that a draft could put to use.
    pub fn draftable(&self) -> usize {
        let is_free = self.usage.generated >= self.forced.len().max(1);
        if is_free { self.limit.0 - self.usage.generated } else { 1 }
    }

    /// Its rows of the step, if it has any.
    pub fn span(&mut self) -> Option<Span<'_>> {
        let state = self.state.as_mut().filter(|_| self.turn.rows > 0)?;
        if self.turn.drafts {
            self.usage.drafted += self.turn.rows - 1;
            self.turn.wanted = self.turn.rows;
            return Some(Span::draft(state, self.slot.tokens(), self.slot.parents()));
        }
        let (start, end) = (state.position(), state.position() + self.turn.rows);
        let is_last = end == self.tokens.len();
        if !is_last {
            self.turn.keeps = self.marks.claim(end, self.tokens.len());
        }
        // A checkpoint's logits show whether its state is sound.
        self.turn.wanted = usize::from(is_last || self.turn.keeps.is_some());
        Some(Span::new(state, &self.tokens[start..end], self.turn.wanted))
    }

    /// Brings the usage up to date after a step.
    pub fn count(&mut self) {
        let Self { usage, .. } = self;
        if usage.generated == 0 {
            let position = self.state.as_ref().map_or(0, State::position);
            usage.read = usage.read.max(position.saturating_sub(usage.cached));
            usage.prefill = self.submitted.elapsed();
        } else {
            usage.decode = self.submitted.elapsed() - usage.prefill;
        }
    }

    /// Samples from the first row of `logits`, and on through the draft for as long as it guessed
    /// the token that is sampled. Gives the last row that it used.
    pub fn verify(&mut self, logits: Logits, setup: &Setup, tell: Listener) -> Result<usize> {
        let mut node = 0;
        while self.usage.generated < self.limit.0 {
            let row = logits.rows(node..node + 1, setup.vocabulary);
            let token = self.choose(row, setup, tell)?;
            if self.outcome.is_some() {
                return Ok(node);
            }
            let guessed = |&child: &usize| {
                self.slot.parents()[child - 1] == node && self.slot.tokens()[child] == token
            };
            let Some(child) = (node + 1..self.turn.wanted).find(guessed) else { return Ok(node) };
            self.usage.accepted += 1;
            node = child;
        }
        // Only a request for no tokens gets here.
        setup.check_logits(logits, self.tokens.len())?;
        self.outcome = Some(Ok(self.limit.1));
        Ok(node)
    }

    /// Adds a token to the reply, which may end it.
    fn choose(&mut self, logits: Logits, setup: &Setup, tell: Listener) -> Result<u32> {
        setup.check_logits(logits, self.tokens.len())?;
        let forced = self.forced.get(self.usage.generated).copied();
        let token =
            self.sampler.choose(forced, self.grammar.as_mut(), logits, self.tokens.len())?;
        self.tokens.push(token);
        self.usage.generated += 1;
        let logits = if self.needs_whole_row() { logits.values } else { &[] };
        let logprobs = self.logprobs.as_mut().map(|(count, top)| {
            let chosen = logits[token as usize] - logits::likeliest(logits, *count, top);
            Logprobs { chosen, top }
        });
        tell(self.id, Event::Token { id: token, logits, logprobs });

        let (mut stopped, is_full) = (false, self.usage.generated == self.limit.0);
        if let Some((tokenizer, stream)) = &mut self.text {
            let mut show = |text: &str| {
                if !text.is_empty() {
                    tell(self.id, Event::Text(text));
                }
            };
            stopped = tokenizer.stop_tokens().contains(&token);
            if !stopped && !tokenizer.is_control(token) {
                show(stream.push(tokenizer.token_bytes(token)));
            }
            stopped |= stream.stopped();
            if stopped || is_full {
                show(stream.finish());
            }
        }
        self.outcome =
            (stopped || is_full).then_some(Ok(if stopped { Finish::Stop } else { self.limit.1 }));
        Ok(token)
    }
}
