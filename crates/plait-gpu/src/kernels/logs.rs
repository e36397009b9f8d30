//! Finding, reading and writing a log's entries.

use std::array;

use plait_plan::{CacheFormat, Log, LogId, PAGE_ENTRIES, StateLayout};

use super::pick;
use crate::{
    tables::{Directory, Row},
    trace::{B, Buffer, F, Halves, Piece, Pointer, U, float, reduce, saturate, thread, when, word},
};

/// A log as one row sees it.
#[derive(Clone, Copy)]
pub struct LogView {
    pub log: Log,
    pub format: CacheFormat,
    row: Row,
    directory: Directory,
    may_draft: bool,
}

/// The address of a page, and the word of it at which an entry starts.
#[derive(Clone, Copy)]
pub struct Entry(U, U);

impl Entry {
    fn at<const N: usize>(self, word: U) -> Pointer<N> {
        Buffer::State.far(self.0) + (self.1 + word) / N
    }
}

impl LogView {
    pub fn new(layout: &StateLayout, id: LogId, row: Row, may_draft: bool) -> Self {
        let (log, format) = layout.log(id);
        Self { log, format, row, directory: row.directory(id), may_draft }
    }

    /// The first entry that the token at `position` can see, and the end of them.
    pub fn visible(&self, position: U) -> [U; 2] {
        let end = (position + 1) / self.log.stride;
        [self.log.window.map_or(word(0), |window| end.saturating_sub(window)), end]
    }

    /// Entry number `index` if it `exists`, and otherwise a place that is safe to read.
    pub fn entry(&self, index: U, exists: B) -> Entry {
        let words = self.format.entry_bytes(self.log.width) / 4;
        let look_up = |at: U| Buffer::Tables.at(exists.word(at, 0)).word();
        let (page, within) = (self.directory.pages + index / PAGE_ENTRIES, index % PAGE_ENTRIES);
        let (address, within) = if self.may_draft {
            let writer = (index + 1) * self.log.stride - 1;
            let is_paged = writer.is_below(self.row.drafted_from);
            let found =
                look_up(is_paged.word(page, self.row.path + writer - self.row.drafted_from));
            (is_paged.word(found, self.directory.drafts), is_paged.word(within, found))
        } else {
            (look_up(page), within)
        };
        Entry(exists.word(address, 0), exists.word(within * words, 0))
    }

    fn q8_scale(&self, entry: Entry, column: U) -> U {
        entry.at(column / (2 * CacheFormat::Q8_GROUP) + self.log.width / 4).word()
    }

    fn q8_value(code: U, scales: U, column: U) -> F {
        let scale = pick(column / CacheFormat::Q8_GROUP % 2, &Halves(scales).floats());
        (((code & 0xff) ^ 0x80).to_float() - 128.0) * scale
    }

    pub fn element(&self, entry: Entry, column: U) -> F {
        match self.format {
            CacheFormat::F32 => entry.at(column).float(),
            CacheFormat::F16 => pick(column % 2, &Halves(entry.at(column / 2).word()).floats()),
            CacheFormat::Q8 => {
                let code = entry.at(column / 4).word() >> (column % 4 * 8);
                Self::q8_value(code, self.q8_scale(entry, column), column)
            }
        }
    }

    /// Starts to read the piece at `column`, for [`Self::decode`]. It and the width must be
    /// multiples of eight.
    pub fn fetch(&self, entry: Entry, column: U) -> Vec<U> {
        match self.format {
            CacheFormat::F32 => [0, 1].map(|half| entry.at::<4>(column).skip(half).load()).concat(),
            CacheFormat::F16 => entry.at::<4>(column / 2).load().to_vec(),
            CacheFormat::Q8 => {
                let code = |half| entry.at(column / 4).skip(half).word();
                vec![code(0), code(1), self.q8_scale(entry, column)]
            }
        }
    }

    pub fn decode(&self, words: &[U], column: U) -> Piece {
        match self.format {
            CacheFormat::F32 => Piece::Floats(array::from_fn(|at| words[at].to_float_bits())),
            CacheFormat::F16 => Piece::from_words(array::from_fn(|pair| words[pair])),
            CacheFormat::Q8 => Piece::Floats(array::from_fn(|at| {
                Self::q8_value(words[at / 4] >> (at % 4 * 8), words[2], column)
            })),
        }
    }

    /// Writes the piece at `column` if it is `wanted`. Every thread of the block must take part,
    /// and neighbours must have neighbouring pieces.
    pub fn write(&self, entry: Entry, column: U, piece: [F; 8], wanted: B) {
        let width = self.log.width;
        let (words, per_word): (Vec<U>, usize) = match self.format {
            CacheFormat::F32 => (piece.map(F::bits).to_vec(), 1),
            CacheFormat::F16 => (Piece::Floats(piece.map(saturate)).words().to_vec(), 2),
            CacheFormat::Q8 => return self.write_q8(entry, column, piece, wanted),
        };
        when(wanted, || {
            let first = column / per_word;
            if width.is_multiple_of(Piece::LEN) {
                let runs = words.as_chunks::<4>().0.iter().enumerate();
                return runs.for_each(|(at, &run)| entry.at(first).skip(at).store(run));
            }
            for (at, word) in words.into_iter().enumerate() {
                when((first + at).is_below(width / per_word), || {
                    entry.at(first + at).store([word])
                });
            }
        });
    }

    fn write_q8(&self, entry: Entry, column: U, piece: [F; 8], wanted: B) {
        // Magnitudes order as their bits do, with NaN last, so a NaN reaches the scale.
        let larger = |a: F, b: F| a.bits().max(b.bits()).to_float_bits();
        let peak = piece.map(F::abs).into_iter().reduce(larger).expect("a piece has numbers");
        let step = saturate(reduce(peak, CacheFormat::Q8_GROUP / Piece::LEN, larger) / 127.0);
        let [step, _] = Halves::new(step, step).floats();
        let is_first = (thread() % 8).is_below(4);
        let steps = [is_first, !is_first].map(|is_own| reduce(is_own.float(step, 0.0), 8, larger));
        let code = |value: F| {
            let level = (value / step).max(-128.0).min(127.0);
            let rounded = level + level.is_below(0.0).float(-0.5, 0.5);
            float(0.0).is_below(step).word(rounded.to_word() & 0xff, 0)
        };
        when(wanted, || {
            for (half, four) in piece.chunks(4).enumerate() {
                let codes = (0..4).fold(word(0), |codes, at| codes | (code(four[at]) << (8 * at)));
                entry.at(column / 4).skip(half).store([codes]);
            }
            when((thread() % 8).is(0), || {
                let place = entry.at(column / (2 * CacheFormat::Q8_GROUP) + self.log.width / 4);
                place.store([Halves::new(steps[0], steps[1]).0]);
            });
        });
    }
}
