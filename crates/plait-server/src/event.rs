//! What every API is told about a request.

use std::time::Duration;

use plait_engine::{Delta, End};

use crate::problem::Problem;

/// The first event is `Opened`, and the last is `Finished` or `Failed`. `choice` counts a
/// request's replies from zero.
pub enum Event {
    /// The request is about to be queued.
    Opened {
        prompt_tokens: usize,
    },
    /// It has left the queue.
    Started {
        cached_tokens: usize,
    },
    /// Nothing has been sent for a while.
    Heartbeat,
    /// A reply has grown, by the tokens that `logprobs` describes if those were asked for.
    Grew {
        choice: usize,
        deltas: Vec<Delta>,
        logprobs: Vec<Logprob>,
    },
    Ended {
        choice: usize,
        end: End,
    },
    Finished(Usage),
    Failed(Problem),
}

/// A token that was chosen, and the likeliest ones in its place.
#[derive(Clone)]
pub struct Logprob {
    pub chosen: Candidate,
    pub top: Vec<Candidate>,
}

#[derive(Clone)]
pub struct Candidate {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

impl Candidate {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

/// What a request took. Replies to the same prompt count it once.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// The part of `prompt` that was not computed.
    pub cached: usize,
    pub generated: usize,
    /// The part of `generated` that was reasoning.
    pub reasoning: usize,
    pub prefill: Duration,
    pub decode: Duration,
    pub total: Duration,
}
