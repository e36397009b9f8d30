//! A thread's share of a strip of weights, and the numbers in it.

use std::array;

use plait_weights::{Format, Levels};

use super::ring::Slot;
use crate::{
    trace::{Buffer, Element, F, Halves, Piece, Shared, U, barrier, each, word},
    weights::layout::{Layout, SHARE, Scales, WARP},
};

/// The pieces of a share, for each of its two outputs.
pub const PIECES: usize = SHARE / Piece::LEN;

/// Where a strip is.
trait Strip: Copy {
    /// The run of `N` words that is `index` such runs after word `first`.
    fn run<const N: usize>(self, first: usize, index: U) -> [U; N];
}

impl Strip for (Buffer, U) {
    fn run<const N: usize>(self, first: usize, index: U) -> [U; N] {
        (self.0.far(self.1) + index).skip(first / N).stream()
    }
}

impl Strip for Slot {
    fn run<const N: usize>(self, first: usize, index: U) -> [U; N] {
        self.weights(first, index)
    }
}

/// Reads strips of one layout.
#[derive(Clone, Copy)]
pub struct Reader {
    layout: Layout,
    buffer: Buffer,
    /// For formats with uneven levels, those of each two codes.
    pairs: Option<Shared<1>>,
}

impl Reader {
    /// Every thread of the block must take part.
    pub fn new(layout: Layout, buffer: Buffer) -> Self {
        let Some(Levels::Table(levels)) = layout.scheme.map(|scheme| scheme.levels) else {
            return Self { layout, buffer, pairs: None };
        };
        let words: [u32; 4] = bytemuck::cast(*levels);
        let level = |code: U| {
            let four =
                (1..4).fold(word(words[0]), |rest, at| (code / 4).is(at).word(words[at], rest));
            (((four >> (code % 4 * 8)) & 0xff) ^ 0x80).to_float() - 128.0
        };
        let pairs = Shared::new(Element::Word, 256);
        each(256, |codes| {
            pairs.at(codes).store([Halves::new(level(codes % 16), level(codes / 16)).0])
        });
        barrier();
        Self { layout, buffer, pairs: Some(pairs) }
    }

    /// The size of a strip in units of an address.
    pub fn strip_size(&self) -> usize {
        self.layout.strip_bytes() / 16
    }

    /// The words of thread `lane`'s share: its codes, its scales, and any block scales.
    fn gather(&self, strip: impl Strip, lane: U) -> Vec<U> {
        let [scales, blocks, end] = self.layout.sections();
        let codes = (0..scales).step_by(4 * WARP).flat_map(|first| strip.run::<4>(first, lane));
        let mut words: Vec<U> = codes.collect();
        match self.layout.scale_words() {
            0 => {}
            1 => words.extend(strip.run::<1>(scales, lane)),
            2 => words.extend(strip.run::<2>(scales, lane)),
            _ => words.extend(strip.run::<4>(scales, lane)),
        }
        if end > blocks {
            words.extend(strip.run::<2>(blocks, lane / 4));
        }
        words
    }

    /// Starts to load a share of the strip at `address`.
    pub fn fetch(&self, address: U, lane: U) -> Vec<U> {
        self.gather((self.buffer, address), lane)
    }

    pub fn take(&self, slot: Slot, lane: U) -> Vec<U> {
        self.gather(slot, lane)
    }

    pub fn load(&self, address: U, lane: U) -> Share {
        self.decode(self.fetch(address, lane))
    }

    pub fn decode(&self, mut codes: Vec<U>) -> Share {
        let layout = self.layout;
        let mut fields = codes.split_off(2 * layout.code_words());
        let blocks = fields.split_off(layout.scale_words());
        let groups = if fields.is_empty() { 0 } else { SHARE / layout.group() };
        let scales = (0..2 * groups).map(|index| {
            let (output, group) = (index / groups, index % groups);
            let block = blocks.get(output).copied();
            Scale::new(layout, &fields, block, layout.scale_start(output, group))
        });
        Share { reader: *self, codes, scales: scales.collect() }
    }
}

/// A share as it was loaded.
pub struct Share {
    reader: Reader,
    codes: Vec<U>,
    scales: Vec<Scale>,
}

