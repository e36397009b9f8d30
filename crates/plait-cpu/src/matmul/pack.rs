//! From rows as a file stores them to a strip of a panel, without loss.

use std::mem::offset_of;

use bytemuck::cast;
use plait_weights::{Format, Grid, Points, Strip};

use super::{
    Ahead,
    layout::{Layout, PANELS, Planes, QUADS_PER_SPAN, SPAN, SPANS, interleave, with_format},
};
use crate::simd::{MAX_LANES, Simd};

/// A strip of each row of a panel.
pub struct Rows<'a> {
    /// From the strip's start in the first row to the last row's end.
    pub bytes: &'a [u8],
    pub row_bytes: usize,
    /// Lanes beyond this many rows repeat the last one.
    pub count: usize,
    pub columns: usize,
    pub panel: usize,
}

impl Rows<'_> {
    #[inline(always)]
    fn row(&self, lane: usize, format: Format) -> &[u8] {
        &self.bytes[lane.min(self.count - 1) * self.row_bytes..][..format.bytes_for(self.columns)]
    }
}

/// Room for one unpacked strip per lane.
pub type Strips = [Strip; MAX_LANES];

pub fn pack<S: Simd>(
    s: S,
    format: Format,
    rows: &Rows,
    strips: &mut Strips,
    out: &mut [u8],
    ahead: &mut Ahead,
) {
    if format.scheme().is_none() {
        (0..S::LANES).for_each(|_| ahead.step());
        return s.vectorize(
            #[inline(always)]
            || floats(s, format, rows, out),
        );
    }
    with_format!(format, integers, |F| s.vectorize(
        #[inline(always)]
        || integers::<S, F>(s, rows, strips, out, ahead)
    ))
}

/// Floats are interleaved word by word, except that F16 is by halves, which is how it is loaded.
#[inline(always)]
fn floats<S: Simd>(s: S, format: Format, rows: &Rows, out: &mut [u8]) {
    let vector = 4 * S::LANES;
    for (index, out) in out.chunks_mut(S::LANES * PANELS * vector).enumerate() {
        let mut square = [s.splat_int(0); MAX_LANES];
        for (lane, words) in square[..S::LANES].iter_mut().enumerate() {
            let rest = rows.row(lane, format).get(index * vector..).unwrap_or_default();
            if rest.len() >= vector {
                *words = s.load_word(rest, 0);
            } else {
                bytemuck::bytes_of_mut(words)[..rest.len()].copy_from_slice(rest);
            }
        }
        s.transpose(&mut square);
        for (out, &word) in out.chunks_exact_mut(PANELS * vector).zip(&square) {
            if format == Format::F16 {
                for (half, values) in [word, s.shift_right(word, 16)].into_iter().enumerate() {
                    s.store_u16(values, &mut out[interleave(half, rows.panel) * vector / 2..]);
                }
            } else {
                s.store_word(word, out, rows.panel);
            }
        }
    }
}

/// The words of a [`Strip`] that follow its codes.
const TAIL_WORDS: usize = 32;

/// A vector for each of some words of the strips, starting at byte `start`.
#[inline(always)]
fn interleaved<S: Simd>(s: S, strips: &Strips, start: usize, words: &mut [S::I]) {
    for (index, words) in words.chunks_exact_mut(S::LANES).enumerate() {
        let mut square = [s.splat_int(0); MAX_LANES];
        for lane in 0..S::LANES {
            square[lane] = s.load_word(&bytemuck::bytes_of(&strips[lane])[start..], index);
        }
        s.transpose(&mut square);
        words.copy_from_slice(&square[..S::LANES]);
    }
}

