//! Products with a tile of a log's entries, which may lie anywhere in memory.
//!
//! Entries are decoded into columns of two vectors, and meet the queries in the same multiply-add
//! chains as float weights do.

use std::ops::Range;

use bytemuck::cast;
use plait_plan::{CacheFormat, LogId, PAGE_ENTRIES};

use crate::{
    buffer::{Buffer, nth},
    frame::Frame,
    matmul::{PANELS, Pair, block_rows, float::add_column, for_each_tile},
    simd::{CACHE_LINE, MAX_LANES, Simd, prefetch},
};

/// Entries in a tile.
pub const TILE: usize = 64;

/// One head's columns in up to a tile of entries.
pub struct Tile<'a> {
    /// By their logical slot. Unused slots repeat a used one.
    entries: [&'a [u8]; TILE],
    slots: Range<usize>,
    format: CacheFormat,
    entry_width: usize,
    columns: Range<usize>,
}

/// The pieces that `range` falls into, when cut at every multiple of `size`.
pub fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = if range.is_empty() { 0..0 } else { range.start / size..range.end.div_ceil(size) };
    pieces.map(move |piece| range.start.max(piece * size)..range.end.min((piece + 1) * size))
}

/// Evaluates `$body` in a kernel of its own, in which `$load(slot, offset)` gives a vector of an
/// entry, starting `offset` into the head and padded with zeros.
macro_rules! with_loader {
    ($tile:expr, $s:expr, |$load:ident| $body:expr) => {{
        let (tile, s) = ($tile, $s);
        let Range { start, end } = tile.columns;
        let is_whole = start.is_multiple_of(block_rows::<S>()) && end.is_multiple_of(block_rows::<S>());
        match tile.format {
            CacheFormat::F16 if is_whole => with_loader!(@ s, $load, $body, |slot, offset| {
                s.load_f16(&tile.entries[slot % TILE][2 * (start + offset)..])
            }),
            CacheFormat::F32 if is_whole => with_loader!(@ s, $load, $body, |slot, offset| {
                cast(s.load_word(&tile.entries[slot % TILE][4 * (start + offset)..], 0))
            }),
            CacheFormat::Q8 if is_whole => with_loader!(@ s, $load, $body, |slot, offset| {
                let (entry, column) = (tile.entries[slot % TILE], start + offset);
                let (codes, scales) = CacheFormat::q8_parts(entry, tile.entry_width);
                let scale = [scales[column / CacheFormat::Q8_GROUP]; MAX_LANES];
                s.mul(s.to_float(s.load_i8(&codes[column..])), s.load_f16(bytemuck::cast_slice(&scale)))
            }),
            _ => with_loader!(@ s, $load, $body, |slot, offset| {
                s.load(&tile.ragged(slot, start + offset..start + offset + S::LANES))
            }),
        }
    }};
    (@ $s:ident, $load:ident, $body:expr, |$slot:ident, $offset:ident| $vector:block) => {
        $s.vectorize(
            #[inline(always)]
            || {
                let $load = inlined(
                    #[inline(always)]
                    |$slot, $offset| $vector,
                );
                $body
            },
        )
    };
}

/// Lets a closure carry an attribute.
#[inline(always)]
fn inlined<V, F: Fn(usize, usize) -> V + Copy>(closure: F) -> F {
    closure
}

impl<'a> Tile<'a> {
    /// Some entries of a log that lie in one tile, as a row sees them.
    pub fn of_run(
        frame: &Frame<'a>,
        (row, id): (usize, LogId),
        entries: Range<usize>,
        columns: Range<usize>,
    ) -> Self {
        let mut page = None;
        Self::new(frame, id, entries.clone(), columns, |entry| {
            if entry == entries.start || entry.is_multiple_of(PAGE_ENTRIES) {
                let rest = entry..entries.end.min((entry + 1).next_multiple_of(PAGE_ENTRIES));
                // SAFETY: only row-wise jobs append, and they make no tiles.
                let stored = unsafe { frame.entries(row, id, rest.clone()) };
                page = stored.map(|bytes| bytes.chunks(bytes.len() / rest.len()));
            }
            // SAFETY: as above.
            page.as_mut()
                .and_then(Iterator::next)
                .unwrap_or_else(|| unsafe { frame.entry(row, id, entry) })
        })
    }

    /// The same, where `entry` gives the index in the log for each of some `numbers`.
    pub fn of_picks(
        frame: &Frame<'a>,
        (row, id): (usize, LogId),
        numbers: Range<usize>,
        columns: Range<usize>,
        entry: impl Fn(usize) -> usize,
    ) -> Self {
        // SAFETY: only row-wise jobs append, and they make no tiles.
        Self::new(frame, id, numbers, columns, |number| unsafe {
            frame.entry(row, id, entry(number))
        })
    }

    fn new(
        frame: &Frame,
        id: LogId,
        numbers: Range<usize>,
        columns: Range<usize>,
        mut entry: impl FnMut(usize) -> &'a [u8],
    ) -> Self {
        let (base, (log, format)) = (numbers.start / TILE * TILE, frame.layout.log(id));
        let (slots, mut entries) =
            (numbers.start - base..numbers.end - base, [entry(numbers.start); TILE]);
        for (slot, number) in entries[slots.clone()].iter_mut().zip(numbers) {
            *slot = entry(number);
        }
        Self { entries, slots, format, entry_width: log.width, columns }
    }

    /// The same entries, for another head.
    pub fn select(&mut self, columns: Range<usize>) {
        self.columns = columns;
    }

