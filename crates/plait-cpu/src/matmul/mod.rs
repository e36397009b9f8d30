//! Matrix products. A task is one block of a matrix's rows against all the rows of a step.

pub mod float;
mod input;
mod integer;
mod layout;
mod pack;

use std::ops::Range;

pub use input::{Form, Picks};
use integer::Unpacked;
pub use layout::{PANELS, is_grid};
use layout::{SPAN, SPANS};
use plait_weights::{Matrix, Strip};

use crate::{
    buffer::{Buffer, nth},
    simd::{CACHE_LINE, MAX_LANES, Simd, prefetch},
};

/// Something for each panel of a block.
pub type Pair<T> = [T; PANELS];

/// Covers `$count` rows with tiles, as large as the registers allow. `$body` sees a tile's `$first`
/// row and its size as the constant `$size`.
macro_rules! for_each_tile {
    ($simd:ty, $count:expr, |$first:ident, $size:ident| $body:block) => {{
        let (mut $first, count) = (0, $count);
        for_each_tile!(@size 6, <$simd>::REGISTERS >= 32, count, $first, $size, $body);
        for_each_tile!(@size 4, <$simd>::REGISTERS >= 16, count, $first, $size, $body);
        for_each_tile!(@size 2, true, count, $first, $size, $body);
        for_each_tile!(@size 1, true, count, $first, $size, $body);
    }};
    (@size $rows:literal, $fits:expr, $count:ident, $first:ident, $size:ident, $body:block) => {
        if const { $fits } {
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

/// A block's running sums. Handing them out tile by tile also fetches the next strip bit by bit.
pub struct Progress<'a, S: Simd> {
    sums: &'a mut [Pair<S::F>],
    strip: &'a [u8],
    lines_per_row: usize,
}

impl<S: Simd> Progress<'_, S> {
    #[inline(always)]
    fn begin<const T: usize>(&mut self, first: usize) -> &mut [Pair<S::F>; T] {
        let done = first * self.lines_per_row * CACHE_LINE;
        if done < self.strip.len() {
            prefetch(self.strip, self.strip.len() + done, T * self.lines_per_row);
        }
        self.sums[first..].first_chunk_mut().expect("a tile of the rows")
    }
}

/// Rows encoded in a [`Form`], and which of them to multiply.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub form: Form,
    pub bytes: &'a [u8],
    pub rows: usize,
    pub picks: Picks<'a>,
}

/// A matrix as the kernels read it.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub matrix: &'a Matrix,
    /// Without these, each strip is packed from the stored rows as it is needed.
    pub packed: Option<&'a [u8]>,
}

/// The rows in a block.
pub const fn block_rows<S: Simd>() -> usize {
    PANELS * S::LANES
}

pub fn blocks<S: Simd>(matrix: &Matrix) -> usize {
    matrix.rows().div_ceil(block_rows::<S>())
}

/// The packed size of one block.
pub fn block_bytes<S: Simd>(matrix: &Matrix) -> usize {
    let spans = matrix.columns().div_ceil(SPAN);
    let row_bytes = |spans| layout::row_bytes(matrix.format(), spans);
    block_rows::<S>() * (spans / SPANS * row_bytes(SPANS) + row_bytes(spans % SPANS))
}

/// The matrix's rows that some blocks hold.
pub fn rows_of<S: Simd>(matrix: &Matrix, blocks: Range<usize>) -> Range<usize> {
    blocks.start * block_rows::<S>()..matrix.rows().min(blocks.end * block_rows::<S>())
}

/// Each strip's columns, and its bytes within a packed block.
fn strips<S: Simd>(matrix: &Matrix) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let bytes = |spans| block_rows::<S>() * layout::row_bytes(matrix.format(), spans);
    let whole = bytes(SPANS);
    (0..matrix.columns().div_ceil(Strip::LEN)).map(move |strip| {
        let columns = strip * Strip::LEN..matrix.columns().min((strip + 1) * Strip::LEN);
        let spans = columns.len().div_ceil(SPAN);
        let len = if spans == SPANS { whole } else { bytes(spans) };
        (columns, strip * whole..strip * whole + len)
    })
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
    let count = stored.len() / row_bytes;
    for (panel, out) in out.chunks_mut(out.len() / PANELS).enumerate() {
        let first = (panel * S::LANES).min(count - 1);
        let bytes = &stored[first * row_bytes + format.bytes_for(columns.start)..];
        let rows = pack::Rows { bytes, row_bytes, count: count - first, columns: columns.len() };
        pack::pack(s, format, &rows, strips, out);
    }
}

/// Fetches as much of the next block's stored rows as `columns` are of this one's.
fn prefetch_stored(matrix: &Matrix, stored: &[u8], columns: &Range<usize>) {
    let bytes = |columns| stored.len() / matrix.row_bytes() * matrix.format().bytes_for(columns);
    prefetch(
        stored,
        stored.len() + bytes(columns.start),
        bytes(columns.len()).div_ceil(CACHE_LINE),
    );
}

