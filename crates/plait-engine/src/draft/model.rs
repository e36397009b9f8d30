//! A smaller model that guesses for the main one.

use std::collections::VecDeque;

use plait_plan::{Program, Span, State};

use super::chain::DEEPEST;
use crate::{Checkpoint, Error, Result, Setup, Tokenizer};

/// The most states that are kept for later requests.
const KEPT: usize = 8;
/// A state is also kept this far before a prompt's end, since the next turn may rewrite the reply
/// and the tokens that opened it, and not every state can go back.
const OPENING: usize = 16;

pub struct DraftModel {
    program: Box<dyn Program>,
    setup: Setup,
    /// The most memory for state.
    budget: usize,
    /// States and the tokens that they have read, the oldest first.
    kept: VecDeque<(State, Vec<u32>)>,
}

fn check_vocabulary(draft: &Setup, main: &Setup) -> Result<()> {
    if draft.vocabulary != main.vocabulary {
        return Err(Error::DifferentVocabularies(main.vocabulary, draft.vocabulary));
    }
    let load = |setup: &Setup| Ok::<_, Error>(Tokenizer::load(&Checkpoint::open(&setup.path)?)?);
    let (ours, theirs) = (load(main)?, load(draft)?);
    // Models of one family often give their spare control tokens different names.
    let differs = |&token: &u32| {
        !(ours.is_control(token) || theirs.is_control(token))
            && ours.token_bytes(token) != theirs.token_bytes(token)
    };
    match (0..ours.vocabulary_size().min(theirs.vocabulary_size()) as u32).find(differs) {
        Some(token) => Err(Error::DraftVocabulary { path: draft.path.clone(), token }),
        None => Ok(()),
    }
}

impl DraftModel {
    pub fn new(setup: Setup, main: &Setup) -> Result<Self> {
        check_vocabulary(&setup, main)?;
        let (program, budget) = (setup.compile()?, setup.state_budget());
        Ok(Self { program, setup, budget, kept: VecDeque::with_capacity(KEPT + 1) })
    }

    /// Whether its context and steps have room to guess after this many tokens.
    pub fn has_room(&self, tokens: usize) -> bool {
        tokens + DEEPEST <= self.setup.context() && DEEPEST <= self.setup.step_rows()
    }

    /// The state that has read the most of `history`, short of its last token.
    fn resume(&mut self, history: &[u32]) -> Result<State> {
        let (layout, _) = self.program.storage();
        let usable = self.kept.iter().filter_map(|(state, tokens)| {
            let pairs = tokens.iter().zip(&history[..history.len() - 1]);
            let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
            state.can_rewind(shared, layout).then_some((state, shared))
        });
        let Some((state, shared)) = usable.max_by_key(|(_, shared)| *shared) else {
            return Ok(self.program.new_state()?);
        };
        let mut state = self.program.fork(state)?;
        let (layout, memory) = self.program.storage();
        state.rewind(shared, layout, memory)?;
        Ok(state)
    }

    /// Keeps a state that has read the start of `history`, within the memory for one context.
    pub fn keep(&mut self, state: State, history: &[u32]) {
        let tokens = history[..state.position().min(history.len())].to_vec();
        self.kept.push_back((state, tokens));
        let room = self.setup.state_bytes(self.setup.context());
        while self.kept.len() > KEPT
            || (self.kept.len() > 2 && self.program.storage().1.used_bytes() > room)
        {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) -> bool {
        let Some((oldest, _)) = self.kept.pop_front() else { return false };
        self.program.release(oldest).expect("a state of this program");
        true
    }

    /// Drops kept states until one can read `tokens` more, or says that it cannot.
    fn make_room(&mut self, tokens: usize) -> bool {
        let growth = self.program.storage().0.growth_bytes(tokens);
        while self.program.storage().1.used_bytes() + growth > self.budget {
            if !self.drop_oldest() {
                return false;
            }
        }
        true
    }

    /// Brings a request's state near enough to the end of `history` to guess, or says that it is
    /// not there yet. A long prompt takes several calls, so that no stream stalls for long.
    pub fn approach(
        &mut self,
        state: &mut Option<State>,
        history: &[u32],
        prompt: usize,
    ) -> Result<bool> {
        let unread = history.len().saturating_sub(state.as_ref().map_or(0, State::position));
        if !self.make_room(unread.min(self.setup.step_rows())) {
            return Ok(false);
        }
        let state = match state {
            Some(state) => state,
            empty => empty.insert(self.resume(history)?),
        };
        let (start, opening) = (state.position(), prompt.saturating_sub(OPENING));
        if start >= opening && history.len() <= start + DEEPEST + 1 {
            return Ok(start < history.len());
        }
        let goal = if start < opening { opening } else { history.len() - 1 };
        let end = goal.min(start + self.setup.step_rows());
        self.program.step(&mut [Span::new(state, &history[start..end], 0)])?;
        if end == opening {
            let fork = self.program.fork(state)?;
            self.keep(fork, history);
        }
        Ok(end + 1 == history.len())
    }

    /// Reads the rest of `history`, and gives `choose` the logits of one guess after another for as
    /// long as it returns a token.
    pub fn guess(
        &mut self,
        state: &mut State,
        history: &[u32],
        choose: &mut dyn FnMut(&[f32]) -> Option<u32>,
    ) -> Result<()> {
        for tokens in history[state.position()..].chunks(self.setup.step_rows()) {
            self.program.step(&mut [Span::new(state, tokens, 1)])?;
        }
        let parents: [usize; DEEPEST] = std::array::from_fn(|index| index);
        let mut tokens = [0; DEEPEST];
        for last in 0..DEEPEST {
            let rows = self.program.output(0);
            let Some(token) = choose(&rows[rows.len() - self.setup.vocabulary..]) else { break };
            tokens[last] = token;
            // Guesses stay a draft, which costs a few rows again but leaves nothing to undo.
            self.program.step(&mut [Span::draft(state, &tokens[..=last], &parents[..last])])?;
        }
        Ok(())
    }
}
