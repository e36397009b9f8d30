//! Products whose weights are unpacked straight into the registers that multiply them.
//!
//! A block's warps share out tiles, and the strips of each. How a sum is shared out depends only on
//! the launch's matrices, so a row's result does not depend on how many rows there are.

use std::{cell::OnceCell, rc::Rc};

use super::{
    Job, Team,
    products::{Assignment, Class, Operands, Visit},
    ring::Ring,
    share::{Reader, Share},
    warp_sums::{GROUP, PlainSums, UnitSums, WarpSums},
    work,
};
use crate::{
    device::{Traits, Unit},
    knob,
    trace::{
        Element, F, Shared, U, Var, await_inputs, barrier, block, each, keep_loads_in_place,
        limit_registers, repeat, thread, when, word,
    },
    weights::layout::{TILE, WARP},
};

/// Blocks that share one expert's visits.
const SORTED_BLOCKS: usize = 4;

/// How a warp's weights get to it.
#[derive(Clone, Copy)]
enum Feed {
    /// Each strip is loaded when its turn comes.
    InTurn,
    /// Each is loaded while the one before is multiplied.
    Ahead,
    Ring(Ring),
}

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
    feed: Feed,
}

/// The warps that share each sum, in a launch that has this many `tiles` for a row. Fewer and longer
/// streams of weights are faster, as long as there are enough of them to fill the device.
fn warps_along(product: &Operands, tiles: usize) -> usize {
    let most = (product.product.stack.strips() / knob("STRIPS", 1)).clamp(1, knob("ALONG", 8));
    1 << (knob("BUSY", 24000) / tiles).clamp(1, most).ilog2()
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
        let rows = match few.unwrap_or(if product.is_sorted {
            knob("SORTED_ROWS", 32)
        } else {
            knob("MANY_ROWS", 64)
        }) {
            _ if product.is_routed() => 1,
            rows if has_unit => rows,
            rows => rows.min(GROUP),
        };
        let tiles = if rows > GROUP { knob("TILES", 2) } else { 1 };
        let ring = Ring::new(
            stack.layout,
            rows,
            stack.strips().div_ceil(along).min(knob("DEPTH", 3)),
            knob("RING", 9000),
        );
        let feed = match few {
            Some(_)
                if has_unit
                    && rows <= knob("RING_ROWS", 4)
                    && ring.bytes() <= knob("RING", 9000) =>
            {
                Feed::Ring(ring)
            }
            Some(_) if tiles * stack.layout.strip_bytes() <= knob("HELD", 4500) => Feed::Ahead,
            _ => Feed::InTurn,
        };
        Self { along, across: warps / along, tiles, rows, has_unit, feed }
    }
}

