//! Reading the codes and scales of a strip of integer weights.

use bytemuck::cast;
use plait_weights::{Format, Grid};

use super::{
    Ahead, Pair, block_rows,
    layout::{
        Arithmetic, Layout, PANELS, Planes, QUADS_PER_SPAN, SPAN, SPANS, interleave, with_format,
    },
    paired,
};
use crate::{buffer::nth, simd::Simd};

/// A strip's scales, ready to multiply by.
pub struct Scales<S: Simd> {
    pub groups: [Pair<S::F>; 2 * SPANS],
    /// One per span, or only the first with `offset_multipliers`.
    pub offsets: [Pair<S::F>; SPANS],
    /// Paired as an input's `terms` are.
    pub offset_multipliers: [Pair<S::I>; SPANS],
}

impl<S: Simd> Scales<S> {
    pub fn new(s: S) -> Self {
        let (floats, ints) = ([s.splat(0.0); PANELS], [s.splat_int(0); PANELS]);
        Self { groups: [floats; _], offsets: [floats; _], offset_multipliers: [ints; _] }
    }
}

/// A strip of a block with a byte for each code: worth making when several rows will read it.
pub struct Unpacked<S: Simd> {
    pub codes: [[Pair<S::I>; QUADS_PER_SPAN]; SPANS],
    /// Per span, once the codes have been prepared for [`paired`] products.
    pub paired_terms: [Pair<S::I>; SPANS],
    pub scales: Scales<S>,
}

impl<S: Simd> Unpacked<S> {
    pub fn new(s: S) -> Self {
        let (ints, scales) = ([s.splat_int(0); PANELS], Scales::new(s));
        Self { codes: [[ints; _]; _], paired_terms: [ints; _], scales }
    }

    pub fn fill(
        &mut self,
        s: S,
        format: Format,
        (bytes, spans): (&[u8], usize),
        ahead: &mut Ahead,
    ) {
        with_format!(format, integers, |F| s.vectorize(
            #[inline(always)]
            || {
                let packed = Packed::<F>::new::<S>(bytes, spans);
                packed.read_scales(s, &mut self.scales);
                for (span, quads) in self.codes[..spans].iter_mut().enumerate() {
                    ahead.step();
                    let codes = packed.span(s, span);
                    for (quad, out) in quads.iter_mut().enumerate() {
                        *out = Packed::<F>::quad(s, codes, quad);
                    }
                }
            }
        ))
    }

    /// Prepares the codes for a product with many rows.
    pub fn prepare(&mut self, s: S, format: Format) {
        if is_paired(s, format) {
            s.vectorize(
                #[inline(always)]
                || {
                    for (codes, terms) in self.codes.iter_mut().zip(&mut self.paired_terms) {
                        *terms = paired::prepare(s, codes);
                    }
                },
            );
        }
    }

