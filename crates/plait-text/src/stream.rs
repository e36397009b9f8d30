/// Turns the bytes of generated tokens into text that is safe to show.
///
/// It releases whole characters only, turns stray bytes into U+FFFD, and holds back whatever could
/// still become a stop string. The text does not depend on how the bytes were cut into tokens.
#[derive(Clone, Debug, Default)]
pub struct TextStream {
    stop_strings: Vec<String>,
    /// The start of a character whose other bytes have not arrived.
    undecoded: Vec<u8>,
    /// What the last call released, followed by what is held back.
    text: String,
    released: usize,
    stopped: bool,
}

impl TextStream {
    /// Starts a reply that ends before the first of `stop_strings`. Empty ones are ignored.
    pub fn new(stop_strings: &[String]) -> Self {
        let longest = stop_strings.iter().map(String::len).max().unwrap_or(0);
        Self {
            stop_strings: stop_strings.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            undecoded: Vec::with_capacity(1024),
            text: String::with_capacity(1024 + longest),
            ..Self::default()
        }
    }

    /// Takes one token's bytes and returns the text that they settle.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.advance(bytes, false)
    }

    /// Whether a stop string has been seen. Nothing is released after one.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Ends the reply and returns what was held back.
    pub fn finish(&mut self) -> &str {
        self.advance(&[], true)
    }

    fn advance(&mut self, bytes: &[u8], last: bool) -> &str {
        self.text.drain(..self.released);
        if !self.stopped {
            self.decode(bytes, last);
        }
        let held = if last || self.stopped { 0 } else { self.unfinished_stop_length() };
        self.released = self.text.len() - held;
        &self.text[..self.released]
    }

    fn decode(&mut self, bytes: &[u8], last: bool) {
        let mut undecoded = std::mem::take(&mut self.undecoded);
        undecoded.extend_from_slice(bytes);
        let mut decoded = 0;
        for chunk in undecoded.utf8_chunks() {
            chunk.valid().chars().for_each(|character| self.append(character));
            decoded += chunk.valid().len();
            let rest = chunk.invalid();
            let may_continue = !last && decoded + rest.len() == undecoded.len();
            if str::from_utf8(rest).is_err_and(|error| error.error_len().is_some() || !may_continue)
            {
                self.append(char::REPLACEMENT_CHARACTER);
                decoded += rest.len();
            }
        }
        undecoded.drain(..decoded);
        self.undecoded = undecoded;
    }

    fn append(&mut self, character: char) {
        if self.stopped {
            return;
        }
        self.text.push(character);
        let reached = self.stop_strings.iter().filter(|stop| self.text.ends_with(*stop));
        if let Some(length) = reached.map(String::len).max() {
            self.text.truncate(self.text.len() - length);
            self.stopped = true;
        }
    }

    /// The length of the longest end of the text that begins a stop string.
    fn unfinished_stop_length(&self) -> usize {
        let mut ends = self.text.char_indices().map(|(start, _)| &self.text[start..]);
        ends.find(|end| self.stop_strings.iter().any(|stop| stop.starts_with(end)))
            .map_or(0, str::len)
    }
}
