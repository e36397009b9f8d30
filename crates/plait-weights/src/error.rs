//! What can go wrong while finding and reading weights.

use std::io;
use std::path::{Path, PathBuf};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why weights could not be found or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused a file.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file is cut off, foreign or at odds with itself.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A tensor cannot be used in the way asked.
    #[error("tensor {name}: {problem}")]
    Tensor {
        /// The tensor's name.
        name: String,
        /// What stands in the way.
        problem: String,
    },
    /// A model is neither on disk nor to be had from Hugging Face.
    #[error("{model}: {problem}")]
    Hub {
        /// The model as it was named.
        model: String,
        /// Why it cannot be had.
        problem: String,
    },
    /// A name is not that of a weight format.
    #[error("unknown weight format {0:?}; the formats are {known}", known = crate::Format::names())]
    UnknownFormat(String),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn file(path: &Path, problem: impl ToString) -> Error {
        Error::File { path: path.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn tensor(name: &str, problem: String) -> Error {
        Error::Tensor { name: name.to_owned(), problem }
    }
}
