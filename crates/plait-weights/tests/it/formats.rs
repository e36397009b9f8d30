//! Decoding, against the `gguf` package and PyTorch.

use std::path::Path;
use std::process::Command;

use plait_weights::{Checkpoint, Format, Matrix, Strip};

use crate::{assert_refused, fixture, matrix, open, outside};

fn checksums(matrix: &Matrix) -> Vec<i64> {
    let canonical = |weight: &f32| if weight.is_nan() { f32::NAN } else { *weight }.to_le_bytes();
    let checksum = |row: &[f32]| rawzip::crc32(&row.iter().flat_map(canonical).collect::<Vec<_>>());
    matrix.to_f32().chunks(matrix.columns()).map(|row| checksum(row).into()).collect()
}

fn check_against_gguf(path: &Path) {
    let file = Checkpoint::open(path).unwrap();
    for &format in Format::ALL.iter().filter(|&&format| format != Format::Fp8) {
        let name = format.to_string();
        let matrix = matrix(&file, &name);
        assert_eq!(matrix.format(), format);
        assert!(checksums(&matrix) == file.integers(&name).unwrap().unwrap(), "{format}");
    }
    let original = matrix(&file, "original");
    let block_errors = |rounded: Matrix| -> Vec<f64> {
        let pairs = original.to_f32().into_iter().zip(rounded.to_f32());
        let squares: Vec<_> = pairs.map(|(a, b)| f64::from(a - b).powi(2)).collect();
        squares.chunks(32).map(|block| block.iter().sum()).collect()
    };
    for format in [Format::Q8_0, Format::Q4_0] {
        let ours = block_errors(original.quantized(format).unwrap());
        let theirs = block_errors(matrix(&file, &format!("rounded.{format}")));
        assert!(
            ours.iter().zip(&theirs).all(|(ours, theirs)| *ours <= theirs * 1.0001),
            "{format}"
        );
        let ratio = ours.iter().sum::<f64>() / theirs.iter().sum::<f64>();
        assert!(ratio <= 1.0, "{format} has {ratio} times ggml's squared error");
    }
}

#[test]
fn formats_decode_as_gguf_does_and_round_no_worse() {
    check_against_gguf(&fixture("formats.gguf"));
}

#[test]
#[ignore = "needs Python with gguf and torch"]
fn a_sample_large_enough_to_visit_every_grid_point_agrees_too() {
    let out = tempfile::tempdir().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/make_weights_fixtures.py");
    let mut python = Command::new(outside("PLAIT_PYTHON"));
    assert!(
        python
            .args([script, "--rows", "2048", "--out"])
            .arg(out.path())
            .status()
            .unwrap()
            .success()
    );
    check_against_gguf(&out.path().join("formats.gguf"));
}

#[test]
fn every_half_precision_value_widens_exactly() {
    let bytes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let values = Matrix::from_bytes("all", Format::F16, 1, 1 << 16, bytes).unwrap().to_f32();
    for (bits, value) in (0..=u16::MAX).zip(values) {
        let expected = half::f16::from_bits(bits).to_f32();
        assert!(value.to_bits() == expected.to_bits() || value.is_nan() && expected.is_nan());
    }
}

#[test]
fn strips_keep_to_their_schemes() {
    let (file, mut scratch) = (open("formats.gguf"), Vec::new());
    // One strip throughout, since what another format left in it must not matter.
    let mut strip = Strip::default();
    for (format, scheme) in Format::ALL.iter().filter_map(|format| Some((format, format.scheme()?)))
    {
        let matrix = matrix(&file, &format.to_string());
        let strips = matrix.read_rows(0..1, &mut scratch).chunks(format.bytes_for(Strip::LEN));
        for (bytes, weights) in strips.zip(matrix.to_f32()[..matrix.columns()].chunks(Strip::LEN)) {
            format.unpack(bytes, &mut strip);
            format.grid().inspect(|grid| grid.look_up(&mut strip));
            for (i, &weight) in weights.iter().enumerate() {
                let (block, group, code) = (i / scheme.block, i / scheme.group, strip.codes[i]);
                assert!(u32::from(code) < 1 << scheme.bits, "{format}");
                let level = f32::from(scheme.levels.of(code));
                let mut value = strip.scales[block] * f32::from(strip.multipliers[group]) * level;
                if scheme.has_offsets {
                    value += strip.offsets[block] * f32::from(strip.offset_multipliers[group]);
                }
                assert!(value == weight || value.is_nan() && weight.is_nan(), "{format}");
            }
        }
    }
}

#[test]
fn fp8_and_fp4_decode_as_torch_does() {
    let file = open("scaled.safetensors");
    let tensor = |name: &str| file.tensor(name).unwrap();
    for (codes, scales) in
        [("fp8", "fp8.f32"), ("fp8", "fp8.e8m0"), ("fp4", "fp4.e8m0"), ("fp4.packed", "fp4.e8m0")]
    {
        let present = if tensor(codes).is_fp8() { Matrix::from_fp8 } else { Matrix::from_fp4 };
        let matrix = present(tensor(codes), tensor(scales)).unwrap();
        let expected = tensor(&format!("{scales}.checksums")).to_integers().unwrap();
        assert_eq!(checksums(&matrix), expected, "{codes} with {scales}");
        matrix.release_rows(0..matrix.rows());
        assert_eq!(checksums(&matrix.slice_rows(3..matrix.rows())), expected[3..]);
    }
    assert_refused(tensor("fp8").matrix(), &["scaled.safetensors", "fp8", "E4M3"]);
    assert_refused(Matrix::from_fp8(tensor("fp8"), tensor("fp4.e8m0")), &["[5, 9]", "[2, 3]"]);
    assert_refused(Matrix::from_fp4(tensor("fp4"), tensor("fp8.f32")), &["F32", "E8M0"]);
    assert_refused(Matrix::from_fp4(tensor("fp8"), tensor("fp4.e8m0")), &["FP4 codes"]);
}

#[test]
fn names_parse_in_any_case() {
    for &format in Format::ALL {
        assert_eq!(format.to_string().to_lowercase().parse::<Format>().unwrap(), format);
    }
    assert_refused("Q9".parse::<Format>(), &["Q9", "Q4_K", "IQ2_XXS"]);
}
