//! One tool call, from any dialect's syntax to JSON text that only ever grows.

use serde_json::Value;

use crate::dialect::{Arguments, Dialect, Found, Parameters, Tag, Types, find, first, resolve};
use crate::{FunctionCall, TextStream, Tool};

/// The most bytes in a name, a key or a bare word.
const LONGEST_NAME: usize = 512;

/// Why reading cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    NeedsMore,
    Malformed,
}

/// Which of `tags` the bytes start with, and its length.
fn expect(tags: &[Tag], bytes: &[u8]) -> Result<(usize, usize), Halt> {
    match first(tags, bytes, false) {
        Found::Tag { index, length } => Ok((index, length)),
        Found::Unsure => Err(Halt::NeedsMore),
        Found::Nothing => Err(Halt::Malformed),
    }
}

/// The text before the first byte that `ends` it.
fn word(bytes: &[u8], ends: impl Fn(&[u8]) -> bool) -> Result<&[u8], Halt> {
    match (0..bytes.len().min(LONGEST_NAME)).find(|&at| ends(&bytes[at..])) {
        Some(length) => Ok(&bytes[..length]),
        None if bytes.len() < LONGEST_NAME => Err(Halt::NeedsMore),
        None => Err(Halt::Malformed),
    }
}

/// Whether a byte can be no part of a tool's name.
pub fn ends_name(byte: u8) -> bool {
    byte.is_ascii_whitespace() || b"<>{}\"".contains(&byte)
}

pub struct Call {
    dialect: &'static Dialect,
    pub name: String,
    /// The tool's index among those on offer.
    tool: Option<usize>,
    json: String,
    sent: usize,
    decoder: TextStream,
    place: Place,
    /// The brackets that are open.
    depth: usize,
}

enum Place {
    Structure,
    JsonString,
    /// In text without escapes. It is `held` while it may not be a string.
    Bare {
        closers: Vec<Tag>,
        closer_length: usize,
        types: Types,
        held: Option<Vec<u8>>,
    },
    /// After a key, where padding may come.
    BeforeValue(Types),
    Complete,
}

impl Call {
    /// Reads a name and enough after it to know that it is a call, and gives the bytes taken.
    pub fn begin(
        dialect: &'static Dialect,
        tools: &[Tool],
        bytes: &[u8],
    ) -> Result<(Self, usize), Halt> {
        let name = word(bytes, |rest| ends_name(rest[0]))?;
        let (length, name) = (name.len(), String::from_utf8_lossy(name).into_owned());
        let tool = tools.iter().position(|tool| tool.name == name);
        if name.is_empty() || (tool.is_none() && dialect.is_fenced()) {
            return Err(Halt::Malformed);
        }
        let name_end = dialect.name_end;
        let ways: Vec<(String, String)> = match &dialect.arguments {
            Arguments::Tagged(tags) => {
                dialect.followers(tags).map(|next| (name_end.into(), next)).into()
            }
            Arguments::Quoted(_) => vec![(name_end.into(), "\t{".into())],
            Arguments::Json => vec![
                (name_end.into(), "{".into()),
                (name_end.replace("arguments", "parameters"), "{".into()),
                ("\"".into(), "\t}".into()),
            ],
        };
        let tags: Vec<Tag> =
            ways.iter().map(|(end, next)| Tag::spelled(&format!("{end}{next}"))).collect();
        let (end, next) = &ways[expect(&tags, &bytes[length..])?.0];
        let taken = length + expect(&[Tag::spelled(end)], &bytes[length..])?.1;
        let (json, place) = match &dialect.arguments {
            Arguments::Json if next.ends_with('}') => ("{}", Place::Complete),
            Arguments::Tagged(_) => ("{", Place::Structure),
            _ => ("", Place::Structure),
        };
        let decoder = TextStream::default();
        Ok((
            Self { dialect, name, tool, json: json.into(), sent: 0, decoder, place, depth: 0 },
            taken,
        ))
    }

    /// Reads on from `at`, up to the end of the arguments.
    pub fn read(
        &mut self,
        tools: &[Tool],
        bytes: &[u8],
        at: &mut usize,
    ) -> Result<FunctionCall, Halt> {
        loop {
            let rest = &bytes[*at..];
            *at += match (&self.place, &self.dialect.arguments) {
                (Place::Complete, _) => {
                    let arguments = serde_json::from_str(&self.json).or(Err(Halt::Malformed))?;
                    return Ok(FunctionCall { name: self.name.clone(), arguments });
                }
                _ if rest.is_empty() => return Err(Halt::NeedsMore),
                (Place::Bare { .. }, _) => self.bare(rest)?,
                (Place::JsonString, _) => self.json_string(rest)?,
                (&Place::BeforeValue(types), Arguments::Tagged(tags)) => {
                    self.value(tags, types, rest)
                }
                (_, Arguments::Tagged(tags)) => self.key(tags, tools, rest)?,
                _ => self.structure(rest)?,
            };
        }
    }

    /// The JSON text since the last call. A comma waits, as a bracket may yet undo it.
    pub fn take_json(&mut self) -> String {
        let is_structure = matches!(self.place, Place::Structure);
        let end = self.json.len() - usize::from(is_structure && self.json.ends_with(','));
        self.json[std::mem::replace(&mut self.sent, end)..end].to_owned()
    }

