//! The model, as requests see it.

use std::{cmp::Reverse, collections::HashMap, path::Path, sync::Arc, time::SystemTime};

use plait_engine::{
    Chat, Conversation, DiskOptions, Model, Sampling, Setup, Tokenizer, Turn, disk::ReplayFile,
};

use crate::problem::{Problem, Result, require};

/// All that a server needs of a model besides its engine. Making it reads no weights, so it can be
/// done while they are packed.
pub struct Served {
    /// What the model is listed as. Requests reach it by any name.
    pub name: String,
    pub(crate) sampling: Sampling,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) setup: Setup,
    pub(crate) facts: Facts,
    pub(crate) replays: Option<ReplayFile>,
    /// A model without a template can still continue plain text.
    chat: Result<Arc<Chat>>,
    vocabulary: usize,
}

/// What model lists show.
pub(crate) struct Facts {
    /// Without spaces or dots, since it is used in keys.
    pub family: String,
    pub container: String,
    pub parameters: usize,
    /// The format that most weights have.
    pub format: String,
    pub file_bytes: u64,
    pub modified: SystemTime,
}

impl Served {
    /// Loads the tokenizer and the chat template. `setup` is that of the engine, and `sampling` has
    /// the settings that a request leaves out, but for the seed.
    pub fn new(model: &Model, setup: &Setup, sampling: Sampling) -> plait_engine::Result<Self> {
        let tokenizer = Arc::new(model.tokenizer()?);
        let chat = Chat::load(model.checkpoint(), tokenizer.clone());
        Ok(Self {
            name: name_of(model.path()),
            sampling,
            tokenizer,
            setup: setup.clone(),
            facts: Facts::of(model),
            replays: None,
            chat: chat.map(Arc::new).map_err(Problem::invalid),
            vocabulary: model.vocabulary(),
        })
    }

    /// Keeps the records of replies beside the engine's disk cache. It gives a notice if those of
    /// an earlier run could not be read.
    pub fn use_disk(&mut self, options: &DiskOptions) -> plait_engine::Result<Option<String>> {
        let Ok(chat) = &self.chat else { return Ok(None) };
        let (file, notice) = ReplayFile::open(options, chat.clone())?;
        self.replays = Some(file);
        Ok(notice)
    }

    /// The name of the model's syntax for tool calls, or why it cannot chat.
    pub fn dialect(&self) -> Result<&'static str, String> {
        self.chat().map(Chat::dialect).map_err(|problem| problem.to_string())
    }

    pub(crate) fn chat(&self) -> Result<&Chat> {
        self.chat.as_deref().map_err(Clone::clone)
    }

    pub(crate) fn turn(&self, conversation: Conversation) -> Result<Turn> {
        require(!conversation.messages.is_empty(), "there must be at least one message")?;
        self.chat()?.prepare(conversation).map_err(Problem::invalid)
    }

    pub(crate) fn check_prompt(&self, tokens: &[u32]) -> Result<()> {
        self.setup.check_prompt(tokens.len()).map_err(|error| match error {
            plait_engine::Error::PromptTooLong { tokens, context } => {
                Problem::Overflow { tokens, context }
            }
            error => Problem::invalid(error),
        })?;
        tokens.iter().try_for_each(|&token| self.check_token(token))
    }

    pub(crate) fn check_token(&self, token: u32) -> Result<()> {
        let size = self.vocabulary;
        let is_known = (token as usize) < size;
        require(is_known, format_args!("token {token} is outside the vocabulary of {size}"))
    }
}

fn name_of(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let name = if path.is_dir() { path.file_name() } else { path.file_stem() };
    name.map_or("model".into(), |name| name.to_string_lossy().into_owned())
}

impl Facts {
    fn of(model: &Model) -> Self {
        let mut formats = HashMap::new();
        for matrix in model.matrices() {
            *formats.entry(matrix.format().to_string()).or_default() +=
                matrix.rows() * matrix.columns();
        }
        let parameters = formats.values().sum();
        let commonest =
            formats.into_iter().min_by_key(|(name, count)| (Reverse(*count), name.clone()));
        let modified = model.path().metadata().and_then(|file| file.modified());
        Self {
            family: model.family().to_lowercase().replace(|c: char| !c.is_alphanumeric(), ""),
            container: format!("{:?}", model.checkpoint().container()).to_lowercase(),
            parameters,
            format: commonest.map(|(name, _)| name).unwrap_or_default(),
            file_bytes: model.checkpoint().file_bytes(),
            modified: modified.unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH),
        }
    }
}
