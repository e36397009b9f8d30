//! Operations that read or write a sequence's state.

use super::{add_scaled, dot, narrow, softmax, stretched, widen};
use crate::{
    Attention, DeltaRule, HostMemory, LogId, Pool, Ranking, RegisterId, Select, Source, State,
    StateLayout, Visible, Wkv,
};

/// A sequence's state, as the token at `position` finds it.
pub struct Sequence<'a> {
    pub layout: &'a StateLayout,
    pub memory: &'a mut HostMemory,
    pub state: &'a State,
    pub position: usize,
}

impl Sequence<'_> {
    pub fn register(&mut self, register: RegisterId) -> &mut [f32] {
        let all = bytemuck::cast_slice_mut(self.memory.bytes_mut(self.state.registers()));
        &mut all[self.layout.register(register)]
    }

    fn entry(&self, id: LogId, index: usize) -> Vec<f64> {
        let (log, format) = self.layout.log(id);
        let mut entry = vec![0.0; log.width];
        let stored = self.memory.bytes(self.state.entry(id, index));
        format.decode(stored, log.width, 0..log.width, &mut entry);
        widen(&entry)
    }

    pub fn append(&mut self, id: LogId, row: &[f64]) {
        let (log, format) = self.layout.log(id);
        if let Some(index) = log.written_by(self.position) {
            format.encode(&narrow(row), self.memory.bytes_mut(self.state.entry(id, index)));
        }
    }

    pub fn convolve(&mut self, taps: &[f32], history: RegisterId, x: &[f64]) -> Vec<f64> {
        let history = self.register(history);
        let inputs = [&widen(history), x].concat();
        history.copy_from_slice(&narrow(&inputs[x.len()..]));
        let mut total = vec![0.0; x.len()];
        for (i, (&tap, input)) in taps.iter().zip(inputs).enumerate() {
            total[i % x.len()] += f64::from(tap) * input;
        }
        total
    }

    /// A register holds each `S` column after column.
    pub fn delta_rule(&mut self, rule: &DeltaRule, inputs: &[&[f64]]) -> Vec<f64> {
        let &[query, key, value, decay, rate] = inputs else { unreachable!("the plan checked") };
        let width = rule.key_width;
        let columns = self.register(rule.state).chunks_mut(width).zip(value).enumerate();
        let outputs = columns.map(|(index, (stored, value))| {
            let head = index / rule.value_width;
            let [query, key] = [query, key].map(|x| &x[rule.key_head(head) * width..][..width]);
            let decay = |i| stretched(decay, rule.value_heads * width, head * width + i);
            let mut column: Vec<f64> =
                (0..width).map(|i| f64::from(stored[i]) * decay(i)).collect();
            let correction = rate[head] * (value - dot(&column, key));
            add_scaled(&mut column, correction, key);
            stored.copy_from_slice(&narrow(&column));
            dot(&column, query)
        });
        outputs.collect()
    }

    pub fn wkv(&mut self, op: Wkv, inputs: &[&[f64]]) -> Vec<f64> {
        let &[query, key, value, decay, probe, erase] = inputs else {
            unreachable!("the plan checked")
        };
        let columns = self.register(op.state).chunks_mut(op.head).zip(value).enumerate();
        let outputs = columns.map(|(index, (stored, &value))| {
            let head = index / op.head * op.head..;
            let [query, key, decay, probe, erase] =
                [query, key, decay, probe, erase].map(|x| &x[head.clone()]);
            let old = widen(stored);
            let mut column: Vec<f64> =
                old.iter().zip(decay).map(|(old, decay)| old * decay).collect();
            add_scaled(&mut column, -dot(&old, probe), erase);
            add_scaled(&mut column, value, key);
            stored.copy_from_slice(&narrow(&column));
            dot(&column, query)
        });
        outputs.collect()
    }

    pub fn pool(&self, op: &Pool) -> Vec<f64> {
        let whole = self.layout.log(op.values).0.width;
        let width = whole / op.blocks;
        let read = |(index, part): (usize, usize)| {
            let mut scores = vec![0.0; whole];
            if let Some(weighting) = &op.scores {
                scores = widen(&weighting.bias[index % op.stride * whole..][..whole]);
                add_scaled(&mut scores, 1.0, &self.entry(weighting.log, index));
            }
            [scores, self.entry(op.values, index)].map(|row| row[part * width..].to_vec())
        };
        let entries: Vec<[Vec<f64>; 2]> = op.entries(self.position).map(read).collect();
        let average = |column: usize| {
            let (scores, values): (Vec<f64>, Vec<f64>) =
                entries.iter().map(|[scores, values]| (scores[column], values[column])).unzip();
            dot(&softmax(&scores), &values)
        };
        (0..width).map(average).collect()
    }

    pub fn select(&self, op: &Select, query: &[f64], weights: Option<&[f64]>) -> Vec<f64> {
        let score = |index| {
            let key = self.entry(op.keys, index);
            let heads = query.chunks(key.len()).map(|head| dot(head, &key));
            match weights {
                Some(weights) => heads.zip(weights).map(|(x, weight)| weight * x.max(0.0)).sum(),
                None => dot(query, &key),
            }
        };
        let candidates = op.candidates(&self.layout.log(op.keys).0, self.position);
        let scores = narrow(&candidates.map(score).collect::<Vec<f64>>());
        let mut selection = vec![0.0; op.count + usize::from(op.ranking == Ranking::Chunks)];
        op.choose(&scores, &mut scores.clone(), &mut selection);
        widen(&selection)
    }

    fn visible(&self, source: &Source, selection: &[f64]) -> Vec<usize> {
        let logged = source.logged(&self.layout.log(source.keys).0, self.position);
        let counts = |index: &usize| match source.visible {
            Visible::All | Visible::Earlier => true,
            Visible::Selected(run) => selection.contains(&((index / run) as f64)),
        };
        logged.filter(counts).collect()
    }

    pub fn attend(&self, op: &Attention, query: &[f64], selection: Option<&[f64]>) -> Vec<f64> {
        let entries = op.sources.iter().flat_map(|source| {
            let visible = self.visible(source, selection.unwrap_or_default()).into_iter();
            visible.map(|index| [source.keys, source.values].map(|log| self.entry(log, index)))
        });
        let entries: Vec<[Vec<f64>; 2]> = entries.collect();
        let mut output = vec![0.0; op.heads * op.value_width];
        let heads = query.chunks(query.len() / op.heads).zip(output.chunks_mut(op.value_width));
        for (head, (query, output)) in heads.enumerate() {
            let start = |entry: &[f64]| head / (op.heads / op.kv_heads) * entry.len() / op.kv_heads;
            let scores = entries.iter().map(|[key, _]| dot(query, &key[start(key)..]));
            let sink = op.sinks.as_ref().map(|sinks| f64::from(sinks[head]));
            let scores: Vec<f64> = scores.map(|x| x * f64::from(op.scale)).chain(sink).collect();
            for (weight, [_, value]) in softmax(&scores).into_iter().zip(&entries) {
                add_scaled(output, weight, &value[start(value)..]);
            }
        }
        output
    }
}
