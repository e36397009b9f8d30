//! A named array in a model file.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::{Error, Format, Matrix, Result};

/// What a tensor's elements are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Weights(Format),
    I8,
    U8,
    I32,
    I64,
    E2m1,
    E4m3,
    E8m0,
    /// The shape holds no elements.
    Empty,
    /// A type that nothing here reads, by its name.
    Other(String),
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Element::Weights(format) => format.fmt(f),
            Element::Other(name) => f.write_str(name),
            Element::Empty => f.write_str("empty"),
            Element::E2m1 => f.write_str("FP4 E2M1"),
            Element::E4m3 => f.write_str("FP8 E4M3"),
            Element::E8m0 => f.write_str("E8M0"),
            integer => write!(f, "{integer:?}"),
        }
    }
}

/// A named array in a model file. Cloning copies no data.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) file: Arc<Path>,
    pub(crate) name: String,
    /// Has a [`count`] that agrees with `bytes`, unless the element is `Empty` or `Other`.
    pub(crate) shape: Vec<usize>,
    pub(crate) element: Element,
    pub(crate) bytes: Bytes,
}

/// The elements in `shape`, unless a dimension is 0 or the count is beyond any file.
///
/// An empty tensor would let a file claim any number of rows without holding them.
pub(crate) fn count(shape: &[usize]) -> Option<usize> {
    let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len))?;
    (1..=usize::MAX / 8).contains(&count).then_some(count)
}

impl Tensor {
    /// The name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dimensions, outermost first as in PyTorch.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The format of [`matrix`](Self::matrix), or `None` for integers, bare FP8 or FP4 codes and
    /// unsupported types.
    pub fn format(&self) -> Option<Format> {
        match self.element {
            Element::Weights(format) => Some(format),
            _ => None,
        }
    }

    /// Whether the elements are FP8 E4M3 codes, for [`Matrix::from_fp8`].
    pub fn is_fp8(&self) -> bool {
        self.element == Element::E4m3
    }

    /// The tensor with its leading dimensions flattened into rows.
    pub fn matrix(&self) -> Result<Matrix> {
        let format = self.format().ok_or_else(|| self.wrong_type("a supported weight type"))?;
        let (rows, columns) = self.rows_and_columns();
        Matrix::stored(&self.name, format, rows, columns, self.bytes.clone())
    }

    /// Every weight. Meant for small tensors.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(self.matrix()?.to_f32())
    }

    /// Every element of an I32 or I64 tensor.
    pub fn to_integers(&self) -> Result<Vec<i64>> {
        let bytes = &self.bytes;
        match self.element {
            Element::I32 => Ok(bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| i32::from_le_bytes(word).into())
                .collect()),
            Element::I64 => {
                Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
            }
            _ => Err(self.wrong_type("I32 or I64")),
        }
    }

    pub(crate) fn rows_and_columns(&self) -> (usize, usize) {
        let columns = *self.shape.last().unwrap_or(&1);
        (count(&self.shape).map_or(0, |count| count / columns), columns)
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::file(&self.file, format!("tensor {} {problem}", self.name))
    }

    pub(crate) fn wrong_type(&self, wanted: &str) -> Error {
        self.error(format!("is {}, not {wanted}", self.element))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?}, {})", self.name, self.shape, self.element)
    }
}
