use plait_cpu::{CpuOptions, Instructions, compile};
use plait_plan::{
    CacheFormat, Interpreter, Op, Plan, Program, Settings, Span, Stage, State, Value, Vector,
};
use plait_weights::Matrix;
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// A plan under construction, whose inputs are random rows: token `i` reads row `i`.
pub struct Case {
    pub plan: Plan,
    pub rng: StdRng,
    pub tokens: usize,
    pub settings: Settings,
    pub stream_experts: bool,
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
        Self { plan: Plan::default(), rng, tokens, settings, stream_experts: false }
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

    pub fn compile(&self, instructions: Instructions, threads: usize) -> Box<dyn Program> {
        let options = CpuOptions { threads, instructions, stream_experts: self.stream_experts };
        compile(&self.plan, &self.settings, &options).unwrap()
    }

    /// Every output of every token. With `crowded`, another sequence shares each step.
    pub fn run(&self, program: &mut dyn Program, chunks: &[usize], crowded: bool) -> Vec<Vec<f32>> {
        let tokens: Vec<u32> = (0..self.tokens as u32).collect();
        let [mut state, mut other]: [State; 2] = [(); 2].map(|()| program.new_state().unwrap());
        let mut outputs = vec![Vec::new(); self.plan.outputs().len()];
        for &chunk in chunks.iter().cycle() {
            let rest = &tokens[state.position()..];
            let Some(ours) = rest.chunks(chunk).next() else { break };
            let mut spans = vec![Span::new(&mut state, ours, ours.len())];
            if crowded {
                let theirs = &tokens[tokens.len() - ours.len().min(3)..];
                spans.insert(0, Span::new(&mut other, theirs, 0));
            }
            program.step(&mut spans).unwrap();
            outputs.iter_mut().enumerate().for_each(|(i, all)| all.extend(program.output(i)));
        }
        program.release(state).unwrap();
        outputs
    }

    /// Checks the normalised mean squared error from the interpreter, and that chunks, threads and
    /// neighbours change no bit.
    pub fn check(&self, what: &str, tolerance: f64) {
        let mut interpreter = Interpreter::new(&self.plan, &self.settings);
        let expected = self.run(&mut interpreter, &[self.tokens], false);
        for instructions in Instructions::available() {
            let whole = self.run(&mut *self.compile(instructions, 1), &[self.tokens], false);
            for (index, (ours, expected)) in whole.iter().zip(&expected).enumerate() {
                let error = squared_error(ours, expected);
                assert!(error <= tolerance, "{what}, output {index}, {instructions}: {error:e}");
            }
            let mut threaded = self.compile(instructions, 3);
            for (chunks, crowded) in [(&[1][..], false), (&[7, 1, 70, 2], true)] {
                let same = bits(&self.run(&mut *threaded, chunks, crowded)) == bits(&whole);
                assert!(same, "{what}, {instructions}: chunks of {chunks:?} change the result");
            }
        }
    }
}

pub fn bits(outputs: &[Vec<f32>]) -> Vec<u32> {
    outputs.iter().flatten().map(|value| value.to_bits()).collect()
}

pub fn squared_error(ours: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(ours.len(), expected.len());
    let error: f64 = ours.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    error / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
}
