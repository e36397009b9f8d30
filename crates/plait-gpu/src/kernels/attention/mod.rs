//! Softmax attention, a tile of entries at a time.
//!
//! In a pass of many rows, a block takes several rows. In a pass of few, each row's entries are
//! shared among several blocks in a way that depends on its position alone, and merged afterwards.

mod block;
mod partials;
mod reach;

pub use partials::Partials;
use plait_plan::{Attention, CacheFormat, StateLayout, Visible};
use reach::{Lines, Reach};

use self::block::Block;
use super::{
    Job, Setting,
    scores::{THREADS, Tiling},
};
use crate::{
    device::{Traits, Unit},
    graph::Node,
    tables::{Row, Run, Shape},
    trace::{U, await_inputs, block, blocks, when, word},
};

/// About as many blocks as a large device runs at once.
const BUSY_BLOCKS: usize = 264;
const MOST_SHARES: usize = 64;

/// How blocks are laid over an attention.
#[derive(Clone, Copy)]
pub struct Division {
    tiling: Tiling,
    /// A block's heads and rows.
    heads: usize,
    rows: usize,
    /// The blocks for the query heads of one key head.
    parts: usize,
    pub partials: Option<Partials>,
}

impl Division {
    /// For queries and a selection of these `widths`.
    pub fn new(
        op: &Attention,
        widths: &[usize],
        layout: &StateLayout,
        traits: Traits,
        is_few: bool,
    ) -> Self {
        let formats = op.sources.iter().map(|source| layout.log(source.keys).1);
        let is_exact =
            layout.settings().exact || formats.into_iter().any(|format| format == CacheFormat::F32);
        let unit = if is_exact { Unit::None } else { traits.unit };
        let (group, is_alone) = (op.heads / op.kv_heads, is_few || widths.len() > 1);
        let lines = if is_few {
            16
        } else if is_alone {
            group
        } else {
            64
        };
        let tiling =
            Tiling::new(unit, traits.shared_bytes, lines, [widths[0] / op.heads, op.value_width]);
        let heads = group.min(tiling.lines);
        let (rows, parts) =
            (if is_alone { 1 } else { tiling.lines / heads }, group.div_ceil(heads));
        let tiles = op.sources.iter().map(|source| {
            let (log, _) = layout.log(source.keys);
            let most = match source.visible {
                Visible::Selected(run) => widths[1].saturating_mul(run),
                _ => log.window.unwrap_or(usize::MAX),
            };
            most.div_ceil(tiling.entries).min(MOST_SHARES)
        });
        let shares = (BUSY_BLOCKS / (op.kv_heads * parts)).clamp(4, MOST_SHARES).min(tiles.sum());
        let partials =
            is_few.then_some(Partials { heads: op.heads, shares, width: op.value_width });
        Self { tiling, heads, rows, parts, partials }
    }
}

pub fn job<'a>(
    setting: Setting<'a>,
    node: &'a Node,
    op: &'a Attention,
    division: Division,
) -> Job<'a> {
    let (height, Division { rows, partials, .. }) = (op.kv_heads * division.parts, division);
    let grid = move |shape: Shape| match partials {
        Some(partials) => [partials.shares, height, shape.rows],
        None => [height, shape.longest.div_ceil(rows), shape.runs],
    };
    Job::new("attend", THREADS, grid, move || {
        let [x, y, z] = block();
        let (first_row, rows, part) = match partials {
            Some(_) => (z, word(1), y),
            None => {
                // The last rows have the most to do, so they start first.
                let (run, skipped) = (Run::load(z), (blocks()[1] - y - 1) * rows);
                (run.row(skipped.min(run.len - 1)), run.len.saturating_sub(skipped).min(rows), x)
            }
        };
        let row = Row::load(first_row);
        let (kv_head, group) = (part / division.parts, op.heads / op.kv_heads);
        let skipped = part % division.parts * division.heads;
        let lines = Lines {
            first_row,
            rows,
            first_head: kv_head * group + skipped,
            heads: (word(group) - skipped).min(division.heads),
            per_row: division.heads,
        };
        let selection =
            node.inputs.get(1).map(|_| (setting.input(node, 1), setting.input_width(node, 1)));
        let reach =
            |source| Reach::new(setting, op, source, division, (row, lines, kv_head), selection);
        let reaches: Vec<Reach> = op.sources.iter().map(reach).collect();
        let tiles = reaches.iter().fold(word(0), |tiles, reach| tiles + reach.tiles);
        let (per_share, share) = match partials {
            Some(partials) => (tiles.div_ceil(partials.shares).max(1), x),
            None => (tiles.max(1), word(0)),
        };
        let used = tiles.div_ceil(per_share).max(1);
        await_inputs();
        when(share.is_below(used) & word(0).is_below(rows), || {
            let block = Block::new(setting, node, op, division.tiling, lines, share);
            let mut first = word(0);
            for reach in &reaches {
                let bound = |share: U| (share * per_share).saturating_sub(first).min(reach.tiles);
                block.attend(reach, bound(share), bound(share + 1), first);
                first = first + reach.tiles;
            }
            block.finish(node.rows(), partials, share, used);
        });
    })
}
