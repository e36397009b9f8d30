//! How a matrix lies in a device's memory.
//!
//! A *tile* is 16 outputs, and is stored as its *strips* of 256 inputs. 32 threads share a strip:
//! thread `4g + t` holds inputs `64t..64t + 64` of outputs `g` and `g + 8`, as NVIDIA's matrix
//! units want them. A strip is the threads' codes, four words from each at a time; then each
//! thread's scales; then, for formats with 256-wide blocks, each output's block scale and offset.
//!
//! Codes of 3, 5 or 6 bits are cut into two *planes*. A plane's word holds four consecutive codes,
//! one in each byte, and above them those of later runs of four. So one mask gives two codes in the
//! two halves of a word, and products take each four inputs in the order 0, 2, 1, 3.

use plait_weights::{Format, Scheme};

pub const TILE: usize = 16;
pub const STRIP: usize = 256;
/// The threads that share a strip.
pub const WARP: usize = 32;
/// A thread's inputs of one output.
pub const SHARE: usize = 64;

/// The order in which products take eight inputs. It is its own inverse.
pub fn interleave<T: Copy>(piece: [T; 8]) -> [T; 8] {
    [0, 2, 1, 3, 4, 6, 5, 7].map(|index| piece[index])
}

/// What a thread holds for each group of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    None,
    /// A half, and if there are offsets, another for the offset.
    Half,
    /// The upper bits of a float: 16 of them, or all.
    Float(usize),
    /// A multiplier of the block's scale in this many bits, and the same for any offset. The
    /// first has 128 added if it has 8 bits.
    Multiplier(usize),
}

/// A format's shape on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub format: Format,
    pub scheme: Option<Scheme>,
    pub bits: usize,
    pub scales: Scales,
}

impl Layout {
    pub fn new(format: Format) -> Self {
        let scheme = format.scheme();
        let (bits, scales) = match (format, scheme) {
            (Format::Fp8, _) => (8, Scales::Float(32)),
            (_, None) => (8 * format.block_bytes(), Scales::None),
            (Format::Mxfp4, _) => (4, Scales::Float(16)),
            (Format::Q2K, _) => (2, Scales::Multiplier(4)),
            (_, Some(Scheme { bits, block: STRIP, .. })) => (bits as usize, Scales::Multiplier(8)),
            (_, Some(Scheme { bits, .. })) => (bits as usize, Scales::Half),
        };
        Self { format, scheme, bits, scales }
    }

    /// The bits of a code in its lower plane, and in its upper one.
    pub fn planes(self) -> [usize; 2] {
        let low = 1 << self.bits.ilog2();
        [low, self.bits - low]
    }

    /// A thread's words of codes for one output.
    pub fn code_words(self) -> usize {
        SHARE * self.bits / 32
    }

    /// The weights that share a scale.
    pub fn group(self) -> usize {
        self.scheme.map_or(32, |scheme| scheme.group)
    }

    /// What the stored block scales are still to be divided by.
    pub fn divisor(self) -> f32 {
        self.format.grid().map_or(1.0, |grid| grid.divisor.into())
    }

    pub fn has_offsets(self) -> bool {
        self.scheme.is_some_and(|scheme| scheme.has_offsets)
    }

    /// The bits of a group's scale, which its offset has too.
    pub fn scale_bits(self) -> usize {
        match self.scales {
            Scales::None => 0,
            Scales::Half => 16,
            Scales::Float(bits) | Scales::Multiplier(bits) => bits,
        }
    }

    /// Where the scale of an `output`'s `group` starts among a thread's bits of scales.
    pub fn scale_start(self, output: usize, group: usize) -> usize {
        let fields = 1 + usize::from(self.has_offsets());
        (output * SHARE / self.group() + group) * fields * self.scale_bits()
    }

    /// A thread's words of scales.
    pub fn scale_words(self) -> usize {
        self.scale_start(2, 0) / 32
    }

    /// Where a strip's scales start, and its block scales, and where it ends, in words.
    pub fn sections(self) -> [usize; 3] {
        let scales = WARP * 2 * self.code_words();
        let blocks = scales + WARP * self.scale_words();
        [
            scales,
            blocks,
            blocks + if matches!(self.scales, Scales::Multiplier(_)) { TILE } else { 0 },
        ]
    }

    pub fn strip_bytes(self) -> usize {
        4 * self.sections()[2]
    }
}
