//! What a step is made of.

use crate::{Error, Result, Settings, State, StateLayout};

/// The most tokens in a step that has a draft. Such a step keeps every layer's inputs to its state,
/// and with more rows than this, drafting gains nothing.
pub const DRAFT_STEP_ROWS: usize = 64;

/// The next tokens of one sequence.
#[derive(Debug)]
pub struct Span<'a> {
    /// The sequence so far.
    pub state: &'a mut State,
    /// What it reads now.
    pub tokens: &'a [u32],
    /// How many of the last tokens need their outputs.
    pub wanted: usize,
    /// Makes the tokens a draft: a tree whose root is the first, with the index of each later
    /// one's parent here. A draft changes no state until [`crate::Program::accept`] picks a path.
    pub parents: Option<&'a [usize]>,
}

impl<'a> Span<'a> {
    /// Tokens that follow one another.
    pub fn new(state: &'a mut State, tokens: &'a [u32], wanted: usize) -> Self {
        Self { state, tokens, wanted, parents: None }
    }

    /// A draft, all of whose outputs are wanted.
    pub fn draft(state: &'a mut State, tokens: &'a [u32], parents: &'a [usize]) -> Self {
        Self { state, tokens, wanted: tokens.len(), parents: Some(parents) }
    }

    /// The token that token number `index` follows, unless it is the first.
    #[inline]
    pub fn parent(&self, index: usize) -> Option<usize> {
        index.checked_sub(1).map(|before| self.parents.map_or(before, |parents| parents[before]))
    }

    /// A token's index, its parent's, and so on back to the first.
    pub fn lineage(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |&index| self.parent(index))
    }

    /// The position in the sequence of token number `index`.
    pub fn position(&self, index: usize) -> usize {
        let depth = if self.parents.is_some() { self.lineage(index).count() - 1 } else { index };
        self.state.position() + depth
    }

    fn check(&self, layout: &StateLayout) -> Result<()> {
        let (tokens, wanted) = (self.tokens.len(), self.wanted);
        self.state.check(layout)?;
        if tokens == 0 || wanted > tokens || (self.parents.is_some() && wanted < tokens) {
            return Err(Error::BadSpan { tokens, wanted });
        }
        if let Some(parents) = self.parents {
            if parents.len() + 1 != tokens {
                return Err(Error::BadDraft { tokens, parents: parents.len() });
            }
            if let Some((token, &parent)) = (1..).zip(parents).find(|(i, parent)| *parent >= i) {
                return Err(Error::BadParent { token, parent });
            }
        }
        let needed = (0..tokens).map(|index| self.position(index) + 1).max().unwrap_or(0);
        let (context, vocabulary) = (layout.settings().context, layout.vocabulary());
        match self.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            _ if needed > context => Err(Error::ContextFull { needed, context }),
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }
}

impl StateLayout {
    /// Whether a step fits this layout and its settings.
    pub fn check(&self, spans: &[Span]) -> Result<()> {
        let Settings { max_rows, .. } = *self.settings();
        let drafts = spans.iter().any(|span| span.parents.is_some());
        let limit = if drafts { max_rows.min(DRAFT_STEP_ROWS) } else { max_rows };
        match spans.iter().map(|span| span.tokens.len()).sum() {
            rows if rows > limit => Err(Error::StepTooLarge { rows, limit }),
            _ => spans.iter().try_for_each(|span| span.check(self)),
        }
    }
}

/// What a state remembers of a draft that has been computed but not accepted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Draft {
    pub step: u64,
    pub span: usize,
    pub tokens: usize,
    parents: [u8; DRAFT_STEP_ROWS],
}

impl Draft {
    pub fn new(step: u64, span: usize, parents: &[usize]) -> Self {
        let mut draft = Self { step, span, tokens: parents.len() + 1, parents: [0; _] };
        draft.parents[1..].iter_mut().zip(parents).for_each(|(slot, &parent)| *slot = parent as u8);
        draft
    }

    /// The tokens from the first to `last`.
    pub fn path_to<'r>(&self, last: usize, room: &'r mut [usize; DRAFT_STEP_ROWS]) -> &'r [usize] {
        let mut start = room.len() - 1;
        room[start] = last;
        while room[start] != 0 {
            room[start - 1] = self.parents[room[start]].into();
            start -= 1;
        }
        &room[start..]
    }
}
