//! From logits to a token, without sorting or allocating.
//!
//! Each filter comes down to a least weight that a token must have, so tokens that tie at a
//! filter's edge are all kept. The draw then walks the kept tokens in the order of their ids.

mod penalties;

use plait_text::SamplingDefaults;
use rand::{Rng, RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use self::penalties::Penalties;
use crate::{
    Grammar, Model, Result,
    error::require,
    logits::{self, Logits},
};

/// Logits are weighed or skipped in blocks of this many.
const BLOCK: usize = plait_plan::PEAK_RUN;
/// A million tokens this many nats below the best are together drawn once in ten million times.
const NEGLIGIBLE: f32 = 30.0;

/// The largest bias. Its negative bans a token, however likely.
const MOST_BIAS: f32 = 100.0;

/// How tokens are chosen: penalties apply first, then the other fields in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Zero always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that hold this share of the remaining probability.
    pub top_p: f32,
    /// Keeps the tokens that are at least this many times as likely as the likeliest.
    pub min_p: f32,
    /// Divides the positive logits of tokens in the prompt or reply, and multiplies negative ones.
    pub repetition_penalty: f32,
    /// Is subtracted from the logit of each token in the reply.
    pub presence_penalty: f32,
    /// Is subtracted from a token's logit for each time that it is in the reply.
    pub frequency_penalty: f32,
    /// With a token's position, decides its draw.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token, with no filter or penalty.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        seed: 0,
    };

    /// What the model's files recommend, or if they are silent, a temperature of 0.7 and a min-p
    /// of 0.05.
    pub fn recommended(model: &Model) -> Result<Self> {
        Self::recommended_except(model, SamplingDefaults::default())
    }

    /// As [`Self::recommended`], but what the caller has `chosen` takes the place of the model's
    /// own settings, even of those that make no sense.
    pub fn recommended_except(model: &Model, chosen: SamplingDefaults) -> Result<Self> {
        let named = SamplingDefaults::load(model.checkpoint())?;
        let base = if named == SamplingDefaults::default() {
            Self { temperature: 0.7, min_p: 0.05, ..Self::GREEDY }
        } else {
            Self { temperature: 1.0, ..Self::GREEDY }
        };
        base.with(chosen).check()?;
        let sampling = base.with(named).with(chosen);
        let blame = |error| SamplingDefaults::blame(model.checkpoint(), error).into();
        sampling.check().map(|()| sampling).map_err(blame)
    }

    fn with(self, settings: SamplingDefaults) -> Self {
        Self {
            temperature: settings.temperature.unwrap_or(self.temperature),
            top_k: settings.top_k.unwrap_or(self.top_k),
            top_p: settings.top_p.unwrap_or(self.top_p),
            min_p: settings.min_p.unwrap_or(self.min_p),
            repetition_penalty: settings.repetition_penalty.unwrap_or(self.repetition_penalty),
            ..self
        }
    }

    /// Refuses values that make no sense.
    pub fn check(&self) -> Result<()> {
        [
            ("the temperature", self.temperature, 0.0, 100.0),
            ("top-p", self.top_p, 0.0, 1.0),
            ("min-p", self.min_p, 0.0, 1.0),
            ("the repetition penalty", self.repetition_penalty, 0.01, 100.0),
            ("the presence penalty", self.presence_penalty, -100.0, 100.0),
            ("the frequency penalty", self.frequency_penalty, -100.0, 100.0),
        ]
        .into_iter()
        .try_for_each(|(name, value, least, most)| {
            let valid = (least..=most).contains(&value);
            require(valid, name, value, format_args!("from {least} to {most}"))
        })
    }
}

/// Chooses the tokens of one reply.
#[derive(Debug)]
pub struct Sampler {
    sampling: Sampling,
    penalties: Option<Penalties>,
    bias: Vec<(u32, f32)>,
    /// The logits after penalties, bias and a grammar's mask.
    adjusted: Vec<f32>,
    draw: Draw,
}

impl Sampler {
    /// A sampler for the reply to `prompt`, from rows of `vocabulary` logits.
    pub fn new(sampling: Sampling, vocabulary: usize, prompt: &[u32]) -> Result<Self> {
        sampling.check()?;
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = sampling;
        let penalises = [repetition_penalty, presence_penalty, frequency_penalty] != [1., 0., 0.];
        let penalties = penalises.then(|| Penalties::new(vocabulary, prompt));
        let adjusted = Vec::with_capacity(if penalises { vocabulary } else { 0 });
        Ok(Self { sampling, penalties, bias: Vec::new(), adjusted, draw: Draw::new(vocabulary) })
    }

