//! Matrix products. A task is one block of a matrix's rows against all the rows of a step.

mod ahead;
pub mod float;
mod input;
mod integer;
mod layout;
mod pack;
mod paired;

use std::ops::Range;

use ahead::Ahead;
use bytemuck::cast_slice;
pub use input::{Form, Picks};
use integer::Unpacked;
pub use layout::PANELS;
use layout::{SPAN, SPANS};
use plait_weights::{Format, Matrix, Strip};

use crate::{
    buffer::{Buffer, nth},
    simd::{MAX_LANES, Simd},
};

/// Something for each panel of a block.
pub type Pair<T> = [T; PANELS];

/// Covers `$count` rows with tiles of at most `$most`. `$body` sees a tile's `$first` row, and its
/// size as the constant `$size`.
macro_rules! for_each_tile {
    ($most:expr, $count:expr, |$first:ident, $size:ident| $body:block) => {{
        let (mut $first, count) = (0, $count);
        for_each_tile!(@size 6, $most, count, $first, $size, $body);
        for_each_tile!(@size 4, $most, count, $first, $size, $body);
        for_each_tile!(@size 2, $most, count, $first, $size, $body);
        for_each_tile!(@size 1, $most, count, $first, $size, $body);
    }};
    (@size $rows:literal, $most:expr, $count:ident, $first:ident, $size:ident, $body:block) => {
        if const { $rows <= $most } {
            const $size: usize = $rows;
            while $count - $first >= $size {
                $body
                $first += $size;
            }
        }
    };
}
pub(crate) use for_each_tile;

/// A thread's room for matrix products.
pub struct Scratch<S: Simd> {
    strips: Box<pack::Strips>,
    unpacked: Box<Unpacked<S>>,
    stored: Vec<u8>,
    packed: Buffer,
    columns: Buffer,
    sums: Buffer,
}

impl<S: Simd> Scratch<S> {
    /// Holds a block of any matrix that is converted as it is read, without growing.
    const STORED_BYTES: usize = 4 << 20;

    pub fn new(s: S) -> Self {
        Self {
            strips: Box::new([Strip::default(); MAX_LANES]),
            unpacked: Box::new(Unpacked::new(s)),
            stored: Vec::with_capacity(Self::STORED_BYTES),
            packed: Buffer::default(),
            columns: Buffer::default(),
            sums: Buffer::default(),
        }
    }
}

/// The sums of a tile of rows.
#[inline(always)]
fn tile_of<X, const T: usize>(sums: &mut [X], first: usize) -> &mut [X; T] {
    sums[first..].first_chunk_mut().expect("a tile of the rows")
}

/// Rows encoded in a matrix's [`Form`], and which of them to multiply.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub bytes: &'a [u8],
    pub rows: usize,
    pub picks: Picks<'a>,
}

/// The most rows in a tile that also unpacks codes.
const FEW_TILE_ROWS: usize = 4;

/// Up to this many rows, unpacking codes for each tile is cheaper than storing them unpacked.
const fn few_rows<S: Simd>(format: Format) -> usize {
    if format.grid().is_some() {
        return FEW_TILE_ROWS;
    }
    if S::TILE_ROWS > FEW_TILE_ROWS { 4 * FEW_TILE_ROWS } else { 2 * S::TILE_ROWS }
}

/// The rows in a block.
pub const fn block_rows<S: Simd>() -> usize {
    PANELS * S::LANES
}

/// Copies as much as both sides hold, which is at most a block's rows.
#[inline(always)]
pub fn copy_lanes<S: Simd>(from: &[f32], to: &mut [f32]) {
    match from.len().min(to.len()) {
        // A copy of known size is two moves, not a call.
        len if len == block_rows::<S>() => {
            to[..block_rows::<S>()].copy_from_slice(&from[..block_rows::<S>()])
        }
        len => to[..len].copy_from_slice(&from[..len]),
    }
}

/// A matrix, and how it is cut into blocks and strips.
#[derive(Clone)]
pub struct Tiled {
    pub matrix: Matrix,
    /// What its kernel reads.
    pub form: Form,
    pub blocks: usize,
    /// The packed size of a block.
    pub block_bytes: usize,
    strip_bytes: usize,
    block_rows: usize,
}

