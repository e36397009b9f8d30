//! Half-precision numbers, two to a word.

use std::array;

use cubecl_core::prelude::{Const, Vector};
pub(super) use half::f16;

use super::{F, U, primitives, ptx};

pub(super) type Pair = Vector<f16, Const<2>>;

primitives! {
    #[cube]
    fn fused_halves(a: u32, b: u32, c: u32) -> u32 {
        u32::reinterpret(fma(Pair::reinterpret(a), Pair::reinterpret(b), Pair::reinterpret(c)))
    }
    fn multiply_halves(a: u32, b: u32) -> u32 {
        u32::reinterpret(Pair::reinterpret(a) * Pair::reinterpret(b))
    }
    fn subtract_halves(a: u32, b: u32) -> u32 {
        u32::reinterpret(Pair::reinterpret(a) - Pair::reinterpret(b))
    }
    fn low_half(a: u32) -> f32 { f32::cast_from(Pair::reinterpret(a).extract(0usize)) }
    fn high_half(a: u32) -> f32 { f32::cast_from(Pair::reinterpret(a).extract(1usize)) }
    fn round_to_halves(low: f32, high: f32) -> u32 {
        let mut pair = Pair::cast_from(low);
        pair.insert(1usize, f16::cast_from(high));
        u32::reinterpret(pair)
    }
}

/// Two halves. In PTX they stay a plain word, so that compiling needs none of CUDA's headers.
#[derive(Clone, Copy)]
pub struct Halves(pub U);

impl Halves {
    pub fn new(low: F, high: F) -> Self {
        const ROUND: &str =
            "{.reg .f16 l, h; cvt.rn.f16.f32 l, $1; cvt.rn.f16.f32 h, $2; mov.b32 $0, {l, h};}";
        Self(match ptx::is_spoken() {
            true => ptx::pure(ROUND, &[low, high]),
            false => call::round_to_halves(low, high),
        })
    }

    /// One constant in both.
    pub fn constant(value: f32) -> Self {
        Self((u32::from(f16::from_f32(value).to_bits()) * 0x1_0001).into())
    }

    pub fn floats(self) -> [F; 2] {
        if !ptx::is_spoken() {
            return [call::low_half(self.0), call::high_half(self.0)];
        }
        ["l", "h"].map(|half| {
            let code = format!("{{.reg .f16 l, h; mov.b32 {{l, h}}, $1; cvt.f32.f16 $0, {half};}}");
            ptx::pure(&code, &[self.0])
        })
    }

    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(match ptx::is_spoken() {
            true => ptx::pure("fma.rn.f16x2 $0, $1, $2, $3;", &[self.0, factor.0, addend.0]),
            false => call::fused_halves(self.0, factor.0, addend.0),
        })
    }

    pub fn times(self, factor: Self) -> Self {
        Self(match ptx::is_spoken() {
            true => ptx::pure("mul.rn.f16x2 $0, $1, $2;", &[self.0, factor.0]),
            false => call::multiply_halves(self.0, factor.0),
        })
    }

    pub fn minus(self, other: Self) -> Self {
        Self(match ptx::is_spoken() {
            true => ptx::pure("sub.rn.f16x2 $0, $1, $2;", &[self.0, other.0]),
            false => call::subtract_halves(self.0, other.0),
        })
    }

    /// The bits of `word` under `mask`, and elsewhere those of `rest`, which is clear under it.
    pub fn masked(word: U, mask: u32, rest: U) -> Self {
        // With two constants, NVIDIA's compiler would make this two instructions.
        Self(match ptx::is_spoken() {
            true => ptx::pure("lop3.b32 $0, $1, $2, $3, 0xea;", &[word, mask.into(), rest]),
            false => (word & mask) | rest,
        })
    }
}

/// The nearest number that a half can hold. NaN stays NaN.
pub fn saturate(value: F) -> F {
    let largest = super::float(f16::MAX.to_f32());
    let signed = ((value.bits() & 0x8000_0000_u32) | largest.bits()).to_float_bits();
    largest.is_below(value.abs()).float(signed, value)
}

/// Eight numbers, in whichever precision they came.
#[derive(Clone, Copy)]
pub enum Piece {
    Halves([Halves; 4]),
    Floats([F; 8]),
}

impl Piece {
    pub const LEN: usize = 8;

    pub fn from_words(words: [U; 4]) -> Self {
        Self::Halves(words.map(Halves))
    }

    pub fn halves(self) -> [Halves; 4] {
        match self {
            Self::Halves(pairs) => pairs,
            Self::Floats(all) => {
                array::from_fn(|pair| Halves::new(all[2 * pair], all[2 * pair + 1]))
            }
        }
    }

    /// The words of its halves.
    pub fn words(self) -> [U; 4] {
        self.halves().map(|pair| pair.0)
    }

    pub fn floats(self) -> [F; 8] {
        match self {
            Self::Halves(pairs) => {
                let pairs = pairs.map(Halves::floats);
                array::from_fn(|index| pairs[index / 2][index % 2])
            }
            Self::Floats(all) => all,
        }
    }

    /// The words of its numbers in bfloat16. Only NVIDIA's library reads those.
    pub fn brain_words(self) -> [U; 4] {
        let all = self.floats();
        array::from_fn(|pair| {
            ptx::pure("cvt.rn.bf16x2.f32 $0, $1, $2;", &[all[2 * pair + 1], all[2 * pair]])
        })
    }
}
