//! How a log's entries are stored.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

/// The number format of logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheFormat {
    /// As computed.
    F32,
    /// Half precision, saturating at its largest finite value.
    F16,
    /// An `i8` per element, followed by an `f16` scale per [`Self::Q8_GROUP`] of them.
    Q8,
}

impl CacheFormat {
    /// Elements that share a scale in [`Self::Q8`].
    pub const Q8_GROUP: usize = 32;

    /// The size of an entry of `width` elements.
    pub fn entry_bytes(self, width: usize) -> usize {
        match self {
            Self::F32 => 4 * width,
            Self::F16 => 2 * width,
            Self::Q8 => width.next_multiple_of(2) + 2 * width.div_ceil(Self::Q8_GROUP),
        }
    }

    /// The codes and the scales of a [`Self::Q8`] entry.
    #[inline]
    pub fn q8_parts(entry: &[u8], width: usize) -> (&[i8], &[f16]) {
        let (codes, scales) = entry.split_at(width.next_multiple_of(2));
        (bytemuck::cast_slice(&codes[..width]), bytemuck::cast_slice(scales))
    }

    /// Rounds `values` into an entry.
    #[inline]
    pub fn encode(self, values: &[f32], entry: &mut [u8]) {
        let largest = f16::MAX.to_f32_const();
        match self {
            Self::F32 => entry.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => {
                let halves: &mut [f16] = bytemuck::cast_slice_mut(entry);
                halves.convert_from_f32_slice(values);
                for half in halves {
                    // The largest finite half is one step below infinity.
                    *half = f16::from_bits(half.to_bits() - u16::from(half.is_infinite()));
                }
            }
            Self::Q8 => {
                let (codes, scales) = entry.split_at_mut(values.len().next_multiple_of(2));
                let scales: &mut [f16] = bytemuck::cast_slice_mut(scales);
                let groups = values.chunks(Self::Q8_GROUP).zip(codes.chunks_mut(Self::Q8_GROUP));
                for ((values, codes), scale) in groups.zip(scales) {
                    // Magnitudes order as their bits do, with NaN last, so a NaN reaches the scale.
                    let peak = values.iter().map(|value| value.abs().to_bits()).max();
                    let step = f32::from_bits(peak.unwrap_or(0)) / 127.0;
                    *scale = f16::from_f32(step.clamp(0.0, largest));
                    let step = scale.to_f32();
                    for (code, value) in codes.iter_mut().zip(values) {
                        *code = (value / step).round_ties_even() as i8 as u8;
                    }
                }
            }
        }
    }

    /// Reads some `columns` of an entry of `width` elements.
    pub fn decode(self, entry: &[u8], width: usize, columns: Range<usize>, values: &mut [f32]) {
        match self {
            Self::F32 => values.copy_from_slice(&bytemuck::cast_slice(entry)[columns]),
            Self::F16 => {
                bytemuck::cast_slice::<u8, f16>(entry)[columns].convert_to_f32_slice(values)
            }
            Self::Q8 => {
                let (codes, scales) = Self::q8_parts(entry, width);
                for (value, column) in values.iter_mut().zip(columns) {
                    *value = f32::from(codes[column]) * scales[column / Self::Q8_GROUP].to_f32();
                }
            }
        }
    }
}
