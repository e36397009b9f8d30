/// A mean that starts from a belief and follows recent evidence.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    mean: f32,
    weight: f32,
}

impl Rate {
    /// The belief counts as this many observations.
    const FIRST_WEIGHT: f32 = 6.0;
    const MOST_WEIGHT: f32 = 64.0;

    pub fn new(belief: f32) -> Self {
        Self { mean: belief, weight: Self::FIRST_WEIGHT }
    }

    pub fn get(self) -> f32 {
        self.mean
    }

    pub fn record(&mut self, value: impl Into<f32>) {
        self.weight = (self.weight + 1.0).min(Self::MOST_WEIGHT);
        self.mean += (value.into() - self.mean) / self.weight;
    }
}
