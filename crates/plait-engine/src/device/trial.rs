//! Comparing one small block on a GPU with the CPU, since drivers have bugs.

use std::{
    fs,
    path::Path,
    sync::{Mutex, PoisonError},
};

use plait_cpu::{CpuOptions, Instructions};
use plait_plan::{
    Activation, Attention, CacheFormat, DeltaRule, HeadOrder, Log, Norm, NormKind, Op, Plan,
    Program, Settings, Source, Span, Stage, Value, Visible,
};
use plait_weights::{Format, Matrix};

use super::Gpu;
use crate::{Error, Result};

/// More than a draft has, so that a prefill's kernels run.
const PROMPT: usize = 70;
const WIDTH: usize = 256;
const HEADS: usize = 2;
const STATE_BYTES: usize = 4 << 20;
/// Of the squared error over the squared size. Rounding activations to 8 bits costs far less.
const TOLERANCE: f64 = 2e-3;
const OUTPUTS: [&str; 4] = ["norm", "matrix product", "attention", "delta rule"];

/// What has passed in this process.
static PASSED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Refuses a GPU that disagrees with the CPU. That one agrees is remembered in `kernels`.
pub fn check(gpu: &Gpu, kernels: Option<&Path>) -> Result<()> {
    let (version, arithmetic) = (env!("PLAIT_KERNEL_VERSION"), gpu.backend.arithmetic());
    let subject = format!("{gpu}, {}, {arithmetic}, kernels {version}\n", gpu.driver);
    let name = format!("passed-{:.32}", blake3::hash(subject.as_bytes()).to_hex());
    let record = kernels.map(|folder| folder.join(name));
    if record.as_ref().is_some_and(|record| record.exists()) {
        return Ok(());
    }
    let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
    if !passed.contains(&subject) {
        let problem = compare(gpu, kernels).unwrap_or_else(|error| Some(error.to_string()));
        if let Some(problem) = problem {
            let (gpu, driver) = (gpu.to_string(), gpu.driver.clone());
            return Err(Error::UnsoundGpu { gpu, driver, problem });
        }
        passed.push(subject.clone());
    }
    // Without the record, the next process only compares again.
    let _ = record.map(|record| fs::write(record, subject));
    Ok(())
}

/// The first disagreement, if there is one.
fn compare(gpu: &Gpu, kernels: Option<&Path>) -> plait_plan::Result<Option<String>> {
    let (plan, cache) = (block()?, CacheFormat::F16);
    let settings = Settings { exact: false, cache, context: PROMPT + 1, max_rows: PROMPT };
    let found = run(gpu.backend.compile(&plan, &settings, STATE_BYTES, kernels, None)?)?;
    let cpu = CpuOptions { threads: 1, instructions: Instructions::best(), stream_experts: false };
    let expected = run(plait_cpu::compile(&plan, &Settings { exact: true, ..settings }, &cpu)?)?;
    let labels = ["prefill", "decode"].into_iter().flat_map(|step| OUTPUTS.map(|op| (step, op)));
    Ok(labels.zip(found.iter().zip(&expected)).find_map(|((step, op), (found, expected))| {
        let square = |value: f32| f64::from(value).powi(2);
        let error = found.iter().zip(expected).map(|(a, b)| square(a - b)).sum::<f64>()
            / expected.iter().copied().map(square).sum::<f64>();
        let agrees = error <= TOLERANCE && found.len() == expected.len();
        let percent = 100.0 * error.sqrt();
        (!agrees).then(|| format!("its {op} in {step} differs from the CPU's by {percent:.0}%"))
    }))
}

/// Each output for a prompt, and then for one more token.
fn run(mut program: Box<dyn Program>) -> plait_plan::Result<Vec<Vec<f32>>> {
    let (mut state, mut outputs) = (program.new_state()?, Vec::new());
    for tokens in Vec::from_iter(0..=PROMPT as u32).chunks(PROMPT) {
        program.step(&mut [Span::new(&mut state, tokens, tokens.len())])?;
        outputs.extend((0..OUTPUTS.len()).map(|index| program.output(index).to_vec()));
    }
    Ok(outputs)
}

fn block() -> plait_plan::Result<Plan> {
    let (mut plan, head) = (Plan::default(), WIDTH / HEADS);
    let (keys, values) = (plan.add_log(Log::of_width(WIDTH))?, plan.add_log(Log::of_width(WIDTH))?);
    let state = plan.add_register(WIDTH * head);
    let mut push = |op, inputs: &[Value]| plan.push(op, inputs, Stage::Rest);
    let matrix = |format, rows, seed| Matrix::random(&format!("{seed}"), format, rows, WIDTH, seed);
    let linear = |format, rows, seed| Op::Linear { weights: matrix(format, rows, seed), groups: 1 };
    let norm = |kind, part| Op::Norm(Norm { kind, part, epsilon: 1e-6, gain: None });

    let embedded = push(Op::Embed(matrix(Format::Q8_0, PROMPT + 1, 0)), &[])?;
    let x = push(norm(NormKind::Rms, WIDTH), &[embedded])?;
    let query = push(linear(Format::Q4K, WIDTH, 1), &[x])?;
    let key = push(linear(Format::Q4K, WIDTH, 2), &[x])?;
    let value = push(linear(Format::Q6K, WIDTH, 3), &[x])?;
    let gate = push(linear(Format::Q8_0, HEADS, 4), &[x])?;
    push(Op::Append(keys), &[key])?;
    push(Op::Append(values), &[value])?;
    let attention = Attention {
        heads: HEADS,
        kv_heads: HEADS,
        value_width: head,
        scale: (head as f32).sqrt().recip(),
        sinks: None,
        sources: vec![Source { keys, values, visible: Visible::All }],
    };
    let attended = push(Op::Attention(attention), &[query])?;
    let gate = push(Op::Activate(Activation::Sigmoid), &[gate])?;
    let key = push(norm(NormKind::Unit, head), &[key])?;
    let rule = DeltaRule {
        key_heads: HEADS,
        value_heads: HEADS,
        key_width: head,
        value_width: head,
        order: HeadOrder::Grouped,
        state,
    };
    let recalled = push(Op::DeltaRule(rule), &[query, key, value, gate, gate])?;
    for output in [x, query, attended, recalled] {
        plan.add_output(output);
    }
    Ok(plan)
}
