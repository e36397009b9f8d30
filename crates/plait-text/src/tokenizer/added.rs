//! Finds added tokens in text.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::vocabulary::{Kind, Vocabulary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    Token(u32),
}

pub struct AddedTokens {
    finder: AhoCorasick,
    tokens: Vec<u32>,
}

impl AddedTokens {
    pub fn new(vocabulary: &Vocabulary, wanted: impl Fn(Kind) -> bool) -> Result<Self, String> {
        let tokens: Vec<u32> = vocabulary.tokens(wanted).collect();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|&token| vocabulary.bytes(token)))
            .map_err(|error| format!("cannot index the added tokens: {error}"))?;
        Ok(Self { finder, tokens })
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Cuts `text` into added tokens and the non-empty stretches between them.
    pub fn split<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            pieces.push(Piece::Text(&text[done..found.start()]));
            pieces.push(Piece::Token(self.tokens[found.pattern()]));
            done = found.end();
        }
        pieces.push(Piece::Text(&text[done..]));
        pieces.retain(|&piece| piece != Piece::Text(""));
        pieces
    }
}
