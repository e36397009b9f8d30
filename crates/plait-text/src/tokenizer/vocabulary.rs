//! Every token's bytes and kind, in three flat arrays.

/// How a token is reached from text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Built by the model from smaller pieces.
    Normal,
    /// SentencePiece's stand-in for one byte of a character that has no token.
    Byte,
    /// An added token that is just text, such as a run of spaces. It is matched everywhere.
    Word,
    /// A tag that the model writes inside its reply, such as `<think>`.
    Markup,
    /// Opens, closes or structures a turn.
    Control,
    /// Padding.
    Unused,
}

impl Kind {
    /// Classifies an added token. The `special` flag alone would not do: DeepSeek leaves it off
    /// `<｜User｜>`, and Gemma's safetensors and GGUF files disagree about it.
    pub fn of_added(spelling: &str, special: bool) -> Self {
        let barred = spelling.starts_with(['<', '｜']) && spelling.contains(['|', '｜']);
        let tag = spelling.starts_with('<') && spelling.ends_with('>');
        match spelling {
            "" => Self::Unused,
            _ if spelling.chars().count() == 1 => Self::Word,
            "<think>" | "</think>" | "<|channel>" | "<channel|>" => Self::Markup,
            _ if special || barred => Self::Control,
            _ if tag => Self::Markup,
            _ => Self::Word,
        }
    }

    pub fn is_marker(self) -> bool {
        matches!(self, Self::Markup | Self::Control)
    }
}

/// How a file writes a token's bytes as a string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// The text itself, as for added tokens.
    Plain,
    /// GPT-2's printable character for each byte.
    ByteLevel,
    /// The text with `▁` for a space.
    SentencePiece,
    /// The inside of a Python bytes literal.
    Escaped,
}

impl Spelling {
    /// Appends the bytes that `spelled` stands for.
    pub fn decode(self, spelled: &str, bytes: &mut Vec<u8>) {
        match self {
            Self::Plain => bytes.extend(spelled.bytes()),
            Self::SentencePiece => {
                spelled.chars().for_each(|c| push_char(if c == '▁' { ' ' } else { c }, bytes));
            }
            Self::ByteLevel => spelled.chars().for_each(|c| match c as u32 {
                code @ 0..=255 => bytes.push(code as u8),
                code @ 256..=288 => bytes.push((code - 256) as u8),
                code @ 289..=322 => bytes.push((code - 289 + 127) as u8),
                323 => bytes.push(173),
                _ => push_char(c, bytes),
            }),
            Self::Escaped => {
                let mut rest = spelled.as_bytes();
                while let [first, after @ ..] = rest {
                    let (byte, tail) = unescape(rest).unwrap_or((*first, after));
                    bytes.push(byte);
                    rest = tail;
                }
            }
        }
    }
}

fn push_char(character: char, bytes: &mut Vec<u8>) {
    bytes.extend(character.encode_utf8(&mut [0; 4]).bytes());
}

fn unescape(text: &[u8]) -> Option<(u8, &[u8])> {
    Some(match text.strip_prefix(b"\\")?.split_first()? {
        (b'n', rest) => (b'\n', rest),
        (b'r', rest) => (b'\r', rest),
        (b't', rest) => (b'\t', rest),
        (b'x', rest) => {
            (u8::from_str_radix(str::from_utf8(rest.get(..2)?).ok()?, 16).ok()?, &rest[2..])
        }
        (&byte, rest) => (byte, rest),
    })
}

#[derive(Default)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    kinds: Vec<Kind>,
}

impl Vocabulary {
    /// Adds the next token, as its file spells it.
    pub fn push_spelled(
        &mut self,
        spelled: &str,
        mut kind: Kind,
        spelling: Spelling,
    ) -> Result<(), String> {
        let byte = || u8::from_str_radix(spelled.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
        match (kind, spelling) {
            (Kind::Unused, _) => {}
            (Kind::Normal, Spelling::SentencePiece) if byte().is_some() => {
                kind = Kind::Byte;
                self.bytes.extend(byte());
            }
            (Kind::Normal, _) | (Kind::Word, Spelling::SentencePiece) => {
                spelling.decode(spelled, &mut self.bytes)
            }
            _ => Spelling::Plain.decode(spelled, &mut self.bytes),
        }
        self.push(&[], kind)
    }

    /// Adds the next token.
    pub fn push(&mut self, bytes: &[u8], kind: Kind) -> Result<(), String> {
        self.bytes.extend_from_slice(bytes);
        self.ends
            .push(self.bytes.len().try_into().map_err(|_| "the vocabulary is larger than 4 GB")?);
        self.kinds.push(kind);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        let index = token as usize;
        let Some(&end) = self.ends.get(index) else { return &[] };
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start as usize..end as usize]
    }

    pub fn kind(&self, token: u32) -> Kind {
        self.kinds.get(token as usize).copied().unwrap_or(Kind::Unused)
    }

    /// The tokens of the wanted kinds, in ascending order.
    pub fn tokens(&self, wanted: impl Fn(Kind) -> bool) -> impl Iterator<Item = u32> {
        (0..).zip(&self.kinds).filter(move |&(_, &kind)| wanted(kind)).map(|(token, _)| token)
    }

    /// Finds a token by a linear search, which suits the few look-ups at load time.
    pub fn find(&self, text: &str, wanted: impl Fn(Kind) -> bool) -> Option<u32> {
        self.tokens(wanted).find(|&token| self.bytes(token) == text.as_bytes())
    }
}
