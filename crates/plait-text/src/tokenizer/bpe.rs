//! Byte-pair encoding over flat tables, which load quickly and stay small beside a small model.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::missing_byte;
use super::split::Style;
use super::vocabulary::{Kind, Vocabulary};
use crate::{Error, Result};

pub struct Bpe {
    style: Style,
    /// Whether a word that is itself a token skips merging.
    whole_words: bool,
    hasher: DefaultHashBuilder,
    by_bytes: HashTable<u32>,
    single_bytes: [Option<u32>; 256],
    /// Sorted by pair. Those whose left token is `t` start at `first_merge[t]`.
    merges: Vec<Merge>,
    first_merge: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merge {
    left: u32,
    right: u32,
    rank: u32,
    merged: u32,
}

/// One token of a word being merged, in a linked list. Links out of range mean none.
#[derive(Clone, Copy)]
struct Symbol {
    token: u32,
    previous: u32,
    next: u32,
}

const NONE: u32 = u32::MAX;

impl Bpe {
    fn without_merges(vocabulary: &Vocabulary, style: Style, whole_words: bool) -> Self {
        let mut bpe = Self {
            style,
            whole_words,
            hasher: DefaultHashBuilder::default(),
            by_bytes: HashTable::with_capacity(vocabulary.len()),
            single_bytes: [None; 256],
            merges: Vec::new(),
            first_merge: Vec::new(),
        };
        // Merge lists may name added tokens, but a normal token with the same bytes comes first.
        let added = vocabulary.tokens(|kind| kind == Kind::Word || kind.is_marker());
        for token in vocabulary.tokens(|kind| kind == Kind::Normal).chain(added) {
            let hash = |&token: &u32| bpe.hasher.hash_one(vocabulary.bytes(token));
            let same = |&other: &u32| vocabulary.bytes(other) == vocabulary.bytes(token);
            bpe.by_bytes.entry(hash(&token), same, hash).or_insert(token);
        }
        bpe.single_bytes = std::array::from_fn(|byte| bpe.find_text(vocabulary, &[byte as u8]));
        for token in vocabulary.tokens(|kind| kind == Kind::Byte) {
            bpe.single_bytes[usize::from(vocabulary.bytes(token)[0])].get_or_insert(token);
        }
        bpe
    }

    /// Builds the model from pairs of spelled tokens, best first.
    pub fn from_merges<'a>(
        vocabulary: &Vocabulary,
        style: Style,
        whole_words: bool,
        pairs: impl ExactSizeIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, String> {
        let bpe = Self::without_merges(vocabulary, style, whole_words);
        let mut merges = Vec::with_capacity(pairs.len());
        let mut bytes = Vec::new();
        for (rank, (left, right)) in (0..).zip(pairs) {
            bytes.clear();
            style.spelling().decode(left, &mut bytes);
            let middle = bytes.len();
            style.spelling().decode(right, &mut bytes);
            let merge = bpe.merge_at(vocabulary, &bytes, middle, rank);
            merges.push(merge.ok_or_else(|| {
                format!("the merge of {left:?} and {right:?} names an unknown token")
            })?);
        }
        Ok(bpe.with_merges(vocabulary, merges))
    }

    /// Builds SentencePiece's model, where any two tokens that spell a third merge, by its score.
    pub fn from_scores(vocabulary: &Vocabulary, style: Style, scores: &[f32]) -> Self {
        /// SentencePiece's own limit of 512 characters; it bounds the work that a token costs here.
        const LONGEST_PIECE: usize = 2048;
        let bpe = Self::without_merges(vocabulary, style, false);
        let mut best_first = scores.to_vec();
        best_first.sort_unstable_by(|a, b| b.total_cmp(a));
        let mut merges = Vec::new();
        for (token, score) in (0..).zip(scores) {
            let bytes = vocabulary.bytes(token);
            let rank = best_first.partition_point(|other| other > score) as u32;
            let middles = 1..bytes.len().min(LONGEST_PIECE);
            merges
                .extend(middles.filter_map(|middle| bpe.merge_at(vocabulary, bytes, middle, rank)));
        }
        bpe.with_merges(vocabulary, merges)
    }

    fn merge_at(
        &self,
        vocabulary: &Vocabulary,
        bytes: &[u8],
        middle: usize,
        rank: u32,
    ) -> Option<Merge> {
        let find = |bytes| self.find(vocabulary, bytes);
        Some(Merge {
            left: find(&bytes[..middle])?,
            right: find(&bytes[middle..])?,
            rank,
            merged: find(bytes)?,
        })
    }