    /// Adds to the logits of some tokens of the vocabulary, after any penalty.
    pub(crate) fn biased(self, bias: Vec<(u32, f32)>) -> Result<Self> {
        let expected = format_args!("from -{MOST_BIAS} to {MOST_BIAS}");
        let check = |&(_, bias): &(u32, f32)| {
            require(bias.abs() <= MOST_BIAS, "a logit bias", bias, expected)
        };
        bias.iter().try_for_each(check)?;
        Ok(Self { bias, ..self })
    }

    /// Whether it changes logits before it draws.
    pub(crate) fn adjusts(&self) -> bool {
        self.penalties.is_some() || !self.bias.is_empty()
    }

    /// Takes on the filters and the seed of `other`, but not its penalties.
    pub(crate) fn imitate(&mut self, other: &Self) {
        self.sampling = other.sampling;
    }

    /// The token at `position`, from a row of finite logits.
    pub fn sample(&mut self, logits: &[f32], position: usize) -> u32 {
        let token = self.draw(logits.into(), position);
        self.count(token)
    }

    /// Samples within a `grammar`, or does the same work and goes on with the `forced` token.
    ///
    /// Most draws fit the grammar, so its mask, which takes far longer than a check, is computed
    /// only for a second draw.
    pub(crate) fn choose(
        &mut self,
        forced: Option<u32>,
        grammar: Option<&mut Grammar>,
        logits: Logits,
        position: usize,
    ) -> Result<u32> {
        let mut token = forced.unwrap_or(std::hint::black_box(self.draw(logits, position)));
        if let Some(grammar) = grammar {
            if forced.is_none() && !grammar.allows(token)? {
                self.adjust(logits.values);
                grammar.mask(&mut self.adjusted)?;
                let independent = Sampling { seed: !self.sampling.seed, ..self.sampling };
                token = self.draw.choose(self.adjusted[..].into(), &independent, position);
            }
            grammar.accept(token)?;
        }
        Ok(self.count(token))
    }

    fn draw(&mut self, logits: Logits, position: usize) -> u32 {
        if !self.adjusts() {
            return self.draw.choose(logits, &self.sampling, position);
        }
        self.adjust(logits.values);
        self.draw.choose(self.adjusted[..].into(), &self.sampling, position)
    }

    fn adjust(&mut self, logits: &[f32]) {
        logits.clone_into(&mut self.adjusted);
        if let Some(penalties) = &self.penalties {
            penalties.apply(&mut self.adjusted, &self.sampling);
        }
        for &(token, bias) in &self.bias {
            let logit = &mut self.adjusted[token as usize];
            *logit = if bias == -MOST_BIAS { f32::MIN } else { *logit + bias };
        }
    }

    fn count(&mut self, token: u32) -> u32 {
        if let Some(penalties) = &mut self.penalties {
            penalties.count(token as usize, 1);
        }
        token
    }
}

/// A uniform number below one that depends on nothing else, so that no way of reaching a position
/// changes what is drawn there.
fn chance(seed: u64, position: usize) -> f64 {
    let stream = Xoshiro256PlusPlus::seed_from_u64(seed).next_u64();
    Xoshiro256PlusPlus::seed_from_u64(stream.wrapping_add(position as u64)).random()
}

/// Room for a random draw.
#[derive(Debug)]
struct Draw {
    /// The highest logit of each block.
    peaks: Vec<f32>,
    /// The blocks that could hold the token.
    blocks: Vec<usize>,
    /// For each token of those blocks, its probability over the likeliest token's.
    weights: Vec<f32>,
    /// Values among which one is being selected.
    pool: Vec<f32>,
}

impl Draw {
    fn new(vocabulary: usize) -> Self {
        Self {
            peaks: Vec::with_capacity(vocabulary.div_ceil(BLOCK)),
            blocks: Vec::with_capacity(vocabulary.div_ceil(BLOCK)),
            weights: Vec::with_capacity(vocabulary),
            pool: Vec::with_capacity(vocabulary),
        }
    }

    fn choose(&mut self, logits: Logits, sampling: &Sampling, position: usize) -> u32 {
        let token = if sampling.temperature < f32::MIN_POSITIVE || sampling.top_k == 1 {
            logits.best()
        } else {
            self.token(logits, sampling, chance(sampling.seed, position))
        };
        token as u32
    }

