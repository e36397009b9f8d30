//! Guesses the next token from what followed the same tokens before.

use super::{
    corpus::{Corpus, GAP, LONGEST, Tail},
    rate::Rate,
};

/// The most guesses at one token.
pub const BRANCHES: usize = 3;
/// The tokens of earlier replies that are remembered.
const REPLY_TOKENS: usize = 1 << 18;
/// A request remembers its prompt and this much of its reply before it forgets its start.
const REPLY_ROOM: usize = 1 << 15;
const MOST_OWN_TOKENS: usize = 1 << 20;
/// After an edit, a copy is expected to resume within this many tokens, of the source and the reply.
const REACH: usize = 24;
/// Lying where a copy would resume is worth this many matched tokens.
const NEAR_BONUS: usize = 5;
/// A match of this worth is taken to be a copy.
const COPYING: usize = 7;
const SWAPS: usize = 256;

/// The shortest match of each class, with how often its guess is believed right at first: anywhere,
/// and where a copy would resume.
const LENGTHS: [(usize, [f32; 2]); 9] = [
    (0, [0.0, 0.3]),
    (1, [0.12, 0.45]),
    (2, [0.25, 0.65]),
    (3, [0.35, 0.75]),
    (4, [0.45, 0.8]),
    (6, [0.55, 0.8]),
    (8, [0.65, 0.88]),
    (16, [0.8, 0.94]),
    (LONGEST, [0.9, 0.97]),
];

/// How a guess stands among the others.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    /// The best, with no close rival.
    Clear,
    /// The best, but only just.
    Contested,
    /// Right only if the better ones are wrong.
    Rival,
    /// What was written the last time that a copy had this token next.
    Swapped,
}

/// With the rates that each scales its class's belief by.
const STANDINGS: [f32; 4] = [1.0, 0.8, 0.7, 0.65];

#[derive(Clone, Copy, Debug, PartialEq)]
struct Place {
    in_replies: bool,
    at: usize,
}

/// Where a text was last seen to be copied from.
#[derive(Clone, Copy, Debug)]
struct Source {
    /// The place of the token that the copy would go on with.
    next: Place,
    /// The tokens written since.
    strayed: usize,
}

/// All that the next guess depends on, at the end of a text or of a path through a draft.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    tail: Tail,
    source: Option<Source>,
}

/// A token that followed a match.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: u32,
    place: Place,
    matched: usize,
    near: bool,
    standing: Standing,
}

impl Guess {
    fn worth(&self) -> usize {
        self.matched + usize::from(self.near) * NEAR_BONUS
    }

    fn class(&self) -> (usize, usize, usize) {
        let length = LENGTHS.partition_point(|(least, _)| *least <= self.matched) - 1;
        (length, self.near.into(), self.standing as usize)
    }
}

/// Different tokens, the best first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guesses([Option<Guess>; BRANCHES]);

impl Guesses {
    pub fn iter(&self) -> impl Iterator<Item = &Guess> {
        self.0.iter().flatten()
    }

    /// Keeps a guess if it is among the best. Of equals, the first offered stays ahead.
    fn offer(&mut self, guess: Guess) {
        let is_worse = |held: &Option<Guess>| held.is_none_or(|held| held.worth() < guess.worth());
        if let Some(rank) = self.0.iter().position(is_worse) {
            self.insert(rank, guess);
        }
    }

    /// Puts a guess at `rank`, unless its token is already ahead of that.
    fn insert(&mut self, rank: usize, guess: Guess) {
        let same = self.0.iter().position(|held| held.is_some_and(|h| h.token == guess.token));
        if let Some(behind @ [_, ..]) = self.0.get_mut(rank..=same.unwrap_or(BRANCHES - 1)) {
            behind.rotate_right(1);
            behind[0] = Some(guess);
        }
    }
}

impl Cursor {
    /// The cursor after `token`, where these were the guesses.
    pub fn after(mut self, token: u32, guesses: &Guesses) -> Self {
        self.tail.push(token);
        let copied = guesses.iter().find(|guess| {
            guess.token == token
                && guess.standing != Standing::Swapped
                && guess.worth() + 1 >= COPYING
                && (guess.near || guess.matched > COPYING || self.source.is_none())
        });
        self.source = match copied {
            Some(Guess { place, .. }) => {
                Some(Source { next: Place { at: place.at + 1, ..*place }, strayed: 0 })
            }
            None => (self.source.filter(|source| source.strayed < REACH))
                .map(|source| Source { strayed: source.strayed + 1, ..source }),
        };
        self
    }
}

