//! Takes a block through its strips, with the kernel that suits the rows.

use bytemuck::cast_slice;
use plait_weights::Matrix;

use super::{
    Ahead, FEW_TILE_ROWS, Form, Input, PANELS, Pair, SPAN, STREAMS, Scratch, Tiled, Unpacked,
    block_rows, few_rows, float, integer, pack_strip, tile_of,
};
use crate::{
    buffer::{Buffer, nth},
    simd::Simd,
};

/// A matrix as the kernels read it.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub tiled: &'a Tiled,
    /// Without these, each strip is packed from the stored rows as it is needed.
    pub packed: Option<&'a [u8]>,
}

/// Writes a packed strip as `f32` columns.
fn expand<'a, S: Simd>(
    s: S,
    matrix: &Matrix,
    (bytes, spans): (&[u8], usize),
    unpacked: &mut Unpacked<S>,
    columns: &'a mut Buffer,
    ahead: &mut Ahead,
) -> &'a [Pair<S::F>] {
    let (format, columns) = (matrix.format(), columns.take(spans * SPAN));
    if format.scheme().is_some() {
        unpacked.fill(s, format, (bytes, spans), ahead);
        s.vectorize(
            #[inline(always)]
            || unpacked.expand(s, format, columns),
        );
    } else {
        float::expand(s, format, bytes, columns, ahead);
    }
    columns
}

