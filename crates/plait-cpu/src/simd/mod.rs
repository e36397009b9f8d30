//! The vector operations that kernels are written over.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, so its methods are
//! safe. They become single instructions only inside [`Simd::vectorize`], which is why kernels mark
//! everything below that call `#[inline(always)]`. Plain loops vectorise there too.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
mod portable;

use bytemuck::Pod;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// An instruction set, with vectors of [`Self::LANES`] 32-bit lanes.
pub trait Simd: Copy + Send + Sync + 'static {
    /// A vector of `f32`.
    type F: Pod + Send + Sync;
    /// A vector of `i32`. A lane may also be four bytes (a *quad*) or two 16-bit halves.
    type I: Pod + Send + Sync;

    const LANES: usize;
    /// The most rows whose sums fit in the registers.
    const TILE_ROWS: usize;
    /// Whether multiplying and adding is one operation.
    const FUSED: bool;
    /// Whether [`Self::dot`] takes 8-bit codes as signed. Narrower codes are never negative.
    const SIGNED_CODES: bool;
    /// Whether [`Self::dot_short`] is the faster way to multiply codes of up to 6 bits.
    const SHORT_SUMS: bool = false;

    /// Runs `kernel` compiled for this instruction set.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    fn to_float(self, a: Self::I) -> Self::F;

    fn splat_int(self, value: i32) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn max_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: usize) -> Self::I;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::I, bits: usize) -> Self::I;

    fn load_f16(self, bytes: &[u8]) -> Self::F;
    fn store_f16(self, values: Self::F, bytes: &mut [u8]);
    fn load_i8(self, bytes: &[i8]) -> Self::I;
    /// Stores lanes that fit in a byte.
    fn store_i8(self, values: Self::I, bytes: &mut [i8]);
    fn load_u16(self, bytes: &[u8]) -> Self::I;

    /// Replaces each byte, which is below 16, with that entry of the table.
    fn look_up(self, table: [u8; 16], bytes: Self::I) -> Self::I;
    /// Each lane's entry of a table whose length is a power of two. Indices wrap round.
    fn gather(self, table: &[u32], indices: Self::I) -> Self::I;
    /// Transposes the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::I; MAX_LANES]);

    /// Adds to each lane the dot product of its four `codes` and four signed `inputs`, none -128.
    fn dot(self, sums: Self::I, codes: Self::I, inputs: Self::I) -> Self::I;
    /// Adds to each lane the dot product of its signed halves.
    fn dot_halves(self, sums: Self::I, a: Self::I, b: Self::I) -> Self::I;

    /// As [`Self::dot`], but into each lane's two halves, which the caller keeps from overflowing.
    fn dot_short(self, _sums: Self::I, _codes: Self::I, _inputs: Self::I) -> Self::I {
        unreachable!("only for SHORT_SUMS")
    }

    /// Whether the processor is AMD's, whose prefetcher prefers one stream to several.
    fn is_amd(self) -> bool {
        false
    }

    /// Whether additions run on units that [`Self::dot`] leaves idle.
    fn has_spare_adders(self) -> bool {
        false
    }

    /// Adds byte to byte, wrapping round.
    fn add_bytes(self, _a: Self::I, _b: Self::I) -> Self::I {
        unreachable!("only if has_spare_adders")
    }

    /// Whether [`Self::dot_bf16`] is there, and faster than two multiply-adds.
    fn has_bf16(self) -> bool {
        false
    }

    /// Adds to each lane the dot product of its BF16 halves.
    fn dot_bf16(self, _sums: Self::F, _a: Self::I, _b: Self::I) -> Self::F {
        unreachable!("only if has_bf16")
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..Self::LANES]))
    }

    /// Vector number `index` of `bytes`.
    #[inline(always)]
    fn load_word(self, bytes: &[u8], index: usize) -> Self::I {
        bytemuck::pod_read_unaligned(&bytes[index * 4 * Self::LANES..][..4 * Self::LANES])
    }

    #[inline(always)]
    fn store_word(self, vector: Self::I, bytes: &mut [u8], index: usize) {
        bytes[index * 4 * Self::LANES..][..4 * Self::LANES]
            .copy_from_slice(bytemuck::bytes_of(&vector));
    }

    /// Stores each lane's low half.
    #[inline(always)]
    fn store_u16(self, vector: Self::I, bytes: &mut [u8]) {
        let lanes: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&vector));
        for (half, &lane) in bytes[..2 * Self::LANES].as_chunks_mut().0.iter_mut().zip(lanes) {
            *half = (lane as u16).to_le_bytes();
        }
    }

    /// Folds a vector's lanes into one number.
    #[inline(always)]
    fn reduce(self, vector: Self::I, combine: impl Fn(i32, i32) -> i32) -> i32 {
        let lanes: &[i32] = bytemuck::cast_slice(std::slice::from_ref(&vector));
        lanes[1..].iter().fold(lanes[0], |all, &lane| combine(all, lane))
    }

    /// A vector with `byte` in every byte.
    #[inline(always)]
    fn splat_bytes(self, byte: u8) -> Self::I {
        self.splat_int(i32::from_le_bytes([byte; 4]))
    }
}

/// Asks for `lines` cache lines, starting `offset` bytes after the start of `data`. They may lie
/// beyond its end.
#[inline(always)]
pub fn prefetch<T>(data: &[T], offset: usize, lines: usize) {
    for line in 0..lines {
        let _address = data.as_ptr().cast::<i8>().wrapping_add(offset + line * CACHE_LINE);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address);
        }
    }
}

pub const CACHE_LINE: usize = 64;

/// Implements methods of [`Simd`] as intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instruction. Where one takes a
            // pointer, it comes from a slice cut to the size of the access, or indices are masked
            // to the slice's length.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
