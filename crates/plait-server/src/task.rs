//! One HTTP request on the engine's thread: its replies, their parsers and its line in the log.

use std::{
    fmt::Write,
    mem,
    time::{Duration, Instant},
};

use plait_engine::{End, Engine, Logprobs, Miss, ReplyParser, Request, RequestId, Tokenizer, Turn};
use tokio::sync::{OwnedSemaphorePermit, mpsc::UnboundedSender};

use crate::{
    ask::Prepared,
    event::{Candidate, Event, Logprob, Usage},
    metrics::{Metric, Metrics},
    problem::Problem,
    server::Shared,
};

/// Tokens that come faster than this go out together, since waking the network's thread and the
/// client takes time from the cores that compute.
const SEND_INTERVAL: Duration = Duration::from_millis(40);

pub struct Task {
    route: String,
    received: Instant,
    preparing: Duration,
    first_token: Option<Duration>,
    turn: Option<Turn>,
    choices: Vec<Choice>,
    /// It has no bound, so that the engine never waits. It holds at most the whole replies.
    events: UnboundedSender<Event>,
    held: Vec<Event>,
    /// When held events last went out.
    released: Option<Instant>,
    usage: Usage,
    /// Where the instructions end in the first prompt, and why it missed the cache.
    instructions: usize,
    miss: Option<Miss>,
    /// How many limits of its schemas a reply may break. Their texts quote the request.
    unenforced: usize,
    /// How the latest reply ended, or why all did.
    outcome: Result<&'static str, Problem>,
    _places: OwnedSemaphorePermit,
}

struct Choice {
    /// `None` once it is submitted.
    request: Option<Request>,
    id: Option<RequestId>,
    /// `None` once it has ended.
    parser: Option<ReplyParser>,
    /// Whether it is the first reply to its prompt.
    leads: bool,
    prompt_tokens: usize,
    /// `None` while it is queued.
    unread: Option<usize>,
    /// Those of tokens whose text is held back, since it may become a stop string.
    logprobs: Vec<Logprob>,
    /// Set when the engine is done with it.
    used: Option<plait_engine::Usage>,
}

impl Task {
    pub fn new(
        route: String,
        received: Instant,
        Prepared { replies, n, turn, prompt_tokens }: Prepared,
        events: UnboundedSender<Event>,
        places: OwnedSemaphorePermit,
    ) -> Self {
        let first = replies.first().map(|(request, _)| request);
        let instructions = first.and_then(|first| first.prompt.boundaries.first().copied());
        let unenforced = first.and_then(|first| Some(first.grammar.as_ref()?.unenforced().len()));
        let choices = replies.into_iter().enumerate().map(|(index, (request, parser))| Choice {
            prompt_tokens: request.prompt.tokens.len(),
            request: Some(request),
            id: None,
            parser: Some(parser),
            leads: index % n == 0,
            unread: None,
            logprobs: Vec::new(),
            used: None,
        });
        Self {
            route,
            received,
            preparing: received.elapsed(),
            first_token: None,
            turn,
            choices: choices.collect(),
            events,
            held: Vec::new(),
            released: None,
            usage: Usage { prompt: prompt_tokens, ..Usage::default() },
            instructions: instructions.unwrap_or(0),
            unenforced: unenforced.unwrap_or(0),
            miss: None,
            outcome: Ok("stop"),
            _places: places,
        }
    }

    pub fn submit(&mut self, engine: &mut Engine) {
        for choice in &mut self.choices {
            match choice.request.take().map(|request| engine.submit(request)).transpose() {
                Ok(id) => choice.id = id,
                Err(error) => self.outcome = Err(Problem::invalid(error)),
            }
        }
    }

    /// The index of the reply that the engine knows by `id`.
    pub fn choice(&self, id: RequestId) -> Option<usize> {
        self.choices.iter().position(|choice| choice.id == Some(id))
    }

    /// For each reply that has not ended, whether it has left the queue.
    pub fn unfinished(&self) -> impl Iterator<Item = bool> {
        let unfinished = self.choices.iter().filter(|choice| choice.parser.is_some());
        unfinished.map(|choice| choice.unread.is_some())
    }

    pub fn fail(&mut self, problem: Problem) {
        self.outcome = Err(problem);
    }

    /// Passes on what a step did for one reply.
    pub fn hear(&mut self, index: usize, event: plait_engine::Event, shared: &Shared) {
        use plait_engine::Event as Step;
        let (choice, metrics) = (&mut self.choices[index], &shared.metrics);
        match event {
            Step::Started(usage) => {
                choice.unread = Some(choice.prompt_tokens - usage.cached);
                if choice.leads {
                    self.usage.cached += usage.cached;
                    metrics.add(Metric::CachedTokens, usage.cached);
                }
                if index == 0 {
                    self.miss = usage.miss;
                    let _ = self.events.send(Event::Started { cached_tokens: usage.cached });
                }
            }
            Step::Reading(unread) => choice.read_until(unread, metrics),
            Step::Token { id, logprobs, .. } => {
                choice.read_until(0, metrics);
                self.first_token.get_or_insert_with(|| self.received.elapsed());
                let Some(parser) = choice.parser.as_mut().filter(|parser| !parser.stopped()) else {
                    return;
                };
                metrics.add(Metric::GeneratedTokens, 1);
                let (deltas, tokenizer) = (parser.push(id), &shared.served.tokenizer);
                let logprobs = logprobs.filter(|_| !tokenizer.stop_tokens().contains(&id));
                choice.logprobs.extend(logprobs.map(|logprobs| describe(id, logprobs, tokenizer)));
                if !deltas.is_empty() {
                    let logprobs = mem::take(&mut choice.logprobs);
                    self.held.push(Event::Grew { choice: index, deltas, logprobs });
                    if self.released.is_none() {
                        self.release();
                    }
                }
            }
            Step::Text(_) => {}
            Step::Finished(_, usage) => choice.used = Some(usage),
            Step::Failed(error) => self.fail(Problem::Failed(error.to_string())),
        }
    }

