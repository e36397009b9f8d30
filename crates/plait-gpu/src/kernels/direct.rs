//! Products whose weights are unpacked straight into the registers that multiply them.
//!
//! A block's warps share out tiles, and the strips of each. How a sum is shared out depends only on
//! the launch's matrices, so a row's result does not depend on how many rows there are.

use std::{cell::LazyCell, rc::Rc};

use super::{
    Job, Team,
    products::{Assignment, Class, Operands, SORTED_BLOCKS, Visit},
    ring::Ring,
    share::{Reader, Share},
    warp_sums::{GROUP, PlainSums, UnitSums, WarpSums},
    work,
};
use crate::{
    device::{Traits, Unit},
    trace::{
        Element, F, Shared, U, await_inputs, barrier, block, each, keep_loads_in_place, repeat,
        thread, when, word,
    },
    weights::layout::{TILE, WARP},
};

/// About as many warps as it takes to keep a large device busy to the end of a launch.
const BUSY_WARPS: usize = 12_000;
const LEAST_WARPS: usize = 4;
/// A ring holds the inputs too, so it suits only the smallest batches.
const RING_ROWS: usize = 4;
const RING_BYTES: usize = 12_500;

/// How a block is laid over a product.
#[derive(Clone, Copy)]
struct Tiling {
    /// The warps that share a tile's strips, and how many such sets there are.
    along: usize,
    across: usize,
    /// Each warp's tiles and rows.
    tiles: usize,
    rows: usize,
    has_unit: bool,
    ring: Option<Ring>,
}

/// The warps that share each sum, in a launch that has this many `tiles` for a row. Without a ring,
/// only the number of warps keeps memory busy, so it takes twice as many.
fn warps_along(product: &Operands, traits: Traits, tiles: usize) -> usize {
    let times = if traits.unit == Unit::Open { 1 } else { 2 };
    let most = product.product.stack.strips().min(8 * times);
    1 << (times * BUSY_WARPS / tiles).clamp(1, most).ilog2()
}

impl Tiling {
    fn new(
        product: &Operands,
        traits: Traits,
        few: Option<usize>,
        [along, warps]: [usize; 2],
    ) -> Self {
        let (has_unit, stack) =
            (traits.unit == Unit::Open && !product.is_exact(), product.product.stack);
        let rows = match few {
            _ if product.is_routed() => 1,
            Some(rows) if has_unit => rows,
            Some(rows) => rows.min(GROUP),
            // An expert's last batch is half empty on average, so its batches are smaller.
            None if product.is_sorted => 4 * GROUP,
            None => 8 * GROUP,
        };
        // Two blocks should fit together, so that one can start while another is finishing.
        let ring_bytes = RING_BYTES.min(traits.shared_bytes * 9 / 20 / warps);
        let ring = Ring::new(stack.layout, rows, stack.strips().div_ceil(along), ring_bytes);
        // Beside the sums of the largest batches, there would be no room for an expert's ring.
        let has_room = few.is_some_and(|most| most <= 4 * GROUP);
        let ring = ring.filter(|_| has_unit && has_room && rows <= RING_ROWS);
        let tiles = if rows > GROUP { 2 } else { 1 };
        Self { along, across: warps / along, tiles, rows, has_unit, ring }
    }

    /// A block's outputs.
    fn width(self) -> usize {
        self.across * self.tiles * TILE
    }

    /// The words from one row of a warp's sums to the next, which spread its rows over the banks.
    fn pitch(self) -> usize {
        self.width() + 4
    }
}

/// The shared memory of a launch, whichever of its teams a block is in.
#[derive(Clone, Copy)]
struct Room {
    rings: Shared<4>,
    sums: Shared<1>,
}

