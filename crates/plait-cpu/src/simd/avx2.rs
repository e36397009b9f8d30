use std::arch::x86_64::*;

use super::{MAX_LANES, Simd, intrinsics};

/// AVX2 with FMA and F16C, and with AVX-VNNI if `VNNI`.
#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool> {
    amd: bool,
}

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        // The vendor's name starts here, and AMD's is "AuthenticAMD".
        present.then(|| Self { amd: __cpuid(0).ebx.to_le_bytes() == *b"Auth" })
    }
}

#[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2")]
#[inline(never)]
fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,avxvnni")]
#[inline(never)]
fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = __m256;
    type I = __m256i;

    const LANES: usize = 8;
    const TILE_ROWS: usize = 4;
    const FUSED: bool = true;
    const SIGNED_CODES: bool = !VNNI;
    const SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has these features.
        unsafe { if VNNI { with_vnni(kernel) } else { with_avx2(kernel) } }
    }

    #[inline(always)]
    fn is_amd(self) -> bool {
        self.amd
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn to_float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn splat_int(value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn max_int(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epi32(a, b);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(a: __m256i, bits: usize) -> __m256i =
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(a: __m256i, bits: usize) -> __m256i =
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn load_f16(bytes: &[u8]) -> __m256 =
            _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
        fn store_f16(values: __m256, bytes: &mut [u8]) =
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm256_cvtps_ph::<0>(values));
        fn load_i8(bytes: &[i8]) -> __m256i =
            _mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast()));
        fn store_i8(values: __m256i, bytes: &mut [i8]) = {
            let upper = _mm256_extracti128_si256::<1>(values);
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(values), upper);
            _mm_storel_epi64(bytes[..8].as_mut_ptr().cast(), _mm_packs_epi16(halves, halves))
        };
        fn load_u16(bytes: &[u8]) -> __m256i =
            _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
        fn look_up(table: [u8; 16], bytes: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), bytes);

        fn gather(table: &[u32], indices: __m256i) -> __m256i = {
            let last = _mm256_set1_epi32(i32::try_from(table[1..].len()).unwrap_or(0));
            _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), _mm256_and_si256(indices, last))
        };
        fn dot(sums: __m256i, codes: __m256i, inputs: __m256i) -> __m256i = if VNNI {
            _mm256_dpbusd_avx_epi32(sums, codes, inputs)
        } else {
            // With the signs moved to the inputs, no pair of products can saturate.
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        };
        fn dot_halves(sums: __m256i, a: __m256i, b: __m256i) -> __m256i =
            _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
        fn dot_short(sums: __m256i, codes: __m256i, inputs: __m256i) -> __m256i =
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs));

        fn transpose(square: &mut [__m256i; MAX_LANES]) = {
            let mut turned = [square[0]; 8];
            for i in 0..2 {
                let [a, b, c, d] = square.as_chunks().0[i];
                let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
                turned[i] = _mm256_unpacklo_epi64(ab, cd);
                turned[2 + i] = _mm256_unpackhi_epi64(ab, cd);
                let (ab, cd) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
                turned[4 + i] = _mm256_unpacklo_epi64(ab, cd);
                turned[6 + i] = _mm256_unpackhi_epi64(ab, cd);
            }
            for i in 0..4 {
                square[i] = _mm256_permute2x128_si256::<0x20>(turned[2 * i], turned[2 * i + 1]);
                square[4 + i] = _mm256_permute2x128_si256::<0x31>(turned[2 * i], turned[2 * i + 1]);
            }
        };
    }
}