    fn with_merges(self, vocabulary: &Vocabulary, mut merges: Vec<Merge>) -> Self {
        merges.retain(|merge| !vocabulary.kind(merge.merged).is_marker());
        merges.sort_unstable();
        merges.dedup_by_key(|merge| (merge.left, merge.right));
        let mut first_merge = Vec::with_capacity(vocabulary.len() + 1);
        for (index, merge) in (0..).zip(&merges) {
            first_merge.resize(merge.left as usize + 1, index);
        }
        first_merge.resize(vocabulary.len() + 1, merges.len() as u32);
        Self { merges, first_merge, ..self }
    }

    fn find(&self, vocabulary: &Vocabulary, bytes: &[u8]) -> Option<u32> {
        self.by_bytes
            .find(self.hasher.hash_one(bytes), |&token| vocabulary.bytes(token) == bytes)
            .copied()
    }

    /// Finds a token that plain text may yield.
    fn find_text(&self, vocabulary: &Vocabulary, bytes: &[u8]) -> Option<u32> {
        self.find(vocabulary, bytes).filter(|&token| !vocabulary.kind(token).is_marker())
    }

    /// The merge of the symbol at `position` with the next.
    fn merge_after(&self, symbols: &[Symbol], position: u32) -> Option<Merge> {
        let left = symbols.get(position as usize)?;
        let right = symbols.get(left.next as usize)?.token;
        let range = &self.first_merge[left.token as usize..];
        let candidates = &self.merges[range[0] as usize..range[1] as usize];
        candidates
            .binary_search_by_key(&right, |merge| merge.right)
            .ok()
            .map(|index| candidates[index])
    }

    /// Appends the tokens of a stretch of text that holds no added tokens.
    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        let text = self.style.normalize(text, tokens.is_empty());
        if text.len() >= NONE as usize {
            return Err(Error::Text(format!("it has {} bytes, and the limit is 4 GB", text.len())));
        }
        let words = match self.style {
            Style::ByteLevel { splitter, .. } => splitter.words(&text),
            Style::SentencePiece(_) => vec![&*text],
        };
        let (mut symbols, mut queue) = (Vec::new(), BinaryHeap::new());
        for word in words {
            if self.whole_words
                && let Some(token) = self.find_text(vocabulary, word.as_bytes())
            {
                tokens.push(token);
                continue;
            }
            self.spell(vocabulary, word, &mut symbols)?;
            self.merge(&mut symbols, &mut queue);
            let linked =
                std::iter::successors(symbols.first(), |symbol| symbols.get(symbol.next as usize));
            tokens.extend(linked.map(|symbol| symbol.token));
        }
        Ok(())
    }

    /// Writes a word in the smallest tokens.
    fn spell(&self, vocabulary: &Vocabulary, word: &str, symbols: &mut Vec<Symbol>) -> Result<()> {
        symbols.clear();
        let mut push = |token| {
            let position = symbols.len() as u32;
            symbols.push(Symbol { token, previous: position.wrapping_sub(1), next: position + 1 });
        };
        for character in word.split_inclusive(|_| true).map(str::as_bytes) {
            if matches!(self.style, Style::SentencePiece(_))
                && let Some(token) = self.find_text(vocabulary, character)
            {
                push(token);
                continue;
            }
            for &byte in character {
                push(self.single_bytes[usize::from(byte)].ok_or_else(|| missing_byte(byte))?);
            }
        }
        Ok(())
    }

    /// Applies the best merge, leftmost first, until none is left. The queue keeps a long word at
    /// n log n.
    fn merge(&self, symbols: &mut [Symbol], queue: &mut BinaryHeap<Reverse<(u32, u32)>>) {
        let offer = |symbols: &[Symbol], position| {
            Some(Reverse((self.merge_after(symbols, position)?.rank, position)))
        };
        queue.extend((0..symbols.len() as u32).filter_map(|position| offer(symbols, position)));
        while let Some(Reverse((rank, position))) = queue.pop() {
            // An offer is stale once either of its symbols has merged with another.
            let Some(merge) =
                self.merge_after(symbols, position).filter(|merge| merge.rank == rank)
            else {
                continue;
            };
            let left = symbols[position as usize];
            let next = std::mem::replace(&mut symbols[left.next as usize].next, NONE);
            symbols[position as usize] = Symbol { token: merge.merged, next, ..left };
            if let Some(following) = symbols.get_mut(next as usize) {
                following.previous = position;
            }
            queue.extend(
                [left.previous, position]
                    .into_iter()
                    .filter_map(|position| offer(symbols, position)),
            );
        }
    }
}
