//! Scores of queries against a tile of a log's entries, for attention and for indexers.

use std::{array, ops::Range};

use super::{
    load_padded,
    logs::LogView,
    sums::{Factors, Sums, Tile},
};
use crate::{
    device::Unit,
    trace::{B, Element, Piece, Role, Shared, U, barrier, each, saturate, thread, when},
};

pub const THREADS: usize = 256;

/// How much a block takes on at a time.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub unit: Unit,
    /// Queries: a line for each head of each row.
    pub lines: usize,
    pub entries: usize,
    /// The columns of the entries that are in shared memory together.
    pub chunk: usize,
    /// The width of a query, and whether all of it stays in shared memory.
    pub width: usize,
    pub holds_queries: bool,
}

impl Tiling {
    /// The largest that fits, with at most this many `lines`, for keys and values of these widths.
    pub fn new(unit: Unit, shared_bytes: usize, lines: usize, widths: [usize; 2]) -> Self {
        // The last is that of the values, whose sums must fit in the threads' registers.
        const SUMS: usize = 128 * THREADS;
        const SIZES: [[usize; 3]; 8] = [
            [64, 64, 256],
            [64, 64, 128],
            [64, 32, 128],
            [32, 32, 128],
            [16, 64, 256],
            [16, 32, 128],
            [16, 32, 64],
            [16, 16, 64],
        ];
        let widest = widths[0].max(widths[1]).next_multiple_of(16);
        let widest = if unit == Unit::None { widest.min(64) } else { widest };
        let all = [true, false].into_iter().flat_map(|holds_queries| {
            SIZES.map(|[most, entries, chunk]| {
                let (lines, chunk) =
                    (most.min(lines.next_power_of_two().max(16)), chunk.min(widest));
                Self { unit, lines, entries, chunk, width: widths[0], holds_queries }
            })
        });
        let fits = |own: &Self| {
            own.bytes() <= shared_bytes && (own.lines == 16 || own.lines * widths[1] <= SUMS)
        };
        all.clone().find(fits).or(all.last()).expect("there are sizes")
    }

    fn query_columns(self) -> usize {
        if self.holds_queries { self.width.next_multiple_of(16) } else { self.chunk }
    }

    /// The runs between two lines of scores.
    pub fn pitch(self) -> usize {
        self.entries / 2 + 4
    }

    fn score_runs(self) -> usize {
        (self.lines * self.pitch()).max(Sums::room(self.unit, THREADS))
    }

    /// With attention's weights, and room for small arrays.
    fn bytes(self) -> usize {
        let tile = |lines, columns| Tile::bytes(self.unit, lines, columns);
        let operands = tile(self.lines, self.query_columns()) + tile(self.entries, self.chunk);
        operands + tile(self.lines, self.entries) + 8 * self.score_runs() + 2048
    }

    /// The chunks of something `width` wide, each padded to a multiple of 16.
    pub fn chunks(self, width: usize) -> Vec<Range<usize>> {
        let end = width.next_multiple_of(16);
        (0..end).step_by(self.chunk).map(|start| start..end.min(start + self.chunk)).collect()
    }

    /// The threads that load one entry.
    fn loaders(self) -> usize {
        (THREADS / self.entries).max(8)
    }

    /// The places in a tile of the entries that this thread loads.
    pub fn places(self) -> Vec<U> {
        let firsts = (0..self.entries).step_by(THREADS / self.loaders());
        firsts.map(|first| thread() / self.loaders() + first).collect()
    }
}

/// The columns of a log's entries that a block reads.
#[derive(Clone, Copy)]
pub struct Columns {
    pub view: LogView,
    pub first: U,
    pub width: usize,
    /// Whether `first` is always a multiple of eight.
    pub is_aligned: bool,
}

/// For each of a thread's [`Tiling::places`], an entry's index, and whether there is such an entry.
pub type Entries = Vec<(U, B)>;

/// A block's shared memory for scoring.
pub struct Scorer {
    pub tiling: Tiling,
    queries: Tile,
    /// A chunk of keys, or of values.
    pub operand: Tile,
    pub scores: Shared<2>,
}

impl Scorer {
    pub fn new(tiling: Tiling) -> Self {
        Self {
            tiling,
            queries: Tile::new(tiling.unit, tiling.lines, tiling.query_columns()),
            operand: Tile::new(tiling.unit, tiling.entries, tiling.chunk),
            scores: Shared::new(Element::Float, tiling.score_runs()),
        }
    }

