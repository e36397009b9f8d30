//! Products with a tile of a log's entries, which may lie anywhere in memory.
//!
//! Entries are decoded into columns of two vectors, and meet the queries in the same multiply-add
//! chains as float weights do.

use std::ops::Range;

use bytemuck::cast;
use plait_plan::{CacheFormat, LogId};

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

impl<'a> Tile<'a> {
    /// A log's entries as a row sees them: `entry` gives the index of each of some `numbers`, which
    /// lie in one tile. The job must not be one that appends.
    pub fn new(
        frame: &Frame<'a>,
        (row, id): (usize, LogId),
        numbers: Range<usize>,
        columns: Range<usize>,
        entry: impl Fn(usize) -> usize,
    ) -> Self {
        let (base, (log, format)) = (numbers.start / TILE * TILE, frame.layout.log(id));
        let entries = std::array::from_fn(|slot| {
            let number = (base + slot).clamp(numbers.start, numbers.end - 1);
            // SAFETY: only row-wise jobs append, and they make no tiles.
            unsafe { frame.entry(row, id, entry(number)) }
        });
        let slots = numbers.start - base..numbers.end - base;
        Self { entries, slots, format, entry_width: log.width, columns }
    }

    /// A vector of one entry, starting `offset` into the head and padded with zeros.
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, slot: usize, offset: usize) -> S::F {
        let (entry, column) = (self.entries[slot], self.columns.start + offset);
        let whole = column + S::LANES <= self.columns.end;
        match self.format {
            CacheFormat::F16 if whole => s.load_f16(&entry[2 * column..]),
            CacheFormat::F32 if whole => cast(s.load_word(&entry[4 * column..], 0)),
            CacheFormat::Q8 if whole && column.is_multiple_of(S::LANES) => {
                let (codes, scales) = CacheFormat::q8_parts(entry, self.entry_width);
                let scale = [scales[column / CacheFormat::Q8_GROUP]; MAX_LANES];
                let scale = s.load_f16(bytemuck::cast_slice(&scale));
                s.mul(s.to_float(s.load_i8(&codes[column..])), scale)
            }
            _ => s.load(&self.ragged(entry, column..column + S::LANES)),
        }
    }

    #[cold]
    fn ragged(&self, entry: &[u8], columns: Range<usize>) -> [f32; MAX_LANES] {
        let columns = columns.start.min(self.columns.end)..columns.end.min(self.columns.end);
        let mut values = [0.0; MAX_LANES];
        self.format.decode(entry, self.entry_width, columns.clone(), &mut values[..columns.len()]);
        values
    }

    /// Fetches the head's part of one entry.
    #[inline(always)]
    fn prefetch(&self, slot: usize) {
        let bytes = |columns| self.format.entry_bytes(2 * columns) / 2;
        let start = match self.format {
            CacheFormat::Q8 => self.columns.start,
            _ => bytes(self.columns.start),
        };
        prefetch(self.entries[slot], start, bytes(self.columns.len()).div_ceil(CACHE_LINE));
    }

    /// Writes each query's dot product with each entry. Meanwhile it fetches the tile that is read
    /// `next`.
    pub fn score<S: Simd>(
        &self,
        s: S,
        queries: &[f32],
        next: &Tile,
        buffer: &mut Buffer,
        scores: &mut [[f32; TILE]],
    ) {
        s.vectorize(
            #[inline(always)]
            || self.score_inline(s, queries, next, buffer, scores),
        );
    }

    #[inline(always)]
    fn score_inline<S: Simd>(
        &self,
        s: S,
        queries: &[f32],
        next: &Tile,
        buffer: &mut Buffer,
        scores: &mut [[f32; TILE]],
    ) {
        let (width, lanes) = (self.columns.len(), block_rows::<S>());
        let columns = buffer.take::<Pair<S::F>>(width.next_multiple_of(S::LANES));
        for block in self.slots.start / lanes..self.slots.end.div_ceil(lanes) {
            let mut fetched = block * lanes;
            let share = lanes.div_ceil(PANELS * width.div_ceil(S::LANES));
            for panel in 0..PANELS {
                for (index, out) in columns.chunks_exact_mut(S::LANES).enumerate() {
                    let mut square = [s.splat_int(0); MAX_LANES];
                    for (lane, vector) in square[..S::LANES].iter_mut().enumerate() {
                        let slot = block * lanes + panel * S::LANES + lane;
                        *vector = cast(self.load(s, slot % TILE, index * S::LANES));
                    }
                    s.transpose(&mut square);
                    for (out, &column) in out.iter_mut().zip(&square) {
                        out[panel] = cast(column);
                    }
                    for _ in 0..share {
                        next.prefetch(fetched % TILE);
                        fetched += 1;
                    }
                }
            }
            for_each_tile!(S::TILE_ROWS, scores.len(), |first, T| {
                let totals = multiply(s, &columns[..width], [[s.splat(0.0); PANELS]; T], |row| {
                    &queries[nth(first + row, width)]
                });
                for (scores, totals) in scores[first..].iter_mut().zip(&totals) {
                    scores[nth(block, lanes)].copy_from_slice(bytemuck::cast_slice(totals));
                }
            });
        }
    }

    /// Scales each query's row of `sums` by its factor in `kept`, and adds its weighted sum of the
    /// entries. Meanwhile it fetches the tile that is read `next`.
    #[inline(always)]
    pub fn mix<S: Simd>(
        &self,
        s: S,
        (weights, kept): (&[[f32; TILE]], &[f32]),
        next: Option<&Tile>,
        buffer: &mut Buffer,
        sums: &mut [Pair<S::F>],
    ) {
        let (lanes, blocks) = (block_rows::<S>(), sums.len() / weights.len());
        let values = buffer.take::<Pair<S::F>>(self.slots.len());
        for block in 0..blocks {
            for (value, slot) in values.iter_mut().zip(self.slots.clone()) {
                let offset = block * lanes;
                *value = [self.load(s, slot, offset), self.load(s, slot, offset + S::LANES)];
            }
            if let Some(next) = next {
                (block * TILE / blocks..(block + 1) * TILE / blocks)
                    .for_each(|slot| next.prefetch(slot));
            }
            for_each_tile!(S::TILE_ROWS, weights.len(), |first, T| {
                let mut totals = [[s.splat(0.0); PANELS]; T];
                for (row, totals) in totals.iter_mut().enumerate() {
                    let (old, kept) =
                        (sums[(first + row) * blocks + block], s.splat(kept[first + row]));
                    *totals = [s.mul(old[0], kept), s.mul(old[1], kept)];
                }
                let totals =
                    multiply(s, values, totals, |row| &weights[first + row][self.slots.clone()]);
                for (row, totals) in totals.into_iter().enumerate() {
                    sums[(first + row) * blocks + block] = totals;
                }
            });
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
