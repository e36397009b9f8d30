use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{MAX_LANES, Simd};

/// Plain arrays, which the compiler vectorises as far as the baseline processor allows.
#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; 4];
type Ints = [i32; 4];

/// Implements methods of [`Simd`] from what they put in lane `i`.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$i:pat_param| $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$i| $lane)
        }
    )*};
}

#[inline(always)]
fn half_at(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[index])
}

#[inline(always)]
fn dot_of<T: Into<i32> + Copy, const N: usize>(a: [T; N], b: [T; N]) -> i32 {
    (0..N).map(|i| a[i].into() * b[i].into()).sum()
}

impl Simd for Portable {
    type F = Floats;
    type I = Ints;

    const LANES: usize = 4;
    const TILE_ROWS: usize = 1;
    const FUSED: bool = false;
    const SIGNED_CODES: bool = true;

    #[inline(never)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! {
        fn splat(value: f32) -> Floats = |_| value;
        fn mul(a: Floats, b: Floats) -> Floats = |i| a[i] * b[i];
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = |i| a[i] * b[i] + c[i];
        fn to_float(a: Ints) -> Floats = |i| a[i] as f32;
        fn splat_int(value: i32) -> Ints = |_| value;
        fn add_int(a: Ints, b: Ints) -> Ints = |i| a[i].wrapping_add(b[i]);
        fn max_int(a: Ints, b: Ints) -> Ints = |i| a[i].max(b[i]);
        fn and(a: Ints, b: Ints) -> Ints = |i| a[i] & b[i];
        fn xor(a: Ints, b: Ints) -> Ints = |i| a[i] ^ b[i];
        fn shift_left(a: Ints, bits: usize) -> Ints = |i| a[i] << bits;
        fn shift_right(a: Ints, bits: usize) -> Ints = |i| (a[i] as u32 >> bits) as i32;
        fn load_f16(bytes: &[u8]) -> Floats = |i| f16::from_bits(half_at(bytes, i)).to_f32();
        fn load_i8(bytes: &[i8]) -> Ints = |i| bytes[i].into();
        fn load_u16(bytes: &[u8]) -> Ints = |i| half_at(bytes, i).into();
        fn look_up(table: [u8; 16], bytes: Ints) -> Ints =
            |i| i32::from_le_bytes(bytes[i].to_le_bytes().map(|byte| table[usize::from(byte & 15)]));
        fn gather(table: &[u32], indices: Ints) -> Ints =
            |i| table[indices[i] as usize % table.len()] as i32;
        fn dot(sums: Ints, codes: Ints, inputs: Ints) -> Ints =
            |i| sums[i] + dot_of::<i8, 4>(cast(codes[i]), cast(inputs[i]));
        fn dot_halves(sums: Ints, a: Ints, b: Ints) -> Ints =
            |i| sums[i] + dot_of::<i16, 2>(cast(a[i]), cast(b[i]));
    }

    #[inline(always)]
    fn store_i8(self, values: Ints, bytes: &mut [i8]) {
        bytes[..4].copy_from_slice(&values.map(|value| value as i8));
    }

    fn store_f16(self, values: Floats, bytes: &mut [u8]) {
        bytes[..8].copy_from_slice(bytemuck::bytes_of(&values.map(f16::from_f32)));
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Ints; MAX_LANES]) {
        let turned: [Ints; 4] = from_fn(|column| from_fn(|row| square[row][column]));
        square[..4].copy_from_slice(&turned);
    }
}