    fn narrowed(&self, piece: Piece) -> Piece {
        match piece {
            Piece::Floats(all) if self.tiling.unit != Unit::None => {
                Piece::Floats(all.map(saturate))
            }
            _ => piece,
        }
    }

    /// `query` gives the word of the work at which a line's query starts.
    fn put_queries(&self, query: &dyn Fn(U) -> U, columns: Range<usize>) {
        let pieces = columns.len() / Piece::LEN;
        each(self.tiling.lines * pieces, |index| {
            let (line, piece) = (index / pieces, index % pieces);
            let all =
                load_padded(query(line), piece * Piece::LEN + columns.start, self.tiling.width);
            self.queries.put(line, piece, self.narrowed(Piece::Floats(all)));
        });
    }

    /// Brings in the queries if they are to stay.
    pub fn hold_queries(&self, query: &dyn Fn(U) -> U) {
        if self.tiling.holds_queries {
            self.put_queries(query, 0..self.tiling.query_columns());
        }
    }

    /// The pieces of a chunk that this thread loads of each of its entries, with their columns.
    fn pieces(&self, chunk: &Range<usize>) -> Vec<(U, U)> {
        let loaders = self.tiling.loaders();
        let pieces =
            (0..chunk.len() / Piece::LEN).step_by(loaders).map(|first| thread() % loaders + first);
        pieces.map(|piece| (piece, piece * Piece::LEN + chunk.start)).collect()
    }

    /// Starts to load a chunk, so that other work can go on until it is [`Self::put`].
    pub fn fetch(&self, columns: Columns, entries: &Entries, chunk: &Range<usize>) -> Vec<U> {
        let (Columns { view, first, width, is_aligned }, mut words) = (columns, Vec::new());
        for &(index, exists) in entries {
            let entry = view.entry(index, exists);
            for (_, column) in self.pieces(chunk) {
                if is_aligned {
                    words.extend(view.fetch(entry, first + column.min(width - Piece::LEN)));
                } else {
                    let element = |at| view.element(entry, first + (column + at).min(width - 1));
                    words.extend((0..Piece::LEN).map(|at| element(at).bits()));
                }
            }
        }
        words
    }

    /// Writes a fetched chunk to the operand, with zeros for what does not exist.
    pub fn put(&self, columns: Columns, entries: &Entries, chunk: &Range<usize>, words: &[U]) {
        let (pieces, count) = (self.pieces(chunk), chunk.len() / Piece::LEN);
        let mut fetched = words.chunks(words.len() / entries.len() / pieces.len());
        for (place, &(_, exists)) in self.tiling.places().into_iter().zip(entries) {
            for (&(piece, column), words) in pieces.iter().zip(&mut fetched) {
                let keep = |word: U, at: usize| match chunk.end <= columns.width {
                    true => exists.word(word, 0),
                    false => (exists & (column + at).is_below(columns.width)).word(word, 0),
                };
                let all = if columns.is_aligned {
                    let words: Vec<U> = words.iter().map(|&word| keep(word, 0)).collect();
                    columns.view.decode(&words, columns.first + column)
                } else {
                    Piece::Floats(array::from_fn(|at| keep(words[at], at).to_float_bits()))
                };
                let put = || self.operand.put(place, piece, self.narrowed(all));
                if count.is_multiple_of(self.tiling.loaders()) {
                    put()
                } else {
                    when(piece.is_below(count), put)
                }
            }
        }
    }

    /// Fills the scores for a tile of `keys`, whose first chunk is `fetched`. While the last chunk
    /// is multiplied, `next` starts to load whatever follows, and its result is returned.
    pub fn score(
        &self,
        query: &dyn Fn(U) -> U,
        (keys, entries): (Columns, &Entries),
        mut fetched: Vec<U>,
        next: impl Fn() -> Vec<U>,
    ) -> Vec<U> {
        let tiling = self.tiling;
        let sums = Sums::new(tiling.unit, [tiling.lines, tiling.entries], self.scores);
        let chunks = tiling.chunks(tiling.width);
        for (index, chunk) in chunks.iter().enumerate() {
            barrier();
            self.put(keys, entries, chunk, &fetched);
            if !tiling.holds_queries {
                self.put_queries(query, chunk.clone());
            }
            fetched =
                chunks.get(index + 1).map_or_else(&next, |next| self.fetch(keys, entries, next));
            barrier();
            let left = (&self.queries, if tiling.holds_queries { chunk.start } else { 0 });
            sums.add(Factors { left, right: (&self.operand, Role::Right), steps: chunk.len() });
        }
        sums.store(self.scores, tiling.pitch());
        barrier();
        fetched
    }
}
