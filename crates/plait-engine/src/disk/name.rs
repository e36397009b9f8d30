//! File names. A name says all there is to know of its file, and ends in a check that only plait
//! would add. So a file is known as plait's own however damaged its content is.

use std::{fmt, ops::Range};

/// Part of a hash.
pub type Id = u128;

pub fn id_of(hash: blake3::Hash) -> Id {
    Id::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// What some tokens added to their parent's logs.
    Logs,
    /// The registers after some tokens. Without them, logs only serve their descendants.
    Registers,
    /// The path of a model, for listings.
    Label,
    /// The hash of one version of a weight file.
    Digest,
    /// The tokens of replies, for one vocabulary and template.
    Replays,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Logs, Self::Registers, Self::Label, Self::Digest, Self::Replays];

    fn word(self) -> &'static str {
        ["logs", "registers", "label", "digest", "replays"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub kind: Kind,
    /// Stands for the key.
    pub model: Id,
    /// Stands for the key and all the tokens.
    pub id: Id,
    /// The `id` of the first `since` tokens.
    pub parent: Id,
    pub since: u32,
    pub position: u32,
    /// Operations per token, by which the states of different models are compared.
    pub work: u64,
    /// Whether it is still being written.
    pub partial: bool,
}

impl Name {
    pub fn new(kind: Kind, model: Id, id: Id) -> Self {
        Self { kind, model, id, parent: 0, since: 0, position: 0, work: 0, partial: false }
    }

    /// The tokens that a file of logs covers.
    pub fn tokens(&self) -> Range<usize> {
        self.since as usize..self.position as usize
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split('-');
        let word = fields.next()?;
        let mut number = || Id::from_str_radix(fields.next()?, 16).ok();
        let name = Self {
            kind: Kind::ALL.into_iter().find(|kind| kind.word() == word)?,
            model: number()?,
            id: number()?,
            parent: number()?,
            since: number()?.try_into().ok()?,
            position: number()?.try_into().ok()?,
            work: number()?.try_into().ok()?,
            partial: text.ends_with(".partial"),
        };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, model, id, parent, since, position, work, partial } = self;
        let (word, ending) = (kind.word(), if *partial { "partial" } else { "plait" });
        let fields = format!("{word}-{model:x}-{id:x}-{parent:x}-{since:x}-{position:x}-{work:x}");
        let check = id_of(blake3::hash(format!("{fields}.{ending}").as_bytes())) as u64;
        write!(f, "{fields}-{check:016x}.{ending}")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample, test_runner::RngSeed};

    use super::*;

    fn names() -> impl Strategy<Value = Name> {
        (sample::select(&Kind::ALL[..]), any::<([Id; 3], [u32; 2], u64, bool)>()).prop_map(
            |(kind, ([model, id, parent], [since, position], work, partial))| Name {
                kind,
                model,
                id,
                parent,
                since,
                position,
                work,
                partial,
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_name_reads_back_and_no_edit_of_it_does(
            name in names(),
            (at, cut) in (any::<sample::Index>(), 0..4_usize),
            added in "[-+.0-9a-fA-F]{0,3}|\\PC{0,3}",
        ) {
            let text = name.to_string();
            prop_assert!(text.len() <= 255);
            prop_assert_eq!(Name::parse(&text), Some(name));
            let (mut edited, at) = (text.clone(), at.index(text.len() + 1));
            edited.replace_range(at..text.len().min(at + cut), &added);
            prop_assert_eq!(Name::parse(&edited).is_some(), edited == text);
        }
    }
}
