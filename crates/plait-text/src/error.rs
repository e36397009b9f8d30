use std::path::PathBuf;

use plait_weights::Checkpoint;

/// What can go wrong between text and tokens.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the model's files could not be read.
    #[error(transparent)]
    Weights(#[from] plait_weights::Error),
    /// The model's tokenizer, template or settings are missing, damaged or unsupported.
    #[error("{}: {problem}", path.display())]
    Model {
        /// The model's file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The text cannot be written with this vocabulary.
    #[error("cannot tokenize the text: {0}")]
    Text(String),
    /// The chat template refused the conversation or failed on it.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// The conversation contradicts itself or lacks something.
    #[error("{0}")]
    Conversation(String),
    /// A schema cannot be compiled, or a reply cannot go on within it.
    #[error("the schema cannot be followed: {0}")]
    Grammar(String),
    /// Exported replay records cannot be used.
    #[error("the replay records {0}")]
    Replays(String),
}

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn model(checkpoint: &Checkpoint, problem: impl Into<String>) -> Self {
        Self::Model { path: checkpoint.path().to_owned(), problem: problem.into() }
    }
}