#[inline(always)]
fn integers<S: Simd, const F: usize>(
    s: S,
    rows: &Rows,
    strips: &mut Strips,
    out: &mut [u8],
    ahead: &mut Ahead,
) {
    let (format, layout) = const { (Format::ALL[F], Layout::of(Format::ALL[F])) };
    for (lane, strip) in strips[..S::LANES].iter_mut().enumerate() {
        ahead.step();
        format.unpack(rows.row(lane, format), strip);
    }
    let (spans, panel, block_rows) = (rows.columns / SPAN, rows.panel, PANELS * S::LANES);
    let (head, rest) = out.split_at_mut(block_rows * layout.scale_bytes(spans));
    let (multipliers, codes) = rest.split_at_mut(block_rows * layout.multiplier_bytes());
    let (high, codes) = codes.split_at_mut(block_rows * layout.high_bytes());
    match layout.grid {
        Some(grid) => write_points(s, grid, (strips, panel), high, codes),
        None => write_codes(s, layout, (strips, panel), codes),
    }

    let mut tail = [s.splat_int(0); TAIL_WORDS];
    interleaved(s, strips, Strip::LEN, &mut tail);
    let field = |offset: usize| &tail[(offset - Strip::LEN) / 4..];
    if layout.has_multipliers() {
        let (count, mut quads) = (layout.multiplier_quads(), [s.splat_int(0); 8]);
        // Moving a signed byte up by 128 and then down again never borrows from its neighbour.
        let down =
            s.splat_int(i32::from_le_bytes([128 - layout.multiplier_zero; 4]).wrapping_neg());
        for quad in 0..count {
            let signed = field(offset_of!(Strip, multipliers))[quad];
            quads[quad] = match layout.grid {
                Some(_) => s.shift_right(signed, 1),
                None => s.add_int(s.xor(signed, s.splat_bytes(128)), down),
            };
            quads[count + quad] = field(offset_of!(Strip, offset_multipliers))[quad];
        }
        let planes = Planes { quads: layout.terms() * count, bits: layout.multiplier_bits, panel };
        planes.write(s, &quads, multipliers);
    }
    let count = layout.scales(spans);
    let scales = field(offset_of!(Strip, scales))[..count].iter();
    let scales = scales.chain(field(offset_of!(Strip, offsets)));
    let vector = S::LANES * size_of::<u16>();
    for (out, &scale) in head.chunks_exact_mut(PANELS * vector).zip(scales) {
        let out = &mut out[panel * vector..];
        if layout.bf16_scales {
            s.store_u16(s.shift_right(scale, 16), out);
        } else {
            s.store_f16(cast(scale), out);
        }
    }
}

#[inline(always)]
fn write_codes<S: Simd>(s: S, layout: Layout, (strips, panel): (&Strips, usize), codes: &mut [u8]) {
    let span_bytes = PANELS * S::LANES * layout.span_bytes();
    let planes = Planes { quads: QUADS_PER_SPAN, bits: layout.scheme.bits as usize, panel };
    for (index, out) in codes.chunks_mut(2 * span_bytes).enumerate() {
        let mut quads = [s.splat_int(0); 2 * QUADS_PER_SPAN];
        interleaved(s, strips, offset_of!(Strip, codes) + index * 2 * SPAN, &mut quads);
        if layout.is_signed::<S>() && layout.scheme.bits == 8 {
            for quad in &mut quads {
                *quad = s.xor(*quad, s.splat_bytes(128));
            }
        }
        let (first, second) = out.split_at_mut(span_bytes);
        planes.write(s, &quads, first);
        if !second.is_empty() {
            planes.write(s, &quads[QUADS_PER_SPAN..], second);
        }
    }
}

#[inline(always)]
fn write_points<S: Simd>(
    s: S,
    grid: &Grid,
    (strips, panel): (&Strips, usize),
    high: &mut [u8],
    spans: &mut [u8],
) {
    let mut words = [s.splat_int(0); 16];
    let quads = SPAN / grid.width / 4;
    let span_words = quads + usize::from(grid.signed);
    interleaved(s, strips, offset_of!(Points, low), &mut words);
    for quad in 0..SPANS * quads {
        s.store_word(
            words[quad],
            spans,
            interleave(quad / quads * span_words + quad % quads, panel),
        );
    }
    if grid.high_bits() > 0 {
        interleaved(s, strips, offset_of!(Points, high), &mut words);
        Planes::of_high_bits(grid, panel).write(s, &words, high);
    }
    if grid.signed {
        interleaved(s, strips, offset_of!(Points, signs), &mut words);
        for span in 0..SPANS {
            // A sign goes to the nibble that has its weight's code, at the number of that word.
            let mut signs = s.splat_int(0);
            for word in 0..4 {
                let eight = s.and(s.shift_right(words[span], 8 * word), s.splat_int(255));
                let pairs = s.and(s.xor(eight, s.shift_left(eight, 14)), s.splat_int(0x0033_0033));
                let spread = s.and(s.xor(pairs, s.shift_left(pairs, 7)), s.splat_bytes(0x11));
                signs = s.xor(signs, s.shift_left(spread, word));
            }
            s.store_word(signs, spans, interleave(span * span_words + quads, panel));
        }
    }
}
