//! Choosing an instruction set at run time.

use std::{fmt, str::FromStr};

use plait_plan::Error;

use crate::simd::Simd;

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instructions {
    /// AVX-512 with VNNI, and BF16 where the processor has it.
    Avx512Vnni,
    /// AVX2 with AVX-VNNI.
    AvxVnni,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// Whatever every processor of the target has.
    Portable,
}

/// Evaluates `$body` with `$simd` bound to the instruction set, or gives `None` if the processor
/// lacks it.
macro_rules! with_simd {
    ($instructions:expr, |$simd:ident| $body:expr) => {{
        use $crate::{Instructions, simd};
        match $instructions {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512Vnni => simd::Avx512::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Instructions::AvxVnni => simd::Avx2::<true>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => simd::Avx2::<false>::detect().map(|$simd| $body),
            other => (other == Instructions::Portable).then_some(simd::Portable).map(|$simd| $body),
        }
    }};
}
pub(crate) use with_simd;

impl Instructions {
    const FASTEST_FIRST: [Self; 4] = [Self::Avx512Vnni, Self::AvxVnni, Self::Avx2, Self::Portable];

    /// Those that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        let present = |set: &Self| with_simd!(*set, |_simd| ()).is_some();
        Self::FASTEST_FIRST.into_iter().filter(present).collect()
    }

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::available()[0]
    }

    /// Whether, on this processor, it multiplies BF16 weights as such, which rounds differently.
    pub fn has_bf16(self) -> bool {
        with_simd!(self, |simd| simd.has_bf16()).unwrap_or(false)
    }

    pub(crate) fn missing(name: impl fmt::Display) -> Error {
        let available: Vec<String> = Self::available().iter().map(Self::to_string).collect();
        let available = available.join(", ");
        Error::Device(format!("this processor has no instruction set `{name}`, only {available}"))
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avx512Vnni => "avx512-vnni",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        })
    }
}

impl FromStr for Instructions {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::available().into_iter().find(|set| set.to_string() == name);
        found.ok_or_else(|| Self::missing(name))
    }
}
