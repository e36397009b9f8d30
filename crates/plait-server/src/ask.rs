//! The one request type that every API is read into.

use plait_engine::{Conversation, Prompt, ReplyParser, Request, Sampling, Tokenizer, Turn};
use serde::Deserialize;

use crate::{
    Script, Served,
    problem::{Problem, Result, require},
};

const MOST_REPLIES: usize = 128;
/// The engine's thread looks for them after every token.
const MOST_STOP_BYTES: usize = 4096;

pub struct Ask {
    pub input: Input,
    pub sampling: SamplingFields,
    pub max_tokens: Option<usize>,
    /// How many replies each prompt gets.
    pub n: usize,
    pub logit_bias: Vec<(u32, f32)>,
    /// How many of the likeliest tokens come with each one that is chosen.
    pub logprobs: Option<usize>,
    pub stream: bool,
}

pub enum Input {
    Chat(Box<Conversation>),
    /// Texts to continue, without the chat template.
    Plain {
        prompts: Vec<PlainPrompt>,
        stop: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum PlainPrompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// The sampling settings, which all APIs name alike. What is left out is the server's default.
#[derive(Default, Deserialize)]
pub struct SamplingFields {
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<i128>,
}

impl SamplingFields {
    fn over(&self, default: Sampling) -> Result<Sampling> {
        let repetition_penalty = self.repetition_penalty.or(self.repeat_penalty);
        // Clients write -1 for no limit, and for no seed.
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(default.temperature),
            top_k: self.top_k.map_or(default.top_k, |k| k.max(0) as usize),
            top_p: self.top_p.unwrap_or(default.top_p),
            min_p: self.min_p.unwrap_or(default.min_p),
            repetition_penalty: repetition_penalty.unwrap_or(default.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(default.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(default.frequency_penalty),
            seed: self
                .seed
                .filter(|&seed| seed != -1)
                .map_or_else(rand::random, |seed| seed as u64),
        };
        sampling.check().map_err(Problem::invalid)?;
        Ok(sampling)
    }
}

/// An ask in the engine's terms.
pub struct Prepared {
    /// The `n` replies to each prompt in turn.
    pub replies: Vec<(Request, ReplyParser)>,
    pub n: usize,
    pub turn: Option<Turn>,
    pub prompt_tokens: usize,
}

impl Ask {
    /// Asks for one whole reply.
    pub fn new(input: Input, sampling: SamplingFields) -> Self {
        let logit_bias = Vec::new();
        Self { input, sampling, max_tokens: None, n: 1, logit_bias, logprobs: None, stream: false }
    }

    /// Templates and tokenizes. It refuses all that the engine would, since by the time the engine
    /// sees a request, a stream's status has been sent.
    pub fn prepare(self, served: &Served, script: Option<&Script>) -> Result<Prepared> {
        self.check(served)?;
        let sampling = self.sampling.over(served.sampling)?;
        let tokenizer = &served.tokenizer;
        let (prompts, turn, stop) = match self.input {
            Input::Chat(conversation) => {
                let mut turn = served.turn(*conversation)?;
                (vec![std::mem::take(&mut turn.prompt)], Some(turn), Vec::new())
            }
            Input::Plain { prompts, stop } => {
                let prompts = prompts.into_iter().map(|prompt| prompt.encode(tokenizer));
                (prompts.collect::<Result<_>>()?, None, stop)
            }
        };
        prompts.iter().try_for_each(|prompt| served.check_prompt(&prompt.tokens))?;
        let chat = turn.as_ref().map(|turn| served.chat().map(|chat| (chat, turn))).transpose()?;
        let grammar = chat.map(|(chat, turn)| chat.grammar(turn)).transpose();
        let grammar = grammar.map_err(Problem::invalid)?.flatten();

        let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let mut replies = Vec::new();
        for prompt in prompts {
            let request = Request {
                max_tokens: self.max_tokens,
                tokenizer: Some(tokenizer.clone()),
                forced: script.map(|script| script(&prompt.tokens)).unwrap_or_default(),
                grammar: grammar.clone(),
                logit_bias: self.logit_bias.clone(),
                logprobs: self.logprobs,
                wants_logits: false,
                ..Request::new(prompt)
            };
            for (mut request, index) in std::iter::repeat_n(request, self.n).zip(0..) {
                request.sampling = Sampling { seed: sampling.seed.wrapping_add(index), ..sampling };
                let parser = match chat {
                    Some((chat, turn)) => chat.parser(turn),
                    None => ReplyParser::plain(tokenizer.clone(), &stop),
                };
                replies.push((request, parser));
            }
        }
        Ok(Prepared { replies, n: self.n, turn, prompt_tokens })
    }

    fn check(&self, served: &Served) -> Result<()> {
        let (prompts, stop) = match &self.input {
            Input::Chat(conversation) => (1, &conversation.stop),
            Input::Plain { prompts, stop } => (prompts.len(), stop),
        };
        require(
            stop.iter().map(|text| text.len().max(1)).sum::<usize>() <= MOST_STOP_BYTES,
            format_args!("the stop strings may have {MOST_STOP_BYTES} bytes in all"),
        )?;
        require(
            self.n > 0 && self.n.saturating_mul(prompts) <= MOST_REPLIES,
            format_args!("a request may ask for 1 to {MOST_REPLIES} replies"),
        )?;
        require(
            self.logprobs.is_none_or(|count| count <= Request::MOST_LOGPROBS),
            format_args!(
                "at most {} of the likeliest tokens can be listed",
                Request::MOST_LOGPROBS
            ),
        )?;
        self.logit_bias.iter().try_for_each(|&(token, bias)| {
            served.check_token(token)?;
            let is_valid = (-100.0..=100.0).contains(&bias);
            require(is_valid, format_args!("a logit bias must be from -100 to 100, not {bias}"))
        })
    }
}

impl PlainPrompt {
    fn encode(self, tokenizer: &Tokenizer) -> Result<Prompt> {
        match self {
            Self::Tokens(tokens) => Ok(tokens.into()),
            Self::Text(text) => {
                Ok(tokenizer.encode_document(&text).map_err(Problem::invalid)?.into())
            }
        }
    }
}
