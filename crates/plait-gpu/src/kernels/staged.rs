//! Products of many rows, whose operands meet in shared memory.

use std::array;

use super::{
    Job, Team, load_piece,
    products::{Assignment, Class, Operands, SORTED_BLOCKS, Visit},
    share::{PIECES, Reader},
    sums::{Factors, Sums, Tile},
    work,
};
use crate::{
    device::{Traits, Unit},
    trace::{
        Element, F, Halves, Piece, Role, Shared, U, Var, await_inputs, barrier, each, float,
        repeat, thread, when, word,
    },
    weights::layout::{TILE, WARP, interleave},
};

const THREADS: usize = 256;
/// Each warp unpacks one tile.
const OUTPUTS: usize = THREADS / WARP * TILE;

#[derive(Clone, Copy)]
struct Tiling {
    unit: Unit,
    rows: usize,
    /// The pieces that each thread unpacks of each output at a time.
    pieces: usize,
}

impl Tiling {
    fn new(product: &Operands, traits: Traits) -> Self {
        let unit = if product.is_exact() { Unit::None } else { traits.unit };
        let most = if product.is_sorted || unit == Unit::None { 64 } else { 128 };
        let choices =
            [(128, 2), (64, 2), (64, 1), (32, 1)].map(|(rows, pieces)| Self { unit, rows, pieces });
        let fits = |own: &Self| own.rows <= most && own.bytes() <= traits.shared_bytes;
        choices.into_iter().find(fits).unwrap_or(choices[3])
    }

    fn steps(self) -> usize {
        4 * self.pieces * Piece::LEN
    }

    /// With a table of levels, and two words for each row.
    fn bytes(self) -> usize {
        let operands = Tile::bytes(self.unit, self.rows + OUTPUTS, self.steps());
        operands + 8 * Sums::room(self.unit, THREADS) + 1024 + 8 * self.rows + 64
    }
}

/// A launch for each class, since each takes most of the shared memory.
pub fn jobs<'a>(products: Vec<Operands>, traits: Traits) -> impl Iterator<Item = Job<'a>> {
    Class::of(products, |_| OUTPUTS / TILE).into_iter().map(move |class| {
        let (tiling, is_sorted) = (Tiling::new(&class.all[0], traits), class.all[0].is_sorted);
        let team = Team::new(class.blocks(), move |index| multiply(&class.assign(index), tiling));
        Team::join("multiply_staged", THREADS, vec![team], move |shape| match is_sorted {
            true => SORTED_BLOCKS,
            false => shape.rows.div_ceil(tiling.rows),
        })
    })
}

fn multiply(assignment: &Assignment, tiling: Tiling) {
    let (Tiling { unit, rows, pieces }, stack) = (tiling, assignment.stack());
    let (exact, steps) = (assignment.like.is_exact(), tiling.steps());
    let reader = Reader::new(stack.layout, stack.buffer);
    await_inputs();
    let (lane, warp) = (thread() % WARP, thread() / WARP);
    let address = assignment.address(assignment.member(), assignment.first_tile + warp);
    let [inputs, weights] = [rows, OUTPUTS].map(|lines| Tile::new(unit, lines, steps));
    let room = Shared::new(Element::Float, Sums::room(unit, THREADS).max(1));
    // Where each row's outputs go, and the largest of its scales, to which the others are brought.
    let facts = Shared::<2>::new(Element::Word, rows);

    assignment.batches(rows, |count, visit| {
        barrier();
        each(rows, |row| {
            let (visit, largest) = (visit(row), Var::new(float(if exact { 1.0 } else { 0.0 })));
            if !exact {
                repeat(0, stack.strips(), 1, |strip| {
                    largest.update(|x| x.max((visit.scales + strip).float()))
                });
            }
            facts.at(row).store([visit.output, largest.get().bits()]);
        });
        barrier();
        let per_row = 4 * pieces;
        let (place, turns) = (thread() % per_row, (rows * per_row).div_ceil(THREADS));
        let own: Vec<U> =
            (0..turns).map(|turn| thread() / per_row + turn * THREADS / per_row).collect();
        let visits: Vec<_> = own.iter().map(|&row| visit(row)).collect();
        let fetch = |strip: U, part: usize| -> Vec<Piece> {
            let piece = visits.iter().map(|visit| match exact {
                true => {
                    let first = visit.input + (strip * 64 + place % 4 * 16 + place / 4 * 2);
                    Piece::Floats(interleave(load_piece(first.skip(2 * pieces * part))))
                }
                false => Piece::from_words(
                    (visit.input + (strip * WARP + place)).skip(per_row * part).load(),
                ),
            });
            piece.collect()
        };

        let sums = Sums::new(unit, [rows, OUTPUTS], room);
        repeat(0, stack.strips(), 1, |strip| {
            let share = reader.load(address + strip * reader.strip_size(), lane);
            let mut fetched = fetch(strip, 0);
            let factor = |(visit, row): (&Visit, &U)| {
                let factor = (visit.scales + strip).float() / facts.at(row.min(rows - 1)).get()[1];
                Halves::new(factor, factor)
            };
            let factors: Vec<Halves> =
                visits.iter().zip(&own).filter(|_| !exact).map(factor).collect();
            for part in 0..PIECES / pieces {
                barrier();
                for (half, piece) in
                    (0..2).flat_map(|half| (0..pieces).map(move |piece| (half, piece)))
                {
                    let line = warp * TILE + lane / 4 + 8 * half;
                    let unpacked = share.piece(half, part * pieces + piece, exact);
                    weights.put(line, lane % 4 + 4 * piece, unpacked);
                }
                for (turn, (&row, &piece)) in own.iter().zip(&fetched).enumerate() {
                    let scaled =
                        |&factor: &Halves| Piece::Halves(piece.halves().map(|x| x.times(factor)));
                    when(row.is_below(rows), || {
                        inputs.put(row, place, factors.get(turn).map_or(piece, scaled))
                    });
                }
                if (part + 1) * pieces < PIECES {
                    fetched = fetch(strip, part + 1);
                }
                barrier();
                sums.add(Factors { left: (&inputs, 0), right: (&weights, Role::Right), steps });
            }
        });

        sums.visit(false, |row, column, pair| {
            let ([output, scale], column) =
                (facts.at(row).load(), assignment.first_tile * TILE + column);
            let pair: [F; 2] = array::from_fn(|at| pair[at] * scale.to_float_bits());
            for (at, sum) in pair.into_iter().enumerate() {
                let is_real = row.is_below(count) & (column + at).is_below(assignment.outputs);
                when(is_real, || work(output + column + word(at)).set([sum]));
            }
            pair
        });
    });
}
