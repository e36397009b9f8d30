//! Finds tags in bytes that are still arriving. No answer depends on how they were cut.

/// More white space than this ends a tag, so that waiting for one takes bounded work.
const WIDEST_GAP: usize = 64;

/// A spelling as the model writes it.
pub fn written(spelling: &str) -> String {
    spelling.replace('\t', "")
}

/// Exact bytes, then a spelling.
#[derive(Clone, Debug)]
pub struct Tag {
    exact: String,
    spelling: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// The tag with this index is there.
    Tag {
        index: usize,
        length: usize,
    },
    /// Only more bytes can tell.
    Unsure,
    Nothing,
}

impl Tag {
    pub fn new(exact: &str, spelling: &str) -> Self {
        Self { exact: exact.into(), spelling: spelling.trim_end().into() }
    }

    pub fn exact(text: &str) -> Self {
        Self::new(text, "")
    }

    pub fn spelled(spelling: &str) -> Self {
        Self::new("", spelling)
    }

    /// Its length at the start of `bytes`, or why it has none.
    fn length(&self, bytes: &[u8]) -> Result<usize, Found> {
        let exact = self.exact.bytes().map(|byte| (byte, false));
        let spelled = self.spelling.bytes().map(|byte| (byte, byte.is_ascii_whitespace()));
        exact.chain(spelled).try_fold(0, |length, (wanted, is_gap)| match &bytes[length..] {
            rest if is_gap => {
                let gap = rest.iter().take(WIDEST_GAP).take_while(|b| b.is_ascii_whitespace());
                Ok(length + gap.count())
            }
            [] => Err(Found::Unsure),
            [byte, ..] if *byte == wanted => Ok(length + 1),
            _ => Err(Found::Nothing),
        })
    }
}

/// The first of `tags` that `bytes` start with. If they are the `last`, the answer is sure.
pub fn first(tags: &[Tag], bytes: &[u8], last: bool) -> Found {
    let mut answers = tags.iter().enumerate().map(|(index, tag)| match tag.length(bytes) {
        Ok(length) => Found::Tag { index, length },
        Err(_) if last => Found::Nothing,
        Err(found) => found,
    });
    answers.find(|&found| found != Found::Nothing).unwrap_or(Found::Nothing)
}

/// How many bytes are surely no tag, and what comes after them.
pub fn find(tags: &[Tag], bytes: &[u8], last: bool) -> (usize, Found) {
    let mut places = (0..bytes.len()).map(|at| (at, first(tags, &bytes[at..], last)));
    places.find(|&(_, found)| found != Found::Nothing).unwrap_or((bytes.len(), Found::Nothing))
}
