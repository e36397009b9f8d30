//! One launch for all the work on single rows that falls between two heavier kernels.
//!
//! Each value that has to be stored asks its inputs for just the columns that it needs, and they
//! ask theirs, so whatever lies between two stored values stays in registers.

mod evaluate;
mod functions;

use std::{array, collections::BTreeSet};

use evaluate::Evaluator;
pub use functions::activate;
use plait_plan::{Op, PEAK_RUN};

use super::{Job, Rows, Setting, Team, logs::LogView, route, store_piece, work};
use crate::{
    graph::{Encoding, Node, Precision, Task},
    tables::Row,
    trace::{B, F, Piece, U, await_inputs, block, float, reduce, thread, threads, when, word},
    weights::layout::{STRIP, WARP, interleave},
};

const LEAST_THREADS: usize = 128;
const MOST_THREADS: usize = 512;

/// Values of one width that are computed together.
struct Group {
    width: usize,
    roots: Vec<usize>,
    /// The roots and every node that is computed on the way to them.
    nodes: BTreeSet<usize>,
}

impl Group {
    fn new(setting: Setting, root: usize) -> Self {
        let (all, mut nodes, mut open) = (&setting.graph.nodes, BTreeSet::new(), vec![root]);
        while let Some(index) = open.pop() {
            if nodes.insert(index) {
                open.extend(
                    all[index].inputs.iter().filter(|&&input| all[input].slot == all[root].slot),
                );
            }
        }
        let width = match all[root].task {
            Task::Row(Op::Append(_)) | Task::Peaks => setting.input_width(&all[root], 0),
            _ => all[root].width,
        };
        Self { width, roots: vec![root], nodes }
    }

    /// Whether no thread needs another's numbers.
    fn is_solitary(&self, setting: Setting) -> bool {
        self.nodes.iter().all(|&index| match &setting.graph.nodes[index].task {
            Task::Row(op) => !matches!(op, Op::Norm(_) | Op::Sum(_) | Op::Append(_)),
            task => matches!(task, Task::Fold),
        })
    }

    /// The widest row that it has to sum over.
    fn widest_sum(&self, setting: Setting) -> Option<usize> {
        let sums = self.nodes.iter().filter_map(|&index| match &setting.graph.nodes[index] {
            Node { task: Task::Row(Op::Norm(norm)), width, .. } if norm.part == *width => {
                Some(*width)
            }
            _ => None,
        });
        sums.max()
    }
}

/// The launch for these nodes of one slot.
pub fn job<'a>(setting: Setting<'a>, nodes: &[usize]) -> Option<Job<'a>> {
    let (all, mut groups, mut teams) = (&setting.graph.nodes, Vec::<Group>::new(), Vec::new());
    for &index in nodes {
        match &all[index].task {
            Task::Route(op) => {
                teams.push(Team::new(1, move |_| route::choose(setting, &all[index], op)))
            }
            Task::Row(Op::Keep(_)) => {}
            Task::Row(_) | Task::Fold | Task::Merge(_) | Task::Encode(_) | Task::Peaks
                if all[index].is_root() =>
            {
                let mut group = Group::new(setting, index);
                let (width, own) = (group.width, group.nodes.clone());
                for other in groups
                    .extract_if(.., |other| other.width == width && !other.nodes.is_disjoint(&own))
                {
                    group.roots.extend(other.roots);
                    group.nodes.extend(other.nodes);
                }
                groups.push(group);
            }
            _ => {}
        }
    }
    let widest = groups.iter().filter_map(|group| group.widest_sum(setting)).max().unwrap_or(0);
    // A merge reads so much for each thread that it should be spread over many blocks.
    let merges = nodes.iter().any(|&index| matches!(all[index].task, Task::Merge(_)));
    let least = match () {
        _ if !teams.is_empty() => 2 * LEAST_THREADS,
        _ if merges => WARP,
        _ => LEAST_THREADS,
    };
    let threads = widest.div_ceil(Piece::LEN).next_power_of_two().clamp(least, MOST_THREADS);
    teams.extend(groups.into_iter().map(|group| {
        let turns = group.width.div_ceil(threads * Piece::LEN);
        // A sum over the row would be repeated by each block that shared the row.
        let blocks = if group.widest_sum(setting).is_some() && turns <= 4 { 1 } else { turns };
        Team::new(blocks, move |index| {
            let work = || compute(setting, &group, index, turns / blocks);
            // Idle threads would otherwise repeat the others' work, and slow them.
            let is_busy = || (thread() * Piece::LEN).is_below(group.width);
            if group.is_solitary(setting) { when(is_busy(), work) } else { work() }
        })
    }));
    (!teams.is_empty()).then(|| Team::join("rows", threads, teams, |shape| shape.rows))
}

