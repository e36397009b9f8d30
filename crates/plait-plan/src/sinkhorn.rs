//! Balancing a small matrix. It has no use for vectors, so host backends share this code.

/// Turns a square of logits into weights whose rows and columns each sum to nearly one.
#[derive(Clone, Copy, Debug)]
pub struct Sinkhorn {
    /// The side of the square.
    pub size: usize,
    /// Each normalises the rows and then the columns. The first uses a softmax for the rows.
    pub rounds: usize,
    /// Added to every divisor, and to the result of the softmax.
    pub epsilon: f32,
}

impl Sinkhorn {
    /// Writes one token's weights.
    pub fn apply(&self, logits: &[f32], weights: &mut [f32]) {
        let Self { size, rounds, epsilon } = *self;
        for (logits, row) in logits.chunks(size).zip(weights.chunks_mut(size)) {
            let peak = logits.iter().copied().fold(f32::MIN, f32::max);
            row.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = (logit - peak).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|weight| *weight = *weight / total + epsilon);
        }
        for pass in 1..2 * rounds {
            let (apart, step) = if pass % 2 == 0 { (size, 1) } else { (1, size) };
            for line in 0..size {
                let cells = (0..size).map(|cell| line * apart + cell * step);
                let total = cells.clone().map(|cell| weights[cell]).sum::<f32>() + epsilon;
                cells.for_each(|cell| weights[cell] /= total);
            }
        }
    }
}
