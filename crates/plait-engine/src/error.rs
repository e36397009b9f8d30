use std::path::PathBuf;

use bytesize::ByteSize;

use crate::Device;

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("there is no device `{0}`; choose auto, cpu, cuda, vulkan or metal")]
    UnknownDevice(String),
    #[error("there is no {device} device{}", notes.iter().map(|note| format!("; {note}")).collect::<String>())]
    NoGpu { device: Device, notes: Vec<String> },
    #[error("{gpu} failed its first test, with the driver {driver}: {problem}")]
    UnsoundGpu { gpu: String, driver: String, problem: String },
    #[error("{name} must be {expected}, not {value}")]
    OutOfRange { name: &'static str, expected: String, value: String },
    #[error(
        "{} does not fit in memory: it needs {} for weights and buffers and {} for a context of \
         {context} tokens, and {} is available",
        path.display(), size(*weights), size(*state), size(*available)
    )]
    TooLarge { path: PathBuf, weights: usize, state: usize, context: usize, available: usize },
    #[error(
        "{} does not fit on {gpu}, even with its matrices on the CPU: it needs {} for buffers and \
         {} for a context of {context} tokens, and {} is available",
        path.display(), size(*weights), size(*state), size(*available)
    )]
    TooLargeForGpu {
        path: PathBuf,
        gpu: String,
        weights: usize,
        state: usize,
        context: usize,
        available: usize,
    },
    #[error(
        "{} does not fit in memory: it needs {} for what {gpu} has no room for, and {} is available",
        path.display(), size(*hosted), size(*available)
    )]
    TooLargeForBoth { path: PathBuf, gpu: String, hosted: usize, available: usize },
    #[error(
        "{gpu} can hold {} of state, but checkpoints and a context of {context} tokens need {}",
        size(*limit), size(*state)
    )]
    StateLimit { gpu: String, state: usize, context: usize, limit: usize },
    #[error(
        "a budget of {} for checkpoints does not fit: the weights and buffers take {} of the {} \
         that is available",
        size(*budget), size(*weights), size(*available)
    )]
    BudgetTooLarge { budget: usize, weights: usize, available: usize },
    #[error("this needs an idle engine, but {0} of its requests are unfinished")]
    Busy(usize),
    #[error("the prompt does not extend the sequence's {tokens} tokens")]
    NotAContinuation { tokens: usize },
    #[error("a sequence can be saved only if its last read gave logits, and they were finite")]
    Unchecked,
    #[error("a step failed: {0}")]
    Step(String),
    #[error("the prompt has {tokens} tokens, more than the context of {context}")]
    PromptTooLong { tokens: usize, context: usize },
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error(
        "{} gave logits that are not finite after {position} tokens; its weights may be damaged",
        path.display()
    )]
    NotFinite { path: PathBuf, position: usize },
    #[error("the models have different vocabularies, of {0} and {1} tokens")]
    DifferentVocabularies(usize, usize),
    #[error(
        "{} cannot draft for this model: their vocabularies differ, first at token {token}",
        path.display()
    )]
    DraftVocabulary { path: PathBuf, token: u32 },
    #[error("cannot use {} as a disk cache: {cause}", folder.display())]
    Disk { folder: PathBuf, cause: std::io::Error },
    #[error(transparent)]
    Weights(#[from] plait_weights::Error),
    #[error(transparent)]
    Model(#[from] plait_models::Error),
    #[error(transparent)]
    Plan(#[from] plait_plan::Error),
    #[error(transparent)]
    Text(#[from] plait_text::Error),
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

/// Refuses a setting that is not `valid`.
pub(crate) fn require(
    valid: bool,
    name: &'static str,
    value: impl ToString,
    expected: impl ToString,
) -> Result<()> {
    if valid {
        return Ok(());
    }
    Err(Error::OutOfRange { name, expected: expected.to_string(), value: value.to_string() })
}
