//! What happens to text before merging: normalisation, and cutting it into words.

use std::borrow::Cow;

use bitcannon::{Span, regexes};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::vocabulary::Spelling;

/// A rule that cuts text into words, named after the model that introduced it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Splitter {
    Gpt2,
    /// Each digit alone, then GPT-2's rule.
    SmolLm,
    Llama3,
    Qwen2,
    Qwen35,
    DeepSeek3,
}

/// Stands for a `Digits` step among regular expressions.
pub const EACH_DIGIT: &str = r"\p{N}";

impl Splitter {
    /// Recognises a `tokenizer.json`'s sequence of regular expressions.
    pub fn of_patterns(patterns: &[&str]) -> Option<Self> {
        let escaped: Vec<String> =
            patterns.iter().map(|p| p.replace('\r', r"\r").replace('\n', r"\n")).collect();
        let qwen2 = regexes::CL100K.replace("{1,3}", "");
        let known: [(&[&str], Self); 6] = [
            (&[regexes::GPT2], Self::Gpt2),
            (&[EACH_DIGIT, regexes::GPT2], Self::SmolLm),
            (&[regexes::CL100K], Self::Llama3),
            (&[&qwen2], Self::Qwen2),
            (&[regexes::QWEN35], Self::Qwen35),
            (regexes::DEEPSEEK, Self::DeepSeek3),
        ];
        known.into_iter().find(|(known, _)| escaped == *known).map(|(_, splitter)| splitter)
    }

    /// Cuts a text shorter than 4 GB.
    pub fn words(self, text: &str) -> Vec<&str> {
        if self == Self::SmolLm {
            let mut words = Vec::new();
            let mut done = 0;
            for (start, digit) in text.match_indices(char::is_numeric) {
                words.extend(Self::Gpt2.words(&text[done..start]));
                words.push(digit);
                done = start + digit.len();
            }
            words.extend(Self::Gpt2.words(&text[done..]));
            return words;
        }
        if text.is_empty() {
            return Vec::new();
        }
        let bytes = text.as_bytes();
        let tags = &mut vec![0; bytes.len()];
        let [starts, flags] = &mut [(); 2].map(|()| vec![0; bytes.len().div_ceil(64) + 1]);
        let spans = &mut vec![Span::default(); bytes.len() + 1];
        bitcannon::classify::classify(bytes, tags);
        let count = match self {
            Self::Gpt2 | Self::SmolLm => {
                bitcannon::bitcannon_byte_level(bytes, tags, starts, flags, spans)
            }
            Self::Llama3 => bitcannon::bitcannon_cl100k(bytes, tags, starts, flags, spans),
            Self::Qwen2 => bitcannon::bitcannon_qwen(bytes, tags, starts, flags, spans),
            Self::Qwen35 => bitcannon::bitcannon_qwen35(bytes, tags, starts, spans),
            Self::DeepSeek3 => bitcannon::bitcannon_deepseek(bytes, tags, starts, spans),
        };
        spans[..count].iter().map(|span| &text[span.range()]).collect()
    }
}

/// When SentencePiece puts a space before a stretch of text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpacePrefix {
    Never,
    Always,
    /// Unless the stretch starts with one.
    IfMissing,
    /// As `IfMissing`, at the start of the input only.
    FirstIfMissing,
}

/// The two styles of byte-pair encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Merges the bytes of each word, optionally after composing characters (NFC).
    ByteLevel { splitter: Splitter, compose: bool },
    /// Merges the characters of the whole text.
    SentencePiece(SpacePrefix),
}

impl Style {
    pub fn spelling(self) -> Spelling {
        match self {
            Self::ByteLevel { .. } => Spelling::ByteLevel,
            Self::SentencePiece(_) => Spelling::SentencePiece,
        }
    }

    pub fn normalize(self, text: &str, opens_input: bool) -> Cow<'_, str> {
        match self {
            Self::ByteLevel { compose: true, .. } if !is_nfc(text) => text.nfc().collect(),
            Self::ByteLevel { .. } => text.into(),
            Self::SentencePiece(prefix) => {
                let text = text.replace('▁', " ");
                let missing = !text.starts_with(' ');
                let wanted = match prefix {
                    SpacePrefix::Never => false,
                    SpacePrefix::Always => true,
                    SpacePrefix::IfMissing => missing,
                    SpacePrefix::FirstIfMissing => missing && opens_input,
                };
                if wanted { format!(" {text}") } else { text }.into()
            }
        }
    }
}
