//! Passes over a row of logits, written so that the compiler turns them into vector code. No draw
//! uses the system's maths library, so a seed gives the same tokens on every machine.

use std::ops::Range;

use plait_plan::{PEAK_RUN, Program};

/// Rows of logits, and their [`Program::peaks`] if the backend found them.
#[derive(Clone, Copy)]
pub(crate) struct Logits<'a> {
    pub values: &'a [f32],
    pub peaks: Option<&'a [f32]>,
}

impl<'a> From<&'a [f32]> for Logits<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self { values, peaks: None }
    }
}

impl<'a> Logits<'a> {
    /// Those of the last step.
    pub fn of(program: &'a dyn Program) -> Self {
        Self { values: program.output(0), peaks: program.peaks() }
    }

    pub fn rows(self, rows: Range<usize>, vocabulary: usize) -> Self {
        let cut = |all: &'a [f32], width: usize| &all[rows.start * width..rows.end * width];
        let peaks = self.peaks.map(|peaks| cut(peaks, vocabulary.div_ceil(PEAK_RUN)));
        Self { values: cut(self.values, vocabulary), peaks }
    }

    pub fn are_finite(self) -> bool {
        all_finite(self.peaks.unwrap_or(self.values))
    }

    /// In a single row, the first of the highest.
    pub fn best(self) -> usize {
        let Some(peaks) = self.peaks else { return best(self.values) };
        let start = best(peaks) * PEAK_RUN;
        start + best(&self.values[start..self.values.len().min(start + PEAK_RUN)])
    }
}

const LANES: usize = 16;

/// Folds in independent lanes, and then folds those with `merge`.
#[inline]
fn fold(values: &[f32], start: f32, map: impl Fn(f32) -> f32, merge: fn(f32, f32) -> f32) -> f32 {
    let (runs, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for run in runs {
        lanes = std::array::from_fn(|lane| merge(lanes[lane], map(run[lane])));
    }
    let quarters: [f32; 4] = std::array::from_fn(|lane| {
        merge(merge(lanes[lane], lanes[lane + 4]), merge(lanes[lane + 8], lanes[lane + 12]))
    });
    quarters.into_iter().chain(rest.iter().copied().map(map)).fold(start, merge)
}

/// The sum of a function of each value.
#[inline]
pub(crate) fn sum(values: &[f32], map: impl Fn(f32) -> f32) -> f32 {
    fold(values, 0.0, map, |a, b| a + b)
}

/// The highest of some values, none of which is NaN.
#[inline]
pub(crate) fn peak(values: &[f32]) -> f32 {
    fold(values, f32::MIN, |value| value, |a, b| if a > b { a } else { b })
}

pub(crate) fn all_finite(values: &[f32]) -> bool {
    // Zero times an infinity or a NaN is NaN.
    sum(values, |value| value * 0.0) == 0.0
}

/// The index of the first of the highest values.
pub(crate) fn best(values: &[f32]) -> usize {
    const RUN: usize = 256;
    let (mut highest, mut start) = (f32::MIN, 0);
    for (index, run) in values.chunks(RUN).enumerate() {
        let peak = peak(run);
        if peak > highest {
            (highest, start) = (peak, index * RUN);
        }
    }
    start + values[start..].iter().position(|&value| value == highest).unwrap_or(0)
}

/// Fills `top` with the `count` likeliest tokens and their log-probabilities, and gives the number
/// that turns any logit into one by subtraction. Ties go to the lower token.
pub(crate) fn likeliest(logits: &[f32], count: usize, top: &mut Vec<(u32, f32)>) -> f32 {
    top.clear();
    let mut least = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (token, &logit) in (0..).zip(logits) {
        if logit > least {
            top.truncate(count - 1);
            top.insert(top.partition_point(|other| other.1 >= logit), (token, logit));
            least = top.get(count - 1).map_or(least, |last| last.1);
        }
    }
    let peak = peak(logits);
    let total = peak + sum(logits, |logit| exp(logit - peak)).ln();
    top.iter_mut().for_each(|(_, logit)| *logit -= total);
    total
}

/// `exp(x)` for `x <= 0`, within a few parts in a million down to `exp(-80)`, where it stays.
#[inline]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, which lands in the low bits.
    const ROUND: f32 = 1.5 * (1 << 23) as f32;
    let x = if x > -80.0 { x } else { -80.0 };
    let rounded = x * std::f32::consts::LOG2_E + ROUND;
    let rest = x - (rounded - ROUND) * std::f32::consts::LN_2;
    let series = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]
        .into_iter()
        .fold(1.0 / 720.0, |sum: f32, term| sum * rest + term);
    f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_close_to_the_real_one() {
        assert_eq!(exp(0.0), 1.0);
        assert_eq!(exp(f32::NEG_INFINITY), exp(-80.0));
        for x in (0..80_000).map(|step| step as f32 * -0.001) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 5e-6, "at {x}");
        }
    }

    #[test]
    fn every_position_is_looked_at() {
        for position in 0..550 {
            let mut values = [-1.0; 550];
            values[position..].fill(f32::MAX);
            assert_eq!(best(&values), position);
            assert!(all_finite(&values));
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                values[position] = bad;
                assert!(!all_finite(&values));
            }
        }
    }
}