impl Room {
    fn new(tilings: &[Tiling], warps: usize) -> Self {
        let most =
            |size: &dyn Fn(Tiling) -> usize| tilings.iter().copied().map(size).fold(1, usize::max);
        let sums = |own: Tiling| if own.along > 1 { own.along * own.rows * own.pitch() } else { 0 };
        Self {
            rings: Shared::new(
                Element::Word,
                most(&|own| warps * own.ring.map_or(0, Ring::bytes) / 16),
            ),
            sums: Shared::new(Element::Float, most(&sums)),
        }
    }
}

/// One launch for independent products. A pass of `few` rows has at most that power of two.
pub fn job<'a>(products: Vec<Operands>, traits: Traits, few: Option<usize>) -> Job<'a> {
    let tiles = products.iter().map(|own| own.product.slots * own.product.stack.tiles()).sum();
    let along = move |product: &Operands| few.map_or(1, |_| warps_along(product, traits, tiles));
    let warps = products.iter().map(along).fold(LEAST_WARPS, usize::max);
    let tiling =
        move |product: &Operands| Tiling::new(product, traits, few, [along(product), warps]);
    let steps: Vec<Option<usize>> =
        products.iter().map(|own| (!own.is_sorted).then(|| tiling(own).rows)).collect();
    let tilings: Vec<Tiling> = products.iter().map(tiling).collect();
    let room = Rc::new(LazyCell::new(move || Room::new(&tilings, warps)));
    let classes = Class::of(products, |product| tiling(product).width() / TILE);
    let teams = classes.into_iter().map(|class| {
        let (tiling, room) = (tiling(&class.all[0]), Rc::clone(&room));
        Team::new(class.blocks(), move |index| {
            let assignment = class.assign(index);
            let warp = Warp::new(&assignment, tiling, **room);
            tiling.ring.map_or_else(|| warp.multiply(), |ring| warp.multiply_from_ring(ring));
        })
    });
    Team::join("multiply", warps * WARP, teams.collect(), move |shape| {
        let height =
            |step: &Option<usize>| step.map_or(SORTED_BLOCKS, |step| shape.rows.div_ceil(step));
        steps.iter().map(height).fold(1, usize::max)
    })
}

/// One warp's part of a block's work.
struct Warp<'a> {
    assignment: &'a Assignment,
    tiling: Tiling,
    room: Room,
    reader: Reader,
    lane: U,
    first_strip: U,
    /// Among the block's tiles.
    first_tile: U,
    /// The address of each of its tiles.
    addresses: Vec<U>,
}

impl<'a> Warp<'a> {
    fn new(assignment: &'a Assignment, tiling: Tiling, room: Room) -> Self {
        let (stack, warp) = (assignment.stack(), thread() / WARP);
        let (reader, first_tile) =
            (Reader::new(stack.layout, stack.buffer), warp / tiling.along * tiling.tiles);
        // Any other product can ask for its weights before its inputs are there.
        if assignment.like.experts.is_some() {
            await_inputs();
        }
        let member = assignment.member();
        let address =
            |tile: usize| assignment.address(member, assignment.first_tile + first_tile + tile);
        let addresses = (0..tiling.tiles).map(address).collect();
        Self {
            assignment,
            tiling,
            room,
            reader,
            lane: thread() % WARP,
            first_strip: warp % tiling.along,
            first_tile,
            addresses,
        }
    }

    fn address(&self, tile: usize, strip: U) -> U {
        self.addresses[tile] + strip * self.reader.strip_size()
    }

    fn await_inputs(&self) {
        if self.assignment.like.experts.is_none() {
            await_inputs();
        }
    }

