//! OpenAI's `/v1/completions`, which continues plain text.

use std::collections::BTreeMap;

use plait_engine::Delta;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::openai::{self, Envelope};
use crate::{
    ask::{Ask, Input, PlainPrompt},
    event::{Event, Logprob},
    exchange::{Adapter, Frames},
    fields::{self, OneOrMany},
    problem::{Result, require},
};

#[derive(Deserialize)]
struct Body {
    prompt: OneOrMany<PlainPrompt>,
    logprobs: Option<usize>,
    #[serde(default)]
    echo: bool,
    #[serde(default)]
    suffix: String,
    best_of: Option<usize>,
}

pub struct Completions {
    envelope: Envelope,
    has_logprobs: bool,
    choices: BTreeMap<usize, Choice>,
}

#[derive(Default)]
struct Choice {
    text: String,
    logprobs: Vec<Logprob>,
    /// The characters of the tokens in `logprobs`.
    characters: usize,
    finish_reason: Option<&'static str>,
}

impl Adapter for Completions {
    fn read(body: &Value, model: String) -> Result<(Ask, Self)> {
        let Body { prompt, logprobs, echo, suffix, best_of } = fields::read(body)?;
        require(!echo, "echo is not supported")?;
        require(suffix.is_empty(), "suffix is not supported")?;
        let input = |stop| Input::Plain { prompts: OneOrMany::listed(Some(prompt)), stop };
        let (ask, envelope) = Envelope::read(body, model, ("cmpl-", "text_completion"), input)?;
        require(best_of.is_none_or(|count| count <= ask.n), "best_of is not supported")?;
        let adapter = Self { envelope, has_logprobs: logprobs.is_some(), choices: BTreeMap::new() };
        Ok((Ask { logprobs, ..ask }, adapter))
    }

    fn write(&mut self, event: Event, out: &mut Frames) {
        let (index, piece) = match event {
            Event::Grew { choice, deltas, logprobs } => {
                let text = deltas.into_iter().filter_map(|delta| match delta {
                    Delta::Content(text) => Some(text),
                    _ => None,
                });
                (choice, Choice { text: text.collect(), logprobs, ..Choice::default() })
            }
            Event::Ended { choice, end } => (
                choice,
                Choice { finish_reason: Some(openai::finish_reason(&end)), ..Choice::default() },
            ),
            event => return self.envelope.write(event, out),
        };
        let choice = self.choices.entry(index).or_default();
        self.envelope.chunk(piece.describe(index, self.has_logprobs, &mut choice.characters), out);
        choice.text += &piece.text;
        choice.logprobs.extend(piece.logprobs);
        choice.finish_reason = piece.finish_reason;
    }

    fn whole(self) -> Value {
        let choices = self.choices.iter();
        let choices =
            choices.map(|(&index, choice)| choice.describe(index, self.has_logprobs, &mut 0));
        self.envelope.around(choices.collect())
    }
}

impl Choice {
    /// Its tokens start at the character `offset`, which is moved past them.
    fn describe(&self, index: usize, has_logprobs: bool, offset: &mut usize) -> Value {
        let column = |cell: &mut dyn FnMut(&Logprob) -> Value| -> Value {
            self.logprobs.iter().map(cell).collect()
        };
        let logprobs = has_logprobs.then(|| {
            let rivals = |entry: &Logprob| -> Map<_, _> {
                // Parts of characters all read alike, and the likeliest of them comes last.
                entry.top.iter().rev().map(|rival| (rival.text(), rival.logprob.into())).collect()
            };
            json!({
                "tokens": column(&mut |entry| entry.chosen.text().into()),
                "token_logprobs": column(&mut |entry| entry.chosen.logprob.into()),
                "top_logprobs": column(&mut |entry| rivals(entry).into()),
                "text_offset": column(&mut |entry| {
                    let end = *offset + entry.chosen.text().chars().count();
                    std::mem::replace(offset, end).into()
                }),
            })
        });
        json!({
            "index": index, "text": self.text, "logprobs": logprobs,
            "finish_reason": self.finish_reason,
        })
    }
}
