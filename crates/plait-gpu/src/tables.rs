//! What the host tells the kernels about a pass: its writer, and the kernels' readers.
//!
//! The table starts with the number of rows, the places of the runs and of the moves, and the
//! number of moves. A record for each row follows. Addresses count 16 bytes of the state.

use std::ops::Range;

use plait_plan::{Block, LogId, Span, State};

use crate::trace::{Buffer, U, parameter, repeat};

/// No address, or a position that no token has.
pub const NOWHERE: u32 = u32::MAX;
const HEADER: usize = 4;
const ROW: usize = 8;
const MOVE: usize = 5;

/// What decides the sizes of a pass's grids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: usize,
    pub runs: usize,
    /// The rows of the longest run, in a pass of many.
    pub longest: usize,
}

pub struct Pass;

impl Pass {
    fn field(index: usize) -> U {
        Buffer::Tables.at(index).word()
    }

    pub fn rows() -> U {
        Self::field(0)
    }
}

/// A token in a pass.
#[derive(Clone, Copy)]
pub struct Row<T = U> {
    pub token: T,
    pub position: T,
    /// The place of a list of the rows that lead to it, and its own index in that list.
    pub path: T,
    pub depth: T,
    /// The address of its sequence's registers.
    pub registers: T,
    /// The place of its sequence's [`Directory`] for each log.
    directories: T,
    /// The position from which its path's entries are in the room for drafts, by row.
    pub drafted_from: T,
}

/// Where a sequence has a log.
#[derive(Clone, Copy)]
pub struct Directory {
    /// The place that a list of the addresses of its pages would have, had it kept them all.
    pub pages: U,
    /// The address of the room for drafts.
    pub drafts: U,
}

impl Row {
    pub fn load(index: U) -> Self {
        let first = Buffer::Tables.at(index * (ROW / 4) + HEADER / 4);
        let [token, position, path, depth] = first.load();
        let [registers, directories, drafted_from, _] = first.skip(1).load();
        Self { token, position, path, depth, registers, directories, drafted_from }
    }

    pub fn directory(self, log: LogId) -> Directory {
        let first = Buffer::Tables.at(self.directories + parameter(2 * log.0));
        Directory { pages: first.word(), drafts: first.skip(1).word() }
    }
}

/// Rows that follow one another from a sequence's state: a span, or one path through a draft.
#[derive(Clone, Copy)]
pub struct Run {
    path: U,
    pub len: U,
    /// The addresses of the registers that it starts from, and of any that it is to leave.
    pub registers: U,
    pub target: U,
}

impl Run {
    pub fn load(index: U) -> Self {
        let [path, len, registers, target] = Buffer::Tables.at(Pass::field(1) / 4 + index).load();
        Self { path, len, registers, target }
    }

    pub fn row(self, index: U) -> U {
        Buffer::Tables.at(self.path + index).word()
    }
}

/// Some words to copy. A place is an address and a number of words after it.
pub struct Move<T = U> {
    pub from: [T; 2],
    pub to: [T; 2],
    pub words: T,
}

impl Move {
    /// Shows one in every `step` of the pass's moves, from the `first` on.
    pub fn each(first: U, step: U, visit: impl FnOnce(Self)) {
        repeat(first, Pass::field(3), step, |index| {
            let record = Buffer::Tables.at(Pass::field(2) + index * MOVE);
            let [a, b, c, d, words] = [0, 1, 2, 3, 4].map(|at| record.skip(at).word());
            visit(Self { from: [a, b], to: [c, d], words });
        });
    }
}

impl Move<usize> {
    /// Between two offsets in bytes.
    pub fn new(from: usize, to: usize, bytes: usize) -> Self {
        let place = |offset: usize| [offset / 16, offset % 16 / 4];
        Self { from: place(from), to: place(to), words: bytes / 4 }
    }
}

pub fn address(block: Block) -> u32 {
    (block.offset / 16) as u32
}

/// A table that is being written.
pub struct Tables {
    words: Vec<u32>,
    runs: Vec<[u32; 4]>,
    moves: Vec<u32>,
    /// Each log's room for drafts.
    pub drafts: Vec<Block>,
    pub tokens: Vec<u32>,
}

impl Tables {
    pub fn new(drafts: Vec<Block>) -> Self {
        Self { words: Vec::new(), runs: Vec::new(), moves: Vec::new(), drafts, tokens: Vec::new() }
    }

