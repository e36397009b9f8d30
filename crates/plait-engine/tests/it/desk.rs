//! An engine whose every reply is checked against a cold run alone.

use std::collections::BTreeMap;

use plait_engine::{
    Engine, Error, Event, Model, Options, Request, RequestId, Sampler, Speculation, Usage,
};

use crate::{bits, engine};

/// What a request has been told.
pub struct Transcript {
    pub request: Request,
    pub tokens: Vec<u32>,
    logits: Vec<u32>,
    pub heartbeats: usize,
    pub outcome: Option<Result<Usage, Error>>,
}

pub struct Desk {
    pub engine: Engine,
    pub transcripts: BTreeMap<RequestId, Transcript>,
    cold: Engine,
    vocabulary: usize,
}

/// Asks for exactly `tokens` tokens.
pub fn request(prompt: &[u32], tokens: usize) -> Request {
    Request { max_tokens: Some(tokens), ..Request::new(prompt) }
}

impl Desk {
    pub fn new(model: &Model, options: &Options) -> Self {
        let options = Options { threads: Some(1), ..options.clone() };
        let alone =
            Options { checkpoint_bytes: Some(0), step_rows: None, memory: None, ..options.clone() };
        let mut cold = engine(model, &alone);
        cold.speculate(Speculation::Off, None).unwrap();
        let (engine, vocabulary) = (engine(model, &options), model.vocabulary());
        Self { engine, transcripts: BTreeMap::new(), cold, vocabulary }
    }

    /// The bits of the logits after each of the last `rows` tokens.
    pub fn cold_logits(&mut self, tokens: &[u32], rows: usize) -> Vec<u32> {
        bits(self.cold.read(&mut self.cold.sequence(), tokens, rows).unwrap())
    }

    pub fn submit(&mut self, request: Request) -> RequestId {
        let id = self.engine.submit(request.clone()).unwrap();
        self.follow(id, request)
    }

    pub fn follow(&mut self, id: RequestId, request: Request) -> RequestId {
        let (tokens, logits) = Default::default();
        let transcript = Transcript { request, tokens, logits, heartbeats: 0, outcome: None };
        self.transcripts.insert(id, transcript);
        id
    }

    /// One step, after which memory must be within its budgets.
    pub fn step(&mut self) -> bool {
        let is_busy = self.engine.step(|id, event| {
            let transcript = self.transcripts.get_mut(&id).unwrap();
            assert!(transcript.outcome.is_none(), "{event:?} after the end");
            match event {
                Event::Started(_) | Event::Text(_) => {}
                Event::Reading(_) => transcript.heartbeats += 1,
                Event::Token { id, logits, .. } => {
                    transcript.tokens.push(id);
                    transcript.logits.extend(bits(logits));
                }
                Event::Finished(_, usage) => transcript.outcome = Some(Ok(usage)),
                Event::Failed(error) => transcript.outcome = Some(Err(error)),
            }
        });
        let (used, setup) = (self.engine.memory_use(), self.engine.setup());
        assert!(
            used.checkpoints <= setup.checkpoint_budget() && used.state <= setup.state_budget()
        );
        is_busy
    }

    /// Checks the logits and tokens that a request has got so far, and forgets it.
    pub fn check(&mut self, id: RequestId) -> Transcript {
        let transcript = self.transcripts.remove(&id).unwrap();
        let Transcript { request: Request { prompt, sampling, .. }, tokens, logits, .. } =
            &transcript;
        let Some((_, read)) = tokens.split_last() else { return transcript };
        let cold = self.cold_logits(&[&prompt.tokens, read].concat(), tokens.len());
        assert!(cold == *logits, "{:?}: {:?}", self.engine.setup().step_rows(), transcript.outcome);
        let mut sampler = Sampler::new(*sampling, self.vocabulary, &prompt.tokens).unwrap();
        for (index, row) in cold.chunks(self.vocabulary).enumerate() {
            let drawn = sampler.sample(bytemuck::cast_slice(row), prompt.tokens.len() + index);
            assert_eq!(drawn, tokens[index]);
        }
        transcript
    }

    /// Runs everything to its end, and gives one request's checked reply.
    pub fn finish(&mut self, id: RequestId) -> (Vec<u32>, Usage) {
        while self.step() {}
        let Transcript { request, tokens, outcome, .. } = self.check(id);
        assert_eq!(Some(tokens.len()), request.max_tokens);
        let usage = outcome.unwrap().unwrap();
        assert_eq!(usage.cached + usage.read, request.prompt.tokens.len());
        (tokens, usage)
    }

    pub fn answer(&mut self, request: Request) -> (Vec<u32>, Usage) {
        let id = self.submit(request);
        self.finish(id)
    }
}
