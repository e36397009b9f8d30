//! What a kernel sees of the step in progress.

use std::ops::Range;

use plait_plan::{Block, Node, Plan, RegisterId, Span, State, StateLayout, Value};

use crate::{
    buffer::Disjoint,
    schedule::{Place, Schedule},
    store::Store,
};

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row {
    pub span: usize,
    pub position: usize,
    pub token: u32,
    pub wanted: bool,
}

/// The start of an arena of state.
#[derive(Clone, Copy)]
pub struct Arena(pub *mut u8);

// SAFETY: it is only an address; `Frame` states the rules for following it.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

/// A step's rows, values, weights and state, shared by all threads.
///
/// It is made for one job. The schedule keeps that job's outputs apart from each other and from
/// every value still to be read, so threads need only keep to their own rows or columns.
pub struct Frame<'a> {
    pub plan: &'a Plan,
    pub schedule: &'a Schedule,
    pub store: &'a Store,
    pub layout: &'a StateLayout,
    pub spans: &'a [Span<'a>],
    pub rows: &'a [Row],
    pub job: Range<usize>,
    pub values: Disjoint<'a, f32>,
    /// Those of the memory that holds the blocks of `spans`, borrowed mutably for the step.
    pub arenas: &'a [Arena],
}

/// Where the first `rows` rows of a shared value are, among all values.
pub fn extent(place: Place, width: usize, rows: usize, max_rows: usize) -> Range<usize> {
    let Place::Shared(columns) = place else { panic!("a local value has only one row") };
    columns * max_rows..columns * max_rows + rows * width
}

impl<'a> Frame<'a> {
    pub fn node(&self, index: usize) -> &'a Node {
        &self.plan.nodes()[index]
    }

    #[inline]
    pub fn extent(&self, value: Value) -> Range<usize> {
        let (place, width) = (self.schedule.places[value.0], self.plan.width(value));
        extent(place, width, self.rows.len(), self.layout.settings().max_rows)
    }

    /// All rows of a value that an earlier job wrote.
    #[inline]
    pub fn input(&self, node: &Node, index: usize) -> &'a [f32] {
        let value = node.inputs[index];
        assert!(value.0 < self.job.start);
        // SAFETY: the job writes only its own values, which the schedule keeps clear of this one.
        unsafe { self.values.part(self.extent(value)) }
    }

    /// Some columns of one row of a value.
    ///
    /// # Safety
    /// The value must be one of this job's, and no one else may be using those elements.
    #[inline]
    pub unsafe fn output(&self, node: usize, row: usize, columns: Range<usize>) -> &'a mut [f32] {
        let width = self.node(node).width;
        assert!(columns.end <= width && row < self.rows.len());
        let start = self.extent(Value(node)).start + row * width;
        // SAFETY: the caller has these elements to itself.
        unsafe { self.values.part_mut(start + columns.start..start + columns.end) }
    }

    pub fn state(&self, row: usize) -> &'a State {
        self.spans[self.rows[row].span].state
    }

    /// The rows of one span.
    pub fn rows_of(&self, span: usize) -> Range<usize> {
        self.rows.partition_point(|row| row.span < span)
            ..self.rows.partition_point(|row| row.span <= span)
    }

    /// A block of one of the spans' states, or a part of one.
    ///
    /// # Safety
    /// Nothing may write to it while the result lives.
    #[inline(always)]
    pub unsafe fn block(&self, block: Block) -> &'a [u8] {
        // SAFETY: the memory handed the block out, so it lies within this arena.
        unsafe {
            std::slice::from_raw_parts(self.arenas[block.arena].0.add(block.offset), block.bytes)
        }
    }

    /// # Safety
    /// As for [`Self::block`], and nothing else may read it either.
    #[inline(always)]
    pub unsafe fn block_mut(&self, block: Block) -> &'a mut [u8] {
        let Block { arena, offset, bytes } = block;
        // SAFETY: the memory handed the block out, so it lies within this arena.
        unsafe { std::slice::from_raw_parts_mut(self.arenas[arena].0.add(offset), bytes) }
    }

    /// The block that holds some elements of a span's register.
    pub fn register(&self, span: usize, register: RegisterId, elements: Range<usize>) -> Block {
        let (all, register) = (self.spans[span].state.registers(), self.layout.register(register));
        assert!(elements.end <= register.len());
        let offset = all.offset + (register.start + elements.start) * size_of::<f32>();
        Block { offset, bytes: elements.len() * size_of::<f32>(), ..all }
    }
}
