//! All of a plan's matrices, packed into one allocation.

use std::{collections::HashMap, ops::Range, sync::Arc};

use memmap2::MmapMut;
use plait_plan::{Node, Op, Plan, Result};

use crate::{
    buffer::{Disjoint, nth, reserve},
    matmul::{Tiled, Weights},
    simd::{CACHE_LINE, Simd},
    workspace::Workers,
};

/// Packing goes in pieces of about this size, after each of which the stored pages are let go.
const PIECE_BYTES: usize = 2 << 20;

/// A matrix and, unless it stays as stored, its place in the allocation.
struct Entry {
    tiled: Tiled,
    place: Option<Range<usize>>,
    /// Whether the place is that of another entry with the same matrix.
    is_shared: bool,
}

/// A plan's nodes, and then its head's.
fn all_nodes(plan: &Plan) -> impl Iterator<Item = &Node> {
    plan.nodes().iter().chain(plan.head().into_iter().flat_map(Plan::nodes))
}

/// Where each matrix will go.
pub struct Placement {
    /// Per node: a table, a product's groups, or each expert's gate, up and down.
    nodes: Vec<Vec<Entry>>,
    packed_bytes: usize,
}

impl Placement {
    pub fn new<S: Simd>(s: S, plan: &Plan, exact: bool, stream_experts: bool) -> Self {
        let mut this = Self { nodes: Vec::new(), packed_bytes: 0 };
        let mut first_users: HashMap<&str, usize> = HashMap::new();
        for (index, node) in all_nodes(plan).enumerate() {
            let matrices = match &node.op {
                Op::Linear { weights, groups } => {
                    let rows = weights.rows() / groups;
                    (0..*groups).map(|group| weights.slice_rows(nth(group, rows))).collect()
                }
                op => op.matrices().into_iter().cloned().collect::<Vec<_>>(),
            };
            let mapped = match node.op {
                Op::Embed(_) => true,
                Op::Experts(_) => stream_experts,
                _ => false,
            };
            let first_user = match &node.op {
                Op::Linear { weights, .. } => *first_users.entry(weights.name()).or_insert(index),
                _ => index,
            };
            let entries = matrices.into_iter().enumerate().map(|(rank, matrix)| {
                let twin = this.nodes.get(first_user).and_then(|entries| entries.get(rank));
                let shared =
                    twin.filter(|t| t.tiled.matrix.is(&matrix)).and_then(|t| t.place.clone());
                let (tiled, is_shared) = (Tiled::new(s, matrix, exact), shared.is_some());
                let place = if mapped { None } else { shared.or_else(|| Some(this.place(&tiled))) };
                Entry { tiled, place, is_shared }
            });
            let entries = entries.collect();
            this.nodes.push(entries);
        }
        this.share_tied_tables(plan);
        this
    }

    fn place(&mut self, tiled: &Tiled) -> Range<usize> {
        let start = self.packed_bytes.next_multiple_of(CACHE_LINE);
        self.packed_bytes = start + tiled.blocks * tiled.block_bytes;
        start..self.packed_bytes
    }

    fn share_tied_tables(&mut self, plan: &Plan) {
        for (index, node) in all_nodes(plan).enumerate() {
            let Op::Embed(table) = &node.op else { continue };
            let mut twins =
                self.nodes.iter().flatten().filter(|entry| entry.tiled.matrix.is(table));
            self.nodes[index][0].place = twins.find_map(|entry| entry.place.clone());
            self.nodes[index][0].is_shared = true;
        }
    }

    /// The memory that the weights will hold.
    pub fn resident_bytes(&self) -> usize {
        self.packed_bytes
    }

    /// The stores of the plan and of its head.
    pub fn pack<S: Simd>(
        mut self,
        s: S,
        plan: &Plan,
        workers: &mut Workers<S>,
    ) -> Result<[Store; 2]> {
        let mut memory = reserve(self.packed_bytes)?;
        let mut pieces = Vec::new();
        for Entry { tiled, place, .. } in self.nodes.iter().flatten().filter(|e| !e.is_shared) {
            let Some(place) = place else { continue };
            let blocks = tiled.blocks;
            let step = PIECE_BYTES.div_ceil(tiled.block_bytes);
            let ranges = (0..blocks).step_by(step).map(|first| first..blocks.min(first + step));
            pieces.extend(ranges.map(|blocks| (tiled, place.start, blocks)));
        }
        let target = Disjoint::new(&mut memory);
        workers.run(pieces.len(), &|piece, workspace| {
            let (tiled, start, blocks) = pieces[piece].clone();
            for block in blocks.clone() {
                let bytes = nth(block, tiled.block_bytes);
                // SAFETY: places do not overlap, and each block of one belongs to one piece.
                let out = unsafe { target.part_mut(start + bytes.start..start + bytes.end) };
                tiled.pack_block(s, block, &mut workspace.matmul, out);
            }
            // Reading a page maps its neighbours too, so the piece before goes once more.
            let behind = blocks.start.saturating_sub(blocks.len());
            tiled.matrix.release_rows(tiled.rows_of(behind..blocks.end));
        });
        for (Tiled { matrix, .. }, _, _) in pieces.iter().filter(|(_, _, blocks)| blocks.start == 0)
        {
            matrix.release_rows(0..matrix.rows());
        }
        let (head, memory) = (self.nodes.split_off(plan.nodes().len()), Arc::new(memory));
        Ok([self.nodes, head].map(|nodes| Store { nodes, memory: Arc::clone(&memory) }))
    }
}

/// The weights, ready for the kernels.
pub struct Store {
    nodes: Vec<Vec<Entry>>,
    memory: Arc<MmapMut>,
}

impl Store {
    /// One of a node's matrices, in the order of [`Placement::nodes`].
    #[inline]
    pub fn weights(&self, node: usize, index: usize) -> Weights<'_> {
        let Entry { tiled, place, .. } = &self.nodes[node][index];
        Weights { tiled, packed: place.clone().map(|place| &self.memory[place]) }
    }
}
