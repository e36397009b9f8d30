//! Views, and rows produced on demand.

use plait_weights::{Format, Matrix};

use crate::{assert_refused, matrix, open};

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// A matrix of every format and every kind of source, most with a last strip that is not full.
fn every_kind() -> Vec<Matrix> {
    let random =
        |&format: &Format| Matrix::random("random", format, 5, 512 + 3 * format.block_len(), 7);
    let mut matrices: Vec<_> = Format::ALL.iter().map(random).collect();
    let (stored, scaled) = (matrix(&open("formats.gguf"), "original"), open("scaled.safetensors"));
    let tensor = |name| scaled.tensor(name).unwrap();
    matrices.extend([
        stored.slice_rows(1..4).quantized(Format::Q8_0).unwrap(),
        random(&Format::Q6K).quantized(Format::Q4_0).unwrap(),
        Matrix::from_fp8(tensor("fp8"), tensor("fp8.f32")).unwrap(),
        Matrix::from_fp4(tensor("fp4"), tensor("fp4.e8m0")).unwrap(),
        stored,
    ]);
    matrices
}

#[test]
fn slices_bytes_and_decoded_rows_agree() {
    for matrix in every_kind() {
        let (whole, columns) = (matrix.to_f32(), matrix.columns());
        let slice = matrix.slice_rows(1..3).slice_rows(1..2);
        slice.release_rows(0..1);
        assert_eq!(bits(&slice.to_f32()), bits(&whole[2 * columns..3 * columns]), "{matrix:?}");
        let bytes = matrix.read_rows(1..3, &mut vec![9; 5]).to_vec();
        let copy = Matrix::from_bytes("copy", matrix.format(), 2, columns, bytes).unwrap();
        assert_eq!(bits(&copy.to_f32()), bits(&whole[columns..3 * columns]), "{matrix:?}");
    }
}

#[test]
fn reading_rows_allocates_nothing() {
    for matrix in every_kind() {
        let (mut row, mut scratch) =
            (vec![0.0; matrix.columns()], Vec::with_capacity(matrix.bytes()));
        let allocations = allocation_counter::measure(|| {
            matrix.decode_row(1, &mut row);
            assert_eq!(matrix.read_rows(0..3, &mut scratch).len(), 3 * matrix.row_bytes());
        });
        assert_eq!(allocations.count_total, 0, "{matrix:?}");
        assert_eq!(scratch.is_empty(), matrix.is_stored());
    }
}

#[test]
fn random_weights_are_centred_and_scaled_to_the_width() {
    for &format in Format::ALL {
        for columns in [256, 16384] {
            let draw =
                |seed| Matrix::random("random", format, 32768 / columns, columns, seed).to_f32();
            let weights = draw(1);
            let unit = || weights.iter().map(|&weight| f64::from(weight) * (columns as f64).sqrt());
            let mean = unit().sum::<f64>() / 32768.0;
            let deviation = (unit().map(|weight| weight * weight).sum::<f64>() / 32768.0).sqrt();
            // A power-of-two scale cannot come closer.
            let slack: f64 = if format == Format::Mxfp4 { 1.45 } else { 1.12 };
            assert!(mean.abs() < 0.05, "{format} has mean {mean}");
            assert!(deviation.ln().abs() < slack.ln(), "{format} has deviation {deviation}");
            assert!(weights[..columns] != weights[columns..2 * columns] && weights != draw(2));
        }
    }
}

#[test]
fn transposing_keeps_half_precision() {
    for (format, kept) in [(Format::BF16, Format::BF16), (Format::Q4_0, Format::F32)] {
        let matrix = Matrix::random("small", format, 3, 32, 1);
        let (before, after) = (matrix.to_f32(), matrix.transposed());
        assert_eq!((after.format(), after.rows(), after.columns()), (kept, 32, 3));
        let mut after = after.to_f32().into_iter().enumerate();
        assert!(after.all(|(i, weight)| weight == before[i % 3 * 32 + i / 3]));
    }
}

#[test]
fn impossible_matrices_are_refused() {
    assert_refused(Matrix::from_bytes("w", Format::Q4_0, 2, 32, vec![0; 35]), &["35", "2 x 32"]);
    assert_refused(Matrix::from_bytes("w", Format::F32, usize::MAX, 8, vec![]), &["0 bytes"]);
    let narrow = Matrix::from_f32("w", 1, 3, &[1.0, 2.0, 3.0]);
    assert_refused(narrow.quantized(Format::Q8_0), &["multiple of 32", "not 3"]);
    assert_refused(narrow.quantized(Format::Q4K), &["Q4_K"]);
}
