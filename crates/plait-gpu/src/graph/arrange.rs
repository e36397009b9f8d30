//! Giving each node its turn and its memory.
//!
//! Heavy nodes go as early as they can, which brings independent products into one launch. Row-wise
//! nodes go as late as they can, which brings them into the kernel that needs their result.

use plait_plan::{Op, RegisterId, StateLayout};
use range_alloc::RangeAllocator;

use super::{Graph, Node, Precision, Slot, Task};
use crate::{
    constants::Constants,
    kernels::{Rows, commit::History, select, unpack},
    trace::Piece,
    weights::layout::STRIP,
};

/// Values start on cache lines.
const ALIGNMENT: usize = 64;
const WIDE_ROW: usize = 8192;

impl Node {
    /// Whether a row-wise reader can compute it on the spot.
    fn is_inline(&self) -> bool {
        matches!(self.task, Task::Row(_) | Task::Fold | Task::Merge(_)) && !self.is_eager()
    }

    /// Whether it is row-wise, but too slow to hold up the work that reads it.
    fn is_eager(&self) -> bool {
        matches!(self.task, Task::Row(Op::Sinkhorn(_)))
    }

    /// The slots that must pass between an `input` and this node.
    fn gap(&self, input: &Node, is_few: bool) -> usize {
        // One block sums a whole row, and with few rows, it would be slow to compute a wide one too.
        if is_few && matches!(&self.task, Task::Row(Op::Norm(norm)) if norm.part > WIDE_ROW) {
            return 1;
        }
        let is_row_wise =
            matches!(self.task, Task::Row(_) | Task::Fold | Task::Encode(_) | Task::Peaks);
        usize::from(!(is_row_wise && self.history().is_none() && input.is_inline()))
    }

    /// The register that is to hold its input's latest rows.
    fn history(&self) -> Option<RegisterId> {
        match self.task {
            Task::Row(Op::Convolve { history: register, .. } | Op::Keep(register)) => {
                Some(register)
            }
            _ => None,
        }
    }
}

impl Graph {
    pub(super) fn arrange(&mut self, layout: &StateLayout, constants: &mut Constants) {
        self.take_turns();
        let last = self.nodes.iter().map(|node| node.slot).max().unwrap_or(0) + 1;
        self.slots.resize_with(last + 1, Slot::default);
        // A pass of few rows may be a draft, so it changes histories last, and keeps what it takes
        // to change any state later.
        let (is_few, mut histories) = (self.is_few(), vec![Vec::new(); last + 1]);
        let mut needed_until: Vec<usize> = self.nodes.iter().map(|node| node.slot).collect();
        for (index, node) in self.nodes.iter().enumerate() {
            self.slots[node.slot].nodes.push(index);
            let is_replayed = node.history().is_some() || matches!(node.task, Task::Recur(_));
            let until = if is_few && is_replayed {
                last
            } else {
                node.slot + usize::from(node.history().is_some())
            };
            node.inputs
                .iter()
                .for_each(|&input| needed_until[input] = needed_until[input].max(until));
            histories[until]
                .extend(node.history().map(|register| (node.inputs[0], layout.register(register))));
        }
        self.outputs.iter().chain(&self.carried).for_each(|&value| needed_until[value] = last);
        self.allocate(&needed_until, layout);

        for (slot, histories) in self.slots.iter_mut().zip(histories) {
            let list = histories.into_iter().filter(|(_, register)| !register.is_empty()).map(
                |(input, register)| {
                    let (Rows { start, stride }, width) =
                        (self.nodes[input].rows(), self.nodes[input].width);
                    let [start, stride, depth, register, width] =
                        [start, stride, register.len() / width, register.start, width]
                            .map(|field| field as u32);
                    History { start, stride, register, width, depth }
                },
            );
            let list: Vec<History> = list.collect();
            let widest = list.iter().map(|history| history.width as usize).max();
            slot.histories = widest
                .map(|widest| (constants.push(bytemuck::cast_slice(&list)), list.len(), widest));
        }
    }

