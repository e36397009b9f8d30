//! Which queries a block has, and which entries they see.

use plait_plan::{Attention, Source, Visible};

use super::Division;
use crate::{
    kernels::{
        Rows, Setting,
        logs::LogView,
        scores::{Columns, Entries, Tiling},
        work,
    },
    tables::Row,
    trace::{B, Piece, U, word},
};

/// The queries of a block.
#[derive(Clone, Copy)]
pub struct Lines {
    pub first_row: U,
    pub rows: U,
    pub first_head: U,
    pub heads: U,
    pub per_row: usize,
}

impl Lines {
    /// A line's row among the block's, its head, and whether it is real or repeats another.
    pub fn find(self, line: U) -> (U, U, B) {
        let (row, head) = (line / self.per_row, line % self.per_row);
        let is_real = row.is_below(self.rows) & head.is_below(self.heads);
        (row.min(self.rows - 1), self.first_head + head.min(self.heads - 1), is_real)
    }
}

/// The entries of one source that a block's rows see.
pub struct Reach {
    pub visible: Visible,
    pub keys: Columns,
    pub values: Columns,
    position: U,
    /// From the first row's first entry to the last row's end.
    pub bounds: [U; 2],
    /// Where the row's selection starts, and its width.
    selection: Option<(U, usize)>,
    pub tiles: U,
}

impl Reach {
    pub fn new(
        setting: Setting,
        op: &Attention,
        source: &Source,
        division: Division,
        (row, lines, kv_head): (Row, Lines, U),
        selection: Option<(Rows, usize)>,
    ) -> Self {
        let columns = |log, width: usize| {
            let view = LogView::new(setting.layout, log, row, division.partials.is_some());
            let apart = view.log.width / op.kv_heads;
            let is_aligned = (apart | width).is_multiple_of(Piece::LEN);
            Columns { view, first: kv_head * apart, width, is_aligned }
        };
        let mut reach = Self {
            visible: source.visible,
            keys: columns(source.keys, division.tiling.width),
            values: columns(source.values, op.value_width),
            position: row.position,
            bounds: [word(0); 2],
            selection: selection.map(|(rows, width)| (rows.row(lines.first_row), width)),
            tiles: word(0),
        };
        reach.bounds = [reach.logged(word(0))[0], reach.logged(lines.rows.max(1) - 1)[1]];
        let count = match (source.visible, selection) {
            (Visible::Selected(run), Some((_, width))) => {
                (reach.bounds[1].div_ceil(run) + 1).min(width) * run
            }
            _ => reach.bounds[1].saturating_sub(reach.bounds[0]),
        };
        Self { tiles: count.div_ceil(division.tiling.entries), ..reach }
    }

    /// The entries that one of the block's rows sees, before any selection.
    pub fn logged(&self, row: U) -> [U; 2] {
        let (view, position) = (self.keys.view, self.position + row);
        let [start, end] = view.visible(position);
        [start, if self.visible == Visible::Earlier { position / view.log.stride } else { end }]
    }

    /// What this thread loads of a tile, if that is below `end`.
    pub fn entries(&self, tiling: Tiling, tile: U, end: U) -> Entries {
        let entries = tiling.places().into_iter().map(|place| {
            let slot = tile * tiling.entries + place;
            let (index, is_chosen) = match (self.visible, self.selection) {
                (Visible::Selected(run), Some((first, width))) => {
                    let [chosen] = work(first + (slot / run).min(width - 1)).get();
                    let is_chosen = (slot / run).is_below(width) & !chosen.is_below(0.0);
                    (chosen.to_word() * run + slot % run, is_chosen & tile.is_below(end))
                }
                _ => (self.bounds[0] + slot, tile.is_below(end)),
            };
            (index, is_chosen & is_within(index, self.bounds))
        });
        entries.collect()
    }
}

pub fn is_within(index: U, [start, end]: [U; 2]) -> B {
    index.is_below(end) & !index.is_below(start)
}
