//! Rows of weights, stored or produced on demand.

mod quantize;
mod random;
mod scaled;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::{Error, Format, MappedFile, Result, Strip};

/// A cheap view of a weight matrix. Rows are outputs and columns are inputs.
#[derive(Clone)]
pub struct Matrix {
    name: Arc<str>,
    format: Format,
    /// The rows of `source` that are in view.
    rows: Range<usize>,
    columns: usize,
    source: Arc<Source>,
}

enum Source {
    Stored(Bytes),
    Random(random::Random),
    Quantized(Matrix),
    Fp4(scaled::Fp4),
    Fp8(scaled::Fp8),
}

impl Matrix {
    fn new(name: &str, format: Format, rows: usize, columns: usize, source: Source) -> Matrix {
        Matrix { name: name.into(), format, rows: 0..rows, columns, source: Arc::new(source) }
    }

    pub(crate) fn stored(
        name: &str,
        format: Format,
        rows: usize,
        columns: usize,
        bytes: Bytes,
    ) -> Result<Matrix> {
        check_blocks(name, format, columns)?;
        let row_bytes = (columns / format.block_len()).checked_mul(format.block_bytes());
        if row_bytes.and_then(|row_bytes| row_bytes.checked_mul(rows)) != Some(bytes.len()) {
            let problem = format!("{} bytes are not {rows} x {columns} of {format}", bytes.len());
            return Err(Error::tensor(name, problem));
        }
        Ok(Matrix::new(name, format, rows, columns, Source::Stored(bytes)))
    }

    /// Wraps rows that are already in `format`.
    pub fn from_bytes(
        name: &str,
        format: Format,
        rows: usize,
        columns: usize,
        bytes: Vec<u8>,
    ) -> Result<Matrix> {
        Matrix::stored(name, format, rows, columns, bytes.into())
    }

    /// Copies `values`, which are in row order.
    ///
    /// # Panics
    /// If there are not `rows * columns` values.
    pub fn from_f32(name: &str, rows: usize, columns: usize, values: &[f32]) -> Matrix {
        assert_eq!(values.len(), rows * columns, "{name} is {rows} x {columns}");
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Matrix::new(name, Format::F32, rows, columns, Source::Stored(bytes.into()))
    }