    fn take_turns(&mut self) {
        let (is_few, nodes) = (self.is_few(), &mut self.nodes);
        let needs = |nodes: &[Node], index: usize| -> Vec<(usize, usize)> {
            let node = &nodes[index];
            let inputs = node.inputs.iter().map(|&input| (input, node.gap(&nodes[input], is_few)));
            inputs.chain(node.after.iter().map(|&writer| (writer, 1))).collect()
        };
        for index in 0..nodes.len() {
            let first = usize::from(!matches!(nodes[index].task, Task::Given));
            let slots = needs(nodes, index).into_iter().map(|(need, gap)| nodes[need].slot + gap);
            nodes[index].slot = slots.fold(first, usize::max);
        }
        let mut latest = vec![usize::MAX; nodes.len()];
        for index in (0..nodes.len()).rev() {
            let can_wait = nodes[index].is_inline() || matches!(nodes[index].task, Task::Encode(_));
            if can_wait && latest[index] != usize::MAX {
                nodes[index].slot = latest[index];
            }
            for (need, gap) in needs(nodes, index) {
                // What a pool reads is logged at once, or it would take a launch of its own.
                let is_pooled = matches!(nodes[index].task, Task::Row(Op::Pool(_)));
                latest[need] = latest[need].min(if is_pooled {
                    nodes[need].slot
                } else {
                    nodes[index].slot - gap
                });
            }
        }
    }

    /// The words between a node's rows, and any more that it takes.
    fn size(node: &Node) -> (usize, usize) {
        let (row, extra) = match node.task {
            Task::Encode(encoding) if encoding.precision == Precision::Half => {
                // Rows start on cache lines, since products read them 64 bytes at a time.
                ((encoding.scales_start() + node.width / STRIP).next_multiple_of(32), 0)
            }
            Task::Encode(encoding) => (encoding.scales_start(), 0),
            Task::Sort { experts } => (node.width, 2 * experts),
            _ => (node.width, 0),
        };
        (row.next_multiple_of(Piece::LEN), extra)
    }

    fn scratch(&self, node: &Node, layout: &StateLayout) -> usize {
        match (&node.task, node.inputs.first().map(|&input| &self.nodes[input].task)) {
            (Task::Select(op), _) => {
                let (rows, stride) = select::batch(op, layout, self.capacity);
                rows * stride
            }
            (Task::Product(product), Some(Task::Encode(encoding)))
                if encoding.precision == Precision::Brain =>
            {
                unpack::brain_words(&product.stack)
            }
            _ => 0,
        }
    }

    fn allocate(&mut self, needed_until: &[usize], layout: &StateLayout) {
        let mut room = RangeAllocator::new(self.end..usize::MAX / 2);
        let mut frees = vec![Vec::new(); self.slots.len()];
        for slot in 0..self.slots.len() {
            let mut end = self.end;
            let mut take = |words: usize, until: usize| {
                let range = room
                    .allocate_range(words.max(1).next_multiple_of(ALIGNMENT))
                    .expect("there is no limit");
                end = end.max(range.end);
                frees[until].push(range.clone());
                range.start
            };
            let own = self.slots[slot].nodes.clone();
            let scratch = own.iter().map(|&index| self.scratch(&self.nodes[index], layout)).max();
            for index in own {
                let node = &mut self.nodes[index];
                if node.width > 0 && (needed_until[index] > slot || !node.is_inline()) {
                    let (stride, extra) = Self::size(node);
                    node.place = Some(Rows {
                        start: take(stride * self.capacity + extra, needed_until[index]),
                        stride,
                    });
                }
            }
            self.slots[slot].scratch = take(scratch.unwrap_or(0), slot);
            self.end = end;
            frees[slot].drain(..).for_each(|range| room.free_range(range));
        }
    }
}
