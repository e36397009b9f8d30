use std::path::PathBuf;

use plait_weights::Checkpoint;

/// Why a checkpoint did not become a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its settings and tensors are incomplete, unsupported or at odds with each other.
    #[error("{}: {problem}", path.display())]
    Model {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A tensor cannot be read.
    #[error(transparent)]
    Weights(#[from] plait_weights::Error),
}

impl Error {
    pub(crate) fn model(checkpoint: &Checkpoint, problem: impl ToString) -> Self {
        Self::Model { path: checkpoint.path().to_owned(), problem: problem.to_string() }
    }
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
