//! What a kernel sees of the step in progress.

use std::ops::Range;

use plait_plan::{
    Block, DRAFT_STEP_ROWS, LogId, Node, Plan, RegisterId, Span, State, StateLayout, Value,
};

use crate::{
    buffer::Disjoint,
    schedule::{Place, Schedule},
    store::Store,
};

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row {
    pub span: usize,
    /// Its place among the span's tokens.
    pub index: usize,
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
    pub shape: Shape,
    pub drafted: &'a Drafted,
    /// Holds the entries that draft rows append, where [`Self::drafted`] says.
    pub draft_entries: Disjoint<'a, u8>,
    /// Whether an accepted draft is being written to its state, with no use for outputs.
    pub replaying: bool,
    /// The hidden row that a head's guess starts from.
    pub recalled: &'a [f32],
}

/// Per log, where the first draft row's entry starts; then the size of them all.
pub struct Drafted(Vec<usize>);

impl Drafted {
    pub fn new(plan: &Plan, layout: &StateLayout) -> Self {
        let mut starts = vec![0];
        for (log, format) in (0..plan.logs().len()).map(|id| layout.log(LogId(id))) {
            starts.push(starts[starts.len() - 1] + DRAFT_STEP_ROWS * format.entry_bytes(log.width));
        }
        Self(starts)
    }

    pub fn bytes(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    fn entry(&self, log: LogId, slot: usize) -> Range<usize> {
        let (start, bytes) = (self.0[log.0], (self.0[log.0 + 1] - self.0[log.0]) / DRAFT_STEP_ROWS);
        start + slot * bytes..start + (slot + 1) * bytes
    }
}

/// Which rows of the shared values are meant.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// The rows that each value has room for: those that the step began with.
    pub room: usize,
    pub first: usize,
    pub rows: usize,
}

impl Shape {
    /// Where those rows of a value are, among all values.
    #[inline]
    pub fn extent(self, plan: &Plan, schedule: &Schedule, value: Value) -> Range<usize> {
        let Place::Shared(columns) = schedule.places[value.0] else {
            panic!("a local value has one row")
        };
        let start = columns * self.room + self.first * plan.width(value);
        start..start + self.rows * plan.width(value)
    }
}

impl<'a> Frame<'a> {
    pub fn node(&self, index: usize) -> &'a Node {
        &self.plan.nodes()[index]
    }

    #[inline]
    pub fn extent(&self, value: Value) -> Range<usize> {
        self.shape.extent(self.plan, self.schedule, value)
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

    /// Whether a row's token comes right after the previous row's.
    pub fn follows_previous(&self, row: usize) -> bool {
        let Row { span, index, .. } = self.rows[row];
        row > 0
            && self.rows[row - 1].span == span
            && self.spans[span].parent(index) == Some(self.rows[row - 1].index)
    }

    /// The index of the token `back` positions before a row's, within the same span.
    #[inline]
    pub fn ancestor(&self, row: usize, back: usize) -> usize {
        let Row { span, index, .. } = self.rows[row];
        match self.spans[span].parents {
            None => index - back,
            Some(_) => self.spans[span].lineage(index).nth(back).expect("a token of the span"),
        }
    }

    /// Where a log's entry is kept, if a token of a row's draft wrote it.
    #[inline(always)]
    fn draft_entry(&self, row: usize, log: LogId, entry: usize) -> Option<Range<usize>> {
        let Row { span, position, .. } = self.rows[row];
        self.spans[span].parents?;
        let writer = (entry + 1) * self.layout.log(log).0.stride - 1;
        let before: usize = self.spans[..span].iter().map(|span| span.tokens.len()).sum();
        let slot = || before + self.ancestor(row, position - writer);
        (writer >= self.state(row).position()).then(|| self.drafted.entry(log, slot()))
    }

    /// An entry of a log, as a row sees it.
    ///
    /// # Safety
    /// The job must not append.
    #[inline(always)]
    pub unsafe fn entry(&self, row: usize, log: LogId, entry: usize) -> &'a [u8] {
        // SAFETY: nothing else writes to entries.
        unsafe {
            match self.draft_entry(row, log, entry) {
                Some(bytes) => self.draft_entries.part(bytes),
                None => self.block(self.state(row).entry(log, entry)),
            }
        }
    }

    /// Entries in one page of a log, unless the row's draft wrote some of them.
    ///
    /// # Safety
    /// The job must not append.
    pub unsafe fn entries(
        &self,
        row: usize,
        log: LogId,
        entries: Range<usize>,
    ) -> Option<&'a [u8]> {
        let is_stored = self.draft_entry(row, log, entries.end - 1).is_none();
        // SAFETY: nothing else writes to entries.
        is_stored.then(|| unsafe { self.block(self.state(row).entries(log, entries)) })
    }

    /// The entry of a log that a row writes.
    ///
    /// # Safety
    /// The job must not read logs, and the caller must have the row to itself.
    pub unsafe fn entry_mut(&self, row: usize, log: LogId, entry: usize) -> &'a mut [u8] {
        // SAFETY: a draft row has its own slot, and another row's state has claimed the entry.
        unsafe {
            match self.draft_entry(row, log, entry) {
                Some(bytes) => self.draft_entries.part_mut(bytes),
                None => self.block_mut(self.state(row).entry(log, entry)),
            }
        }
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
        let Block { arena, offset, bytes, .. } = block;
        // SAFETY: the memory handed the block out, so it lies within this arena.
        unsafe { std::slice::from_raw_parts_mut(self.arenas[arena].0.add(offset), bytes) }
    }

    /// The block that holds some elements of a span's register.
    pub fn register(&self, span: usize, register: RegisterId, elements: Range<usize>) -> Block {
        let (all, register) = (self.spans[span].state.registers(), self.layout.register(register));
        assert!(elements.end <= register.len());
        let bytes = |element: usize| (register.start + element) * size_of::<f32>();
        all.part(bytes(elements.start)..bytes(elements.end))
    }
}
