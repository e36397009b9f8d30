//! How well a model predicts a text, by the method of `llama-perplexity`.

use crate::{Engine, Error, Result, logits};

/// The reference's tokens below this log probability are left out of the divergence.
const LEAST_LOG_PROBABILITY: f32 = -16.0;

/// Scores, gathered over windows of a text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quality {
    scored: usize,
    surprise: f64,
    compared: usize,
    divergence: f64,
    agreed: usize,
}

impl Quality {
    /// Reads `window` from an empty state and scores the predictions made in its second half,
    /// also against a `reference` model's. Only one step's logits are held at a time.
    pub fn add_window(
        &mut self,
        window: &[u32],
        engine: &mut Engine,
        reference: Option<&mut Engine>,
    ) -> Result<()> {
        engine.setup().check_prompt(window.len())?;
        let (vocabulary, mut rows) = (engine.setup().vocabulary, engine.setup().step_rows());
        if let Some(other) = reference.as_deref().map(Engine::setup) {
            if other.vocabulary != vocabulary {
                return Err(Error::DifferentVocabularies(vocabulary, other.vocabulary));
            }
            rows = rows.min(other.step_rows());
        }
        engine.setup().check_tokens(window)?;
        let mut sequence = engine.sequence();
        let mut reference = reference.map(|engine| (engine.sequence(), engine));
        // The last token is only predicted.
        for tokens in window[..window.len() - 1].chunks(rows) {
            let end = sequence.tokens().len() + tokens.len();
            let wanted = end.saturating_sub(window.len() / 2).min(tokens.len());
            let ours = engine.read(&mut sequence, tokens, wanted)?.chunks(vocabulary);
            let mut theirs = match &mut reference {
                Some((sequence, engine)) => engine.read(sequence, tokens, wanted)?,
                None => &[],
            }
            .chunks(vocabulary);
            for (row, &next) in ours.zip(&window[end - wanted + 1..]) {
                self.add_row(row, theirs.next(), next);
            }
        }
        Ok(())
    }

    fn add_row(&mut self, ours: &[f32], theirs: Option<&[f32]>, next: u32) {
        let our_total = log_total(ours);
        self.scored += 1;
        self.surprise += our_total - f64::from(ours[next as usize]);
        let Some(theirs) = theirs else { return };
        let their_total = log_total(theirs);
        let least = their_total as f32 + LEAST_LOG_PROBABILITY;
        for (&our, &their) in ours.iter().zip(theirs).filter(|&(_, &their)| their > least) {
            let (our, their) = (f64::from(our) - our_total, f64::from(their) - their_total);
            self.divergence += their.exp() * (their - our);
        }
        self.compared += 1;
        self.agreed += usize::from(logits::best(ours) == logits::best(theirs));
    }

    /// The number of predictions scored.
    pub fn scored(&self) -> usize {
        self.scored
    }

    /// The exponential of the mean surprise at each next token.
    pub fn perplexity(&self) -> f64 {
        (self.surprise / self.scored as f64).exp()
    }

    /// The mean divergence from the reference's distribution, in nats.
    pub fn kl(&self) -> Option<f64> {
        (self.compared > 0).then(|| self.divergence / self.compared as f64)
    }

    /// The share of predictions whose likeliest token is the reference's.
    pub fn top1(&self) -> Option<f64> {
        (self.compared > 0).then(|| self.agreed as f64 / self.compared as f64)
    }
}

/// What must be subtracted from the logits to make them log probabilities.
fn log_total(row: &[f32]) -> f64 {
    let peak = logits::peak(row);
    // Short runs keep the rounding of `f32` sums small.
    let runs = row.chunks(256).map(|run| logits::sum(run, |logit| logits::exp(logit - peak)));
    f64::from(peak) + runs.map(f64::from).sum::<f64>().ln()
}