    /// Writes the weights as `f32`, a column at a time.
    #[inline(always)]
    pub fn expand(&self, s: S, format: Format, columns: &mut [Pair<S::F>]) {
        let layout = Layout::of(format);
        let Arithmetic { group: width, zero, has_offsets, .. } = layout.arithmetic::<S>();
        let flip = if layout.is_signed::<S>() { 128 } else { 0 };
        let (flip, zero) = (s.splat_bytes(flip), s.splat_int(-i32::from(zero + flip)));
        let groups = columns.chunks_mut(width).zip(self.codes.as_flattened().chunks(width / 4));
        for (group, (columns, quads)) in groups.enumerate() {
            for panel in 0..PANELS {
                let offset = match (has_offsets, layout.has_multipliers()) {
                    (false, _) => s.splat(0.0),
                    (true, false) => self.scales.offsets[group][panel],
                    (true, true) => {
                        let pair = self.scales.offset_multipliers[group / 4 * 2 + group % 2][panel];
                        let multiplier = byte(s, pair, group % 4 / 2 * 2);
                        s.mul(self.scales.offsets[0][panel], s.to_float(multiplier))
                    }
                };
                let scale = self.scales.groups[group][panel];
                for (columns, quad) in columns.as_chunks_mut::<4>().0.iter_mut().zip(quads) {
                    for (i, column) in columns.iter_mut().enumerate() {
                        let level = s.add_int(byte(s, s.xor(quad[panel], flip), i), zero);
                        column[panel] = s.mul_add(s.to_float(level), scale, offset);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn byte<S: Simd>(s: S, quad: S::I, index: usize) -> S::I {
    s.and(s.shift_right(quad, 8 * index), s.splat_int(255))
}

pub fn is_paired<S: Simd>(s: S, format: Format) -> bool {
    s.has_spare_adders() && matches!(format, Format::Q4_0 | Format::Q4_1 | Format::Q4K)
}

/// Where a product gets its codes.
pub trait Codes<S: Simd> {
    type Span<'a>: Copy
    where
        Self: 'a;
    fn span(&self, s: S, span: usize) -> Self::Span<'_>;
    fn quad<'a>(s: S, span: Self::Span<'a>, quad: usize) -> Pair<S::I>
    where
        Self: 'a;
}

impl<S: Simd> Codes<S> for Unpacked<S> {
    type Span<'a> = &'a [Pair<S::I>; QUADS_PER_SPAN];

    #[inline(always)]
    fn span(&self, _: S, span: usize) -> Self::Span<'_> {
        &self.codes[span]
    }

    #[inline(always)]
    fn quad<'a>(_: S, span: Self::Span<'a>, quad: usize) -> Pair<S::I>
    where
        Self: 'a,
    {
        span[quad]
    }
}

/// A strip of a block in format number `F`.
pub struct Packed<'a, const F: usize> {
    scales: &'a [u8],
    multipliers: &'a [u8],
    high_bits: &'a [u8],
    codes: &'a [u8],
    spans: usize,
}

impl<'a, const F: usize> Packed<'a, F> {
    pub const LAYOUT: Layout = Layout::of(Format::ALL[F]);

    #[inline(always)]
    pub fn new<S: Simd>(bytes: &'a [u8], spans: usize) -> Self {
        let (scales, rest) = bytes.split_at(block_rows::<S>() * Self::LAYOUT.scale_bytes(spans));
        let (multipliers, codes) =
            rest.split_at(block_rows::<S>() * Self::LAYOUT.multiplier_bytes());
        let (high_bits, codes) = codes.split_at(block_rows::<S>() * Self::LAYOUT.high_bytes());
        Self { scales, multipliers, high_bits, codes, spans }
    }

    #[inline(always)]
    pub fn read_scales<S: Simd>(&self, s: S, out: &mut Scales<S>) {
        let (layout, multipliers) = (Self::LAYOUT, self.multipliers);
        let count = layout.scales(self.spans).min(SPANS);
        for index in 0..count {
            for panel in 0..PANELS {
                out.groups[index][panel] = self.scale(s, interleave(index, panel));
                if layout.scheme.has_offsets {
                    out.offsets[index][panel] = self.scale(s, interleave(count + index, panel));
                }
            }
        }
        for panel in 0..PANELS {
            let (scale, quads) = (out.groups[0][panel], layout.multiplier_quads());
            let planes =
                Planes { quads: layout.terms() * quads, bits: layout.multiplier_bits, panel };
            let zero = s.splat_int(-i32::from(layout.multiplier_zero));
            for quad in 0..quads {
                let four = planes.read(s, multipliers, quad);
                for i in 0..4 {
                    let stored = byte(s, four, i);
                    let multiplier = match layout.grid {
                        Some(grid) => {
                            let unit = 1.0 / f32::from(grid.divisor);
                            s.mul_add(s.to_float(stored), s.splat(2.0 * unit), s.splat(unit))
                        }
                        None => s.to_float(s.add_int(stored, zero)),
                    };
                    out.groups[4 * quad + i][panel] = s.mul(scale, multiplier);
                }
                if layout.scheme.has_offsets {
                    let four = planes.read(s, multipliers, quads + quad);
                    for i in 0..2 {
                        out.offset_multipliers[2 * quad + i][panel] =
                            s.and(s.shift_right(four, 8 * i), s.splat_int(0x00ff_00ff));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn scale<S: Simd>(&self, s: S, index: usize) -> S::F {
        let bytes = &self.scales[index * S::LANES * size_of::<u16>()..];
        if Self::LAYOUT.bf16_scales {
            cast(s.shift_left(s.load_u16(bytes), 16))
        } else {
            s.load_f16(bytes)
        }
    }

    /// Looks up a span's points, which gives the words that a 4-bit format would have stored.
    #[inline(always)]
    fn look_up<S: Simd>(
        &self,
        s: S,
        grid: &Grid,
        (span, bytes): (usize, &[u8]),
        panel: usize,
    ) -> [S::I; 4] {
        let (quads, mut words) = (SPAN / grid.width / 4, [s.splat_int(0); 4]);
        for quad in 0..quads {
            let low = s.load_word(bytes, interleave(quad, panel));
            let high = match grid.high_bits() {
                0 => s.splat_int(0),
                _ => Planes::of_high_bits(grid, panel).read(s, self.high_bits, span * quads + quad),
            };
            for i in 0..4 {
                let index = s.xor(byte(s, low, i), s.shift_left(byte(s, high, i), 8));
                let (codes, point) = (s.gather(grid.points, index), 4 * quad + i);
                words[point / quads] =
                    s.xor(words[point / quads], s.shift_left(codes, point % quads * 4));
            }
        }
        if grid.signed {
            let signs = s.load_word(bytes, interleave(quads, panel));
            for (i, word) in words.iter_mut().enumerate() {
                *word = s.xor(*word, s.and(s.shift_left(signs, 3 - i), s.splat_bytes(0x88)));
            }
        }
        words
    }
}

impl<S: Simd, const F: usize> Codes<S> for Packed<'_, F> {
    /// Its bytes, and for a grid its words.
    type Span<'a>
        = (&'a [u8], Pair<[S::I; 4]>)
    where
        Self: 'a;

    #[inline(always)]
    fn span(&self, s: S, span: usize) -> Self::Span<'_> {
        let bytes = &self.codes[nth(span, block_rows::<S>() * Self::LAYOUT.span_bytes())];
        match Self::LAYOUT.grid {
            Some(grid) => (
                bytes,
                [self.look_up(s, grid, (span, bytes), 0), self.look_up(s, grid, (span, bytes), 1)],
            ),
            None => (bytes, [[s.splat_int(0); 4]; PANELS]),
        }
    }

    #[inline(always)]
    fn quad<'a>(s: S, (bytes, words): Self::Span<'a>, quad: usize) -> Pair<S::I>
    where
        Self: 'a,
    {
        let mut codes = [s.splat_int(0); PANELS];
        for panel in 0..PANELS {
            let planes =
                Planes { quads: QUADS_PER_SPAN, bits: Self::LAYOUT.scheme.bits as usize, panel };
            codes[panel] = match Self::LAYOUT.grid {
                Some(_) => {
                    s.and(s.shift_right(words[panel][quad / 2], quad % 2 * 4), s.splat_bytes(15))
                }
                None => planes.read(s, bytes, quad),
            };
        }
        match const { Self::LAYOUT.table::<S>() } {
            Some(table) => [s.look_up(table, codes[0]), s.look_up(table, codes[1])],
            None => codes,
        }
    }
}
