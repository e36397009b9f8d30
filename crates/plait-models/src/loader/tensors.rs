//! Tensors, asked for by their original names without `.weight`, in the shape the settings imply.

use std::sync::Arc;

use plait_plan::Vector;
use plait_weights::{Format, Matrix, Tensor};

use super::{Scope, names, recipe};
use crate::{Error, Result};

/// Where releases keep the text model.
const ROOTS: [&str; 4] = ["", "model.", "model.language_model.", "rwkv."];
/// Vectors are held in memory, even random ones.
const MAX_VECTOR: usize = 1 << 22;

impl<'a> Scope<'a> {
    fn full_name(self, name: &str) -> String {
        let renamed = |name| names::translate(&[self.renames], name);
        match (self.layer, self.is_gguf()) {
            (None, false) => renamed(name),
            (None, true) => self.gguf_name(name),
            (Some((list, index)), false) => format!("{}.{index}.{}", renamed(list), renamed(name)),
            (Some((_, index)), true) => format!("blk.{index}.{}", self.gguf_name(name)),
        }
    }

    fn gguf_name(self, name: &str) -> String {
        names::in_gguf(self.draft.names, name)
    }

    fn find(self, name: &str) -> Option<&'a Tensor> {
        let checkpoint = self.draft.recipe.is_none().then_some(self.files.checkpoint)?;
        let name = self.full_name(name);
        let mut spellings = ROOTS.iter().flat_map(|root| [".weight", ""].map(|end| (root, end)));
        spellings.find_map(|(root, end)| checkpoint.tensor(&format!("{root}{name}{end}")))
    }

    fn tensor(self, name: &str) -> Result<&'a Tensor> {
        let missing = || self.error(format!("tensor {} is missing", self.full_name(name)));
        self.find(name).ok_or_else(missing)
    }

    /// Whether the file holds a tensor. A random model has none of the optional ones.
    pub fn has(self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The setting `key` if there is one, and otherwise the length of one axis of a tensor.
    pub fn size_or_axis(self, key: &str, name: &str, axis: usize) -> Result<usize> {
        if self.config().get(key).is_some() || self.draft.recipe.is_some() {
            return self.config().size(key);
        }
        let tensor = self.tensor(name)?;
        match tensor.shape() {
            shape @ [_, _] => Ok(shape[axis]),
            _ => Err(self.wrong_shape(tensor, "a matrix")),
        }
    }

    fn wrong_shape(self, tensor: &Tensor, wanted: &str) -> Error {
        let (name, shape) = (tensor.name(), tensor.shape());
        self.error(format!("tensor {name} has shape {shape:?}, but the settings imply {wanted}"))
    }

    fn draw(self, name: &str, format: Format, rows: usize, columns: usize) -> Matrix {
        let seed = self.draft.drawn.replace(self.draft.drawn.get() + 1);
        Matrix::random(&self.full_name(name), format, rows, columns, seed)
    }

    /// A matrix, or a stack of them with `rows` in all.
    pub fn matrix(self, name: &str, rows: usize, columns: usize) -> Result<Matrix> {
        if let Some(recipe) = self.draft.recipe {
            let layer = self.layer.map_or(0, |(_, index)| index);
            let tied = self.config().flag("tie_word_embeddings")?;
            let format = recipe.format(&self.gguf_name(name), layer, tied, columns);
            return Ok(self.draw(name, format, rows, columns));
        }
        let tensor = self.tensor(name)?;
        let matrix = match tensor.format() {
            Some(_) => tensor.matrix()?,
            None => self.scaled(name, tensor)?,
        };
        let matrix = self.draft.matrices.borrow_mut().entry(tensor).or_insert(matrix).clone();
        if (matrix.rows(), matrix.columns()) != (rows, columns) {
            return Err(self.wrong_shape(tensor, &format!("[{rows}, {columns}]")));
        }
        Ok(matrix)
    }

    /// FP8 and FP4 codes have their scales in a second tensor.
    fn scaled(self, name: &str, codes: &Tensor) -> Result<Matrix> {
        let mut scales = ["weight_scale_inv", "scale"].iter();
        let scales = scales.find_map(|leaf| self.find(&format!("{name}.{leaf}")));
        Ok(match scales {
            Some(scales) if codes.is_fp8() => Matrix::from_fp8(codes, scales)?,
            Some(scales) => Matrix::from_fp4(codes, scales)?,
            None => codes.matrix()?,
        })
    }

    /// A small tensor of any shape with `len` elements.
    pub fn vector(self, name: &str, len: usize) -> Result<Vector> {
        if self.draft.recipe.is_none() {
            return Ok(self.holding(name, len)?.to_f32()?.into());
        }
        self.check_drawn(name, len)?;
        let (mean, spread) = (recipe::mean(&self.gguf_name(name)), 0.1 * (len as f32).sqrt());
        let noise = self.draw(name, Format::F32, 1, len).to_f32();
        Ok(noise.iter().map(|noise| mean + spread * noise).collect())
    }

    /// A table of `len` integers below `limit`. A random one has runs of consecutive integers.
    pub fn indices(self, name: &str, len: usize, limit: usize) -> Result<Arc<[u32]>> {
        if self.draft.recipe.is_some() {
            self.check_drawn(name, len)?;
            return Ok((0..len).map(|index| (index % limit) as u32).collect());
        }
        let tensor = self.holding(name, len)?;
        let checked =
            |index: i64| match usize::try_from(index) {
                Ok(index) if index < limit => Ok(index as u32),
                _ => Err(self
                    .error(format!("tensor {} holds {index}, outside 0..{limit}", tensor.name()))),
            };
        tensor.to_integers()?.into_iter().map(checked).collect()
    }

    fn check_drawn(self, name: &str, len: usize) -> Result<()> {
        if len > MAX_VECTOR {
            return Err(self.error(format!("{name} would have {len} elements")));
        }
        Ok(())
    }

    fn holding(self, name: &str, len: usize) -> Result<&'a Tensor> {
        let tensor = self.tensor(name)?;
        if tensor.shape().iter().product::<usize>() != len {
            return Err(self.wrong_shape(tensor, &format!("{len} elements")));
        }
        Ok(tensor)
    }
}
