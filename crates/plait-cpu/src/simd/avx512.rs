use std::arch::{asm, x86_64::*};

use super::{MAX_LANES, Simd, intrinsics};

/// AVX-512 with VNNI.
#[derive(Clone, Copy)]
pub struct Avx512 {
    bf16: bool,
    amd: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let amd = super::Avx2::<false>::detect()?.is_amd();
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        // Intel's BF16 product is slower than the multiply-adds that it would replace.
        present.then(|| Self { bf16: amd && is_x86_feature_detected!("avx512bf16"), amd })
    }
}

#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni,bmi1,bmi2")]
#[inline(never)]
fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Written as assembly so that BF16 needs no second copy of every kernel.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn dot_bf16(mut sums: __m512, a: __m512i, b: __m512i) -> __m512 {
    // SAFETY: the caller has checked for the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sums
}

/// A table this small is quicker to search in registers than to gather from.
#[target_feature(enable = "avx512f")]
#[inline]
fn permute(table: &[u32; 256], indices: __m512i) -> __m512i {
    let vectors: [__m512i; 16] = bytemuck::cast(*table);
    let mut found = [indices; 8];
    for i in 0..8 {
        found[i] = _mm512_permutex2var_epi32(vectors[2 * i], indices, vectors[2 * i + 1]);
    }
    for (count, bit) in [(4, 32), (2, 64), (1, 128)] {
        let is_odd = _mm512_test_epi32_mask(indices, _mm512_set1_epi32(bit));
        for i in 0..count {
            found[i] = _mm512_mask_blend_epi32(is_odd, found[2 * i], found[2 * i + 1]);
        }
    }
    found[0]
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;

    const LANES: usize = 16;
    const TILE_ROWS: usize = 6;
    const FUSED: bool = true;
    const SIGNED_CODES: bool = false;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has these features.
        unsafe { with_features(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn max_int(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        fn add_bytes(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi8(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(a: __m512i, bits: usize) -> __m512i =
            _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(a: __m512i, bits: usize) -> __m512i =
            _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn load_f16(bytes: &[u8]) -> __m512 =
            _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
        fn store_f16(values: __m512, bytes: &mut [u8]) =
            _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), _mm512_cvtps_ph::<0>(values));
        fn load_i8(bytes: &[i8]) -> __m512i =
            _mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
        fn store_i8(values: __m512i, bytes: &mut [i8]) =
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(values));
        fn load_u16(bytes: &[u8]) -> __m512i =
            _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
        fn look_up(table: [u8; 16], bytes: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), bytes);
        fn gather(table: &[u32], indices: __m512i) -> __m512i = if let Ok(small) = table.try_into() {
            permute(small, indices)
        } else {
            let last = _mm512_set1_epi32(i32::try_from(table[1..].len()).unwrap_or(0));
            _mm512_i32gather_epi32::<4>(_mm512_and_si512(indices, last), table.as_ptr().cast())
        };
        fn dot(sums: __m512i, codes: __m512i, inputs: __m512i) -> __m512i =
            _mm512_dpbusd_epi32(sums, codes, inputs);
        fn dot_halves(sums: __m512i, a: __m512i, b: __m512i) -> __m512i =
            _mm512_dpwssd_epi32(sums, a, b);

        fn transpose(square: &mut [__m512i; MAX_LANES]) = {
            let mut turned = *square;
            for i in 0..4 {
                let [a, b, c, d] = square.as_chunks().0[i];
                let (ab, cd) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
                turned[i] = _mm512_unpacklo_epi64(ab, cd);
                turned[4 + i] = _mm512_unpackhi_epi64(ab, cd);
                let (ab, cd) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
                turned[8 + i] = _mm512_unpacklo_epi64(ab, cd);
                turned[12 + i] = _mm512_unpackhi_epi64(ab, cd);
            }
            for i in 0..4 {
                let [a, b, c, d] = turned.as_chunks().0[i];
                let (ab, cd) = (_mm512_shuffle_i32x4::<0x88>(a, b), _mm512_shuffle_i32x4::<0x88>(c, d));
                square[i] = _mm512_shuffle_i32x4::<0x88>(ab, cd);
                square[8 + i] = _mm512_shuffle_i32x4::<0xdd>(ab, cd);
                let (ab, cd) = (_mm512_shuffle_i32x4::<0xdd>(a, b), _mm512_shuffle_i32x4::<0xdd>(c, d));
                square[4 + i] = _mm512_shuffle_i32x4::<0x88>(ab, cd);
                square[12 + i] = _mm512_shuffle_i32x4::<0xdd>(ab, cd);
            }
        };
    }

    #[inline(always)]
    fn is_amd(self) -> bool {
        self.amd
    }

    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        self.amd
    }

    #[inline(always)]
    fn has_bf16(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    fn dot_bf16(self, sums: __m512, a: __m512i, b: __m512i) -> __m512 {
        assert!(self.bf16);
        // SAFETY: the processor has the instruction.
        unsafe { dot_bf16(sums, a, b) }
    }
}
