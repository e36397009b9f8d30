//! The points that grid formats pick from, expanded at compile time to one code per byte.
//!
//! A file under `grids/` holds one little-endian `u16` per point: a digit per weight, lowest first.

use super::words::ONES;

/// The points that share the bits above the low byte of their index.
type Page = [u64; 256];

/// Levels of `8 * value + 1`.
pub static IQ1: [u64; 2048] = expand(include_bytes!("grids/iq1.bin"), 8, &[-7, 1, 9]);
/// What a shift bit takes off IQ1 codes: a set one makes the levels `8 * value - 1`.
pub const SHIFTS: [u64; 2] = [0, 2 * ONES];
/// The page and shift of each nibble of IQ1_M.
pub static IQ1_PAGES: [(&Page, u64); 16] = {
    let pages = IQ1.as_chunks().0;
    let (mut table, mut nibble) = ([(&pages[0], 0); 16], 0);
    while nibble < 16 {
        table[nibble] = (&pages[nibble % 8], SHIFTS[nibble / 8]);
        nibble += 1;
    }
    table
};

const IQ2_LEVELS: &[i8] = &[8, 25, 43];
pub static IQ2_XXS: Page = expand(include_bytes!("grids/iq2_xxs.bin"), 8, IQ2_LEVELS);
pub static IQ2_XS: [u64; 512] = expand(include_bytes!("grids/iq2_xs.bin"), 8, IQ2_LEVELS);
pub static IQ2_S: [u64; 1024] = expand(include_bytes!("grids/iq2_s.bin"), 8, IQ2_LEVELS);

/// Points of four weights, for the lower half of a word and for the upper.
pub static IQ3_XXS: [Page; 2] = {
    let points = expand(include_bytes!("grids/iq3_xxs.bin"), 4, &[4, 12, 20, 28, 36, 44, 52, 62]);
    [points, upper(points)]
};
/// The same for each pair of ninth bits.
pub static IQ3_S: [[Page; 2]; 4] = {
    let points: [u64; 512] =
        expand(include_bytes!("grids/iq3_s.bin"), 4, &[1, 3, 5, 7, 9, 11, 13, 15]);
    let (a, b) = (points.as_chunks().0[0], points.as_chunks().0[1]);
    [[a, upper(a)], [b, upper(a)], [a, upper(b)], [b, upper(b)]]
};

/// For eight sign bits.
pub static SIGNS: Signs<256> = Signs::new(false);
/// For seven sign bits, where the eighth makes the number of negatives even.
pub static EVEN_SIGNS: Signs<128> = Signs::new(true);

/// Sign bits spread over the bytes of a word.
pub struct Signs<const N: usize> {
    /// 1 for each negative weight.
    pub ones: [u64; N],
    /// 255 for each negative weight.
    masks: [u64; N],
}

impl<const N: usize> Signs<N> {
    const fn new(even: bool) -> Self {
        let (mut signs, mut i) = (Signs { ones: [0; N], masks: [0; N] }, 0);
        while i < N * 8 {
            let (index, lane) = (i / 8, i % 8);
            let bits = if even { index | (index.count_ones() as usize % 2) << 7 } else { index };
            signs.ones[index] |= ((bits >> lane) as u64 % 2) << (8 * lane);
            signs.masks[index] = signs.ones[index] * 255;
            i += 1;
        }
        signs
    }

    /// Negates some levels. No level is 0, so nothing carries between bytes.
    #[inline(always)]
    pub fn apply(&self, signs: usize, codes: u64) -> u64 {
        (codes ^ self.masks[signs]) + self.ones[signs]
    }
}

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

const fn upper(mut page: Page) -> Page {
    let mut i = 0;
    while i < page.len() {
        page[i] <<= 32;
        i += 1;
    }
    page
}
