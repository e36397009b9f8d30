use std::panic::{self, AssertUnwindSafe};

use plait_plan::{
    CacheFormat, Interpreter, Log, LogId, Op, Plan, Program, Settings, Span, Stage, State, Value,
    Vector,
};
use plait_weights::{Format, Matrix};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::backend::Backend;

/// Rounding uniform inputs to 8 bits costs 1 / 254².
pub const ROUNDED: f64 = 4e-5;
pub const EXACT: f64 = 1e-11;

/// Backends choose kernels by the rows in a step.
pub const STEP_SIZES: [usize; 7] = [1, 3, 9, 33, 64, 70, 300];
pub const STEP_TOKENS: usize = 480;

/// The most rows that a neighbour adds to a step.
const CROWD: usize = 3;

pub type Outputs = Vec<Vec<f32>>;

/// A plan under construction, whose inputs are random rows: token `i` reads row `i`.
pub struct Case {
    pub plan: Plan,
    pub rng: StdRng,
    pub tokens: usize,
    pub settings: Settings,
    /// How many of the tokens only fill the state.
    pub prompt: usize,
}

impl Case {
    pub fn new(seed: u64, tokens: usize) -> Self {
        let settings = Settings {
            exact: true,
            cache: CacheFormat::F32,
            context: 2 * tokens,
            max_rows: 2 * tokens,
        };
        let rng = StdRng::seed_from_u64(seed);
        Self { plan: Plan::default(), rng, tokens, settings, prompt: 0 }
    }

    pub fn vector(&mut self, len: usize, low: f32, high: f32) -> Vector {
        (0..len).map(|_| self.rng.random_range(low..high)).collect()
    }

    pub fn table(&mut self, values: &[f32]) -> Value {
        let table = Matrix::from_f32("input", self.tokens, values.len() / self.tokens, values);
        self.push(Op::Embed(table), &[])
    }

    pub fn input(&mut self, width: usize, low: f32, high: f32) -> Value {
        let values = self.vector(self.tokens * width, low, high);
        self.table(&values)
    }

    pub fn push(&mut self, op: Op, inputs: &[Value]) -> Value {
        self.plan.push(op, inputs, Stage::Rest).unwrap()
    }

    pub fn output(&mut self, op: Op, inputs: &[Value]) -> Value {
        let value = self.push(op, inputs);
        self.plan.add_output(value);
        value
    }

    pub fn matrix(&mut self, format: Format, rows: usize, columns: usize) -> Matrix {
        Matrix::random("weights", format, rows, columns, self.rng.random())
    }

    /// A log of a value's rows.
    pub fn log(&mut self, value: Value, stride: usize, window: Option<usize>) -> LogId {
        let log = Log { stride, window, ..Log::of_width(self.plan.width(value)) };
        let id = self.plan.add_log(log).unwrap();
        self.push(Op::Append(id), &[value]);
        id
    }

    pub fn compile(&self, backend: &Backend) -> Box<dyn Program> {
        backend.compile(&self.plan, &self.settings)
    }

    /// Every output of every token after the prompt. With `crowded`, another sequence shares each
    /// step.
    pub fn run(&self, program: &mut dyn Program, chunks: &[usize], crowded: bool) -> Outputs {
        let tokens: Vec<u32> = (0..self.tokens as u32).collect();
        let [mut state, mut other]: [State; 2] = [(); 2].map(|()| program.new_state().unwrap());
        for tokens in tokens[..self.prompt].chunks(self.settings.max_rows) {
            program.step(&mut [Span::new(&mut state, tokens, 0)]).unwrap();
        }
        let mut outputs = vec![Vec::new(); self.plan.outputs().len()];
        for &chunk in chunks.iter().cycle() {
            let rest = &tokens[state.position()..];
            let Some(ours) = rest.chunks(chunk).next() else { break };
            let mut spans = vec![Span::new(&mut state, ours, ours.len())];
            if crowded {
                let theirs = &tokens[tokens.len() - ours.len().min(CROWD)..];
                spans.insert(0, Span::new(&mut other, theirs, 0));
            }
            program.step(&mut spans).unwrap();
            outputs.iter_mut().enumerate().for_each(|(i, all)| all.extend(program.output(i)));
        }
        [state, other].into_iter().try_for_each(|state| program.release(state)).unwrap();
        outputs
    }

