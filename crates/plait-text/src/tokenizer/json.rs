//! Reads a Hugging Face `tokenizer.json`. A setting that is not implemented is an error.

use std::borrow::Cow;
use std::fmt;

use bitcannon::regexes;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::bpe::Bpe;
use super::split::{EACH_DIGIT, SpacePrefix, Splitter, Style};
use super::vocabulary::{Kind, Vocabulary};
use super::{Model, Parts};

/// The large lists borrow from the file's text, so that they leave no small allocations behind.
#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(borrow)]
    model: BpeModel<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BpeModel<'a> {
    r#type: Option<String>,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    ignore_merges: bool,
    #[serde(borrow, deserialize_with = "entries")]
    vocab: Vec<(Text<'a>, usize)>,
    #[serde(borrow)]
    merges: Vec<MergeEntry<'a>>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge is a string or a pair of strings")]
enum MergeEntry<'a> {
    Pair(#[serde(borrow)] [Text<'a>; 2]),
    Spaced(#[serde(borrow)] Text<'a>),
}

/// Reads a map as a list, which needs no hashing.
fn entries<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<(Text<'a>, usize)>, D::Error> {
    struct Entries;
    impl<'a> Visitor<'a> for Entries {
        type Value = Vec<(Text<'a>, usize)>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a BPE vocabulary")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    deserializer.deserialize_map(Entries)
}

pub fn read(text: &str) -> Result<Parts, String> {
    let file: File = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let model = &file.model;
    if let Some(name) = model.r#type.as_ref().filter(|name| *name != "BPE") {
        return Err(format!("the {name} model is not supported"));
    }
    let mut affixes =
        [&model.continuing_subword_prefix, &model.end_of_word_suffix].into_iter().flatten();
    if affixes.any(|affix| !affix.is_empty()) || model.dropout.is_some_and(|dropout| dropout > 0.0)
    {
        return Err("BPE with dropout or word affixes is not supported".into());
    }
    let style = style(&file)?;
    let vocabulary = vocabulary(&file, style)?;
    let pairs = model.merges.iter().map(|merge| match merge {
        MergeEntry::Pair([left, right]) => (&*left.0, &*right.0),
        MergeEntry::Spaced(both) => both.0.split_once(' ').unwrap_or((&both.0, "")),
    });
    let bpe = Bpe::from_merges(&vocabulary, style, model.ignore_merges, pairs)?;
    let start_token = steps(&file.post_processor, "processors").iter().find_map(|step| {
        vocabulary.find(step["single"][0]["SpecialToken"]["id"].as_str()?, |_| true)
    });
    Ok(Parts { vocabulary, model: Model::Bpe(bpe.into()), start_token })
}

fn vocabulary(file: &File, style: Style) -> Result<Vocabulary, String> {
    if let Some(token) =
        file.added_tokens.iter().find(|token| token.single_word || token.lstrip || token.rstrip)
    {
        return Err(format!(
            "{:?} sets single_word, lstrip or rstrip, which are not supported",
            token.content
        ));
    }
    let normal = file.model.vocab.iter().map(|(text, id)| (*id, &*text.0, Kind::Normal));
    let added = file
        .added_tokens
        .iter()
        .map(|t| (t.id, &*t.content, Kind::of_added(&t.content, t.special)));
    let count = normal.len() + added.len();
    let mut by_id = Vec::with_capacity(count);
    for (id, spelled, kind) in normal.chain(added) {
        if id >= 2 * count {
            return Err(format!(
                "the token {spelled:?} has id {id}, but there are only {count} tokens"
            ));
        }
        by_id.resize(by_id.len().max(id + 1), ("", Kind::Unused));
        by_id[id] = (spelled, kind);
    }
    let mut vocabulary = Vocabulary::default();
    by_id
        .into_iter()
        .try_for_each(|(spelled, kind)| vocabulary.push_spelled(spelled, kind, style.spelling()))?;
    Ok(vocabulary)
}

/// A stage of the pipeline as a list, whether it is absent, single or a `Sequence`.
fn steps<'a>(stage: &'a Value, list_key: &str) -> &'a [Value] {
    match stage[list_key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

fn style(file: &File) -> Result<Style, String> {
    let normalizers = steps(&file.normalizer, "normalizers");
    let pre_tokenizers = steps(&file.pre_tokenizer, "pretokenizers");
    byte_level(normalizers, pre_tokenizers)
        .or_else(|| sentence_piece(normalizers, pre_tokenizers))
        .ok_or_else(|| {
            format!(
                "the normalizer {} with the pre-tokenizer {} is not supported",
                file.normalizer, file.pre_tokenizer
            )
        })
}

fn byte_level(normalizers: &[Value], pre_tokenizers: &[Value]) -> Option<Style> {
    let (last, splits) = pre_tokenizers.split_last()?;
    if last["type"] != "ByteLevel"
        || last["add_prefix_space"] == true
        || normalizers.iter().any(|n| n["type"] != "NFC")
    {
        return None;
    }
    let mut patterns = Vec::new();
    for step in splits {
        patterns.push(match step["type"].as_str()? {
            "Digits" if step["individual_digits"] == true => EACH_DIGIT,
            "Split" if step["behavior"] == "Isolated" => step["pattern"]["Regex"].as_str()?,
            _ => return None,
        });
    }
    patterns.extend((last["use_regex"] != false).then_some(regexes::GPT2));
    Some(Style::ByteLevel {
        splitter: Splitter::of_patterns(&patterns)?,
        compose: !normalizers.is_empty(),
    })
}

fn sentence_piece(normalizers: &[Value], pre_tokenizers: &[Value]) -> Option<Style> {
    let on_spaces = |step: &Value| step["pattern"]["String"] == " ";
    let replaces_spaces =
        |step: &Value| step["type"] == "Replace" && on_spaces(step) && step["content"] == "▁";
    let prefix = match (normalizers, pre_tokenizers) {
        ([prepend, replace], []) if prepend["prepend"] == "▁" && replaces_spaces(replace) => {
            SpacePrefix::Always
        }
        // Gemma splits at spaces after it has replaced them all, which does nothing.
        ([replace], splits) if replaces_spaces(replace) && splits.iter().all(on_spaces) => {
            SpacePrefix::Never
        }
        ([], [metaspace]) if metaspace["replacement"] == "▁" && metaspace["split"] == false => {
            match metaspace["prepend_scheme"].as_str()? {
                "always" => SpacePrefix::IfMissing,
                "first" => SpacePrefix::FirstIfMissing,
                "never" => SpacePrefix::Never,
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(Style::SentencePiece(prefix))
}