impl Tiled {
    pub fn new<S: Simd>(s: S, matrix: Matrix, exact: bool) -> Self {
        let (block_rows, spans) = (block_rows::<S>(), matrix.columns().div_ceil(SPAN));
        let bytes = |spans| block_rows * layout::row_bytes(matrix.format(), spans);
        Self {
            form: Form::for_weights(s, matrix.format(), exact),
            blocks: matrix.rows().div_ceil(block_rows),
            block_bytes: spans / SPANS * bytes(SPANS) + bytes(spans % SPANS),
            strip_bytes: bytes(SPANS),
            block_rows,
            matrix,
        }
    }

    /// The matrix's rows that some blocks hold.
    #[inline]
    pub fn rows_of(&self, blocks: Range<usize>) -> Range<usize> {
        blocks.start * self.block_rows..self.matrix.rows().min(blocks.end * self.block_rows)
    }

    /// Each strip's columns, and its bytes within a packed block.
    #[inline]
    fn strips(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (columns, block_bytes, strip_bytes) =
            (self.matrix.columns(), self.block_bytes, self.strip_bytes);
        (0..columns.div_ceil(Strip::LEN)).map(move |strip| {
            let cut = |size: usize, end: usize| strip * size..end.min((strip + 1) * size);
            (cut(Strip::LEN, columns), cut(strip_bytes, block_bytes))
        })
    }

    pub fn pack_block<S: Simd>(
        &self,
        s: S,
        block: usize,
        scratch: &mut Scratch<S>,
        out: &mut [u8],
    ) {
        let stored = self.matrix.read_rows(self.rows_of(block..block + 1), &mut scratch.stored);
        for (columns, bytes) in self.strips() {
            pack_strip(s, &self.matrix, (stored, &columns), &mut scratch.strips, &mut out[bytes]);
        }
    }
}

/// A matrix as the kernels read it.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub tiled: &'a Tiled,
    /// Without these, each strip is packed from the stored rows as it is needed.
    pub packed: Option<&'a [u8]>,
}

/// Packs some columns of a block's `stored` rows.
fn pack_strip<S: Simd>(
    s: S,
    matrix: &Matrix,
    (stored, columns): (&[u8], &Range<usize>),
    strips: &mut pack::Strips,
    out: &mut [u8],
) {
    let (format, row_bytes) = (matrix.format(), matrix.row_bytes());
    let (count, ahead) =
        (stored.len() / row_bytes, &mut stored_ahead::<S>(matrix, stored, columns));
    for panel in 0..PANELS {
        let first = (panel * S::LANES).min(count - 1);
        let bytes = &stored[first * row_bytes + format.bytes_for(columns.start)..];
        let rows =
            pack::Rows { bytes, row_bytes, count: count - first, columns: columns.len(), panel };
        pack::pack(s, format, &rows, strips, out, ahead);
    }
}

/// Will fetch as much of the next block's stored rows as `columns` are of this one's.
fn stored_ahead<'a, S: Simd>(
    matrix: &Matrix,
    stored: &'a [u8],
    columns: &Range<usize>,
) -> Ahead<'a> {
    let bytes = |columns| block_rows::<S>() * matrix.format().bytes_for(columns);
    Ahead::new(stored, stored.len() + bytes(columns.start), bytes(columns.len()), block_rows::<S>())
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
    fn ahead<'s, S: Simd>(self, strip: &'s [u8], spans: usize, rows: usize) -> Ahead<'s> {
        // One tile reads the weights at a steady pace. The hardware's prefetch follows that with
        // more lines in flight than software can ask for: half as fast again on Zen 4.
        let steady = rows <= FEW_TILE_ROWS || self.packed.is_none();
        // A step is a span, of each tile and of the unpacking if there is any.
        let passes = if rows <= few_rows::<S>(self.tiled.matrix.format()) {
            rows.div_ceil(FEW_TILE_ROWS)
        } else {
            1 + rows / S::TILE_ROWS
        };
        Ahead::new(strip, strip.len(), if steady { 0 } else { strip.len() }, passes * spans)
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
        let Scratch { strips, unpacked, stored, packed, columns: expanded, sums } = scratch;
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
            let (strip, ahead) = ((bytes, spans), &mut self.ahead::<S>(bytes, spans, rows));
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
                        float::multiply_one(s, format, bytes, input, &mut sums[0], ahead);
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
