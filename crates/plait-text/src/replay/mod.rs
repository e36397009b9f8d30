//! Replies that the model wrote, kept so that they come back as the same tokens.
//!
//! A template rarely gives those: it trims text, respells arguments, and cuts words where the
//! tokenizer does. A record is found by the reply's text and calls together with all that was said
//! before, so no conversation is ever given a part of another.

mod splice;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use blake3::Hasher;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::splice::Splices;
use crate::reply::Verbatim;
use crate::{Error, Message, ParsedReply, Result, Tokenizer};

/// The memory that records take at most: about two million tokens.
const MOST_BYTES: usize = 8 << 20;
/// Changes with the layout of [`Replays::export`] and with what goes into a key.
const VERSION: u32 = 1;

type Key = u128;

fn key_of(hash: blake3::Hash) -> Key {
    hash.as_bytes()[..16].iter().fold(0, |key, &byte| key << 8 | Key::from(byte))
}

/// A hash of what some messages say, without their reasoning, ids or formatting.
#[derive(Clone, Default)]
pub(crate) struct History(Hasher);

impl History {
    /// Adds a message, and gives the key of all so far.
    fn add(&mut self, message: &Message) -> Key {
        self.text(b'r', &message.role);
        self.text(b'c', message.content.trim());
        for call in &message.tool_calls {
            self.text(b'f', &call.function.name);
            self.object(&call.function.arguments);
        }
        key_of(self.0.finalize())
    }

    fn text(&mut self, kind: u8, text: &str) {
        self.0.update(&[kind]).update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
    }

    fn object(&mut self, object: &serde_json::Map<String, Value>) {
        let mut members: Vec<_> = object.iter().collect();
        members.sort_unstable_by_key(|&(key, _)| key);
        self.text(b'{', &members.len().to_string());
        for (key, value) in members {
            self.text(b'k', key);
            self.value(value);
        }
    }