    /// Reads whole entries into the cache, in order. The hardware streams that at full speed, which
    /// it cannot do for one head's columns at a time.
    pub fn stream(&self) {
        let lines = self.entries[self.slots.clone()]
            .iter()
            .flat_map(|entry| entry.iter().step_by(CACHE_LINE));
        std::hint::black_box(lines.fold(0, |all, byte| all ^ byte));
    }

    #[inline(never)]
    fn ragged(&self, slot: usize, columns: Range<usize>) -> [f32; MAX_LANES] {
        let columns = columns.start.min(self.columns.end)..columns.end.min(self.columns.end);
        let (mut values, len) = ([0.0; MAX_LANES], columns.len());
        self.format.decode(self.entries[slot], self.entry_width, columns, &mut values[..len]);
        values
    }

    /// A function that fetches the head's part of one more entry at each call.
    #[inline(always)]
    fn fetcher(tile: Option<&Self>) -> impl FnMut() {
        let (mut entries, mut bytes) = ([].iter(), 0..0);
        if let Some(tile) = tile {
            let size = tile.format.entry_bytes(CacheFormat::Q8_GROUP) / CacheFormat::Q8_GROUP;
            entries = tile.entries[tile.slots.clone()].iter();
            bytes = tile.columns.start * size..tile.columns.end * size;
        }
        move || {
            if let Some(entry) = entries.next() {
                prefetch(entry, bytes.start, bytes.len().div_ceil(CACHE_LINE));
            }
        }
    }

    /// Writes each query's dot product with each entry. Meanwhile it fetches the tile that is read
    /// `next`.
    pub fn score<S: Simd>(
        &self,
        s: S,
        queries: &[f32],
        next: Option<&Self>,
        buffer: &mut Buffer,
        scores: &mut [[f32; TILE]],
    ) {
        let (width, lanes) = (self.columns.len(), block_rows::<S>());
        let columns = buffer.take::<Pair<S::F>>(width.next_multiple_of(S::LANES));
        let (mut fetch, fetches) =
            (Self::fetcher(next), lanes.div_ceil(PANELS * width.div_ceil(S::LANES)));
        for block in self.slots.start / lanes..self.slots.end.div_ceil(lanes) {
            with_loader!(self, s, |load| for panel in 0..PANELS {
                for (index, out) in columns.chunks_exact_mut(S::LANES).enumerate() {
                    let mut square = [s.splat_int(0); MAX_LANES];
                    for lane in 0..S::LANES {
                        square[lane] = cast::<S::F, _>(load(
                            block * lanes + panel * S::LANES + lane,
                            index * S::LANES,
                        ));
                    }
                    s.transpose(&mut square);
                    for lane in 0..S::LANES {
                        out[lane][panel] = cast(square[lane]);
                    }
                    (0..fetches).for_each(|_| fetch());
                }
            });
            s.vectorize(
                #[inline(always)]
                || {
                    for_each_tile!(S::TILE_ROWS, scores.len(), |first, T| {
                        let (columns, zeros) = (&columns[..width], [[s.splat(0.0); PANELS]; T]);
                        let totals =
                            multiply(s, columns, zeros, |row| &queries[nth(first + row, width)]);
                        for (scores, totals) in scores[first..].iter_mut().zip(&totals) {
                            scores[nth(block, lanes)].copy_from_slice(bytemuck::cast_slice(totals));
                        }
                    })
                },
            );
        }
    }

    /// Scales each query's row of `sums` by its factor in `kept`, and adds its weighted sum of the
    /// entries. Meanwhile it fetches the tile that is read `next`.
    pub fn mix<S: Simd>(
        &self,
        s: S,
        (weights, kept): (&[[f32; TILE]], &[f32]),
        next: Option<&Self>,
        buffer: &mut Buffer,
        sums: &mut [Pair<S::F>],
    ) {
        let (lanes, blocks) = (block_rows::<S>(), sums.len() / weights.len());
        let values = buffer.take::<Pair<S::F>>(self.slots.len());
        let mut fetch = Self::fetcher(next);
        for block in 0..blocks {
            with_loader!(self, s, |load| for (value, slot) in
                values.iter_mut().zip(self.slots.clone())
            {
                *value = [load(slot, block * lanes), load(slot, block * lanes + S::LANES)];
            });
            (0..TILE.div_ceil(blocks)).for_each(|_| fetch());
            s.vectorize(
                #[inline(always)]
                || {
                    for_each_tile!(S::TILE_ROWS, weights.len(), |first, T| {
                        let mut totals = [[s.splat(0.0); PANELS]; T];
                        for (row, totals) in totals.iter_mut().enumerate() {
                            let (old, kept) =
                                (sums[(first + row) * blocks + block], s.splat(kept[first + row]));
                            *totals = [s.mul(old[0], kept), s.mul(old[1], kept)];
                        }
                        let weights = |row: usize| &weights[first + row][self.slots.clone()];
                        let totals = multiply(s, values, totals, weights);
                        for (row, totals) in totals.into_iter().enumerate() {
                            sums[(first + row) * blocks + block] = totals;
                        }
                    })
                },
            );
        }
    }
}

/// Adds to each row's totals the product of `columns` with that row of inputs.
#[inline(always)]
fn multiply<'a, S: Simd, const T: usize>(
    s: S,
    columns: &[Pair<S::F>],
    mut totals: [Pair<S::F>; T],
    input: impl Fn(usize) -> &'a [f32],
) -> [Pair<S::F>; T] {
    let mut inputs: [&[f32]; T] = [&[]; T];
    for (row, slice) in inputs.iter_mut().enumerate() {
        *slice = &input(row)[..columns.len()];
    }
    for k in 0..columns.len() {
        add_column(s, columns[k], |row| inputs[row][k], &mut totals);
    }
    totals
}
