//! Matrix products. A task is one block of a matrix's rows against all the rows of a step.

mod ahead;
mod codes;
pub mod float;
mod input;
mod integer;
mod layout;
mod pack;
mod paired;
mod product;

use std::ops::Range;

use ahead::Ahead;
use codes::{Scales, Unpacked};
pub use input::{Form, Picks};
pub use layout::PANELS;
use layout::{SPAN, SPANS};
use plait_weights::{Format, Matrix, Strip};
pub use product::Weights;

use crate::{
    buffer::Buffer,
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
    scales: Box<[Scales<S>; STREAMS]>,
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
            scales: Box::new([(); _].map(|()| Scales::new(s))),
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

/// Blocks that a lone row reads side by side, where one stream does not fill the memory bus.
pub const STREAMS: usize = 4;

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
