//! Arithmetic on registers.

use std::ops;

use cubecl_core::{
    ir::dialect::general::ReadScalarOp,
    prelude::{CubePrimitive, NativeExpand},
};

use super::{Reg, compute, primitives, ptx, recording};

/// A word. Its arithmetic wraps.
pub type U = Reg<u32>;
/// A single-precision number.
pub type F = Reg<f32>;
/// A truth value.
pub type B = Reg<bool>;

primitives! {
    #[cube]
    fn add_words(a: u32, b: u32) -> u32 { a + b }
    fn subtract_words(a: u32, b: u32) -> u32 { a - b }
    fn multiply_words(a: u32, b: u32) -> u32 { a * b }
    fn divide_words(a: u32, b: u32) -> u32 { a / b }
    // CubeCL 0.11.4 can simplify `a % 1` to `a`.
    fn remainder(a: u32, b: u32) -> u32 { a - a / b * b }
    fn and_words(a: u32, b: u32) -> u32 { a & b }
    fn or_words(a: u32, b: u32) -> u32 { a | b }
    fn xor_words(a: u32, b: u32) -> u32 { a ^ b }
    fn shift_left(a: u32, b: u32) -> u32 { a << b }
    fn shift_right(a: u32, b: u32) -> u32 { a >> b }
    fn least_word(a: u32, b: u32) -> u32 { a.min(b) }
    fn greatest_word(a: u32, b: u32) -> u32 { a.max(b) }
    fn word_below(a: u32, b: u32) -> bool { a < b }
    fn words_equal(a: u32, b: u32) -> bool { a == b }
    fn choose_word(condition: bool, a: u32, b: u32) -> u32 { select(condition, a, b) }
    fn word_to_float(a: u32) -> f32 { f32::cast_from(a) }
    fn signed_to_float(a: u32) -> f32 { f32::cast_from(i32::reinterpret(a)) }
    fn from_bits(a: u32) -> f32 { f32::reinterpret(a) }

    fn add(a: f32, b: f32) -> f32 { a + b }
    fn subtract(a: f32, b: f32) -> f32 { a - b }
    fn multiply(a: f32, b: f32) -> f32 { a * b }
    fn divide(a: f32, b: f32) -> f32 { a / b }
    fn fused(a: f32, b: f32, c: f32) -> f32 { fma(a, b, c) }
    fn negate(a: f32) -> f32 { -a }
    fn least(a: f32, b: f32) -> f32 { a.min(b) }
    fn greatest(a: f32, b: f32) -> f32 { a.max(b) }
    fn below(a: f32, b: f32) -> bool { a < b }
    fn choose(condition: bool, a: f32, b: f32) -> f32 { select(condition, a, b) }
    fn magnitude(a: f32) -> f32 { a.abs() }
    fn exponential(a: f32) -> f32 { a.exp() }
    fn logarithm(a: f32) -> f32 { a.ln() }
    fn root(a: f32) -> f32 { a.sqrt() }
    fn sine(a: f32) -> f32 { a.sin() }
    fn cosine(a: f32) -> f32 { a.cos() }
    fn to_signed(a: f32) -> u32 { u32::reinterpret(i32::cast_from(a)) }
    fn to_bits(a: f32) -> u32 { u32::reinterpret(a) }

    fn both(a: bool, b: bool) -> bool { a && b }
    fn either(a: bool, b: bool) -> bool { a || b }
    fn opposite(a: bool) -> bool { !a }
}

/// A constant word.
pub fn word(value: impl Into<U>) -> U {
    value.into()
}

/// A constant number.
pub fn float(value: f32) -> F {
    // Source code has no way to spell some numbers, and may round others.
    word(value.to_bits()).to_float_bits()
}

/// A word that each launch supplies, so that launches that differ in it share a kernel.
pub fn parameter(value: usize) -> U {
    let index = recording(|kernel| {
        kernel.parameters.push(value.try_into().expect("buffers are sized for 32-bit indices"));
        kernel.parameters.len() - 1
    });
    compute("parameter", move |scope, _| {
        let read = ReadScalarOp::new(scope.ctx_mut(), u32::__expand_as_type(scope), index);
        scope.register_with_result(&read).into()
    })
}

impl From<u32> for U {
    fn from(value: u32) -> Self {
        compute(("word", value), move |_, _| NativeExpand::<u32>::from(value).expand)
    }
}

impl From<usize> for U {
    fn from(value: usize) -> Self {
        u32::try_from(value).expect("sizes fit in a word").into()
    }
}

