//! Model files as named tensors.
//!
//! A [`Checkpoint`] maps a model's files and names its [`Tensor`]s. A [`Matrix`] is a cheap view
//! of rows in one [`Format`], and every block format unpacks into the same [`Strip`].
//!
//! The `hub` feature adds the module of that name, which downloads models from Hugging Face.

mod bytes;
mod checkpoint;
mod error;
mod file;
mod format;
#[cfg(feature = "hub")]
pub mod hub;
mod matrix;
mod tensor;

pub use checkpoint::{Checkpoint, Container};
pub use error::{Error, Result};
pub use file::{MappedFile, Stamp};
pub use format::{Format, Grid, Levels, Points, Scheme, Strip};
pub use matrix::Matrix;
pub use tensor::Tensor;
