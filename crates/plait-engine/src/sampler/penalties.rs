//! Makes tokens that have come before less likely.

use super::Sampling;

#[derive(Debug)]
pub struct Penalties {
    /// Each token of the prompt and the reply, with its count in the reply.
    seen: Vec<(usize, u32)>,
    /// Each token's index in `seen`.
    places: Vec<Option<u32>>,
}

impl Penalties {
    pub fn new(vocabulary: usize, prompt: &[u32]) -> Self {
        let mut penalties =
            Self { seen: Vec::with_capacity(vocabulary), places: vec![None; vocabulary] };
        let tokens = prompt.iter().map(|&token| token as usize);
        tokens.filter(|&token| token < vocabulary).for_each(|token| penalties.count(token, 0));
        penalties
    }

    pub fn count(&mut self, token: usize, times: u32) {
        let place = *self.places[token].get_or_insert_with(|| {
            self.seen.push((token, 0));
            self.seen.len() as u32 - 1
        });
        self.seen[place as usize].1 += times;
    }

    pub fn apply(&self, logits: &mut [f32], sampling: &Sampling) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = *sampling;
        for &(token, count) in &self.seen {
            let logit = logits[token];
            let scaled =
                if logit > 0.0 { logit / repetition_penalty } else { logit * repetition_penalty };
            let shift = count.min(1) as f32 * presence_penalty + count as f32 * frequency_penalty;
            logits[token] = (scaled - shift).clamp(f32::MIN, f32::MAX);
        }
    }
}