impl Share {
    /// Eight weights of one of its two outputs, interleaved: exactly, or rounded to halves.
    pub fn piece(&self, output: usize, piece: usize, exact: bool) -> Piece {
        let layout = self.reader.layout;
        let codes = &self.codes[output * layout.code_words()..];
        let stored = match layout.format {
            Format::F32 => Piece::Floats(array::from_fn(|i| codes[8 * piece + i].to_float_bits())),
            Format::F16 => Piece::from_words(array::from_fn(|pair| codes[4 * piece + pair])),
            Format::BF16 => Piece::Floats(array::from_fn(|i| {
                let pair = codes[4 * piece + i / 2];
                if i % 2 == 0 { pair << 16 } else { pair & 0xffff_0000_u32 }.to_float_bits()
            })),
            _ => Piece::Halves(array::from_fn(|pair| self.levels(codes, 4 * piece + pair))),
        };
        let group = (output * SHARE + piece * Piece::LEN) / layout.group();
        self.scales.get(group).map_or(stored, |scale| scale.apply(stored, exact))
    }

    /// The levels of two codes, which halves hold exactly.
    fn levels(&self, codes: &[U], pair: usize) -> Halves {
        let (layout, run, byte) = (self.reader.layout, pair / 2, pair % 2 * 8);
        let [low, high] = layout.planes();
        let (source, first) = (codes[run % (2 * low)], run / (2 * low) * low);
        let mask = |bits: usize, first: usize| (((1 << bits) - 1) << first) * 0x1_0001_u32;
        if let Some(pairs) = self.reader.pairs {
            let both = (source >> (byte + first)) & mask(4, 0);
            return Halves(pairs.at((both | (both >> 12)) & 0xff).word());
        }
        let Some(Levels::Linear { zero }) = layout.scheme.map(|scheme| scheme.levels) else {
            // With its exponent one bit wider, FP8 is a half that is 256 times too small.
            let bytes = source << (8 - byte);
            let small = Halves::masked(bytes >> 1, 0x3f80_3f80, bytes & 0x8000_8000_u32);
            return small.times(Halves::constant(256.0));
        };
        // Under this exponent, bit `first` of a half counts one.
        let base = (1024 >> first) as f32;
        let mut rest = Halves::constant(base);
        if high > 0 {
            let upper = codes[2 * low + run % (2 * high)];
            let (from, to) = (byte + run / (2 * high) * high, first + low);
            let moved = if from > to { upper >> (from - to) } else { upper << (to - from) };
            rest = Halves::masked(moved, mask(high, to), rest.0);
        }
        let biased = Halves::masked(source >> byte, mask(low, first), rest.0);
        biased.minus(Halves::constant(base + f32::from(zero)))
    }
}

/// A group's scale and any offset, as floats and as halves.
struct Scale {
    floats: (F, Option<F>),
    halves: (Halves, Option<Halves>),
}

impl Scale {
    fn new(layout: Layout, fields: &[U], block: Option<U>, start: usize) -> Self {
        let (word, bits) = (fields[start / 32], layout.scale_bits());
        let field = |index: usize| word.field(start % 32 + index * bits, bits);
        let half = |index: usize| Halves(word).floats()[start % 32 / 16 + index];
        let offset = |offset: &dyn Fn() -> F| layout.has_offsets().then(offset);
        let floats = match (block, layout.scales) {
            (Some(block), _) => {
                let [mut scale, shift] = Halves(block).floats();
                if layout.divisor() != 1.0 {
                    scale = scale * layout.divisor().recip();
                }
                let bias = if bits == 8 { 128.0 } else { 0.0 };
                (scale * (field(0).to_float() - bias), offset(&|| shift * field(1).to_float()))
            }
            (None, Scales::Half) => (half(0), offset(&|| half(1))),
            (None, _) => ((field(0) << (32 - bits)).to_float_bits(), None),
        };
        let twice = |value| Halves::new(value, value);
        Self { floats, halves: (twice(floats.0), floats.1.map(twice)) }
    }

    fn apply(&self, levels: Piece, exact: bool) -> Piece {
        match exact {
            true => Piece::Floats(levels.floats().map(|level| match self.floats {
                (scale, Some(offset)) => level.mul_add(scale, offset),
                (scale, None) => level * scale,
            })),
            false => Piece::Halves(levels.halves().map(|levels| match self.halves {
                (scale, Some(offset)) => levels.mul_add(scale, offset),
                (scale, None) => levels.times(scale),
            })),
        }
    }
}