/// One launch for independent products. A pass of `few` rows has at most that power of two.
pub fn job<'a>(products: Vec<Operands>, traits: Traits, few: Option<usize>) -> Job<'a> {
    let tiles = products.iter().map(|own| own.product.slots * own.product.stack.tiles()).sum();
    let along = move |product: &Operands| few.map_or(1, |_| warps_along(product, tiles));
    let warps = products.iter().map(along).fold(knob("WARPS", 4), usize::max);
    let tiling =
        move |product: &Operands| Tiling::new(product, traits, few, [along(product), warps]);
    let steps: Vec<Option<usize>> =
        products.iter().map(|own| (!own.is_sorted).then(|| tiling(own).rows)).collect();
    let rings = products
        .iter()
        .map(|own| if let Feed::Ring(ring) = tiling(own).feed { ring.bytes() } else { 0 });
    let (ring_runs, room) = (warps * rings.fold(0, usize::max) / 16, Rc::new(OnceCell::new()));
    let classes = Class::of(products, |product| tiling(product).across * tiling(product).tiles);
    let teams = classes.into_iter().map(|class| {
        let (tiling, room) = (tiling(&class.all[0]), Rc::clone(&room));
        let room = move || *room.get_or_init(|| Shared::new(Element::Word, ring_runs));
        Team::new(class.blocks(), move |index| {
            Warp::new(&class.assign(index), tiling).multiply(&room)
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
    reader: Reader,
    lane: U,
    first_strip: U,
    /// Among the block's tiles.
    first_tile: U,
    /// The address of each of its tiles.
    addresses: Vec<U>,
}

impl<'a> Warp<'a> {
    fn new(assignment: &'a Assignment, tiling: Tiling) -> Self {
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

    fn fetch(&self, strip: U) -> Vec<Vec<U>> {
        (0..self.tiling.tiles)
            .map(|tile| self.reader.fetch(self.address(tile, strip), self.lane))
            .collect()
    }

    fn await_inputs(&self) {
        if self.assignment.like.experts.is_none() {
            await_inputs();
        }
    }

    fn multiply(&self, room: &dyn Fn() -> Shared<4>) {
        limit_registers(if matches!(self.tiling.feed, Feed::Ring(_)) {
            knob("REGS", 255)
        } else {
            255
        });
        match self.tiling.feed {
            Feed::Ring(ring) => self.multiply_from_ring(ring, room()),
            Feed::Ahead => self.multiply_from_registers(true),
            Feed::InTurn => self.multiply_from_registers(false),
        }
    }

    fn multiply_from_ring(&self, ring: Ring, room: Shared<4>) {
        let (stack, along) = (self.assignment.stack(), self.tiling.along);
        let slot = |turn: U| ring.slot(room, thread() / WARP, turn, self.lane);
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
            for turn in (ring.depth..ring.depth + knob("L2", 0))
                .filter(|turn| turn * along < stack.strips())
            {
                let strip = self.first_strip + turn * along;
                stack.buffer.far(self.address(0, strip)).prefetch(
                    self.lane.is(0) & strip.is_below(stack.strips()),
                    stack.layout.strip_bytes(),
                );
            }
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
                if knob("LATE", 0) == 1 {
                    crate::trace::start_next_kernel();
                }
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

    fn multiply_from_registers(&self, is_ahead: bool) {
        let (stack, Tiling { along, tiles, rows, .. }) = (self.assignment.stack(), self.tiling);
        let lead = if self.tiling.rows > GROUP || !is_ahead { knob("AHEAD", 1) } else { 0 };
        // The blocks for later rows find the weights in the cache anyway.
        let is_scout = if self.assignment.like.is_routed() {
            self.lane.is(0)
        } else {
            (self.lane | block()[1]).is(0)
        };
        let prefetch = |strip: U| {
            for tile in (0..tiles).filter(|_| lead > 0) {
                let wanted = is_scout & strip.is_below(stack.strips());
                stack
                    .buffer
                    .far(self.address(tile, strip))
                    .prefetch(wanted, stack.layout.strip_bytes());
            }
        };
        self.assignment.batches(rows, |count, visit| {
            let first = if is_ahead { self.fetch(self.first_strip) } else { Vec::new() };
            let held: Vec<Vec<_>> =
                first.into_iter().map(|all| all.into_iter().map(Var::new).collect()).collect();
            (0..lead).for_each(|turn| prefetch(self.first_strip + turn * along));
            self.await_inputs();
            let sums: Box<dyn WarpSums> = match self.tiling.has_unit {
                true => Box::new(UnitSums::new(tiles, rows.div_ceil(GROUP), self.lane, visit)),
                false => Box::new(PlainSums::new(
                    rows,
                    self.lane,
                    visit,
                    self.assignment.like.is_exact(),
                )),
            };
            repeat(self.first_strip, stack.strips(), along, |strip| {
                prefetch(strip + lead * along);
                let words = match is_ahead {
                    true => held.iter().map(|all| all.iter().map(Var::get).collect()).collect(),
                    false => self.fetch(strip),
                };
                if is_ahead && stack.strips() > along {
                    when((strip + along).is_below(stack.strips()), || {
                        let next = self.fetch(strip + along).concat();
                        held.iter().flatten().zip(next).for_each(|(held, word)| held.set(word));
                    });
                }
                let shares: Vec<Share> =
                    words.into_iter().map(|words| self.reader.decode(words)).collect();
                sums.add_strip(strip, &shares);
            });
            self.store(&*sums, count, visit);
        });
    }

    /// Adds up the sums of the warps that share a tile, in order, and writes them out.
    fn store(&self, sums: &dyn WarpSums, count: U, visit: &dyn Fn(U) -> Visit) {
        let (Tiling { along, across, tiles, rows, .. }, first) =
            (self.tiling, self.first_tile * TILE);
        let store = |row: U, output: U, sum: F| {
            let output = self.assignment.first_tile * TILE + output;
            when(row.is_below(count) & output.is_below(self.assignment.outputs), || {
                work(visit(row).output + output).set([sum]);
            });
        };
        if along == 1 {
            return sums.finish(&|row, output, sum| store(row, first + output, sum));
        }
        // The padding spreads a warp's rows over the banks.
        let (width, pitch) = (across * tiles * TILE, across * tiles * TILE + 4);
        let parts = Shared::<1>::new(Element::Float, along * rows * pitch);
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