    /// The name of the tensor that the matrix came from.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The format of the bytes that [`read_rows`](Self::read_rows) gives.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of outputs.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.columns)
    }

    /// The size of all rows.
    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }

    /// Whether [`read_rows`](Self::read_rows) borrows its bytes rather than producing them.
    pub fn is_stored(&self) -> bool {
        matches!(*self.source, Source::Stored(_))
    }

    /// The file that its elements come from, if any.
    pub fn file(&self) -> Option<MappedFile> {
        match &*self.source {
            Source::Stored(codes)
            | Source::Fp4(scaled::Fp4 { codes, .. })
            | Source::Fp8(scaled::Fp8 { codes, .. }) => codes.file(),
            Source::Quantized(original) => original.file(),
            Source::Random(_) => None,
        }
    }

    /// Whether both are views of the same rows of one tensor.
    pub fn is(&self, other: &Matrix) -> bool {
        Arc::ptr_eq(&self.source, &other.source) && self.rows == other.rows
    }

    /// A view of some of the rows.
    pub fn slice_rows(&self, rows: Range<usize>) -> Matrix {
        Matrix { rows: self.source_rows(rows), ..self.clone() }
    }

    /// The bytes of `rows`, at no particular alignment: borrowed if the matrix is stored, and
    /// otherwise produced in `scratch`, which is not reallocated once it has the capacity.
    pub fn read_rows<'a>(&'a self, rows: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let (rows, row_bytes) = (self.source_rows(rows), self.row_bytes());
        if let Source::Stored(bytes) = &*self.source {
            return &bytes[scale(&rows, row_bytes)];
        }
        scratch.resize(rows.len() * row_bytes, 0);
        for (row, out) in rows.zip(scratch.chunks_mut(row_bytes.max(1))) {
            self.fill(row, 0, out);
        }
        scratch
    }

    /// Decodes one row without allocating.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns, "the width of {}", self.name);
        self.decode_from(row, 0, out);
    }

    /// Drops the mapped pages behind `rows` from resident memory; they stay readable.
    pub fn release_rows(&self, rows: Range<usize>) {
        let rows = self.source_rows(rows);
        match &*self.source {
            Source::Stored(bytes) => bytes.release(scale(&rows, self.row_bytes())),
            Source::Random(_) => {}
            Source::Quantized(original) => original.release_rows(rows),
            Source::Fp4(fp4) => fp4.release(rows),
            Source::Fp8(fp8) => fp8.release(rows),
        }
    }

    /// Every weight, in row order. Meant for small tensors.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns];
        for (row, out) in values.chunks_mut(self.columns.max(1)).enumerate() {
            self.decode_row(row, out);
        }
        values
    }

    /// A transposed copy, in F16 or BF16 if the matrix is, and otherwise F32. Meant for small tensors.
    pub fn transposed(&self) -> Matrix {
        let (rows, columns) = (self.rows(), self.columns);
        let order =
            (0..columns).flat_map(|column| (0..rows).map(move |row| row * columns + column));
        if !matches!(self.format, Format::F16 | Format::BF16) {
            let values = self.to_f32();
            let values: Vec<f32> = order.map(|index| values[index]).collect();
            return Matrix::from_f32(&self.name, columns, rows, &values);
        }
        let mut scratch = Vec::new();
        let halves = self.read_rows(0..rows, &mut scratch).as_chunks::<2>().0;
        let bytes = order.map(|index| halves[index]).collect::<Vec<_>>().into_flattened();
        Matrix::new(&self.name, self.format, columns, rows, Source::Stored(bytes.into()))
    }

    fn source_rows(&self, rows: Range<usize>) -> Range<usize> {
        assert!(rows.start <= rows.end && rows.end <= self.rows(), "rows {rows:?} of {self:?}");
        self.rows.start + rows.start..self.rows.start + rows.end
    }

    /// Decodes part of a row, from a `column` where a strip starts.
    fn decode_from(&self, row: usize, column: usize, out: &mut [f32]) {
        let (row, format) = (self.source_rows(row..row + 1).start, self.format);
        if let Source::Stored(bytes) = &*self.source {
            let bytes = &bytes[row * self.row_bytes() + format.bytes_for(column)..];
            return format.decode(&bytes[..format.bytes_for(out.len())], out);
        }
        let mut buffer = [0; Format::F32.bytes_for(Strip::LEN)];
        for (strip, out) in out.chunks_mut(Strip::LEN).enumerate() {
            let bytes = &mut buffer[..format.bytes_for(out.len())];
            self.fill(row, column + strip * Strip::LEN, bytes);
            format.decode(bytes, out);
        }
    }

    /// Produces part of a row of the source, from a `column` where a strip starts.
    fn fill(&self, row: usize, column: usize, out: &mut [u8]) {
        let strip_bytes = self.format.bytes_for(Strip::LEN);
        let strips = (column..).step_by(Strip::LEN).zip(out.chunks_mut(strip_bytes));
        match &*self.source {
            Source::Stored(_) => unreachable!("stored rows are borrowed"),
            Source::Random(random) => {
                strips.for_each(|(column, out)| random.fill(row, column, out))
            }
            Source::Quantized(original) => {
                strips.for_each(|(column, out)| {
                    quantize::fill(original, self.format, row, column, out)
                });
            }
            Source::Fp4(fp4) => fp4.fill(row, column, out),
            Source::Fp8(fp8) => fp8.fill(row, column, out),
        }
    }
}

/// Tells apart any two matrices that are made differently from the same files.
impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?} x {}, {})", self.name, self.rows, self.columns, self.format)?;
        match &*self.source {
            Source::Quantized(original) => write!(f, " from {original:?}"),
            Source::Random(random) => write!(f, " from {random:?}"),
            Source::Stored(_) | Source::Fp4(_) | Source::Fp8(_) => Ok(()),
        }
    }
}

fn check_blocks(name: &str, format: Format, columns: usize) -> Result<()> {
    let block = format.block_len();
    if columns.is_multiple_of(block) {
        return Ok(());
    }
    Err(Error::tensor(name, format!("{format} needs a multiple of {block} columns, not {columns}")))
}

fn scale(rows: &Range<usize>, row_bytes: usize) -> Range<usize> {
    rows.start * row_bytes..rows.end * row_bytes
}
