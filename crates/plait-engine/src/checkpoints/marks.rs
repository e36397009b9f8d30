//! Where reading a prompt leaves checkpoints.

use super::Odds;

/// Stopping for a checkpoint costs about as much as reading this many tokens.
pub(crate) const WORTH_A_STOP: usize = 16;
/// Boundaries in the middle of a prompt get a stop if they are this far apart.
const BOUNDARY_GAP: usize = 32 * WORTH_A_STOP;
/// The least and the most tokens between checkpoints at intervals.
const INTERVALS: (usize, usize) = (64, 4096);

/// The positions at which one request's steps must end, and those at which they may as well leave
/// a checkpoint.
#[derive(Default)]
pub(crate) struct Marks {
    stops: Vec<usize>,
    /// The latest checkpoint, if any are wanted at intervals.
    latest: Option<usize>,
}

impl Marks {
    /// For reading from `start` to `end`, given where the prompt `parted` from an earlier one.
    pub fn new(start: usize, end: usize, boundaries: &[usize], parted: usize) -> Self {
        // The last token is always read again, for its logits.
        let mut marks = Self { stops: vec![end - 1], latest: Some(start) };
        let likely = [boundaries.first(), Some(&parted)].into_iter().flatten();
        let likely = likely.filter(|&&position| position >= start + WORTH_A_STOP);
        likely.chain(boundaries.last()).for_each(|&position| marks.add(position.min(end - 1)));
        for &boundary in boundaries.iter().rev().filter(|&&boundary| boundary < end) {
            let is_far = |other: &usize| other.abs_diff(boundary) >= BOUNDARY_GAP;
            if is_far(&start) && marks.stops.iter().all(is_far) {
                marks.add(boundary);
            }
        }
        marks
    }

    pub fn add(&mut self, position: usize) {
        if let Err(index) = self.stops.binary_search(&position) {
            self.stops.insert(index, position);
        }
    }

    /// The first position after `position` that no step may pass.
    pub fn next_stop(&self, position: usize) -> Option<usize> {
        self.stops.get(self.stops.partition_point(|&stop| stop <= position)).copied()
    }

    /// Whether a step that ends at `position`, short of the prompt's `end`, leaves a checkpoint.
    /// Intervals halve toward the end, where prompts most often part, and never cut a step short.
    pub fn claim(&mut self, position: usize, end: usize) -> Option<Odds> {
        let latest = self.latest.as_mut()?;
        let odds = if self.stops.binary_search(&position).is_ok() {
            Odds::Good
        } else if position - *latest >= (end - position).clamp(INTERVALS.0, INTERVALS.1) {
            Odds::Long
        } else {
            return None;
        };
        *latest = position;
        Some(odds)
    }
}
