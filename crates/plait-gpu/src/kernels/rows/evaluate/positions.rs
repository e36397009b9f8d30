//! Operations that depend on a token's position or on earlier tokens.

use plait_plan::{Pairing, Pool, RegisterId, Rope, Vector};

use super::{Columns, Evaluator, PIECE};
use crate::{
    graph::Node,
    kernels::logs::LogView,
    trace::{F, U, float, repeat, vars, word},
};

impl Evaluator<'_> {
    pub(super) fn turn(
        &mut self,
        node: &Node,
        Rope { head, start, pairing }: Rope,
        columns: Columns,
    ) -> Option<Vec<F>> {
        let (&[input, angles], count) = (node.inputs.first_chunk()?, columns.count);
        let pairs = self.setting.graph.nodes[angles].width / 2;
        let apart = if let Pairing::Apart(distance) = pairing { distance } else { 1 };
        let sizes =
            head | start | if pairing == Pairing::Adjacent { 2 * pairs } else { pairs | apart };
        if columns.straddle(sizes) {
            return None;
        }
        let (x, within) = (self.get(input, columns), columns.first % head - start);
        let (is_second, pair) = match pairing {
            Pairing::Adjacent => ((within % 2).is(1), within / 2),
            Pairing::Apart(_) => {
                (!within.is_below(apart), within.is_below(apart).word(within, within - apart))
            }
        };
        let (turns, is_within_piece) =
            (pair.is_below(pairs), pairing == Pairing::Adjacent && count > 1);
        let pair = turns.word(pair, 0);
        let mut angle = |first: U| -> Vec<F> {
            match is_within_piece {
                true => (0..PIECE / 2)
                    .flat_map(|at| self.get(angles, Columns::one(first + at)).repeat(2))
                    .collect(),
                false => self.get(angles, Columns { count, ..Columns::one(first) }),
            }
        };
        let (cosines, sines) = (angle(pair), angle(pair + pairs));
        let partners = if is_within_piece {
            (0..PIECE).map(|at| if at % 2 == 0 { -x[at + 1] } else { x[at - 1] }).collect()
        } else {
            let first = turns
                .word(is_second.word(columns.first - apart, columns.first + apart), columns.first);
            let least = if columns.windows.0 == 1 { head } else { head * columns.windows.0 };
            let partners =
                self.get(input, Columns { first, count, windows: (least, columns.windows.1) });
            partners.into_iter().map(|x| is_second.float(x, -x)).collect::<Vec<F>>()
        };
        Some(
            (0..count)
                .map(|at| turns.float(partners[at].mul_add(sines[at], x[at] * cosines[at]), x[at]))
                .collect(),
        )
    }

    pub(super) fn convolve(
        &mut self,
        node: &Node,
        taps: &Vector,
        history: RegisterId,
        columns: Columns,
    ) -> Vec<F> {
        let (input, depth) =
            (&self.setting.graph.nodes[node.inputs[0]], taps.len() / node.width - 1);
        let mut sums = vec![float(0.0); columns.count];
        for age in (0..=depth).rev() {
            let at = |row: U| Columns { first: columns.first + row * node.width, ..columns };
            let x = if age == 0 {
                self.get(node.inputs[0], columns)
            } else {
                let recent = self.load(input, self.ancestors[age - 1], columns);
                let held =
                    self.register(history, at((self.facts.depth + (depth - age)).min(depth - 1)));
                held.into_iter()
                    .zip(recent)
                    .map(|(held, recent)| self.facts.depth.is_below(age).float(held, recent))
                    .collect()
            };
            let taps = self.constant(taps, at(word(depth - age)));
            sums = (0..columns.count).map(|at| taps[at].mul_add(x[at], sums[at])).collect();
        }
        sums
    }

    pub(super) fn pool(&self, width: usize, op: &Pool, columns: Columns) -> Vec<F> {
        let (setting, position, count) = (self.setting, self.facts.position, columns.count);
        let view = |log| LogView::new(setting.layout, log, self.facts, setting.graph.is_few());
        let (values, scores) =
            (view(op.values), op.scores.as_ref().map(|scores| (view(scores.log), &scores.bias)));
        let end = position + 1;
        let start = (end % op.stride).is(0).word(end.saturating_sub(op.blocks * op.stride), end);
        let (peaks, totals, sums) =
            (vars(count, float(F::LOWEST)), vars(count, float(0.0)), vars(count, float(0.0)));
        // The entries of a batch are loaded together. A pool always has whole strides of them.
        let batch = 1 << op.stride.trailing_zeros().min(2);
        repeat(start, end, batch, |first| {
            let entries = (0..batch).map(|at| {
                let index = first + at;
                let column =
                    (word(op.blocks - 1) - (position - index) / op.stride) * width + columns.first;
                let read = |view: LogView| {
                    let entry = view.entry(index, index.is_below(end));
                    match count {
                        1 => vec![view.element(entry, column)],
                        _ => view.decode(&view.fetch(entry, column), column).floats().to_vec(),
                    }
                };
                let scores = scores.map_or(vec![float(0.0); count], |(view, bias)| {
                    let first = index % op.stride * (op.blocks * width) + column;
                    read(view)
                        .into_iter()
                        .zip(self.constant(bias, Columns { first, ..columns }))
                        .map(|(a, b)| a + b)
                        .collect()
                });
                (scores, read(values))
            });
            let entries: Vec<(Vec<F>, Vec<F>)> = entries.collect();
            for at in 0..count {
                let peak =
                    entries.iter().fold(peaks[at].get(), |peak, entry| peak.max(entry.0[at]));
                let kept = (peaks[at].get() - peak).exp();
                let (mut total, mut sum) = (totals[at].get() * kept, sums[at].get() * kept);
                for (scores, values) in &entries {
                    let weight = (scores[at] - peak).exp();
                    (total, sum) = (total + weight, weight.mul_add(values[at], sum));
                }
                [(&peaks, peak), (&totals, total), (&sums, sum)]
                    .into_iter()
                    .for_each(|(held, new)| held[at].set(new));
            }
        });
        (0..count).map(|at| sums[at].get() / totals[at].get().max(1.0)).collect()
    }
}