    /// Ends the replies that are over, and says whether all are.
    pub fn settle(&mut self, engine: &mut Engine, shared: &Shared) -> bool {
        let is_abandoned = self.outcome.is_err() || self.events.is_closed();
        for index in 0..self.choices.len() {
            let choice = &mut self.choices[index];
            let is_over = is_abandoned || choice.used.is_some();
            let Some(parser) = choice.parser.take_if(|parser| is_over || parser.stopped()) else {
                continue;
            };
            let used = choice.used.or_else(|| engine.cancel(choice.id?)).unwrap_or_default();
            let mut logprobs = mem::take(&mut choice.logprobs);
            let (deltas, reply) = parser.finish();
            self.count(&used, reply.tokens.len(), reply.reasoning_tokens, &shared.metrics);
            let Ok(outcome) = &mut self.outcome else { continue };
            // A client that hangs up may well keep what it has, and send that back.
            if let (Some(turn), Ok(chat)) = (&self.turn, shared.served.chat()) {
                chat.remember(turn, &reply);
            }
            *outcome = match reply.end {
                _ if is_abandoned => "client_left",
                End::Stop => "stop",
                End::StopString(_) => "stop_string",
                End::ToolCalls => "tool_calls",
                End::Cut => "length",
            };
            if matches!(reply.end, End::StopString(_)) {
                logprobs.clear();
            }
            if !deltas.is_empty() || !logprobs.is_empty() {
                self.held.push(Event::Grew { choice: index, deltas, logprobs });
            }
            self.held.push(Event::Ended { choice: index, end: reply.end });
        }
        let is_over = self.unfinished().next().is_none();
        let is_due = self.released.is_none_or(|time| time.elapsed() >= SEND_INTERVAL);
        if !self.held.is_empty() && (is_over || is_due) {
            self.release();
        }
        is_over
    }

    fn count(
        &mut self,
        used: &plait_engine::Usage,
        generated: usize,
        reasoning: usize,
        metrics: &Metrics,
    ) {
        let usage = &mut self.usage;
        usage.generated += generated;
        usage.reasoning += reasoning;
        usage.prefill = usage.prefill.max(used.prefill);
        usage.decode = usage.decode.max(used.decode);
        metrics.add(Metric::DraftedTokens, used.drafted);
        metrics.add(Metric::AcceptedTokens, used.accepted);
    }

    /// Logs the request and gives up its places. Only then is the client told, so that its next
    /// request finds them free.
    pub fn close(mut self, shared: &Shared) {
        self.usage.total = self.received.elapsed();
        let end = self.outcome.as_ref().copied().unwrap_or_else(Problem::code);
        shared.metrics.count_request(end, self.first_token);
        shared.options.log.line(self.summary(end));
        drop(self._places);
        let _ = self.events.send(match self.outcome {
            Ok(_) => Event::Finished(self.usage),
            Err(problem) => Event::Failed(problem),
        });
    }

    fn summary(&self, end: &str) -> String {
        let Usage { prompt, cached, generated, prefill, decode, total, .. } = self.usage;
        let mut line = format!(
            "{} end={end} prompt={prompt} cached={cached} generated={generated}",
            self.route
        );
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let speed = |tokens: usize, time: Duration| {
            let is_known = tokens > 0 && !time.is_zero() && self.first_token.is_some();
            is_known.then(|| tokens as f64 / time.as_secs_f64())
        };
        for (name, value) in [
            ("prepare_ms", Some(milliseconds(self.preparing))),
            ("first_token_ms", self.first_token.map(milliseconds)),
            ("total_ms", Some(milliseconds(total))),
            ("read_tps", speed(prompt - cached, prefill)),
            // Each reply's first token comes with the prompt.
            ("decode_tps", speed(generated.saturating_sub(self.choices.len()), decode)),
        ] {
            let _ = value.map(|value| write!(line, " {name}={value:.1}"));
        }
        if self.unenforced > 0 {
            let _ = write!(line, " unenforced_schema_limits={}", self.unenforced);
        }
        if let Some(miss) = self.miss {
            let place = match miss {
                Miss::Diverged { .. } if self.turn.is_none() => "",
                Miss::Diverged { at } if at < self.instructions => ", in the instructions or tools",
                Miss::Diverged { .. } => ", in the messages",
                _ => "",
            };
            let _ = write!(line, " miss=\"{miss}{place}\"");
        }
        if let Err(Problem::Failed(cause)) = &self.outcome {
            let _ = write!(line, " error={cause:?}");
        }
        line
    }

    /// If the client has left, the next [`Self::settle`] sees that.
    fn release(&mut self) {
        self.released = Some(Instant::now());
        self.held.drain(..).for_each(|event| drop(self.events.send(event)));
    }
}

impl Choice {
    fn read_until(&mut self, left: usize, metrics: &Metrics) {
        if let Some(unread) = self.unread.as_mut().filter(|unread| **unread > left) {
            metrics.add(Metric::ReadTokens, mem::replace(unread, left) - left);
        }
    }
}

fn describe(token: u32, logprobs: Logprobs, tokenizer: &Tokenizer) -> Logprob {
    let candidate = |&(token, logprob): &(u32, f32)| Candidate {
        bytes: tokenizer.token_bytes(token).to_vec(),
        logprob,
    };
    Logprob {
        chosen: candidate(&(token, logprobs.chosen)),
        top: logprobs.top.iter().map(candidate).collect(),
    }
}
