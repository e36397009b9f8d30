//! The points that grid formats pick from, expanded at compile time to one code per byte.
//!
//! A file under `grids/` holds one little-endian `u16` per point: a digit per weight, lowest first.

/// IQ1 points as `8 * value + 1`.
pub static IQ1: [u64; 2048] = expand(include_bytes!("grids/iq1.bin"), 8, &[-7, 1, 9]);
pub static IQ2_XXS: [u64; 256] = expand(include_bytes!("grids/iq2_xxs.bin"), 8, IQ2_LEVELS);
pub static IQ2_XS: [u64; 512] = expand(include_bytes!("grids/iq2_xs.bin"), 8, IQ2_LEVELS);
pub static IQ2_S: [u64; 1024] = expand(include_bytes!("grids/iq2_s.bin"), 8, IQ2_LEVELS);
pub static IQ3_XXS: [u64; 256] =
    expand(include_bytes!("grids/iq3_xxs.bin"), 4, &[4, 12, 20, 28, 36, 44, 52, 62]);
pub static IQ3_S: [u64; 512] =
    expand(include_bytes!("grids/iq3_s.bin"), 4, &[1, 3, 5, 7, 9, 11, 13, 15]);

/// For eight sign bits, 255 in the byte of each negative weight.
pub static SIGNS: [u64; 256] = sign_masks(false);
/// The same for seven sign bits, where the eighth makes the number of negatives even.
pub static EVEN_SIGNS: [u64; 128] = sign_masks(true);

const IQ2_LEVELS: &[i8] = &[8, 25, 43];

const fn expand<const N: usize>(digits: &[u8], width: usize, levels: &[i8]) -> [u64; N] {
    assert!(digits.len() == 2 * N);
    let (mut points, bits) = ([0; N], 16 / width);
    let mut i = 0;
    while i < N * width {
        let (point, lane) = (i / width, i % width);
        let word = u16::from_le_bytes([digits[2 * point], digits[2 * point + 1]]) as usize;
        let level = levels[(word >> (bits * lane)) % (1 << bits)];
        points[point] |= ((level as u8 ^ 128) as u64) << (8 * lane);
        i += 1;
    }
    points
}

const fn sign_masks<const N: usize>(even: bool) -> [u64; N] {
    let mut masks = [0; N];
    let mut i = 0;
    while i < N * 8 {
        let (index, lane) = (i / 8, i % 8);
        let signs = if even { index | (index.count_ones() as usize % 2) << 7 } else { index };
        masks[index] |= ((signs >> lane) as u64 % 2 * 255) << (8 * lane);
        i += 1;
    }
    masks
}
