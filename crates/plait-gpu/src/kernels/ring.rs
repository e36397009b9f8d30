//! A warp's next strips, on their way to shared memory.
//!
//! Memory answers late when it is busy, so to keep it busy, several strips have to be under way at
//! once: more than registers can hold.

use super::products::Visit;
use crate::{
    trace::{F, Pointer, Shared, SharedAddress, U, await_copies, close_copies, when},
    weights::layout::{Layout, STRIP, WARP},
};

/// The bytes of a row's halves for one strip. Its scale follows, and then room that puts the next
/// row in other banks.
const INPUT_BYTES: usize = 2 * STRIP;
const ROW_BYTES: usize = INPUT_BYTES + 64;
/// More only delay the small kernels that run meanwhile.
const MOST_STRIPS: usize = 3;

#[derive(Clone, Copy)]
pub struct Ring {
    pub layout: Layout,
    pub rows: usize,
    /// The strips that it has room for.
    pub depth: usize,
}

impl Ring {
    /// As deep as fits in these `bytes`, for a warp that takes this many strips.
    pub fn new(layout: Layout, rows: usize, strips: usize, bytes: usize) -> Option<Self> {
        let ring = Self { layout, rows, depth: 1 };
        let depth = (bytes / ring.bytes()).min(strips).min(MOST_STRIPS);
        (depth > 0).then_some(Self { depth, ..ring })
    }

    pub fn bytes(self) -> usize {
        self.depth * (self.layout.strip_bytes() + self.rows * ROW_BYTES)
    }

    /// Where a warp's strip number `turn` goes.
    pub fn slot(self, room: Shared<4>, warp: U, turn: U, lane: U) -> Slot {
        let first = (warp * self.depth + turn % self.depth) * (self.bytes() / self.depth);
        Slot { ring: self, start: room.address() + first, lane }
    }
}

/// One strip's weights and inputs, as one of a warp's threads sees them.
#[derive(Clone, Copy)]
pub struct Slot {
    ring: Ring,
    start: SharedAddress,
    lane: U,
}

impl Slot {
    pub fn request_weights(self, strip: Pointer<4>) {
        let (runs, from) = (self.ring.layout.strip_bytes() / 16, strip + self.lane);
        for first in (0..runs).step_by(WARP) {
            let copy = || (self.start + self.lane * 16).copy(16 * first, from.skip(first));
            if first + WARP <= runs { copy() } else { when(self.lane.is_below(runs - first), copy) }
        }
    }

    pub fn request_inputs(self, visits: &[Visit], strip: U) {
        for (row, visit) in visits.iter().enumerate() {
            let first = self.ring.layout.strip_bytes() + row * ROW_BYTES;
            (self.start + self.lane * 16).copy(first, visit.input + (strip * WARP + self.lane));
            when(self.lane.is(0), || self.start.copy(first + INPUT_BYTES, visit.scales + strip));
        }
    }

    /// Ends the requests for a slot, whether or not there were any.
    pub fn close(self) {
        close_copies();
    }

    /// Waits until it is full, when it is the oldest.
    pub fn open(self) {
        await_copies(self.ring.depth - 1);
    }

    /// The run of `N` words that is `index` such runs after word `first` of the weights.
    pub fn weights<const N: usize>(self, first: usize, index: U) -> [U; N] {
        (self.start + index * (4 * N)).load(4 * first)
    }

    fn row(self, row: U) -> SharedAddress {
        self.start + (row.min(self.ring.rows - 1) * ROW_BYTES + self.ring.layout.strip_bytes())
    }

    /// The thread's inputs for a piece.
    pub fn input(self, piece: usize) -> [U; 4] {
        (self.row(self.lane / 4) + self.lane % 4 * 16).load(64 * piece)
    }

    pub fn scale(self, row: U) -> F {
        self.row(row).load::<1>(INPUT_BYTES)[0].to_float_bits()
    }
}
