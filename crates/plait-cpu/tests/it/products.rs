use plait_plan::{Activation, Expert, Experts, Gating, Op, Route, Scoring};
use plait_weights::{Format, Matrix};
use rand::RngExt;

use crate::harness::Case;

/// Rounding uniform inputs to 8 bits costs 1 / 254².
const ROUNDED: f64 = 4e-5;
const EXACT: f64 = 1e-11;

fn matrix(case: &mut Case, format: Format, rows: usize, columns: usize) -> Matrix {
    Matrix::random("weights", format, rows, columns, case.rng.random())
}

#[test]
fn every_format_multiplies_as_it_decodes() {
    for (seed, &format) in Format::ALL.iter().enumerate() {
        for exact in [true, false] {
            let mut case = Case::new(seed as u64, 25);
            case.settings.exact = exact;
            // A ragged last strip where the format allows one, and a ragged last block.
            let columns = 512 + format.block_len() * case.rng.random_range(1..8) % 256;
            let x = case.input(columns, -1.0, 1.0);
            for rows in [1, case.rng.random_range(130..200)] {
                let weights = matrix(&mut case, format, rows + 8, columns);
                case.output(Op::Linear { weights, groups: 1 }, &[x]);
            }
            case.check(&format.to_string(), if exact { EXACT } else { ROUNDED });
        }
    }
}

/// Inputs that are already bytes lose nothing, so a slip in a rare code or scale has nowhere to
/// hide. Every one at its extreme also finds any sum that saturates.
#[test]
fn inputs_that_are_whole_bytes_lose_nothing() {
    for &format in Format::ALL {
        let mut case = Case::new(1, 19);
        case.settings.exact = false;
        // Inputs to 4-bit codes stop short of 127.
        let most =
            if matches!(format, Format::Q4_0 | Format::Q4_1 | Format::Q4K) { 120 } else { 127 };
        let values: Vec<f32> = (0..19 * 256)
            .map(|i| match (i / 256, i % 32) {
                (0, _) | (2.., 0) => most as f32,
                (1, _) => -most as f32,
                _ => case.rng.random_range(-most..=most) as f32,
            })
            .collect();
        let x = case.table(&values);
        let mut matrices = vec![matrix(&mut case, format, 40, 256)];
        if format == Format::Q4_0 || format == Format::Q5_0 || format == Format::Q8_0 {
            let codes = if format == Format::Q8_0 { 0x80 } else { 0xff };
            let block = [&[0, 0x3c][..], &vec![codes; format.block_bytes() - 2]].concat();
            matrices.push(Matrix::from_bytes("extreme", format, 1, 256, block.repeat(8)).unwrap());
        }
        for weights in matrices {
            case.output(Op::Linear { weights, groups: 1 }, &[x]);
        }
        case.check(&format.to_string(), EXACT);
    }
}

#[test]
fn groups_read_their_own_columns() {
    let mut case = Case::new(2, 9);
    case.settings.exact = false;
    let x = case.input(3 * 96, -1.0, 1.0);
    for format in [Format::Q8_0, Format::Q4_1, Format::F16] {
        let weights = matrix(&mut case, format, 3 * 20, 96);
        case.output(Op::Linear { weights, groups: 3 }, &[x]);
    }
    case.check("groups", ROUNDED);
}

#[test]
fn a_tied_table_is_read_from_its_packed_form() {
    for &format in Format::ALL {
        let mut case = Case::new(3, 37);
        let weights = matrix(&mut case, format, 37, 512);
        let x = case.output(Op::Embed(weights.clone()), &[]);
        case.output(Op::Linear { weights, groups: 1 }, &[x]);
        case.check(&format.to_string(), EXACT);
    }
}

#[test]
fn experts_give_the_same_bits_packed_or_streamed() {
    use Format::*;
    for (seed, formats) in
        [[Q4K, Q4_0, Q6K], [Iq2Xxs, Iq2Xxs, Q2K], [Mxfp4, BF16, Fp8]].iter().enumerate()
    {
        let mut case = Case::new(seed as u64, 21);
        case.settings.exact = seed == 0;
        let (x, logits) = (case.input(256, -1.0, 1.0), case.input(6, -2.0, 2.0));
        let scale = case.vector(6, 0.5, 1.5);
        let route =
            Route { count: 2, scoring: Scoring::Softmax, bias: None, by_token: None, scale };
        let route = case.push(Op::Route(route), &[logits]);
        let experts = (0..6).map(|_| {
            let [gate, up] = [0, 1].map(|i| matrix(&mut case, formats[i], 256, 256));
            Expert { gate, up, down: matrix(&mut case, formats[2], 40, 256) }
        });
        let gating = Gating { activation: Activation::Silu, limit: Some(1.0) };
        let experts = Experts { experts: experts.collect(), gating };
        case.output(Op::Experts(experts), &[x, route]);
        case.check("experts", if case.settings.exact { EXACT } else { 1e-3 });

        let run = |case: &Case| {
            case.run(&mut *case.compile(plait_cpu::Instructions::best(), 2), &[5], false)
        };
        let packed = run(&case);
        case.stream_experts = true;
        assert_eq!(run(&case), packed);
    }
}

#[test]
fn a_nan_is_not_rounded_away() {
    let mut case = Case::new(4, 1);
    case.settings.exact = false;
    let mut values = [1.0; 256];
    values[77] = f32::NAN;
    let x = case.table(&values);
    for format in [Format::Q8_0, Format::Q4K, Format::BF16] {
        let weights = matrix(&mut case, format, 4, 256);
        case.output(Op::Linear { weights, groups: 1 }, &[x]);
    }
    for instructions in plait_cpu::Instructions::available() {
        let outputs = case.run(&mut *case.compile(instructions, 1), &[1], false);
        assert!(outputs.iter().flatten().all(|value| value.is_nan()), "{instructions}");
    }
}
