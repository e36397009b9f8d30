//! The delta rule and RWKV's recurrence.
//!
//! A few threads hold each column of a head's state in their registers for a whole run, whose
//! tokens pass through shared memory a chunk at a time.

use std::array;

use plait_plan::{DeltaRule, HeadOrder, Op};

use super::{Job, Rows, Setting, dot, work};
use crate::{
    graph::Node,
    tables::{NOWHERE, Run, Shape},
    trace::{
        Buffer, Element, F, Pointer, Shared, U, Var, await_inputs, barrier, block, parameter,
        reduce, repeat, thread, when, word,
    },
};

const THREADS: usize = 128;
/// With fewer columns than this, a large device needs a group of threads for each.
const MANY_COLUMNS: usize = 4096;

/// The inputs of both operations, in order, and what the last two are in each.
const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const DECAY: usize = 3;
const RATE: usize = 4;
const PROBE: usize = 4;
const ERASE: usize = 5;

struct Recurrence {
    rule: DeltaRule,
    inputs: Vec<Rows>,
    /// The inputs that are as wide as a key, and those with one number for each head.
    vectors: Vec<usize>,
    scalars: Vec<usize>,
    /// The threads that share some columns, how many columns, and each one's runs of four in each.
    group: usize,
    columns: usize,
    quads: usize,
    chunk: usize,
}

/// With no `output`, it only brings the state up to date.
pub fn job<'a>(setting: Setting<'a>, node: &Node, op: &Op, output: Option<Rows>) -> Job<'a> {
    let (rule, vectors, scalars) = match *op {
        Op::DeltaRule(rule) if setting.input_width(node, DECAY) == rule.value_heads => {
            (rule, vec![QUERY, KEY], vec![DECAY, RATE])
        }
        Op::DeltaRule(rule) => (rule, vec![QUERY, KEY, DECAY], vec![RATE]),
        Op::Wkv(wkv) => {
            let (heads, order) = (node.width / wkv.head, HeadOrder::Grouped);
            let rule = DeltaRule {
                key_heads: heads,
                value_heads: heads,
                key_width: wkv.head,
                value_width: wkv.head,
                order,
                state: wkv.state,
            };
            (rule, vec![QUERY, KEY, DECAY, PROBE, ERASE], Vec::new())
        }
        _ => unreachable!("only these are recurrences"),
    };
    let all_quads = rule.key_width.div_ceil(4);
    let group = all_quads.next_power_of_two().min(8);
    let token_bytes = 16 * vectors.len() * all_quads.next_multiple_of(group) + 8 * THREADS;
    let most = if setting.graph.is_few() { 4 } else { 16 };
    let own = Recurrence {
        rule,
        inputs: (0..node.inputs.len()).map(|index| setting.input(node, index)).collect(),
        group,
        columns: if node.width >= MANY_COLUMNS { 2 } else { 1 },
        quads: all_quads.div_ceil(group),
        chunk: 1 << (setting.traits.shared_bytes / token_bytes).clamp(1, most).ilog2(),
        vectors,
        scalars,
    };
    let (parts, state) =
        (rule.value_width.div_ceil(own.width()), setting.layout.register(rule.state).start);
    let is_few = setting.graph.is_few();
    let grid = move |shape: Shape| [parts, rule.value_heads, shape.runs];
    Job::new("recur", THREADS, grid, move || own.run(state, output, is_few))
}

/// Four numbers of something `width` wide from `column` on, with zeros past its end.
fn load_quad(
    width: usize,
    column: U,
    quad: impl Fn(U) -> Pointer<4>,
    one: impl Fn(U) -> Pointer<1>,
) -> [F; 4] {
    if width.is_multiple_of(32) {
        return quad(column).get();
    }
    array::from_fn(|at| {
        (column + at).is_below(width).float(one((column + at).min(width - 1)).float(), 0.0)
    })
}

impl Recurrence {
    /// A block's columns.
    fn width(&self) -> usize {
        THREADS / self.group * self.columns
    }

