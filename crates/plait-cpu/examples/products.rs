//! Times matrix products alone, on weights larger than any cache.
//!
//! `cargo run --release --example products -- INSTRUCTIONS THREADS ROWS,ROWS,... FORMAT...`

use std::{error::Error, time::Instant};

use plait_cpu::{CpuOptions, compile};
use plait_plan::{CacheFormat, Op, Plan, Settings, Span, Stage};
use plait_weights::{Format, Matrix};

const WIDTH: usize = 4096;
const MATRICES: usize = 12;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [instructions, threads, rows, formats @ ..] = &arguments[..] else {
        return Err("expected INSTRUCTIONS THREADS ROWS,ROWS,... FORMAT...".into());
    };
    let options = CpuOptions {
        threads: threads.parse()?,
        instructions: instructions.parse()?,
        stream_experts: false,
    };
    let settings =
        Settings { exact: false, cache: CacheFormat::F16, context: 1 << 20, max_rows: 512 };
    for format in formats {
        let (format, mut plan): (Format, _) = (format.parse()?, Plan::default());
        let table = Matrix::random("table", Format::F32, 1, WIDTH, 0).to_f32();
        let mut x =
            plan.push(Op::Embed(Matrix::from_f32("table", 1, WIDTH, &table)), &[], Stage::Rest)?;
        for seed in 0..MATRICES as u64 {
            let weights = Matrix::random("weights", format, WIDTH, WIDTH, seed);
            x = plan.push(Op::Linear { weights, groups: 1 }, &[x], Stage::Projections)?;
        }
        plan.add_output(x);
        let mut program = compile(&plan, &settings, &options)?;
        let mut state = program.new_state()?;
        print!("{format:8}");
        for rows in rows.split(',') {
            let tokens = vec![0; rows.parse()?];
            let (started, mut best) = (Instant::now(), f64::MAX);
            while started.elapsed().as_secs_f64() < 0.6 {
                program.step(&mut [Span::new(&mut state, &tokens, tokens.len())])?;
                best = best.min(program.take_times()[Stage::Projections as usize].as_secs_f64());
            }
            let weights = MATRICES * WIDTH * WIDTH;
            let [operations, bytes] = [2 * weights * tokens.len(), format.bytes_for(weights)]
                .map(|n| n as f64 / best / 1e9);
            print!(" | {rows}: {operations:4.0} GOP/s {bytes:4.1} GB/s");
        }
        println!();
    }
    Ok(())
}