    pub fn begin(&mut self, rows: usize) {
        for list in [&mut self.words, &mut self.moves, &mut self.tokens] {
            list.clear();
        }
        self.runs.clear();
        self.words.resize(HEADER + ROW * rows, 0);
        self.tokens.resize(rows, 0);
    }

    fn list(&mut self, items: impl IntoIterator<Item = usize>) -> u32 {
        let place = self.words.len() as u32;
        self.words.extend(items.into_iter().map(|item| item as u32));
        place
    }

    fn directories(&mut self, state: &State) -> u32 {
        let place = self.words.len();
        self.words.resize(place + 2 * self.drafts.len(), 0);
        for (log, &drafts) in self.drafts.iter().enumerate() {
            let (first, pages) = state.pages(LogId(log));
            let start = (self.words.len() as u32).wrapping_sub(first as u32);
            self.words[place + 2 * log..][..2].copy_from_slice(&[start, address(drafts)]);
            self.words.extend(pages.iter().copied().map(address));
        }
        place as u32
    }

    fn set_row(&mut self, index: usize, row: Row<u32>) {
        let Row { token, position, path, depth, registers, directories, drafted_from } = row;
        let record = [token, position, path, depth, registers, directories, drafted_from, 0];
        self.words[HEADER + ROW * index..][..ROW].copy_from_slice(&record);
        self.tokens[index] = token;
    }

    /// Adds a run through these rows, and gives the place of their list.
    pub fn add_run(
        &mut self,
        rows: impl IntoIterator<Item = usize>,
        registers: u32,
        target: u32,
    ) -> u32 {
        let path = self.list(rows);
        self.runs.push([path, self.words.len() as u32 - path, registers, target]);
        path
    }

    /// Adds some `tokens` of a span, which for a draft are all of them, from row `first` on.
    pub fn add_span(&mut self, first: usize, span: &Span, tokens: Range<usize>) {
        let (registers, directories) =
            (address(span.state.registers()), self.directories(span.state));
        let drafted_from = span.parents.map_or(NOWHERE, |_| span.state.position() as u32);
        let row = move |index: usize| first + index - tokens.start;
        let mut add = |indices: &mut dyn Iterator<Item = usize>, target: u32| {
            let indices: Vec<usize> = indices.collect();
            let path = self.add_run(indices.iter().copied().map(row), registers, target);
            for (depth, index) in (0..).zip(indices) {
                let (token, position) = (span.tokens[index], span.position(index) as u32);
                self.set_row(
                    row(index),
                    Row { token, position, path, depth, registers, directories, drafted_from },
                );
            }
        };
        let Some(parents) = span.parents else { return add(&mut tokens.clone(), registers) };
        for leaf in tokens.clone().filter(|index| !parents.contains(index)) {
            add(&mut span.lineage(leaf).collect::<Vec<_>>().into_iter().rev(), NOWHERE);
        }
    }

    /// Makes the only row the last token of a head's chain. It recalls from some `registers`, and
    /// keeps its hidden row in the `target`.
    pub fn add_guess(&mut self, chain: &Span, position: usize, registers: u32, target: u32) {
        let (last, directories) = (chain.tokens.len() - 1, self.directories(chain.state));
        let (path, drafted_from) = (self.list(0..=last), chain.state.position() as u32);
        let (token, position, depth) = (chain.tokens[last], position as u32, last as u32);
        self.set_row(0, Row { token, position, path, depth, registers, directories, drafted_from });
        self.add_run([0], registers, target);
    }

    pub fn add_move(&mut self, Move { from, to, words }: Move<usize>) {
        self.moves.extend([from[0], from[1], to[0], to[1], words].map(|field| field as u32));
    }

    pub fn finish(&mut self) -> (&[u32], Shape) {
        let longest = self.runs.iter().map(|run| run[1] as usize).max().unwrap_or(0);
        self.words.resize(self.words.len().next_multiple_of(4), 0);
        let (rows, runs) = (self.tokens.len(), self.words.len());
        self.words.extend(self.runs.as_flattened());
        let header = [rows, runs, self.words.len(), self.moves.len() / MOVE];
        self.words[..HEADER].copy_from_slice(&header.map(|field| field as u32));
        self.words.extend(&self.moves);
        (&self.words, Shape { rows, runs: self.runs.len(), longest })
    }
}