    fn run(&self, register: usize, output: Option<Rows>, is_few: bool) {
        let (rule, run) = (self.rule, Run::load(block()[2]));
        let member = thread() % self.group;
        let own = |column: usize| thread() / self.group * self.columns + column;
        let column = |column: usize| block()[0] * self.width() + own(column);
        let place = |column: U| block()[1] * rule.value_width + column.min(rule.value_width - 1);
        let stored = |index: usize| parameter(register) + place(column(index)) * rule.key_width;
        let quads = || (0..self.quads).map(|quad| (member + quad * self.group) * 4);
        let state = (0..self.columns).map(|index| {
            let first = stored(index);
            let quad = |at: U| Buffer::State.far(run.registers) + (first + at) / 4;
            let one = |at: U| Buffer::State.far(run.registers) + (first + at);
            quads().flat_map(|at| load_quad(rule.key_width, at, quad, one)).map(Var::new).collect()
        });
        let state: Vec<Vec<Var<f32>>> = state.collect();
        let first_row = run.row(word(0));
        let row = |token: U| match is_few {
            true => run.row(token.min(run.len - 1)),
            false => first_row + token.min(run.len - 1),
        };
        let stage = Stage::new(self);
        await_inputs();

        let ahead: Vec<_> = stage.fetch(&row).into_iter().map(Var::new).collect();
        repeat(0, run.len, self.chunk, |first| {
            barrier();
            stage.put(ahead.iter().map(Var::get));
            barrier();
            when((first + self.chunk).is_below(run.len), || {
                let fetched = stage.fetch(&|token| row(first + self.chunk + token));
                ahead.iter().zip(fetched).for_each(|(held, number)| held.set(number));
            });
            let advance = |start: U, end: U, unrolled: usize| {
                repeat(start, end, unrolled, |token| {
                    let mut columns: Vec<Vec<F>> =
                        state.iter().map(|own| own.iter().map(Var::get).collect()).collect();
                    let step = |at: usize| self.step(&stage, token + at, &mut columns, &own);
                    let results: Vec<Vec<F>> = (0..unrolled).map(step).collect();
                    state
                        .iter()
                        .flatten()
                        .zip(columns.concat())
                        .for_each(|(held, new)| held.set(new));
                    let Some(output) = output else { return };
                    for (at, index) in
                        (0..unrolled).flat_map(|at| (0..self.columns).map(move |index| (at, index)))
                    {
                        when(member.is(0) & column(index).is_below(rule.value_width), || {
                            work(output.row(row(first + token + at)) + place(column(index)))
                                .set([results[at][index]]);
                        });
                    }
                });
            };
            let len = (run.len - first).min(self.chunk);
            let mut done = word(0);
            if !is_few {
                let unrolled = self.chunk.min(4);
                done = len / unrolled * unrolled;
                advance(word(0), done, unrolled);
            }
            advance(done, len, 1);
        });

        for (index, numbers) in state.iter().enumerate() {
            when(!run.target.is(NOWHERE) & column(index).is_below(rule.value_width), || {
                for (at, quad) in quads().zip(numbers.as_chunks::<4>().0) {
                    let (first, quad) = (stored(index) + at, quad.each_ref().map(Var::get));
                    if rule.key_width.is_multiple_of(32) {
                        (Buffer::State.far(run.target) + first / 4).set(quad);
                        continue;
                    }
                    for (next, number) in quad.into_iter().enumerate() {
                        let place = Buffer::State.far(run.target) + (first + next);
                        when((at + next).is_below(rule.key_width), || place.set([number]));
                    }
                }
            });
        }
    }

    /// Takes one token into the thread's part of its columns, and gives their outputs.
    fn step(
        &self,
        stage: &Stage,
        token: U,
        columns: &mut [Vec<F>],
        own: &dyn Fn(usize) -> U,
    ) -> Vec<F> {
        let vector = |input| {
            self.vectors.iter().position(|&own| own == input).map(|at| stage.vector(token, at))
        };
        let scalar = |input| {
            let index = self.scalars.iter().position(|&own| own == input)?;
            Some(stage.number(token, word(self.width() + index)))
        };
        let whole = |a: &[F], b: &[F]| reduce(dot(a, b), self.group, |a, b| a + b);
        let [query, key] = [QUERY, KEY].map(|input| vector(input).expect("both are vectors"));
        let (decays, decay, rate) = (vector(DECAY), scalar(DECAY), scalar(RATE));
        let (probe, erase) = (vector(PROBE), vector(ERASE));
        let outputs = columns.iter_mut().enumerate().map(|(index, column)| {
            let value = stage.number(token, own(index));
            let factor =
                |at: usize| decay.or(decays.as_ref().map(|all| all[at])).expect("there is a decay");
            let mut new: Vec<F> =
                column.iter().enumerate().map(|(at, &old)| old * factor(at)).collect();
            let mut add = |amount: F, row: &[F]| {
                new.iter_mut().zip(row).for_each(|(sum, x)| *sum = x.mul_add(amount, *sum))
            };
            match (rate, decay, probe.as_ref().zip(erase.as_ref())) {
                (_, _, Some((probe, erase))) => {
                    add(value, &key);
                    add(-whole(column, probe), erase);
                }
                (Some(rate), Some(decay), _) => {
                    add(rate * (-decay).mul_add(whole(column, &key), value), &key)
                }
                (rate, ..) => {
                    let decayed: Vec<F> =
                        column.iter().enumerate().map(|(at, &old)| old * factor(at)).collect();
                    add(
                        rate.expect("a delta rule has a rate") * (value - whole(&decayed, &key)),
                        &key,
                    );
                }
            }
            *column = new;
            whole(column, &query)
        });
        outputs.collect()
    }
}

