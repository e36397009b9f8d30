use plait_plan::{Interpreter, Op};
use plait_weights::{Format, Matrix};
use rand::RngExt;

use crate::{
    backend::Backend,
    harness::{Case, EXACT, ROUNDED, STEP_TOKENS, assert_close, each},
};

/// Checks two products in each format, exact and not.
fn every_format(tokens: usize, check: fn(&Case, &str, f64)) {
    each(Format::ALL.iter().enumerate(), |(seed, &format)| {
        each([true, false], |exact| {
            let mut case = Case::new(seed as u64, tokens);
            case.settings.exact = exact;
            // A ragged last strip where the format allows one, and a ragged last block.
            let columns = 512 + format.block_len() * case.rng.random_range(1..8) % 256;
            let x = case.input(columns, -1.0, 1.0);
            for rows in [1, case.rng.random_range(130..200)] {
                let weights = case.matrix(format, rows + 8, columns);
                case.output(Op::Linear { weights, groups: 1 }, &[x]);
            }
            check(&case, &format!("{format}, exact: {exact}"), if exact { EXACT } else { ROUNDED });
        });
    });
}

#[test]
fn every_format_multiplies_as_it_decodes() {
    every_format(25, Case::check);
}

/// Few kernels, for devices that are slow to compile them.
#[test]
fn every_format_agrees_in_one_row() {
    each(Format::ALL, |&format| {
        let mut case = Case::new(1, 1);
        let (x, weights) = (case.input(512, -1.0, 1.0), case.matrix(format, 150, 512));
        case.output(Op::Linear { weights, groups: 1 }, &[x]);
        case.settings.exact = false;
        let expected = case.run(&mut Interpreter::new(&case.plan, &case.settings), &[1], false);
        each(Backend::all(), |backend| {
            let ours = case.run(&mut *case.compile(&backend), &[1], false);
            assert_close(&ours[0], &expected[0], ROUNDED, &format!("{format}, {backend}"));
        });
    });
}

#[test]
fn every_format_agrees_at_every_step_size() {
    // The error of nine outputs in one row strays far from its mean.
    every_format(STEP_TOKENS, |case, what, mean| case.check_step_sizes(what, 10.0 * mean));
}

#[test]
fn inputs_beyond_half_precision_stay_finite() {
    let mut case = Case::new(5, STEP_TOKENS);
    case.settings.exact = false;
    let mut outliers = case.vector(STEP_TOKENS * 512, -1.0, 1.0).to_vec();
    outliers.iter_mut().step_by(101).for_each(|value| *value *= 3e6);
    for x in [case.input(512, -1e6, 1e6), case.table(&outliers)] {
        for format in [Format::Q4K, Format::Q6K, Format::Q8_0, Format::F16, Format::BF16] {
            let weights = case.matrix(format, 128, 512);
            case.output(Op::Linear { weights, groups: 1 }, &[x]);
        }
    }
    case.check_step_sizes("large inputs", ROUNDED);
}

#[test]
fn a_long_slim_matrix_agrees() {
    each([true, false], |exact| {
        let mut case = Case::new(6, 70);
        case.settings.exact = exact;
        let x = case.input(16384, -1.0, 1.0);
        for format in [Format::F32, Format::BF16, Format::Q8_0] {
            let weights = case.matrix(format, 24, 16384);
            case.output(Op::Linear { weights, groups: 1 }, &[x]);
        }
        case.check(&format!("slim, exact: {exact}"), if exact { 4.0 * EXACT } else { ROUNDED });
    });
}

/// Inputs that are already bytes lose nothing, so a slip in a rare code or scale has nowhere to
/// hide. Every one at its extreme also finds any sum that saturates.
#[test]
fn inputs_that_are_whole_bytes_lose_nothing() {
    each(Format::ALL, |&format| {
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
        let mut matrices = vec![case.matrix(format, 40, 256)];
        if format == Format::Q4_0 || format == Format::Q5_0 || format == Format::Q8_0 {
            let codes = if format == Format::Q8_0 { 0x80 } else { 0xff };
            let block = [&[0, 0x3c][..], &vec![codes; format.block_bytes() - 2]].concat();
            matrices.push(Matrix::from_bytes("extreme", format, 1, 256, block.repeat(8)).unwrap());
        }
        for weights in matrices {
            case.output(Op::Linear { weights, groups: 1 }, &[x]);
        }
        // Only the CPU rounds its inputs to these very bytes.
        let is_cpu = Backend::all().iter().all(|backend| backend.cpu().is_some());
        case.check(&format.to_string(), if is_cpu { EXACT } else { ROUNDED });
    });
}

#[test]
fn groups_read_their_own_columns() {
    each([true, false], |exact| {
        let mut case = Case::new(2, 90);
        case.settings.exact = exact;
        let x = case.input(3 * 96, -1.0, 1.0);
        for format in [Format::Q8_0, Format::Q4_1, Format::F16] {
            let weights = case.matrix(format, 3 * 20, 96);
            case.output(Op::Linear { weights, groups: 3 }, &[x]);
        }
        let x = case.input(4 * 256, -1.0, 1.0);
        for format in [Format::Q4K, Format::Fp8, Format::BF16] {
            let weights = case.matrix(format, 4 * 128, 256);
            case.output(Op::Linear { weights, groups: 4 }, &[x]);
        }
        case.check(&format!("groups, exact: {exact}"), if exact { EXACT } else { ROUNDED });
    });
}

#[test]
fn a_tied_table_is_read_from_its_packed_form() {
    each(Format::ALL, |&format| {
        let mut case = Case::new(3, 37);
        let weights = case.matrix(format, 37, 512);
        let x = case.output(Op::Embed(weights.clone()), &[]);
        case.output(Op::Linear { weights, groups: 1 }, &[x]);
        case.check(&format.to_string(), EXACT);
    });
}

#[test]
fn a_nan_is_not_rounded_away() {
    let mut case = Case::new(4, 1);
    case.settings.exact = false;
    let mut values = [1.0; 256];
    values[77] = f32::NAN;
    let x = case.table(&values);
    for format in [Format::Q8_0, Format::Q4K, Format::BF16] {
        let weights = case.matrix(format, 4, 256);
        case.output(Op::Linear { weights, groups: 1 }, &[x]);
    }
    for backend in Backend::all() {
        let outputs = case.run(&mut *case.compile(&backend), &[1], false);
        assert!(outputs.iter().flatten().all(|value| value.is_nan()), "{backend}");
    }
}
