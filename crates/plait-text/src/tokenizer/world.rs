//! RWKV's World tokenizer: always take the longest token that the remaining bytes start with.

use super::vocabulary::{Kind, Vocabulary};
use super::{Model, Parts, missing_byte};
use crate::Result;

/// Tokens 1 and up, each as a length byte and its bytes. See `data/README.md` for the credit.
const TOKENS: &[u8] = include_bytes!("../../data/rwkv-world.bin");

/// The World vocabulary's only control token, which separates documents.
pub const END_OF_TEXT: u32 = 0;

pub fn built_in() -> Result<Parts, String> {
    let mut vocabulary = Vocabulary::default();
    vocabulary.push(b"<|rwkv_tokenizer_end_of_text|>", Kind::Control)?;
    let mut rest = TOKENS;
    while let [length, after @ ..] = rest {
        let (token, tail) = after.split_at(usize::from(*length));
        vocabulary.push(token, Kind::Normal)?;
        rest = tail;
    }
    Ok(Parts { model: Model::World(LongestMatch::new(&vocabulary)), vocabulary, start_token: None })
}

/// A trie without nodes: in byte order, the tokens that share a prefix are one range.
pub struct LongestMatch {
    sorted: Vec<u32>,
}

impl LongestMatch {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let mut sorted: Vec<u32> = vocabulary.tokens(|kind| kind == Kind::Normal).collect();
        sorted.sort_by_key(|&token| vocabulary.bytes(token));
        Self { sorted }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        let mut rest = text.as_bytes();
        while let [first, ..] = rest {
            let token = self.longest(vocabulary, rest).ok_or_else(|| missing_byte(*first))?;
            tokens.push(token);
            rest = &rest[vocabulary.bytes(token).len()..];
        }
        Ok(())
    }

    fn longest(&self, vocabulary: &Vocabulary, text: &[u8]) -> Option<u32> {
        let mut range = &self.sorted[..];
        let mut longest = None;
        for (depth, byte) in text.iter().enumerate() {
            let byte_of = |&token: &u32| vocabulary.bytes(token).get(depth);
            range = &range[range.partition_point(|token| byte_of(token) < Some(byte))..];
            range = &range[..range.partition_point(|token| byte_of(token) == Some(byte))];
            let Some(&shortest) = range.first() else { break };
            if vocabulary.bytes(shortest).len() == depth + 1 {
                longest = Some(shortest);
            }
        }
        longest
    }
}
