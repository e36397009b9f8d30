//! How a weight format is laid out for the kernels.
//!
//! A *panel* is one row per vector lane, so that no product needs a horizontal sum. A *block* is
//! [`PANELS`] panels, whose vectors alternate. It is stored strip by strip (256 columns) in the
//! order it is read, so a thread streams through memory without a step back. A strip of integer
//! weights holds its scales, its offsets, its multipliers, and then the codes of each *span* of 32
//! columns. All keep their stored number of bits. For a grid format, a span holds the low bytes of
//! its points and its signs, and the points' high bits come before the first span.

use plait_weights::{Format, Grid, Levels, Scheme, Strip};

use crate::simd::Simd;

pub const PANELS: usize = 2;
pub const SPAN: usize = 32;
pub const SPANS: usize = Strip::LEN / SPAN;
/// Four neighbouring codes fill a lane.
pub const QUADS_PER_SPAN: usize = SPAN / 4;

/// Evaluates `$body` with the constant `$index` set to the index of a format in `Format::ALL`.
macro_rules! with_format {
    ($format:expr, [$($name:ident)*], |$index:ident| $body:expr) => {
        match $format {
            $(Format::$name => {
                const $index: usize = Format::$name as usize;
                $body
            })*
            other => unreachable!("{other} has another kernel"),
        }
    };
    ($format:expr, floats, |$index:ident| $body:expr) => {
        with_format!($format, [F32 F16 BF16 Fp8], |$index| $body)
    };
    ($format:expr, integers, |$index:ident| $body:expr) => {
        with_format!($format, [
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S
            Iq4Nl Iq4Xs Mxfp4
        ], |$index| $body)
    };
}
pub(super) use with_format;

/// What the integer kernel needs to know of a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// Whether a whole strip of inputs shares one scale, rather than each span.
    pub strip_scale: bool,
    /// Columns that share a weight scale.
    pub group: usize,
    pub has_offsets: bool,
    /// The code that stands for zero, as `Simd::dot` sees it.
    pub zero: u8,
    /// Whether codes and inputs are small enough for [`super::paired`] products.
    pub pairable: bool,
}

/// The layout of an integer format.
#[derive(Clone, Copy)]
pub struct Layout {
    pub scheme: Scheme,
    pub grid: Option<&'static Grid>,
    /// Whether scales are kept as BF16, for its range, rather than as F16.
    pub bf16_scales: bool,
    pub multiplier_bits: usize,
    /// Is added to signed multipliers, to store them.
    pub multiplier_zero: u8,
    /// The width of codes, and the code for zero, once a table has been applied.
    pub level_bits: usize,
    level_zero: u8,
}

impl Layout {
    pub const fn of(format: Format) -> Self {
        let scheme = format.scheme().expect("an integer format");
        let (grid, bf16_scales) = (format.grid(), matches!(format, Format::Mxfp4));
        let (multiplier_bits, multiplier_zero) = match format {
            // A grid's multipliers are odd, and lose their last bit.
            _ if grid.is_some() => (4, 0),
            Format::Q2K => (4, 0),
            Format::Q3K => (6, 32),
            Format::Q4K | Format::Q5K => (6, 0),
            _ => (8, 128),
        };
        let (level_bits, level_zero) = match (format, scheme.levels) {
            (_, Levels::Linear { zero }) => (scheme.bits as usize, zero),
            (Format::Mxfp4, _) => (5, 16),
            _ => (8, 128),
        };
        Self { scheme, grid, bf16_scales, multiplier_bits, multiplier_zero, level_bits, level_zero }
    }

    /// Whether there is one scale for the strip and a multiplier for each group.
    #[inline(always)]
    pub const fn has_multipliers(&self) -> bool {
        self.scheme.block == Strip::LEN
    }

    /// Whether a strip of inputs shares one scale. It does where the weights' does, which saves a
    /// multiplication for each group.
    #[inline(always)]
    pub const fn has_strip_scale(&self) -> bool {
        self.has_multipliers()
    }

    /// Whether codes reach `Simd::dot` as signed bytes.
    #[inline(always)]
    pub const fn is_signed<S: Simd>(&self) -> bool {
        S::SIGNED_CODES && self.level_bits == 8
    }

    #[inline(always)]
    pub const fn arithmetic<S: Simd>(&self) -> Arithmetic {
        Arithmetic {
            strip_scale: self.has_strip_scale(),
            group: self.scheme.group,
            has_offsets: self.scheme.has_offsets,
            pairable: self.level_bits == 4,
            zero: if self.is_signed::<S>() { 0 } else { self.level_zero },
        }
    }

    /// The table from stored codes to those that are multiplied.
    pub const fn table<S: Simd>(&self) -> Option<[u8; 16]> {
        let Levels::Table(levels) = self.scheme.levels else { return None };
        let (mut table, mut code) = ([0; 16], 0);
        while code < 16 {
            table[code] = (levels[code] as u8).wrapping_add(self.arithmetic::<S>().zero);
            code += 1;
        }
        Some(table)
    }