    /// Gives `test` each backend, its program, and the interpreter's outputs.
    fn compare(&self, test: impl Fn(&Backend, &mut dyn Program, &Outputs)) {
        let mut known: Option<(Settings, Outputs)> = None;
        each(Backend::all(), |backend| {
            let mut program = self.compile(&backend.with_threads(1));
            // A backend may keep logs of odd widths in a more precise format.
            let log = self.plan.logs().iter().position(|log| !log.exact).map(LogId);
            let cache = log.map_or(self.settings.cache, |log| program.storage().0.log(log).1);
            let settings = Settings { cache, ..self.settings };
            known.take_if(|(earlier, _)| *earlier != settings);
            let (_, expected) = known.get_or_insert_with(|| {
                let mut interpreter = Interpreter::new(&self.plan, &settings);
                (settings, self.run(&mut interpreter, &[self.tokens], false))
            });
            test(&backend, &mut *program, expected);
        });
    }

    /// Checks the normalised mean squared error from the interpreter, and that chunks, threads and
    /// neighbours change no bit where the backend promises so.
    pub fn check(&self, what: &str, tolerance: f64) {
        self.compare(|backend, program, expected| {
            let mut agreeing = |chunks: &[usize], crowded| {
                let outputs = self.run(program, chunks, crowded);
                for (index, (ours, expected)) in outputs.iter().zip(expected).enumerate() {
                    let what = format!("{what}, output {index}, {backend}, chunks of {chunks:?}");
                    assert_close(ours, expected, tolerance, &what);
                }
                outputs
            };
            let (rows, longest) = (self.tokens - self.prompt, backend.same_bits_rows());
            let whole = bits(&agreeing(&[rows.min(longest)], false));
            if rows > longest {
                agreeing(&[rows], false);
                agreeing(&[7, 1, 70, 2], true);
            }
            let mut threaded = backend.cpu().map(|_| self.compile(&backend.with_threads(3)));
            let program = threaded.as_deref_mut().map_or(program, |threaded| threaded);
            for (chunks, crowded) in
                [(&[1][..], false), (&[7, 1, 70.min(longest - CROWD), 2], true)]
            {
                let same = bits(&self.run(program, chunks, crowded)) == whole;
                assert!(same, "{what}, {backend}: chunks of {chunks:?} change the result");
            }
        });
    }

    /// Checks the error of each of [`STEP_SIZES`] by itself, in a case of [`STEP_TOKENS`] tokens.
    pub fn check_step_sizes(&self, what: &str, tolerance: f64) {
        self.compare(|backend, program, expected| {
            let outputs = self.run(program, &STEP_SIZES, false);
            each(outputs.iter().zip(expected).enumerate(), |(index, (ours, expected))| {
                let (width, mut end) = (ours.len() / STEP_TOKENS, 0);
                each(STEP_SIZES, |rows| {
                    let step = end..end + rows * width;
                    end = step.end;
                    let what = format!("{what}, output {index}, {backend}, {rows} rows");
                    assert_close(&ours[step.clone()], &expected[step], tolerance, &what);
                });
            });
        });
    }
}

/// Tests every item, even after one has failed, so that one run shows every fault.
pub fn each<T>(items: impl IntoIterator<Item = T>, mut test: impl FnMut(T)) {
    let run = |item| panic::catch_unwind(AssertUnwindSafe(|| test(item))).err();
    if let Some(failure) = items.into_iter().filter_map(run).last() {
        panic::resume_unwind(failure);
    }
}

pub fn assert_close(ours: &[f32], expected: &[f32], tolerance: f64, what: &str) {
    let error = squared_error(ours, expected);
    let gap = |i: &usize| (ours[*i] - expected[*i]).abs();
    let worst = (0..ours.len()).rev().max_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap();
    let (found, right, count) = (ours[worst], expected[worst], ours.len());
    assert!(error <= tolerance, "{what}: {error:e}; {worst} of {count} is {found}, not {right}");
}

pub fn bits(outputs: &[Vec<f32>]) -> Vec<u32> {
    outputs.iter().flatten().map(|value| value.to_bits()).collect()
}

pub fn squared_error(ours: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(ours.len(), expected.len());
    let error: f64 = ours.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    error / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().max(1e-300)
}