/// One request's prompt and reply.
#[derive(Debug)]
pub struct Text {
    corpus: Corpus,
    source: Option<Source>,
    /// Tokens of a source, and what the reply last wrote in their place.
    swaps: Vec<[u32; 2]>,
}

impl Text {
    pub fn new(prompt: &[u32], context: usize) -> Self {
        let mut corpus = Corpus::new((prompt.len() + REPLY_ROOM).min(context).min(MOST_OWN_TOKENS));
        prompt.iter().for_each(|&token| corpus.push(token));
        Self { corpus, source: None, swaps: vec![[GAP; 2]; SWAPS] }
    }

    pub fn cursor(&self) -> Cursor {
        Cursor { tail: *self.corpus.tail(), source: self.source }
    }
}

/// What all requests share: earlier replies, and how often each class of guess is right.
#[derive(Debug)]
pub struct Matcher {
    replies: Corpus,
    rates: [[[Rate; STANDINGS.len()]; 2]; LENGTHS.len()],
}

impl Matcher {
    pub fn new() -> Self {
        let rates = |belief: f32| STANDINGS.map(|share| Rate::new(belief * share));
        Self {
            replies: Corpus::new(REPLY_TOKENS),
            rates: LENGTHS.map(|(_, beliefs)| beliefs.map(rates)),
        }
    }

    pub fn remember(&mut self, reply: &[u32]) {
        reply.iter().chain(&[GAP]).for_each(|&token| self.replies.push(token));
    }

    /// Adds the tokens of `history` that `text` lacks. Each one tests the guesses that there were
    /// for it, whether or not they were drafted.
    pub fn catch_up(&mut self, text: &mut Text, history: &[u32]) {
        for &token in history.iter().skip(text.corpus.end()) {
            let (cursor, guesses) = (text.cursor(), self.guess(text, &text.cursor()));
            for guess in guesses.iter() {
                let (length, near, standing) = guess.class();
                self.rates[length][near][standing].record(guess.token == token);
                if guess.token == token {
                    break;
                }
            }
            if let Some(expected) = self.copying(text, &cursor) {
                text.swaps[expected as usize % SWAPS] = [expected, token];
            }
            text.source = cursor.after(token, &guesses).source;
            text.corpus.push(token);
        }
    }

    /// How often such a guess is right when those before it are wrong.
    pub fn rate(&self, guess: &Guess) -> f32 {
        let (length, near, standing) = guess.class();
        self.rates[length][near][standing].get()
    }

    fn corpus<'a>(&'a self, text: &'a Text, in_replies: bool) -> &'a Corpus {
        if in_replies { &self.replies } else { &text.corpus }
    }

    /// The next token of a copy that is under way.
    fn copying(&self, text: &Text, cursor: &Cursor) -> Option<u32> {
        let Source { next, .. } = cursor.source.filter(|source| source.strayed == 0)?;
        self.corpus(text, next.in_replies).token(next.at)
    }

    pub fn guess(&self, text: &Text, cursor: &Cursor) -> Guesses {
        let mut guesses = Guesses::default();
        let mut consider = |place: Place, near: bool, least: usize| {
            let corpus = self.corpus(text, place.in_replies);
            let matched = corpus.matched(place.at, &cursor.tail);
            if let Some(token) = corpus.token(place.at).filter(|_| matched >= least) {
                guesses.offer(Guess { token, place, matched, near, standing: Standing::Rival });
            }
        };
        if let Some(Source { next, strayed }) = cursor.source {
            for skipped in 0..if strayed == 0 { 1 } else { REACH } {
                // Just after an edit nothing matches, but it has most likely replaced one token.
                let least = usize::from(skipped != 1 || strayed > 3);
                consider(Place { at: next.at + skipped, ..next }, true, least);
            }
        }
        for in_replies in [false, true] {
            let places = self.corpus(text, in_replies).places(&cursor.tail);
            places.for_each(|at| consider(Place { in_replies, at }, false, 1));
        }
        if let [Some(best), rival, ..] = &mut guesses.0 {
            let is_close = rival.is_some_and(|rival| 2 * rival.worth() > best.worth());
            best.standing = if is_close { Standing::Contested } else { Standing::Clear };
            let [expected, token] = text.swaps[best.token as usize % SWAPS];
            if best.near && expected == best.token && token != expected {
                best.standing = Standing::Rival;
                let swapped = Guess { token, standing: Standing::Swapped, ..*best };
                guesses.insert(0, swapped);
            }
        }
        guesses
    }
}
