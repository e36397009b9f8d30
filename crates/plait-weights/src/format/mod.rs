//! Weight formats, and the one shape that all block formats unpack into.

mod blocks;
mod floats;
mod grid_blocks;
mod grids;
mod strip;
mod super_blocks;
mod words;

use std::fmt;
use std::str::FromStr;

pub(crate) use floats::e8m0_to_f32;
pub use grids::{Grid, Points};
pub use strip::{Levels, Scheme, Strip};

use crate::Error;

/// The levels of IQ4_NL and IQ4_XS.
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The values of FP4 E2M1, doubled to make them integers.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Declares [`Format`] from one table of names and block sizes.
macro_rules! formats {
    ($($variant:ident: $name:literal, $len:literal in $bytes:literal, $doc:literal;)*) => {
        /// How weights are stored. Names are GGUF's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Format {
            $(#[doc = $doc] $variant,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Format] = &[$(Format::$variant),*];

            /// Weights in one block; a row is a whole number of blocks.
            #[inline(always)]
            pub const fn block_len(self) -> usize {
                match self { $(Format::$variant => $len,)* }
            }

            /// Bytes in one block.
            #[inline(always)]
            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$variant => $bytes,)* }
            }

            const fn name(self) -> &'static str {
                match self { $(Format::$variant => $name,)* }
            }
        }
    };
}

formats! {
    F32: "F32", 1 in 4, "Single precision.";
    F16: "F16", 1 in 2, "Half precision.";
    BF16: "BF16", 1 in 2, "The upper half of single precision.";
    Q4_0: "Q4_0", 32 in 18, "4 bits and a scale.";
    Q4_1: "Q4_1", 32 in 20, "4 bits, a scale and an offset.";
    Q5_0: "Q5_0", 32 in 22, "5 bits and a scale.";
    Q5_1: "Q5_1", 32 in 24, "5 bits, a scale and an offset.";
    Q8_0: "Q8_0", 32 in 34, "8 bits and a scale.";
    Q2K: "Q2_K", 256 in 84, "2 bits, with a multiplier and an offset per 16.";
    Q3K: "Q3_K", 256 in 110, "3 bits, with a multiplier per 16.";
    Q4K: "Q4_K", 256 in 144, "4 bits, with a multiplier and an offset per 32.";
    Q5K: "Q5_K", 256 in 176, "5 bits, with a multiplier and an offset per 32.";
    Q6K: "Q6_K", 256 in 210, "6 bits, with a multiplier per 16.";
    Iq1S: "IQ1_S", 256 in 50, "Ternary grid points, 1.56 bits a weight.";
    Iq1M: "IQ1_M", 256 in 56, "Ternary grid points, 1.75 bits a weight.";
    Iq2Xxs: "IQ2_XXS", 256 in 66, "Signed grid points, 2.06 bits a weight.";
    Iq2Xs: "IQ2_XS", 256 in 74, "Signed grid points, 2.31 bits a weight.";
    Iq2S: "IQ2_S", 256 in 82, "Signed grid points, 2.56 bits a weight.";
    Iq3Xxs: "IQ3_XXS", 256 in 98, "Signed grid points, 3.06 bits a weight.";
    Iq3S: "IQ3_S", 256 in 110, "Signed grid points, 3.44 bits a weight.";
    Iq4Nl: "IQ4_NL", 32 in 18, "16 uneven levels and a scale.";
    Iq4Xs: "IQ4_XS", 256 in 136, "16 uneven levels, with a multiplier per 32.";
    Mxfp4: "MXFP4", 32 in 17, "FP4 E2M1 and a power-of-two scale.";
    Fp8: "FP8", 32 in 36, "An `f32` scale, then 32 FP8 E4M3 values. GGUF has no such type.";
}

