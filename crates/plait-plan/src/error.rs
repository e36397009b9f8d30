/// Why a plan could not be built, compiled or run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("the model's sizes do not fit together: {0}")]
    Shape(String),
    #[error("token {token} is outside the model's vocabulary of {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("{needed} tokens do not fit in a context of {context}")]
    ContextFull { needed: usize, context: usize },
    #[error("a step of {rows} tokens is larger than the limit of {limit}")]
    StepTooLarge { rows: usize, limit: usize },
    #[error("a span of {tokens} tokens cannot give {wanted} rows of output")]
    BadSpan { tokens: usize, wanted: usize },
    #[error("token {token} of a draft names {parent} as its parent, which does not precede it")]
    BadParent { token: usize, parent: usize },
    #[error("a draft of {tokens} tokens has {parents} parents, but each after the first needs one")]
    BadDraft { tokens: usize, parents: usize },
    #[error("the last step had no draft with a token {0} for this state")]
    NoSuchDraft(usize),
    #[error("this model has no multi-token head")]
    NoHead,
    #[error("a state at token {from} cannot go back to token {to}")]
    CannotRewind { from: usize, to: usize },
    #[error("saved state of {found} bytes does not fit where {expected} belong")]
    BadSave { found: usize, expected: usize },
    #[error("this state belongs to another program")]
    ForeignState,
    #[error("could not get {bytes} bytes of memory: {cause}")]
    OutOfMemory { bytes: usize, cause: std::io::Error },
    #[error(
        "the GPU has no room for {bytes} more bytes of state: of the {reserved} reserved for it, \
         {free} are free, in smaller pieces"
    )]
    NoRoom { bytes: usize, reserved: usize, free: usize },
    #[error("{0}")]
    Device(String),
    #[error(transparent)]
    Weights(#[from] plait_weights::Error),
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
