//! Text to tokens and back.
//!
//! Encoding cuts the text at added tokens, then hands each stretch between them to the model:
//! byte-pair merging or RWKV's longest match.

mod added;
mod bpe;
mod gguf;
mod json;
mod memo;
mod special;
mod split;
mod vocabulary;
mod world;

use plait_weights::Checkpoint;

use self::added::AddedTokens;
pub(crate) use self::added::Piece;
use self::bpe::Bpe;
use self::memo::Memo;
use self::special::SpecialTokens;

use self::vocabulary::{Kind, Vocabulary};
use self::world::LongestMatch;
use crate::settings::{is_gguf, is_rwkv};
use crate::{Error, Result};

/// A model's tokenizer.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    model: Model,
    /// Control and markup tokens, which plain text never yields.
    markers: AddedTokens,
    words: AddedTokens,
    special: SpecialTokens,
    memo: Memo,
}

enum Model {
    Bpe(Box<Bpe>),
    World(LongestMatch),
}

/// What each source of a tokenizer supplies.
struct Parts {
    vocabulary: Vocabulary,
    model: Model,
    start_token: Option<u32>,
}

impl Tokenizer {
    /// Reads a GGUF's vocabulary or the `tokenizer.json` beside the weights. An RWKV model without
    /// either gets the World vocabulary.
    pub fn load(checkpoint: &Checkpoint) -> Result<Tokenizer> {
        let refuse = |problem| Error::model(checkpoint, problem);
        let parts = if is_gguf(checkpoint) {
            gguf::read(checkpoint)?
        } else if let Some(text) = checkpoint.sibling_text("tokenizer.json")? {
            json::read(&text).map_err(|problem| refuse(format!("tokenizer.json: {problem}")))?
        } else if is_rwkv(checkpoint) {
            world::built_in().map_err(refuse)?
        } else {
            return Err(refuse("there is no tokenizer.json beside the weights".into()));
        };
        let special = SpecialTokens::load(checkpoint, &parts)?;
        let Parts { vocabulary, model, .. } = parts;
        Ok(Tokenizer {
            markers: AddedTokens::new(&vocabulary, Kind::is_marker).map_err(refuse)?,
            words: AddedTokens::new(&vocabulary, |kind| kind == Kind::Word).map_err(refuse)?,
            vocabulary,
            model,
            special,
            memo: Memo::default(),
        })
    }

    /// One more than the highest token id. A model's embedding table may be padded beyond it.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.len()
    }

    /// Encodes plain text, in which control tokens and markup stay text. Adds no start token.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_pieces([Piece::Text(text)])
    }

    /// Encodes a prompt, in which control tokens and markup are recognised. Adds no start token.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_pieces(self.split_at_markers(text))
    }

    /// Like [`Self::encode_raw`], but adds the start token if the model has one and it is missing.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode_raw(text)?;
        let start = self.start_token().filter(|start| tokens.first() != Some(start));
        Ok(start.into_iter().chain(tokens).collect())
    }

    /// The token that this model wants before a raw document, if any.
    pub fn start_token(&self) -> Option<u32> {
        self.special.start
    }

    /// The bytes that a token stands for, which may be part of a character. A control token gives
    /// its name, and padding gives nothing.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// Whether a token structures the conversation and is no part of its text.
    pub fn is_control(&self, token: u32) -> bool {
        self.vocabulary.kind(token) == Kind::Control
    }

    /// Every token that ends the model's turn, in ascending order.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.special.stops
    }

    /// Template variables such as `bos_token`, with their text.
    pub(crate) fn named_tokens(&self) -> &[(&'static str, String)] {
        &self.special.named
    }

    pub(crate) fn is_world(&self) -> bool {
        matches!(self.model, Model::World(_))
    }

    pub(crate) fn marker_spellings(&self) -> impl Iterator<Item = &str> {
        self.markers
            .tokens()
            .iter()
            .filter_map(|&token| str::from_utf8(self.token_bytes(token)).ok())
    }

    pub(crate) fn split_at_markers<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        self.markers.split(text)
    }

    fn encode_pieces<'a>(&self, pieces: impl IntoIterator<Item = Piece<'a>>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        pieces.into_iter().try_for_each(|piece| self.encode_piece(piece, &mut tokens))?;
        Ok(tokens)
    }

    /// Appends a piece of a prompt, which later prompts are likely to repeat.
    pub(crate) fn encode_recurring(&self, piece: Piece, tokens: &mut Vec<u32>) -> Result<()> {
        // SentencePiece may treat the start of the input differently.
        let (Piece::Text(text), start @ 1..) = (piece, tokens.len()) else {
            return self.encode_piece(piece, tokens);
        };
        if !self.memo.recall(text, tokens) {
            self.encode_piece(piece, tokens)?;
            self.memo.keep(text, &tokens[start..]);
        }
        Ok(())
    }

    fn encode_piece(&self, piece: Piece, tokens: &mut Vec<u32>) -> Result<()> {
        let text = match piece {
            Piece::Text(text) => text,
            Piece::Token(token) => {
                tokens.push(token);
                return Ok(());
            }
        };
        for piece in self.words.split(text) {
            match (piece, &self.model) {
                (Piece::Token(token), _) => tokens.push(token),
                (Piece::Text(text), Model::Bpe(bpe)) => {
                    bpe.encode(&self.vocabulary, text, tokens)?
                }
                (Piece::Text(text), Model::World(world)) => {
                    world.encode(&self.vocabulary, text, tokens)?
                }
            }
        }
        Ok(())
    }
}

fn missing_byte(byte: u8) -> Error {
    Error::Text(format!("this model's vocabulary has no token for the byte 0x{byte:02X}"))
}
