//! What a step costs, by its rows.

use std::time::Duration;

use plait_plan::DRAFT_STEP_ROWS;

/// The share of each surprise that is taken to be real.
const LEARNING: f32 = 0.15;
/// A step that is further than this from its forecast, as a logarithm, was probably interrupted.
const MOST_SURPRISE: f32 = 0.35;

/// Costs in steps of one row. Only neighbouring steps are compared, so that neither a growing
/// context nor a busy machine is mistaken for the cost of rows.
#[derive(Debug)]
pub struct Costs {
    /// By rows, the logarithm of the cost.
    logs: [f32; DRAFT_STEP_ROWS + 1],
    /// The rows and seconds of the last step.
    last: Option<(usize, f32)>,
    /// The seconds in a step of one row.
    unit: Option<f32>,
}

/// The first belief: reading the weights hides the work of a few rows, and then each adds its own.
fn believed_log(rows: usize) -> f32 {
    let cost = |rows: usize| (0.18 * rows as f32).hypot(1.0) + 0.02 * rows as f32;
    (cost(rows.max(1)) / cost(1)).ln()
}

impl Costs {
    pub fn new() -> Self {
        Self { logs: std::array::from_fn(believed_log), last: None, unit: None }
    }

    pub fn of(&self, rows: usize) -> f32 {
        self.logs[rows].exp()
    }

    /// Some time in steps of one row, once a step has been timed.
    pub fn in_steps(&self, time: Duration) -> Option<f32> {
        self.unit.map(|unit| time.as_secs_f32() / unit)
    }

    pub fn record(&mut self, rows: usize, elapsed: Duration) {
        if !(1..=DRAFT_STEP_ROWS).contains(&rows) || elapsed.is_zero() {
            return;
        }
        let now = (rows, elapsed.as_secs_f32());
        match self.last.replace(now) {
            Some(last) if last.0 < rows => self.compare(last, now),
            Some(last) if last.0 > rows => self.compare(now, last),
            _ => {}
        }
        let unit = now.1 / self.of(rows);
        self.unit = Some(self.unit.map_or(unit, |old| old + LEARNING * (unit - old)));
    }

    /// Spreads a surprise over the rows between two steps, keeping more rows dearer than fewer.
    fn compare(&mut self, (few, short): (usize, f32), (many, long): (usize, f32)) {
        let surprise = (long / short).ln() - (self.logs[many] - self.logs[few]);
        let shift = LEARNING * surprise.clamp(-MOST_SURPRISE, MOST_SURPRISE);
        let climb = |rows: usize| believed_log(rows) - believed_log(few);
        for rows in few + 1..=DRAFT_STEP_ROWS {
            let moved = self.logs[rows] + shift * climb(rows.min(many)) / climb(many);
            let least_rise = 0.2 * (believed_log(rows) - believed_log(rows - 1));
            self.logs[rows] = moved.max(self.logs[rows - 1] + least_rise);
        }
    }
}

/// Compares drafts for one request in one step.
#[derive(Clone, Copy)]
pub struct Budget<'a> {
    pub costs: &'a Costs,
    /// The most rows that the request may use, its root included.
    pub most: usize,
    /// The step's other rows.
    pub others: usize,
}

impl Budget<'_> {
    /// How much faster than with no draft the step yields tokens, if the request's `rows` are
    /// expected to yield `tokens` and take `drafting` steps to guess.
    pub fn speed(&self, rows: usize, tokens: f32, drafting: f32) -> f32 {
        let speed = |tokens: f32, cost: f32| (self.others as f32 + tokens) / cost;
        speed(tokens, self.costs.of(self.others + rows) + drafting)
            / speed(1.0, self.costs.of(self.others + 1))
    }
}