impl Format {
    /// The bytes that `weights` weights take; `weights` is a whole number of blocks.
    #[inline(always)]
    pub const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }

    /// How to read the [`Strip`] that this format unpacks into, or `None` for floats.
    #[inline(always)]
    pub const fn scheme(self) -> Option<Scheme> {
        use Format::*;
        use Levels::{Linear, Table};
        let (group, bits, levels) = match self {
            F32 | F16 | BF16 | Fp8 => return None,
            Q4_0 => (32, 4, Linear { zero: 8 }),
            Q5_0 => (32, 5, Linear { zero: 16 }),
            Q4_1 | Q4K => (32, 4, Linear { zero: 0 }),
            Q5_1 | Q5K => (32, 5, Linear { zero: 0 }),
            Q2K => (16, 2, Linear { zero: 0 }),
            Q3K => (16, 3, Linear { zero: 4 }),
            Q6K => (16, 6, Linear { zero: 32 }),
            Q8_0 => (32, 8, Linear { zero: 128 }),
            Iq1S | Iq2Xxs | Iq3Xxs | Iq3S => (32, 4, Table(&self.grid().unwrap().levels)),
            Iq1M | Iq2Xs | Iq2S => (16, 4, Table(&self.grid().unwrap().levels)),
            Iq4Nl | Iq4Xs => (32, 4, Table(&IQ4_LEVELS)),
            Mxfp4 => (32, 4, Table(&FP4_LEVELS)),
        };
        let has_offsets = matches!(self, Q4_1 | Q5_1 | Q2K | Q4K | Q5K);
        Some(Scheme { block: self.block_len(), group, bits, levels, has_offsets })
    }

    /// The grid that this format's weights are points of, if they are.
    #[inline(always)]
    pub const fn grid(self) -> Option<&'static Grid> {
        match self {
            Format::Iq1S | Format::Iq1M => Some(&grids::IQ1),
            Format::Iq2Xxs => Some(&grids::IQ2_XXS),
            Format::Iq2Xs => Some(&grids::IQ2_XS),
            Format::Iq2S => Some(&grids::IQ2_S),
            Format::Iq3Xxs => Some(&grids::IQ3_XXS),
            Format::Iq3S => Some(&grids::IQ3_S),
            _ => None,
        }
    }

    /// Unpacks whole blocks, at most 256 weights, into the start of `out`.
    ///
    /// A format with a [`grid`](Self::grid) leaves [`Points`] in place of the codes.
    ///
    /// The rest of `out` means nothing afterwards, nor do its offsets if the format has none. This
    /// is plain, inlined code that takes on the instruction set of its caller.
    ///
    /// # Panics
    /// If the format has no [`scheme`](Self::scheme).
    #[inline(always)]
    pub fn unpack(self, bytes: &[u8], out: &mut Strip) {
        debug_assert!(bytes.len().is_multiple_of(self.block_bytes()));
        debug_assert!(bytes.len() <= self.bytes_for(Strip::LEN));
        match self {
            Format::Q4_0 | Format::Iq4Nl => blocks::q4_0(bytes, out),
            Format::Q4_1 => blocks::q4_1(bytes, out),
            Format::Q5_0 => blocks::q5_0(bytes, out),
            Format::Q5_1 => blocks::q5_1(bytes, out),
            Format::Q8_0 => blocks::q8_0(bytes, out),
            Format::Mxfp4 => blocks::mxfp4(bytes, out),
            Format::Q2K => super_blocks::q2_k(words::at(bytes, 0), out),
            Format::Q3K => super_blocks::q3_k(words::at(bytes, 0), out),
            Format::Q4K => super_blocks::q4_k(words::at(bytes, 0), out),
            Format::Q5K => super_blocks::q5_k(words::at(bytes, 0), out),
            Format::Q6K => super_blocks::q6_k(words::at(bytes, 0), out),
            Format::Iq4Xs => super_blocks::iq4_xs(words::at(bytes, 0), out),
            Format::Iq1S => grid_blocks::iq1_s(words::at(bytes, 0), out),
            Format::Iq1M => grid_blocks::iq1_m(words::at(bytes, 0), out),
            Format::Iq2Xxs => grid_blocks::iq2_xxs(words::at(bytes, 0), out),
            Format::Iq2Xs => grid_blocks::iq2_xs(words::at(bytes, 0), out),
            Format::Iq2S => grid_blocks::iq2_s(words::at(bytes, 0), out),
            Format::Iq3Xxs => grid_blocks::iq3_xxs(words::at(bytes, 0), out),
            Format::Iq3S => grid_blocks::iq3_s(words::at(bytes, 0), out),
            Format::F32 | Format::F16 | Format::BF16 | Format::Fp8 => {
                panic!("floats have no integer codes to unpack")
            }
        }
    }

    /// Decodes any number of whole blocks, without allocating.
    ///
    /// # Panics
    /// If `bytes` does not hold exactly the weights of `out`.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(
            out.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes_for(out.len()),
            "{} bytes of {self} are not {} weights",
            bytes.len(),
            out.len()
        );
        let Some(scheme) = self.scheme() else { return self.decode_floats(bytes, out) };
        let mut strip = Strip::default();
        for (bytes, out) in bytes.chunks(self.bytes_for(Strip::LEN)).zip(out.chunks_mut(Strip::LEN))
        {
            self.unpack(bytes, &mut strip);
            if let Some(grid) = self.grid() {
                grid.look_up(&mut strip);
            }
            strip.decode(scheme, out);
        }
    }

    pub(crate) fn names() -> String {
        Format::ALL.iter().map(|format| format.name()).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Format, Error> {
        let found = Format::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::UnknownFormat(name.to_owned()))
    }
}
