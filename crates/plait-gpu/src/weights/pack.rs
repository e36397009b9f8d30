//! Turning a file's rows into tiles.

use half::f16;
use plait_weights::{Format, Levels, Strip};

use super::layout::{Layout, SHARE, STRIP, Scales, TILE, WARP, interleave};

/// Writes strips of one layout, and keeps a bound on the weights in them.
pub struct Packer {
    layout: Layout,
    strip: Strip,
    largest_level: f32,
    pub peak: f32,
}

impl Packer {
    pub fn new(layout: Layout) -> Self {
        let largest_level = match layout.scheme.map(|scheme| scheme.levels) {
            Some(Levels::Table(levels)) => levels.iter().map(|l| l.unsigned_abs()).fold(0, u8::max),
            Some(Levels::Linear { zero }) => zero.max(((1 << layout.bits) - 1) as u8 - zero),
            None => 0,
        };
        Self { layout, strip: Strip::default(), largest_level: largest_level.into(), peak: 0.0 }
    }

    /// Adds the `bytes` of at most a strip of one of a tile's rows to `out`, which started as zeros.
    pub fn pack(&mut self, row: usize, bytes: &[u8], out: &mut [u32]) {
        let Layout { format, scheme, .. } = self.layout;
        let len = bytes.len() / format.block_bytes() * format.block_len();
        let mut place = Place { layout: self.layout, row, out };
        if scheme.is_some() {
            format.unpack(bytes, &mut self.strip);
            if let Some(grid) = format.grid() {
                grid.look_up(&mut self.strip);
            }
        } else {
            let mut values = [0.0; STRIP];
            format.decode_floats(bytes, &mut values[..len]);
            // Magnitudes order as their bits do, with NaN last.
            let peak = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
            self.peak = self.peak.max(f32::from_bits(peak));
            if format != Format::Fp8 {
                return place.floats(bytes);
            }
            self.unpack_fp8(bytes, f32::from_bits(peak).is_nan());
        }
        match self.layout.planes() {
            [2, 0] => place.codes::<2, 0>(&self.strip),
            [2, 1] => place.codes::<2, 1>(&self.strip),
            [4, 0] => place.codes::<4, 0>(&self.strip),
            [4, 1] => place.codes::<4, 1>(&self.strip),
            [4, 2] => place.codes::<4, 2>(&self.strip),
            _ => place.codes::<8, 0>(&self.strip),
        }
        self.scales(&mut place, len);
    }

    /// Kernels have no code for NaN, so it moves to the scales.
    fn unpack_fp8(&mut self, bytes: &[u8], has_nan: bool) {
        for (index, block) in bytes.as_chunks::<36>().0.iter().enumerate() {
            let scale = bytemuck::pod_read_unaligned(&block[..4]);
            self.strip.scales[index] = if has_nan { f32::NAN } else { scale };
            self.strip.codes[32 * index..][..32].copy_from_slice(&block[4..]);
        }
    }

    fn scales(&mut self, place: &mut Place, len: usize) {
        let (layout, strip) = (self.layout, &self.strip);
        let half = |value: f32| u32::from(f16::from_f32(value).to_bits());
        let is_wide = matches!(layout.scales, Scales::Multiplier(_));
        if is_wide {
            let word = layout.sections()[1] + place.row % 8 * 2 + place.row / 8;
            place.out[word] =
                half(strip.scales[0] * layout.divisor()) | half(strip.offsets[0]) << 16;
        }
        for group in 0..len / layout.group() {
            let block = if is_wide { 0 } else { group };
            let (scale, multiplier) = (strip.scales[block], strip.multipliers[group]);
            let (offset, times) = match layout.has_offsets() {
                true => (strip.offsets[block], strip.offset_multipliers[group]),
                false => (0.0, 0),
            };
            let span = (scale * f32::from(multiplier)).abs() * self.largest_level;
            self.peak = self.peak.max(span + offset.abs() * f32::from(times));
            let fields = match layout.scales {
                Scales::Multiplier(4) => multiplier as u32 | u32::from(times) << 4,
                Scales::Multiplier(_) => u32::from(multiplier as u8 ^ 0x80) | u32::from(times) << 8,
                Scales::Float(bits) => scale.to_bits() >> (32 - bits),
                Scales::Half | Scales::None => half(scale) | half(offset) << 16,
            };
            place.scale(group, fields);
        }
    }
}

/// Where one row of a strip goes.
struct Place<'a> {
    layout: Layout,
    row: usize,
    out: &'a mut [u32],
}

impl Place<'_> {
    #[inline(always)]
    fn put(&mut self, share: usize, words: &[u32]) {
        let (thread, first) = (self.row % 8 * 4 + share, self.row / 8 * words.len());
        for (index, pair) in (first..).step_by(2).zip(words.as_chunks::<2>().0) {
            self.out[(index / 4 * WARP + thread) * 4 + index % 4..][..2].copy_from_slice(pair);
        }
    }

    fn codes<const LOW: usize, const HIGH: usize>(&mut self, strip: &Strip) {
        let runs: [[u32; 16]; 4] = bytemuck::cast(strip.codes);
        for (share, runs) in runs.iter().enumerate() {
            let mut words = [0; 16];
            plane::<LOW>(runs, 0, &mut words);
            plane::<HIGH>(runs, LOW, &mut words[2 * LOW..]);
            self.put(share, &words[..2 * (LOW + HIGH)]);
        }
    }

    fn floats(&mut self, bytes: &[u8]) {
        let mut words = [0_u32; STRIP];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        if self.layout.bits == 16 {
            let pieces: &mut [[u16; 8]] = bytemuck::cast_slice_mut(&mut words[..STRIP / 2]);
            pieces.iter_mut().for_each(|piece| *piece = interleave(*piece));
        } else {
            words.as_chunks_mut().0.iter_mut().for_each(|piece| *piece = interleave(*piece));
        }
        for (share, words) in words.chunks(self.layout.code_words()).take(4).enumerate() {
            self.put(share, words);
        }
    }

    fn scale(&mut self, group: usize, fields: u32) {
        let (layout, per_share) = (self.layout, SHARE / self.layout.group());
        let thread = self.row % (TILE / 2) * 4 + group / per_share;
        let start = layout.scale_start(self.row / 8, group % per_share);
        let word = layout.sections()[0] + thread * layout.scale_words() + start / 32;
        self.out[word] |= fields << (start % 32);
    }
}

/// Gathers `BITS` bits of each code, from bit `first` on.
#[inline(always)]
fn plane<const BITS: usize>(runs: &[u32; 16], first: usize, words: &mut [u32]) {
    let mask = ((1 << BITS) - 1) * 0x0101_0101_u32;
    for level in 0..8_usize.checked_div(BITS).unwrap_or(0) {
        for (word, run) in words.iter_mut().zip(&runs[level * 2 * BITS..][..2 * BITS]) {
            *word |= (run >> first & mask) << (level * BITS);
        }
    }
}