impl Weights<'_> {
    /// Decodes one row. A table that is also the output head is read in its packed form, so that
    /// its stored pages need not come back into memory.
    pub fn read_row<S: Simd>(self, s: S, row: usize, scratch: &mut Scratch<S>, out: &mut [f32]) {
        let Some(packed) = self.packed else { return self.tiled.matrix.decode_row(row, out) };
        let block = &packed[nth(row / block_rows::<S>(), self.tiled.block_bytes)];
        for (columns, bytes) in self.tiled.strips() {
            let strip = (&block[bytes], columns.len().div_ceil(SPAN));
            let ahead = &mut Ahead::new(strip.0, strip.0.len(), strip.0.len(), strip.1);
            let all = expand(
                s,
                &self.tiled.matrix,
                strip,
                &mut scratch.unpacked,
                &mut scratch.columns,
                ahead,
            );
            for (out, column) in out[columns].iter_mut().zip(all) {
                *out = cast_slice(column)[row % block_rows::<S>()];
            }
        }
    }

    /// What to fetch while `rows` rows are multiplied by a `strip`.
    #[inline]
    fn ahead<'s, S: Simd>(self, s: S, strip: &'s [u8], spans: usize, rows: usize) -> Ahead<'s> {
        // One tile reads the weights at a steady pace. AMD's hardware prefetch follows that with
        // more lines in flight than software can ask for: half as fast again on Zen 4.
        let steady = (rows <= FEW_TILE_ROWS && s.is_amd()) || self.packed.is_none();
        // A step is a span, of each tile and of the unpacking if there is any.
        let passes = if rows <= few_rows::<S>(self.tiled.matrix.format()) {
            rows.div_ceil(FEW_TILE_ROWS)
        } else {
            1 + rows / S::TILE_ROWS
        };
        Ahead::new(strip, strip.len(), if steady { 0 } else { strip.len() }, passes * spans)
    }

    /// Whether [`Self::multiply_streams`] is the faster way to multiply so many rows. An Intel core
    /// reads four streams nearly twice as fast as one.
    pub fn wants_streams<S: Simd>(self, s: S, rows: usize) -> bool {
        let Tiled { matrix, form, .. } = self.tiled;
        let is_direct =
            (*form == Form::Floats) == matrix.format().scheme().is_none() && *form != Form::Bf16;
        rows == 1 && !s.is_amd() && is_direct && self.packed.is_some()
    }

    /// The products of several blocks with one picked row.
    pub fn multiply_streams<S: Simd>(
        self,
        s: S,
        blocks: [usize; STREAMS],
        input: Input,
        scratch: &mut Scratch<S>,
    ) -> [Pair<S::F>; STREAMS] {
        let (Tiled { matrix, form, block_bytes, .. }, packed) =
            (self.tiled, self.packed.unwrap_or_default());
        let mut sums = [[s.splat(0.0); PANELS]; STREAMS];
        for (strip, (columns, bytes)) in self.tiled.strips().enumerate() {
            let inputs = &input.bytes[nth(strip, input.rows * form.strip_bytes())];
            let strips = (
                blocks.map(|block| &packed[block * block_bytes..][bytes.clone()]),
                columns.len().div_ceil(SPAN),
            );
            if *form == Form::Floats {
                let [input] = input.picks.tile(cast_slice(inputs), 0);
                float::multiply_one(s, matrix.format(), strips, input, &mut sums);
            } else {
                let [input] = input.picks.tile(cast_slice(inputs), 0);
                integer::multiply_streams(
                    s,
                    matrix.format(),
                    strips,
                    input,
                    &mut scratch.scales,
                    &mut sums,
                );
            }
        }
        sums
    }

    /// Multiplies one block by the picked rows, and gives `finish` each pick's number and products.
    pub fn multiply_block<S: Simd>(
        self,
        s: S,
        block: usize,
        input: Input,
        scratch: &mut Scratch<S>,
        finish: impl Fn(usize, &[f32]),
    ) {
        let Scratch { strips, unpacked, stored, packed, columns: expanded, sums, .. } = scratch;
        let (Tiled { matrix, form, .. }, rows) = (self.tiled, input.picks.len());
        let (format, sums) = (matrix.format(), sums.take(rows));
        sums.fill([s.splat(0.0); PANELS]);
        let source = match self.packed {
            Some(packed) => &packed[nth(block, self.tiled.block_bytes)],
            None => matrix.read_rows(self.tiled.rows_of(block..block + 1), stored),
        };
        for (strip, (columns, bytes)) in self.tiled.strips().enumerate() {
            let inputs = &input.bytes[nth(strip, input.rows * form.strip_bytes())];
            let bytes = if self.packed.is_some() {
                &source[bytes]
            } else {
                let packed = packed.take(bytes.len());
                pack_strip(s, matrix, (source, &columns), strips, packed);
                packed
            };
            let spans = columns.len().div_ceil(SPAN);
            let (strip, ahead) = ((bytes, spans), &mut self.ahead(s, bytes, spans, rows));
            let kernel = match form {
                Form::Bytes(_) if rows <= few_rows::<S>(format) => Kernel::FewBytes,
                Form::Bytes(_) => {
                    unpacked.fill(s, format, strip, ahead);
                    unpacked.prepare(s, format);
                    Kernel::ManyBytes
                }
                Form::Bf16 => Kernel::Bf16,
                Form::Floats if rows == 1 && format.scheme().is_none() => Kernel::OneFloat,
                Form::Floats => {
                    Kernel::ManyFloats(expand(s, matrix, strip, unpacked, expanded, ahead))
                }
            };
            // Results go to scattered cache lines. A few at a time, those stores hide behind the
            // arithmetic of the next rows.
            let is_last = columns.end == matrix.columns();
            let at_once =
                if is_last && rows > few_rows::<S>(format) { 2 * S::TILE_ROWS } else { rows };
            let mut first = 0;
            for sums in sums.chunks_mut(at_once) {
                let picks = input.picks.part(first..first + sums.len());
                match kernel {
                    Kernel::FewBytes => integer::multiply_few(
                        s,
                        format,
                        strip,
                        (cast_slice(inputs), picks),
                        unpacked,
                        sums,
                        ahead,
                    ),
                    Kernel::ManyBytes => integer::multiply_many(
                        s,
                        format,
                        (unpacked, spans),
                        (cast_slice(inputs), picks),
                        sums,
                        ahead,
                    ),
                    Kernel::Bf16 => {
                        float::multiply_bf16(s, bytes, (cast_slice(inputs), picks), sums, ahead)
                    }
                    Kernel::OneFloat => {
                        let [input] = picks.tile(cast_slice(inputs), 0);
                        float::multiply_one(s, format, ([bytes], spans), input, tile_of(sums, 0));
                    }
                    Kernel::ManyFloats(columns) => {
                        float::multiply_many(s, columns, (cast_slice(inputs), picks), sums, ahead)
                    }
                }
                if is_last {
                    s.vectorize(
                        #[inline(always)]
                        || {
                            for (pick, sums) in (first..).zip(&*sums) {
                                finish(pick, cast_slice(sums));
                            }
                        },
                    );
                }
                first += sums.len();
            }
        }
    }
}

/// What multiplies a strip, by the form and the number of the rows.
#[derive(Clone, Copy)]
enum Kernel<'a, F> {
    FewBytes,
    ManyBytes,
    Bf16,
    OneFloat,
    ManyFloats(&'a [Pair<F>]),
}