/// A chunk of tokens in shared memory.
struct Stage<'a> {
    of: &'a Recurrence,
    vectors: Shared<4>,
    /// For each token, the block's values and then the scalars.
    numbers: Shared<1>,
}

impl<'a> Stage<'a> {
    fn new(of: &'a Recurrence) -> Self {
        Self {
            of,
            vectors: Shared::new(Element::Float, of.vectors.len() * of.chunk * of.group * of.quads),
            numbers: Shared::new(Element::Float, of.chunk * (of.width() + of.scalars.len())),
        }
    }

    fn vector(&self, token: U, index: usize) -> Vec<F> {
        let Recurrence { group, quads, chunk, .. } = *self.of;
        let first = self.vectors.at((token + index * chunk) * (group * quads) + thread() % group);
        (0..quads).flat_map(|quad| first.skip(quad * group).get()).collect()
    }

    fn number(&self, token: U, index: U) -> F {
        self.numbers.at(token * (self.of.width() + self.of.scalars.len()) + index).float()
    }

    /// The thread's share of `count` things for each token, as their indices.
    fn share(&self, count: usize) -> Vec<U> {
        (0..self.of.chunk * count).step_by(THREADS).map(|first| thread() + first).collect()
    }

    /// Starts to load the chunk whose tokens are in these rows.
    fn fetch(&self, row: &dyn Fn(U) -> U) -> Vec<F> {
        let (of, rule, head) = (self.of, self.of.rule, block()[1]);
        let key_head = match rule.order {
            HeadOrder::Grouped => head / (rule.value_heads / rule.key_heads),
            HeadOrder::Cyclic => head % rule.key_heads,
        };
        let (quads, numbers, mut all) =
            (of.group * of.quads, of.width() + of.scalars.len(), Vec::new());
        for &input in &of.vectors {
            let start = if input <= KEY { key_head } else { head } * rule.key_width;
            for index in self.share(quads) {
                let first = of.inputs[input].row(row(index / quads)) + start;
                all.extend(load_quad(
                    rule.key_width,
                    index % quads * 4,
                    |at| work(first + at),
                    |at| work(first + at),
                ));
            }
        }
        for index in self.share(numbers) {
            let (row, at) = (row(index / numbers), index % numbers);
            let column = (block()[0] * of.width() + at).min(rule.value_width - 1);
            let value = of.inputs[VALUE].row(row) + head * rule.value_width + column;
            let place = of.scalars.iter().enumerate().fold(value, |place, (scalar, &input)| {
                at.is(of.width() + scalar).word(of.inputs[input].row(row) + head, place)
            });
            all.extend(work::<1>(place).get());
        }
        all
    }

    fn put(&self, mut fetched: impl Iterator<Item = F>) {
        let (of, mut next) = (self.of, || fetched.next().expect("it was fetched"));
        let (quads, numbers) = (of.group * of.quads, of.width() + of.scalars.len());
        for vector in 0..of.vectors.len() {
            for index in self.share(quads) {
                let (place, quad) = (
                    self.vectors.at(index + vector * of.chunk * quads),
                    array::from_fn(|_| next()),
                );
                when(index.is_below(of.chunk * quads), || place.set(quad));
            }
        }
        for index in self.share(numbers) {
            let number = next();
            when(index.is_below(of.chunk * numbers), || self.numbers.at(index).set([number]));
        }
    }
}