    fn value(&mut self, value: &Value) {
        match (value, value.as_f64()) {
            (Value::String(text), _) => self.text(b's', text),
            (Value::Object(object), _) => self.object(object),
            (Value::Array(items), _) => {
                self.text(b'[', &items.len().to_string());
                items.iter().for_each(|item| self.value(item));
            }
            // This writes 1.0 as 1, as a JavaScript client does.
            (_, Some(number)) if value.is_f64() => self.text(b'v', &number.to_string()),
            _ => self.text(b'v', &value.to_string()),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    /// The reasoning tags and white space that the prompt ended in.
    opening: String,
    tokens: Vec<u32>,
    /// Without its reasoning, the reply is these and then the tokens from `body_from`.
    body_head: Vec<u32>,
    body_from: usize,
    /// The hash of the reasoning, if there was any.
    reasoning: Option<Key>,
}

impl Record {
    fn bytes(&self) -> usize {
        192 + self.opening.len() + 4 * (self.tokens.len() + self.body_head.len())
    }
}

fn reasoning_of(message: &Message) -> Option<Key> {
    let text = message.reasoning_content.as_deref().map(str::trim);
    text.filter(|text| !text.is_empty()).map(|text| key_of(blake3::hash(text.as_bytes())))
}

#[derive(Default)]
struct Store {
    /// Each with the time of its last use.
    records: HashMap<Key, (Arc<Record>, SystemTime)>,
    bytes: usize,
    revision: u64,
}

impl Store {
    fn insert(&mut self, key: Key, record: Record, used: SystemTime) {
        self.bytes += record.bytes();
        let old = self.records.insert(key, (Arc::new(record), used));
        self.bytes -= old.map_or(0, |(old, _)| old.bytes());
        self.revision += 1;
        if self.bytes > MOST_BYTES {
            // Making a good deal of room at once keeps the sorting rare.
            let mut records: Vec<_> = self.records.drain().collect();
            records.sort_unstable_by_key(|(_, (_, used))| std::cmp::Reverse(*used));
            while self.bytes > MOST_BYTES / 4 * 3 {
                self.bytes -= records.pop().map_or(0, |(_, (record, _))| record.bytes());
            }
            self.records.extend(records);
        }
    }
}

/// One model's records of its replies. The least recently used give way beyond 8 MiB.
pub struct Replays {
    identity: u128,
    vocabulary: usize,
    store: Mutex<Store>,
}

impl Replays {
    pub(crate) fn new(tokenizer: &Tokenizer, template: &str) -> Self {
        let (mut all, vocabulary) = (template.as_bytes().to_vec(), tokenizer.vocabulary_size());
        for bytes in (0..vocabulary as u32).map(|token| tokenizer.token_bytes(token)) {
            all.extend((bytes.len() as u32).to_le_bytes().iter().chain(bytes));
        }
        Self { identity: key_of(blake3::hash(&all)), vocabulary, store: Mutex::default() }
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn insert(&self, history: &History, opening: &str, reply: &ParsedReply) {
        let Some(Verbatim { whole, body }) = &reply.verbatim else { return };
        // A model's embedding table may be padded beyond its vocabulary.
        if whole.iter().any(|&token| token as usize >= self.vocabulary) {
            return;
        }
        let shared = whole.iter().rev().zip(body.iter().rev()).take_while(|(a, b)| a == b).count();
        let record = Record {
            opening: opening.into(),
            tokens: whole.clone(),
            body_head: body[..body.len() - shared].into(),
            body_from: whole.len() - shared,
            reasoning: reasoning_of(&reply.message),
        };
        let key = history.clone().add(&reply.message);
        self.store().insert(key, record, SystemTime::now());
    }

    fn get(&self, key: Key) -> Option<Arc<Record>> {
        let mut store = self.store();
        let (record, used) = store.records.get_mut(&key)?;
        *used = SystemTime::now();
        Some(record.clone())
    }

    /// A hash of the vocabulary and the template. Records are good for any model that has the same.
    pub fn identity(&self) -> u128 {
        self.identity
    }

    /// A number that grows whenever a record is added.
    pub fn revision(&self) -> u64 {
        self.store().revision
    }

    /// The records that were used within `age`, for [`Self::import`]. They reveal the replies.
    pub fn export(&self, age: Duration) -> Vec<u8> {
        let records = self.store().records.clone();
        let fresh = records.iter().filter(|(_, (_, used))| is_within(*used, age));
        let records: Vec<_> = fresh.map(|(key, (record, used))| (key, &**record, used)).collect();
        let mut bytes = VERSION.to_le_bytes().to_vec();
        serde_json::to_writer(&mut bytes, &(self.identity, records)).expect("they are plain data");
        bytes
    }

    /// Adds the exported records that were used within `age`, or none if any is unsound.
    pub fn import(&self, bytes: &[u8], age: Duration) -> Result<()> {
        let refuse = |problem: &str| Error::Replays(problem.into());
        let json = bytes.strip_prefix(&VERSION.to_le_bytes());
        let json = json.ok_or_else(|| refuse("are from another version of plait"))?;
        let (identity, records): (u128, Vec<(Key, Record, SystemTime)>) =
            serde_json::from_slice(json).map_err(|_| refuse("are damaged"))?;
        let is_sound = |Record { tokens, body_head, body_from, .. }: &Record| {
            let known = |&token: &u32| (token as usize) < self.vocabulary;
            *body_from <= tokens.len() && tokens.iter().chain(body_head).all(known)
        };
        if identity != self.identity || !records.iter().all(|(_, record, _)| is_sound(record)) {
            return Err(refuse("are for another model"));
        }
        let mut store = self.store();
        for (key, record, used) in records.into_iter().filter(|entry| is_within(entry.2, age)) {
            store.insert(key, record, used);
        }
        Ok(())
    }
}

/// A time in the future counts too, so that a wrong clock keeps nothing for ever.
fn is_within(time: SystemTime, age: Duration) -> bool {
    time.elapsed().unwrap_or_else(|ahead| ahead.duration()) <= age
}