    /// Quads of multipliers in a strip. As many of offset multipliers may follow.
    #[inline(always)]
    pub const fn multiplier_quads(&self) -> usize {
        if self.has_multipliers() { Strip::LEN / self.scheme.group / 4 } else { 0 }
    }

    /// 2 if every scale and multiplier has a twin for the offset.
    #[inline(always)]
    pub const fn terms(&self) -> usize {
        1 + self.scheme.has_offsets as usize
    }

    #[inline(always)]
    pub const fn scales(&self, spans: usize) -> usize {
        if self.has_multipliers() { 1 } else { spans }
    }

    /// Per row, the bytes of codes in a span.
    #[inline(always)]
    pub const fn span_bytes(&self) -> usize {
        match self.grid {
            Some(grid) => SPAN / grid.width + if grid.signed { SPAN / 8 } else { 0 },
            None => SPAN * self.scheme.bits as usize / 8,
        }
    }

    /// Per row, the bytes in a strip that hold the high bits of a grid's points.
    #[inline(always)]
    pub const fn high_bytes(&self) -> usize {
        match self.grid {
            Some(grid) => Strip::LEN / grid.width * grid.high_bits() / 8,
            None => 0,
        }
    }

    /// Per row, the bytes of multipliers in a strip.
    #[inline(always)]
    pub const fn multiplier_bytes(&self) -> usize {
        self.terms() * self.multiplier_quads() * self.multiplier_bits / 2
    }

    /// Per row, the bytes of scales and offsets in a strip.
    #[inline(always)]
    pub const fn scale_bytes(&self, spans: usize) -> usize {
        self.terms() * self.scales(spans) * size_of::<u16>()
    }

    #[inline(always)]
    pub const fn row_bytes(&self, spans: usize) -> usize {
        self.scale_bytes(spans)
            + self.multiplier_bytes()
            + self.high_bytes()
            + spans * self.span_bytes()
    }
}

/// Where a panel's vector number `index` is, among the vectors of a block.
#[inline(always)]
pub const fn interleave(index: usize, panel: usize) -> usize {
    index * PANELS + panel
}

/// Per row, the packed size of a strip of `spans` spans.
#[inline(always)]
pub const fn row_bytes(format: Format, spans: usize) -> usize {
    match format.scheme() {
        _ if spans == 0 => 0,
        Some(_) => Layout::of(format).row_bytes(spans),
        None => format.bytes_for(spans * SPAN),
    }
}

/// A set of quads of `bits`-wide codes, stored as a plane of their low 1, 2, 4 or 8 bits and a plane
/// of the rest. A vector of a plane holds several quads, each a shift and a mask away.
#[derive(Clone, Copy)]
pub struct Planes {
    pub quads: usize,
    pub bits: usize,
    pub panel: usize,
}

impl Planes {
    /// The high bits of the points in a strip.
    #[inline(always)]
    pub fn of_high_bits(grid: &Grid, panel: usize) -> Self {
        Self { quads: Strip::LEN / grid.width / 4, bits: grid.high_bits(), panel }
    }

    #[inline(always)]
    fn widths(self) -> (usize, usize) {
        let low = 1 << self.bits.ilog2();
        (low, self.bits - low)
    }

    #[inline(always)]
    pub fn read<S: Simd>(self, s: S, bytes: &[u8], quad: usize) -> S::I {
        let (low, high) = self.widths();
        let word = s.load_word(bytes, interleave(quad * low / 8, self.panel));
        if low == 8 {
            return word;
        }
        let codes = s.and(s.shift_right(word, quad * low % 8), s.splat_bytes((1 << low) - 1));
        if high == 0 {
            return codes;
        }
        let word = s.load_word(bytes, interleave((self.quads * low + quad * high) / 8, self.panel));
        let moved = match quad * high % 8 {
            at if at < low => s.shift_left(word, low - at),
            at => s.shift_right(word, at - low),
        };
        s.xor(codes, s.and(moved, s.splat_bytes(((1 << high) - 1) << low)))
    }

    #[inline(always)]
    pub fn write<S: Simd>(self, s: S, quads: &[S::I], bytes: &mut [u8]) {
        let (low, high) = self.widths();
        self.write_plane(s, quads, 0, low, bytes);
        if high > 0 {
            self.write_plane(s, quads, low, high, bytes);
        }
    }

    #[inline(always)]
    fn write_plane<S: Simd>(self, s: S, quads: &[S::I], from: usize, width: usize, out: &mut [u8]) {
        let (per_word, mask) = (8 / width, s.splat_bytes(u8::MAX >> (8 - width)));
        for index in 0..self.quads / per_word {
            let mut word = s.splat_int(0);
            for field in 0..per_word {
                let bits = s.and(s.shift_right(quads[index * per_word + field], from), mask);
                word = s.xor(word, s.shift_left(bits, field * width));
            }
            s.store_word(word, out, interleave(self.quads * from / 8 + index, self.panel));
        }
    }
}
