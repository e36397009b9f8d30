//! Sums over part of a row, and the norms that need them.

use plait_plan::{Norm, NormKind};

use super::{Columns, Evaluator, PIECE};
use crate::trace::{F, Var, float, reduce, repeat, thread, threads};

impl Evaluator<'_> {
    /// The sum of a function of a value, over the `part` of it that holds `columns`.
    pub(super) fn total(
        &mut self,
        input: usize,
        part: usize,
        columns: Columns,
        map: &dyn Fn(F) -> F,
    ) -> F {
        let add = |a: F, b: F| a + b;
        let sum =
            |numbers: Vec<F>| numbers.into_iter().map(map).reduce(add).expect("there are columns");
        if part == self.setting.graph.nodes[input].width {
            let mut total = float(0.0);
            for turn in 0..part.div_ceil(threads() * PIECE) {
                let index = thread() + turn * threads();
                let own = self.piece(index, part, Some(turn));
                for (at, x) in self.clamped(input, own, part).into_iter().enumerate() {
                    total = total + (index * PIECE + at).is_below(part).float(map(x), 0.0);
                }
            }
            return reduce(total, threads(), add);
        }
        let (least, most) = columns.windows;
        if columns.count == PIECE && part.is_multiple_of(least) && most.is_multiple_of(part) {
            return reduce(sum(self.get(input, columns)), part / PIECE, add);
        }
        let (known, total) = (self.known.clone(), Var::new(float(0.0)));
        let count = if part.is_multiple_of(PIECE) { PIECE } else { 1 };
        repeat(0, part, count, |within| {
            let own = sum(self.get(
                input,
                Columns { count, ..Columns::one(columns.first / part * part + within) },
            ));
            total.update(|total| total + own);
        });
        self.known = known;
        total.get()
    }

    pub(super) fn normalise(&mut self, index: usize, norm: &Norm, columns: Columns) -> Vec<F> {
        let node = &self.setting.graph.nodes[index];
        let share = if norm.kind == NormKind::Unit { 1.0 } else { 1.0 / norm.part as f32 };
        let measure = |own: &mut Self| {
            let mut total =
                |map: &dyn Fn(F) -> F| own.total(node.inputs[0], norm.part, columns, map) * share;
            let mean = if norm.kind == NormKind::Layer { total(&|x| x) } else { float(0.0) };
            vec![mean, float(1.0) / (total(&|x| (x - mean) * (x - mean)) + norm.epsilon).sqrt()]
        };
        let gains = norm.gain.as_ref().map(|gain| self.constant(gain, columns));
        let x = self.get(node.inputs[0], columns);
        let measures =
            if norm.part == node.width { self.once(index, measure) } else { measure(self) };
        let normalised = x.into_iter().map(|x| (x - measures[0]) * measures[1]).enumerate();
        normalised.map(|(at, x)| gains.as_ref().map_or(x, |gains| x * gains[at])).collect()
    }
}
