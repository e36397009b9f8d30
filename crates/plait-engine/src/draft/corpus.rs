//! The latest tokens of some text, indexed by how each place in it is reached.

/// Places are chained by their last token, their last two, and so on. A long key finds an old match
/// that a short key's many newer places would hide.
const KEYS: [usize; 4] = [1, 2, 4, 12];
/// The places tried on each chain, which bounds the work on repetitive text.
const PROBES: usize = 12;
/// Matches are measured up to this length.
pub const LONGEST: usize = 32;
/// Stands between texts and before the first. No model has such a token.
pub const GAP: u32 = u32::MAX;

/// The last tokens of a text, oldest first.
#[derive(Clone, Copy, Debug)]
pub struct Tail([u32; LONGEST]);

impl Tail {
    pub const EMPTY: Self = Self([GAP; LONGEST]);

    pub fn push(&mut self, token: u32) {
        self.0.copy_within(1.., 0);
        self.0[LONGEST - 1] = token;
    }

    fn hashes(&self) -> [usize; KEYS.len()] {
        let mix = |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        KEYS.map(|key| (self.0[LONGEST - key..].iter().fold(1, mix) >> 32) as usize)
    }
}

/// A ring of tokens. A place is a count of the tokens before it, including forgotten ones.
#[derive(Debug)]
pub struct Corpus {
    tokens: Vec<u32>,
    /// For each key, by hash, the low bits of the newest place.
    newest: Vec<[u32; KEYS.len()]>,
    /// For each key, by place, the low bits of the place before it with the same hash.
    earlier: Vec<[u32; KEYS.len()]>,
    end: usize,
    tail: Tail,
}

impl Corpus {
    /// Remembers at least the last `tokens` tokens.
    pub fn new(tokens: usize) -> Self {
        let size = tokens.next_power_of_two();
        let links = || vec![[0; KEYS.len()]; size];
        Self { tokens: vec![0; size], newest: links(), earlier: links(), end: 0, tail: Tail::EMPTY }
    }

    /// The number of tokens it has been given.
    pub fn end(&self) -> usize {
        self.end
    }

    pub fn tail(&self) -> &Tail {
        &self.tail
    }

    pub fn push(&mut self, token: u32) {
        let (at, mask) = (self.wrap(self.end), self.tokens.len() - 1);
        for (key, hash) in self.tail.hashes().into_iter().enumerate() {
            let newest = &mut self.newest[hash & mask][key];
            self.earlier[at][key] = std::mem::replace(newest, self.end as u32);
        }
        self.tokens[at] = token;
        self.tail.push(token);
        self.end += 1;
    }

    fn wrap(&self, place: usize) -> usize {
        place & (self.tokens.len() - 1)
    }

    /// The token that comes after a place.
    pub fn token(&self, place: usize) -> Option<u32> {
        let is_held = place < self.end && self.end - place <= self.tokens.len();
        is_held.then(|| self.tokens[self.wrap(place)]).filter(|&token| token != GAP)
    }

    /// How many tokens before `place` are the same as the end of `tail`.
    pub fn matched(&self, place: usize, tail: &Tail) -> usize {
        let pairs = (0..place).rev().zip(tail.0.iter().rev());
        pairs.take_while(|&(place, &token)| self.token(place) == Some(token)).count()
    }

    /// Places that may be reached as `tail` is: the newest for each key, the longest key first.
    pub fn places(&self, tail: &Tail) -> impl Iterator<Item = usize> {
        let before = |place: usize, low_bits: u32| {
            let distance = (place as u32).wrapping_sub(low_bits) as usize;
            let found = place.checked_sub(distance)?;
            (distance > 0 && self.end - found <= self.tokens.len()).then_some(found)
        };
        tail.hashes().into_iter().enumerate().rev().flat_map(move |(key, hash)| {
            let newest = before(self.end, self.newest[self.wrap(hash)][key]);
            let next = move |&place: &usize| before(place, self.earlier[self.wrap(place)][key]);
            std::iter::successors(newest, next).take(PROBES)
        })
    }
}