/// The type of a bare literal.
impl From<i32> for U {
    fn from(value: i32) -> Self {
        value.cast_unsigned().into()
    }
}

impl From<f32> for F {
    fn from(value: f32) -> Self {
        float(value)
    }
}

macro_rules! operators {
    ($($type:ident: $($trait:ident $method:ident $call:ident),*;)*) => {$($(
        impl<T: Into<$type>> ops::$trait<T> for $type {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                call::$call(self, other.into())
            }
        }
    )*)*};
}

operators! {
    U: Add add add_words, Sub sub subtract_words, Mul mul multiply_words, Div div divide_words,
        Rem rem remainder, BitAnd bitand and_words, BitOr bitor or_words, BitXor bitxor xor_words,
        Shl shl shift_left, Shr shr shift_right;
    F: Add add add, Sub sub subtract, Mul mul multiply, Div div divide;
    B: BitAnd bitand both, BitOr bitor either;
}

impl ops::Neg for F {
    type Output = Self;

    fn neg(self) -> Self {
        call::negate(self)
    }
}

impl ops::Not for B {
    type Output = Self;

    fn not(self) -> Self {
        call::opposite(self)
    }
}

impl U {
    pub fn min(self, other: impl Into<U>) -> U {
        call::least_word(self, other.into())
    }

    pub fn max(self, other: impl Into<U>) -> U {
        call::greatest_word(self, other.into())
    }

    pub fn is_below(self, other: impl Into<U>) -> B {
        call::word_below(self, other.into())
    }

    pub fn is(self, other: impl Into<U>) -> B {
        call::words_equal(self, other.into())
    }

    pub fn saturating_sub(self, other: impl Into<U>) -> U {
        self - self.min(other)
    }

    pub fn div_ceil(self, divisor: impl Into<U>) -> U {
        let divisor = divisor.into();
        (self + divisor - 1) / divisor
    }

    /// The number in `width` bits from bit `first` on.
    pub fn field(self, first: usize, width: usize) -> U {
        (self >> first) & (u32::MAX >> (32 - width))
    }

    pub fn to_float(self) -> F {
        call::word_to_float(self)
    }

    /// Its value as a two's complement number.
    pub fn signed_to_float(self) -> F {
        call::signed_to_float(self)
    }

    /// The number that has these bits.
    pub fn to_float_bits(self) -> F {
        call::from_bits(self)
    }
}

impl F {
    /// Stands in for minus infinity, which some compilers assume away.
    pub const LOWEST: f32 = -1e38;

    /// `self * factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Into<F>, addend: impl Into<F>) -> F {
        call::fused(self, factor.into(), addend.into())
    }

    pub fn min(self, other: impl Into<F>) -> F {
        call::least(self, other.into())
    }

    pub fn max(self, other: impl Into<F>) -> F {
        call::greatest(self, other.into())
    }

    pub fn is_below(self, other: impl Into<F>) -> B {
        call::below(self, other.into())
    }

    pub fn abs(self) -> F {
        call::magnitude(self)
    }

    pub fn exp(self) -> F {
        if !ptx::is_spoken() {
            return call::exponential(self);
        }
        ptx::pure("ex2.approx.ftz.f32 $0, $1;", &[self * std::f32::consts::LOG2_E])
    }

    pub fn ln(self) -> F {
        call::logarithm(self)
    }

    pub fn sqrt(self) -> F {
        call::root(self)
    }

    /// Of an angle within half a turn of zero.
    pub fn sin(self) -> F {
        if ptx::is_spoken() {
            ptx::pure("sin.approx.f32 $0, $1;", &[self])
        } else {
            call::sine(self)
        }
    }

    pub fn cos(self) -> F {
        if ptx::is_spoken() {
            ptx::pure("cos.approx.f32 $0, $1;", &[self])
        } else {
            call::cosine(self)
        }
    }

    /// Rounded toward zero, in two's complement.
    pub fn to_word(self) -> U {
        call::to_signed(self)
    }

    pub fn bits(self) -> U {
        call::to_bits(self)
    }
}

impl B {
    /// One of two words.
    pub fn word(self, if_true: impl Into<U>, if_false: impl Into<U>) -> U {
        call::choose_word(self, if_true.into(), if_false.into())
    }

    /// One of two numbers.
    pub fn float(self, if_true: impl Into<F>, if_false: impl Into<F>) -> F {
        call::choose(self, if_true.into(), if_false.into())
    }
}