    fn token(&mut self, logits: Logits, sampling: &Sampling, chance: f64) -> usize {
        let Sampling { top_k, top_p, min_p, .. } = *sampling;
        let mut least = self.weigh(logits, sampling);
        if top_k > 0 && self.gather(least) > top_k {
            least = nth_highest(&mut self.pool, top_k);
        }
        if top_p < 1.0 {
            let total = self.total(least);
            // Tokens below this cannot add up to the share that is cut, so they are all in it.
            let hopeless = (1.0 - top_p) * total as f32 / self.weights.len() as f32;
            self.gather(least.max(hopeless));
            least = edge_of_nucleus(&mut self.pool, f64::from(top_p) * total);
        }
        self.pick(least.max(min_p), chance)
    }

    /// Weighs the blocks that matter, and returns a weight below which no token does.
    fn weigh(&mut self, logits: Logits, sampling: &Sampling) -> f32 {
        self.peaks.clear();
        let Logits { values: logits, peaks } = logits;
        match peaks {
            Some(peaks) => self.peaks.extend(peaks),
            None => self.peaks.extend(logits.chunks(BLOCK).map(logits::peak)),
        }
        let (peak, coldness) = (logits::peak(&self.peaks), sampling.temperature.recip());
        let weight = |logit: f32| logits::exp((logit - peak) * coldness);
        let mut least = logits::exp(-NEGLIGIBLE);
        if (1..self.peaks.len()).contains(&sampling.top_k) {
            // The k best blocks hold k tokens that are at least as high as their lowest peak.
            self.pool.clone_from(&self.peaks);
            least = least.max(weight(nth_highest(&mut self.pool, sampling.top_k)));
        }
        // Top-p counts the tokens that min-p later drops.
        if sampling.top_p == 1.0 {
            least = least.max(sampling.min_p);
        }
        self.blocks.clear();
        self.blocks.extend((0..self.peaks.len()).filter(|&at| weight(self.peaks[at]) >= least));
        self.weights.clear();
        for &block in &self.blocks {
            let tokens = block * BLOCK..logits.len().min((block + 1) * BLOCK);
            self.weights.extend(logits[tokens].iter().copied().map(weight));
        }
        least
    }

    /// Fills the pool with the weights of at least `least`, and counts them.
    fn gather(&mut self, least: f32) -> usize {
        self.pool.clear();
        self.pool.extend(self.weights.iter().filter(|&&weight| weight >= least));
        self.pool.len()
    }

    fn total(&self, least: f32) -> f64 {
        self.weights.chunks(BLOCK).map(|weights| mass(weights, least)).sum()
    }

    fn pick(&self, least: f32, chance: f64) -> usize {
        let mut left = chance * self.total(least);
        let blocks = self.weights.chunks(BLOCK);
        let block = locate(blocks.map(|weights| mass(weights, least)), &mut left);
        let weights = self.weights[block * BLOCK..].iter().take(BLOCK);
        let token = locate(weights.map(|&weight| kept(weight, least).into()), &mut left);
        self.blocks[block] * BLOCK + token
    }
}

fn kept(weight: f32, least: f32) -> f32 {
    if weight >= least { weight } else { 0.0 }
}

fn mass(weights: &[f32], least: f32) -> f64 {
    logits::sum(weights, |weight| kept(weight, least)).into()
}

/// The index of the mass that `left` falls in, which becomes its offset there. If rounding has
/// carried it past the end, that is the last mass above zero.
fn locate(masses: impl Iterator<Item = f64>, left: &mut f64) -> usize {
    let (mut found, mut start, mut end) = (0, 0.0, 0.0);
    for (index, mass) in masses.enumerate().filter(|&(_, mass)| mass > 0.0) {
        (found, start, end) = (index, end, end + mass);
        if *left < end {
            break;
        }
    }
    *left -= start;
    found
}

/// Moves the `n` highest values to the front, and returns the lowest of them.
fn nth_highest(values: &mut [f32], n: usize) -> f32 {
    *values.select_nth_unstable_by(n - 1, |a, b| b.total_cmp(a)).1
}

/// The lowest of the fewest weights that add up to `needed`, found by halving.
fn edge_of_nucleus(mut weights: &mut [f32], mut needed: f64) -> f32 {
    while weights.len() > 1 {
        let half = weights.len() / 2;
        nth_highest(weights, half);
        let (higher, lower) = weights.split_at_mut(half);
        let mass: f64 = higher.iter().copied().map(f64::from).sum();
        (weights, needed) = if mass >= needed { (higher, needed) } else { (lower, needed - mass) };
    }
    weights.first().copied().unwrap_or(1.0)
}

#[cfg(test)]
mod tests;