    fn key(&mut self, tags: &Parameters, tools: &[Tool], rest: &[u8]) -> Result<usize, Halt> {
        let (index, start) =
            expect(&self.dialect.followers(tags).map(|tag| Tag::spelled(&tag)), rest)?;
        if index == 1 {
            self.json.push('}');
            self.place = Place::Complete;
            return Ok(if tags.close.is_empty() { 0 } else { start });
        }
        let closers = tags.key_close.map(Tag::spelled);
        let key = word(&rest[start..], |rest| first(&closers, rest, false) != Found::Nothing)?;
        let (index, length) = expect(&closers, &rest[start + key.len()..])?;
        let name = String::from_utf8_lossy(key);
        let types = if tags.key_close[0] != tags.key_close[1] {
            [Types::STRING, Types::NOT_STRING][index]
        } else {
            let root = self.tool.map_or(&Value::Null, |tool| &tools[tool].parameters);
            Types::of(&resolve(root, root)["properties"][name.trim()], root)
        };
        let comma = if self.json == "{" { "" } else { "," };
        self.json += &format!("{comma}{}:", Value::from(name.trim()));
        self.place = Place::BeforeValue(types);
        Ok(start + key.len() + length)
    }

    /// A closing tag counts only before what may follow one, and at the start or end of a line
    /// where values are on lines of their own. So a value can contain it.
    fn value(&mut self, tags: &Parameters, types: Types, rest: &[u8]) -> usize {
        let Parameters { padding, value_close, .. } = tags;
        let exact = [format!("{padding}{value_close}"), format!("{value_close}{padding}")];
        let followers = self.dialect.followers(tags);
        let closers =
            exact.iter().flat_map(|exact| followers.iter().map(|next| Tag::new(exact, next)));
        self.start_bare(closers.collect(), exact[0].len(), types);
        if rest.starts_with(padding.as_bytes()) { padding.len() } else { 0 }
    }

    fn start_bare(&mut self, closers: Vec<Tag>, closer_length: usize, types: Types) {
        self.place = Place::Bare { closers, closer_length, types, held: Some(Vec::new()) };
    }

    fn bare(&mut self, rest: &[u8]) -> Result<usize, Halt> {
        let Place::Bare { closers, closer_length, types, held } = &mut self.place else {
            return Err(Halt::Malformed);
        };
        let (length, found) = find(closers, rest, false);
        let escape = |text: &str| {
            let quoted = Value::from(text).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        match held {
            Some(held) => held.extend(&rest[..length]),
            None => self.json += &escape(self.decoder.push(&rest[..length])),
        }
        if let Some(start) = held.take_if(|held| types.is_string(held.len())) {
            self.json += &format!("\"{}", escape(self.decoder.push(&start)));
        }
        if !matches!(found, Found::Tag { .. }) {
            return if length == 0 { Err(Halt::NeedsMore) } else { Ok(length) };
        }
        self.json += &match held {
            Some(text) => types.read(&String::from_utf8_lossy(text)).to_string(),
            None => escape(self.decoder.finish()) + "\"",
        };
        let taken = length + *closer_length;
        self.place = Place::Structure;
        Ok(taken)
    }

    /// Copies JSON, and mends what models get wrong: bare keys, Python's constants, last commas.
    fn structure(&mut self, rest: &[u8]) -> Result<usize, Halt> {
        if let Arguments::Quoted(quote) = self.dialect.arguments {
            match expect(&[Tag::exact(quote)], rest) {
                Err(Halt::Malformed) => {}
                found => {
                    let (_, length) = found?;
                    let closers = ["\t,", "\t:", "\t}", "\t]"].map(|next| Tag::new(quote, next));
                    self.start_bare(closers.into(), length, Types::STRING);
                    return Ok(length);
                }
            }
        }
        match rest[0] {
            byte if byte.is_ascii_whitespace() => return Ok(1),
            b'"' => self.place = Place::JsonString,
            b',' | b':' => {}
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => {
                self.json.truncate(self.json.len() - usize::from(self.json.ends_with(',')));
                self.depth -= 1;
                if self.depth == 0 {
                    self.place = Place::Complete;
                }
            }
            _ => {
                let bytes = word(rest, |rest| b",:{}[]".contains(&rest[0]))?;
                let types =
                    if rest[bytes.len()] == b':' { Types::STRING } else { Types::NOT_STRING };
                self.json += &types.read(String::from_utf8_lossy(bytes).trim()).to_string();
                return Ok(bytes.len());
            }
        }
        self.json.push(rest[0].into());
        Ok(1)
    }

    fn json_string(&mut self, rest: &[u8]) -> Result<usize, Halt> {
        let plain = rest.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..b' ')).count();
        if plain > 0 {
            self.json += self.decoder.push(&rest[..plain]);
            return Ok(plain);
        }
        self.json += self.decoder.finish();
        let (text, length) = match rest {
            [b'"', ..] => {
                self.place = Place::Structure;
                ("\"".into(), 1)
            }
            [b'\\'] => return Err(Halt::NeedsMore),
            [b'\\', next, ..] if b"\"\\/bfnrtu".contains(next) => {
                (format!("\\{}", *next as char), 2)
            }
            _ => (format!("\\u{:04x}", rest[0]), 1),
        };
        self.json += &text;
        Ok(length)
    }
}
