//! The tokens of recent stretches of text, since each turn of a chat repeats all earlier ones.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;

/// The size of each of the two generations: a conversation of about a million tokens.
const GENERATION_BYTES: usize = 8 << 20;

type Generation = HashMap<Box<str>, Box<[u32]>>;

/// What has not been used while one generation filled is forgotten with the next.
#[derive(Default)]
struct Generations {
    young: Generation,
    young_bytes: usize,
    old: Generation,
}

impl Generations {
    fn insert(&mut self, text: Box<str>, tokens: Box<[u32]>) {
        let bytes = 96 + text.len() + 4 * tokens.len();
        if bytes > GENERATION_BYTES {
            return;
        } else if self.young_bytes + bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young_bytes += bytes;
        self.young.insert(text, tokens);
    }
}

#[derive(Default)]
pub struct Memo(Mutex<Generations>);

impl Memo {
    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Appends the tokens of `text`, and says if it knew them.
    pub fn recall(&self, text: &str, tokens: &mut Vec<u32>) -> bool {
        let mut generations = self.lock();
        if let Some(known) = generations.young.get(text) {
            tokens.extend(known);
            return true;
        }
        let Some((text, known)) = generations.old.remove_entry(text) else { return false };
        tokens.extend(&known);
        generations.insert(text, known);
        true
    }

    pub fn keep(&self, text: &str, tokens: &[u32]) {
        self.lock().insert(text.into(), tokens.into());
    }
}