pub fn pack_block<S: Simd>(
    s: S,
    matrix: &Matrix,
    block: usize,
    scratch: &mut Scratch<S>,
    out: &mut [u8],
) {
    let stored = matrix.read_rows(rows_of::<S>(matrix, block..block + 1), &mut scratch.stored);
    for (columns, bytes) in strips::<S>(matrix) {
        prefetch_stored(matrix, stored, &columns);
        pack_strip(s, matrix, (stored, &columns), &mut scratch.strips, &mut out[bytes]);
    }
}

/// Writes a packed strip as `f32` columns.
fn expand<'a, S: Simd>(
    s: S,
    matrix: &Matrix,
    (bytes, spans): (&[u8], usize),
    unpacked: &mut Unpacked<S>,
    columns: &'a mut Buffer,
) -> &'a [Pair<S::F>] {
    let (format, columns) = (matrix.format(), columns.take(spans * SPAN));
    if format.scheme().is_some() {
        unpacked.fill(s, format, bytes, spans);
        s.vectorize(
            #[inline(always)]
            || unpacked.expand(s, format, columns),
        );
    } else {
        float::expand(s, format, bytes, columns);
    }
    columns
}

impl Weights<'_> {
    /// Decodes one row. A table that is also the output head is read in its packed form, so that
    /// its stored pages need not come back into memory.
    pub fn read_row<S: Simd>(self, s: S, row: usize, scratch: &mut Scratch<S>, out: &mut [f32]) {
        let Some(packed) = self.packed else { return self.matrix.decode_row(row, out) };
        let block = &packed[nth(row / block_rows::<S>(), block_bytes::<S>(self.matrix))];
        for (columns, bytes) in strips::<S>(self.matrix) {
            let strip = (&block[bytes], columns.len().div_ceil(SPAN));
            let all = expand(s, self.matrix, strip, &mut scratch.unpacked, &mut scratch.columns);
            for (out, column) in out[columns].iter_mut().zip(all) {
                *out = bytemuck::cast_slice(column)[row % block_rows::<S>()];
            }
        }
    }

    /// The products of one block with each picked row.
    pub fn multiply_block<'s, S: Simd>(
        self,
        s: S,
        block: usize,
        input: Input,
        scratch: &'s mut Scratch<S>,
    ) -> &'s [Pair<S::F>] {
        let Scratch { strips: room, unpacked, stored, packed, columns: expanded, sums } = scratch;
        let (matrix, format, picks) = (self.matrix, self.matrix.format(), input.picks);
        let sums = sums.take(picks.len());
        sums.fill([s.splat(0.0); PANELS]);
        let source = match self.packed {
            Some(packed) => &packed[nth(block, block_bytes::<S>(matrix))],
            None => matrix.read_rows(rows_of::<S>(matrix, block..block + 1), stored),
        };
        let inputs = input.bytes.chunks_exact(input.rows * input.form.strip_bytes());
        for ((columns, bytes), inputs) in strips::<S>(matrix).zip(inputs) {
            let bytes = if self.packed.is_some() {
                &source[bytes]
            } else {
                let packed = packed.take(bytes.len());
                prefetch_stored(matrix, source, &columns);
                pack_strip(s, matrix, (source, &columns), room, packed);
                packed
            };
            let spans = columns.len().div_ceil(SPAN);
            let lone = picks.len() == 1;
            let lines_per_row =
                if lone { 0 } else { bytes.len().div_ceil(CACHE_LINE * picks.len()) };
            let progress = &mut Progress { sums: &mut *sums, strip: bytes, lines_per_row };
            match input.form {
                Form::Bytes(_) if lone => {
                    let [input] = picks.tile(bytemuck::cast_slice(inputs), 0);
                    integer::multiply_one(s, format, (bytes, spans), input, unpacked, &mut sums[0]);
                }
                Form::Bytes(_) => {
                    unpacked.fill(s, format, bytes, spans);
                    let inputs = (bytemuck::cast_slice(inputs), picks);
                    integer::multiply_many(s, format, (unpacked, spans), inputs, progress);
                }
                Form::Bf16 => {
                    float::multiply_bf16(s, bytes, (bytemuck::cast_slice(inputs), picks), progress);
                }
                Form::Floats if lone && format.scheme().is_none() => {
                    let [input] = picks.tile(bytemuck::cast_slice(inputs), 0);
                    float::multiply_one(s, format, bytes, input, &mut sums[0]);
                }
                Form::Floats => {
                    let columns = expand(s, matrix, (bytes, spans), unpacked, expanded);
                    float::multiply_many(
                        s,
                        columns,
                        (bytemuck::cast_slice(inputs), picks),
                        progress,
                    );
                }
            }
        }
        sums
    }
}