    fn multiply_from_ring(&self, ring: Ring) {
        let (stack, along) = (self.assignment.stack(), self.tiling.along);
        let slot = |turn: U| ring.slot(self.room.rings, thread() / WARP, turn, self.lane);
        let in_turn = |turn: U, request: &dyn Fn(U)| {
            let strip = self.first_strip + turn * along;
            when(strip.is_below(stack.strips()), || request(strip));
        };
        let weights = |turn: U, strip: U| {
            slot(turn).request_weights(stack.buffer.far(self.address(0, strip)))
        };
        self.assignment.batches(ring.rows, |count, visit| {
            let firsts = || (0..ring.depth).map(word);
            firsts().for_each(|turn| in_turn(turn, &|strip| weights(turn, strip)));
            let visits: Vec<Visit> = (0..ring.rows).map(|row| visit(word(row))).collect();
            self.await_inputs();
            for turn in firsts() {
                in_turn(turn, &|strip| slot(turn).request_inputs(&visits, strip));
                slot(turn).close();
            }
            let sums = UnitSums::new(1, 1, self.lane, visit);
            repeat(0, (word(stack.strips()) - self.first_strip).div_ceil(along), 1, |turn| {
                let own = slot(turn);
                own.open();
                let share = self.reader.decode(self.reader.take(own, self.lane));
                sums.add(&[share], &|_, row| own.scale(self.lane % 4 * 2 + row), &mut |piece| {
                    vec![own.input(piece)]
                });
                if stack.strips() > ring.depth * along {
                    keep_loads_in_place();
                    in_turn(turn + ring.depth, &|strip| {
                        own.request_weights(stack.buffer.far(self.address(0, strip)));
                        own.request_inputs(&visits, strip);
                    });
                }
                own.close();
            });
            self.store(&sums, count, visit);
        });
    }

    fn multiply(&self) {
        let (stack, Tiling { along, tiles, rows, .. }) = (self.assignment.stack(), self.tiling);
        // The blocks for later rows find the weights in the cache anyway.
        let later = if self.assignment.like.is_routed() { word(0) } else { block()[1] };
        let prefetch = |strip: U| {
            let wanted = (self.lane | later).is(0) & strip.is_below(stack.strips());
            for place in (0..tiles).map(|tile| stack.buffer.far(self.address(tile, strip))) {
                place.prefetch(wanted, stack.layout.strip_bytes());
            }
        };
        self.assignment.batches(rows, |count, visit| {
            prefetch(self.first_strip);
            self.await_inputs();
            let is_exact = self.assignment.like.is_exact();
            let sums: Box<dyn WarpSums> = match self.tiling.has_unit {
                true => Box::new(UnitSums::new(tiles, rows.div_ceil(GROUP), self.lane, visit)),
                false => Box::new(PlainSums::new(rows, self.lane, visit, is_exact)),
            };
            repeat(self.first_strip, stack.strips(), along, |strip| {
                prefetch(strip + along);
                let fetch = |tile| self.reader.fetch(self.address(tile, strip), self.lane);
                let fetched: Vec<Vec<U>> = (0..tiles).map(fetch).collect();
                let shares: Vec<Share> =
                    fetched.into_iter().map(|words| self.reader.decode(words)).collect();
                sums.add_strip(strip, &shares);
            });
            self.store(&*sums, count, visit);
        });
    }

    /// Adds up the sums of the warps that share a tile, in order, and writes them out.
    fn store(&self, sums: &dyn WarpSums, count: U, visit: &dyn Fn(U) -> Visit) {
        let (Tiling { along, rows, .. }, first) = (self.tiling, self.first_tile * TILE);
        let store = |row: U, output: U, sum: F| {
            let output = self.assignment.first_tile * TILE + output;
            when(row.is_below(count) & output.is_below(self.assignment.outputs), || {
                work(visit(row).output + output).set([sum]);
            });
        };
        if along == 1 {
            return sums.finish(&|row, output, sum| store(row, first + output, sum));
        }
        let (width, pitch, parts) = (self.tiling.width(), self.tiling.pitch(), self.room.sums);
        sums.finish(&|row, output, sum| {
            let place = parts.at((self.first_strip * rows + row) * pitch + first + output);
            when(row.is_below(rows), || place.set([sum]));
        });
        barrier();
        each(rows * width, |index| {
            let first = parts.at(index / width * pitch + index % width);
            let sum = (0..along).map(|part| first.skip(part * rows * pitch).float());
            store(index / width, index % width, sum.reduce(|a, b| a + b).expect("there are parts"));
        });
    }
}
