//! The unpacked form that every block format shares.

/// How a format's [`Strip`] is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// Weights that share a scale and an offset: 32 or 256.
    pub block: usize,
    /// Weights that share a multiplier and an offset multiplier: 16 or 32.
    pub group: usize,
    /// Bits in a code.
    pub bits: u32,
    /// The integer that each code stands for.
    pub levels: Levels,
    /// Whether the offset term is there at all.
    pub has_offsets: bool,
}

/// The integer that each code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The code minus `zero`.
    Linear {
        /// The code of level 0.
        zero: u8,
    },
    /// The entry that the code picks.
    Table(&'static [i8; 16]),
}

impl Levels {
    /// The level of `code`.
    #[inline(always)]
    pub const fn of(self, code: u8) -> i8 {
        match self {
            Levels::Linear { zero } => code.wrapping_sub(zero) as i8,
            Levels::Table(table) => table[code as usize % 16],
        }
    }
}

/// Up to 256 consecutive weights of a row, as small integers and their scales.
///
/// With `b = i / block` and `g = i / group`, weight `i` is
/// `scales[b] * multipliers[g] * level(codes[i]) + offsets[b] * offset_multipliers[g]`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Strip {
    /// One code per weight, in column order, below `2^bits`.
    pub codes: [u8; 256],
    /// One per block: the stored `f16`, except in MXFP4.
    pub scales: [f32; 8],
    /// One per block.
    pub offsets: [f32; 8],
    /// One per group; 1 in formats with 32-wide blocks.
    pub multipliers: [i8; 16],
    /// One per group; 1 in formats with 32-wide blocks.
    pub offset_multipliers: [u8; 16],
    /// Fills the last cache line, so that a strip can be read as plain bytes.
    padding: [u8; 32],
}

impl Default for Strip {
    #[inline(always)]
    fn default() -> Strip {
        Strip {
            codes: [0; 256],
            scales: [0.0; 8],
            offsets: [0.0; 8],
            multipliers: [0; 16],
            offset_multipliers: [0; 16],
            padding: [0; 32],
        }
    }
}

impl Strip {
    /// The most weights that a strip holds.
    pub const LEN: usize = 256;

    /// Writes the first `out.len()` weights.
    pub(super) fn decode(&self, scheme: Scheme, out: &mut [f32]) {
        let groups = out.chunks_mut(scheme.group).zip(self.codes.chunks(scheme.group));
        for (group, (out, codes)) in groups.enumerate() {
            let block = if scheme.block == Strip::LEN { 0 } else { group };
            let scale = self.scales[block] * f32::from(self.multipliers[group]);
            // Adding minus zero changes nothing, not even the sign of a zero.
            let offset = match scheme.has_offsets {
                true => self.offsets[block] * f32::from(self.offset_multipliers[group]),
                false => -0.0,
            };
            for (weight, &code) in out.iter_mut().zip(codes) {
                *weight = scale * f32::from(scheme.levels.of(code)) + offset;
            }
        }
    }
}