/// A block's work: this many pieces for each thread.
fn compute(setting: Setting, group: &Group, index: U, turns: usize) {
    let (nodes, row) = (&setting.graph.nodes, block()[1]);
    let facts = Row::load(row);
    let mut evaluator = Evaluator::new(setting, &group.nodes, (row, facts), index);
    let entry = |node: &Node| {
        let Task::Row(Op::Append(log)) = node.task else { return None };
        let view = LogView::new(setting.layout, log, facts, setting.graph.is_few());
        let writes = ((facts.position + 1) % view.log.stride).is(0);
        Some((view, view.entry(facts.position / view.log.stride, writes), writes))
    };
    let entries: Vec<_> = group.roots.iter().map(|&root| entry(&nodes[root])).collect();
    await_inputs();

    // Nothing is stored until everything is loaded, so that the loads can overlap.
    let mut results = Vec::new();
    let is_whole = group.width <= turns * threads() * Piece::LEN;
    for turn in 0..turns {
        let first =
            if is_whole { thread() + turn * threads() } else { index * threads() + thread() };
        let columns = evaluator.piece(first, group.width, is_whole.then_some(turn));
        for (&root, entry) in group.roots.iter().zip(&entries) {
            let piece = evaluator.root(root, columns, group.width);
            results.push((&nodes[root], first * Piece::LEN, piece, entry));
        }
    }
    for (node, column, piece, entry) in results {
        let is_real = column.is_below(group.width);
        match (&node.task, entry) {
            (_, &Some((view, entry, writes))) => view.write(entry, column, piece, is_real & writes),
            (Task::Encode(encoding), _) => {
                encode(*encoding, node.rows().row(row), column, piece, is_real)
            }
            (Task::Peaks, _) => peak(node.rows(), column, piece, group.width),
            _ => when(is_real, || store_piece(work(node.rows().row(row) + column), piece)),
        }
    }
}

/// Writes a piece in the form that products read.
fn encode(encoding: Encoding, row: U, column: U, piece: [F; 8], is_real: B) {
    // The four shares of a strip take turns, a piece at a time.
    let (strip, share, turn) = (column / STRIP, column % STRIP / 64, column % 64 / Piece::LEN);
    let place = || work(row) + (strip * WARP + turn * 4 + share);
    match encoding.precision {
        Precision::Single => when(is_real, || store_piece(work(row + column), piece)),
        Precision::Brain => {
            when(is_real, || place().store(Piece::Floats(interleave(piece)).brain_words()))
        }
        Precision::Half => {
            // A power of two brings the strip's peak to between 16 and 32, which leaves room for
            // sums of products. The limits keep the ratio of any two scales finite.
            let peak = reduce(
                piece.into_iter().fold(float(0.0), |peak, x| peak.max(x.abs())),
                WARP,
                F::max,
            );
            let exponent = (peak.bits() >> 23).max(127 - 40).min(127 + 60) - 4;
            let inverse = ((word(2 * 127) - exponent) << 23).to_float_bits();
            when(is_real, || {
                place().store(Piece::Floats(interleave(piece).map(|x| x * inverse)).words());
                let scale = work(row + encoding.scales_start() + strip);
                when((column % STRIP).is(0), || scale.store([exponent << 23]));
            });
        }
    }
}

/// Writes the highest of each run of logits, or NaN if one of them is not finite.
fn peak(output: Rows, column: U, piece: [F; 8], width: usize) {
    let own: [F; 8] = array::from_fn(|at| (column + at).is_below(width).float(piece[at], f32::MIN));
    let largest =
        own.into_iter().map(|x| x.abs().bits()).reduce(U::max).expect("a piece has numbers");
    let highest = own.into_iter().reduce(F::max).expect("a piece has numbers");
    let flagged =
        largest.is_below(f32::INFINITY.to_bits()).word(highest.bits(), f32::NAN.to_bits());
    let merge = |a: F, b: F| {
        let is_bad = a.bits().is(f32::NAN.to_bits()) | b.bits().is(f32::NAN.to_bits());
        is_bad.word(f32::NAN.to_bits(), a.max(b).bits()).to_float_bits()
    };
    let peak = reduce(flagged.to_float_bits(), PEAK_RUN / Piece::LEN, merge);
    when((column % PEAK_RUN).is(0) & column.is_below(width), || {
        work(output.row(block()[1]) + column / PEAK_RUN).set([peak]);
    });
}
