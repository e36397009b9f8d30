//! A sequence's state: pages of each log, and one block of registers.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{Block, CacheFormat, Log, LogId, Memory, Plan, RegisterId, Result, Settings};

/// Entries in a page of a log.
pub const PAGE_ENTRIES: usize = 64;

/// Registers start on cache lines.
const REGISTER_ALIGNMENT: usize = 16;

/// The sizes and formats of a plan's state under some settings.
#[derive(Debug)]
pub struct StateLayout {
    /// Tells this layout's states from any other's.
    id: u64,
    logs: Vec<(Log, CacheFormat)>,
    registers: Vec<Range<usize>>,
    vocabulary: usize,
    settings: Settings,
}

impl StateLayout {
    /// Lays out the state that `plan` declares.
    pub fn new(plan: &Plan, settings: &Settings) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let format = |log: &Log| if log.exact { CacheFormat::F32 } else { settings.cache };
        let mut end = 0_usize;
        let registers = plan.registers().iter().map(|&elements| {
            let start = end.next_multiple_of(REGISTER_ALIGNMENT);
            end = start + elements;
            start..end
        });
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            logs: plan.logs().iter().map(|log| (*log, format(log))).collect(),
            registers: registers.collect(),
            vocabulary: plan.vocabulary(),
            settings: *settings,
        }
    }

    /// The settings it was made for.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The number of token ids that a step accepts.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// A log and the format of its entries.
    pub fn log(&self, log: LogId) -> (Log, CacheFormat) {
        self.logs[log.0]
    }

    /// A register's elements within a state's block of registers.
    pub fn register(&self, register: RegisterId) -> Range<usize> {
        self.registers[register.0].clone()
    }

    /// The size of a state's registers.
    pub fn register_bytes(&self) -> usize {
        self.registers.last().map_or(0, |last| last.end * size_of::<f32>())
    }

    /// The most memory that a sequence takes on its way to `tokens` tokens.
    pub fn bytes_for(&self, tokens: usize) -> usize {
        let logs = self.logs.iter().map(|(log, format)| {
            self.most_pages(log, tokens).saturating_mul(page_bytes(log, *format))
        });
        logs.fold(self.register_bytes(), usize::saturating_add)
    }

    fn most_pages(&self, log: &Log, tokens: usize) -> usize {
        let all = (tokens / log.stride).div_ceil(PAGE_ENTRIES);
        // A step holds its first token's window and its own entries, which may straddle a page.
        let in_window =
            |window: usize| (window + self.settings.max_rows).div_ceil(PAGE_ENTRIES) + 1;
        log.window.map_or(all, |window| all.min(in_window(window)))
    }
}

fn page_bytes(log: &Log, format: CacheFormat) -> usize {
    PAGE_ENTRIES * format.entry_bytes(log.width)
}

#[derive(Debug)]
struct Pages {
    /// The number of earlier pages, which have left the window.
    freed: usize,
    live: VecDeque<Block>,
}

/// What a sequence remembers of its tokens. Its blocks live in its program's [`Memory`].
#[derive(Debug)]
pub struct State {
    layout: u64,
    position: usize,
    logs: Vec<Pages>,
    registers: Block,
}

impl State {
    pub(crate) fn new(layout: &StateLayout, memory: &mut dyn Memory) -> Result<Self> {
        let logs = layout.logs.iter().map(|(log, _)| {
            let pages = layout.most_pages(log, layout.settings.context);
            Pages { freed: 0, live: VecDeque::with_capacity(pages) }
        });
        let registers = memory.allocate(layout.register_bytes())?;
        Ok(Self { layout: layout.id, position: 0, logs: logs.collect(), registers })
    }

    pub(crate) fn duplicate(&self, memory: &mut dyn Memory) -> Result<Self> {
        let registers = memory.duplicate(self.registers)?;
        let mut copy = Self { logs: Vec::new(), registers, ..*self };
        for pages in &self.logs {
            let mut live = VecDeque::with_capacity(pages.live.capacity());
            for &page in &pages.live {
                live.push_back(memory.duplicate(page)?);
            }
            copy.logs.push(Pages { freed: pages.freed, live });
        }
        Ok(copy)
    }

    /// The number of tokens read so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The block that holds every register.
    pub fn registers(&self) -> Block {
        self.registers
    }

    /// Where an entry of a log is stored.
    #[inline]
    pub fn entry(&self, log: LogId, index: usize) -> Block {
        let pages = &self.logs[log.0];
        let page = pages.live[index / PAGE_ENTRIES - pages.freed];
        let bytes = page.bytes / PAGE_ENTRIES;
        Block { arena: page.arena, offset: page.offset + index % PAGE_ENTRIES * bytes, bytes }
    }

    pub(crate) fn follows(&self, layout: &StateLayout) -> bool {
        self.layout == layout.id
    }

    /// Gets the pages that the next `tokens` tokens will write to.
    pub(crate) fn reserve(
        &mut self,
        tokens: usize,
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        for (pages, (log, format)) in self.logs.iter_mut().zip(&layout.logs) {
            let needed = ((self.position + tokens) / log.stride).div_ceil(PAGE_ENTRIES);
            while pages.freed + pages.live.len() < needed {
                pages.live.push_back(memory.allocate(page_bytes(log, *format))?);
            }
        }
        Ok(())
    }

    /// Moves past `tokens` tokens, and frees the pages that no later token can see.
    pub(crate) fn advance(&mut self, tokens: usize, layout: &StateLayout, memory: &mut dyn Memory) {
        self.position += tokens;
        for (pages, (log, _)) in self.logs.iter_mut().zip(&layout.logs) {
            let first_visible = log.visible(self.position).start / PAGE_ENTRIES;
            pages.live.drain(..first_visible - pages.freed).for_each(|page| memory.free(page));
            pages.freed = first_visible;
        }
    }

    pub(crate) fn release(self, memory: &mut dyn Memory) {
        let pages = self.logs.into_iter().flat_map(|pages| pages.live);
        pages.chain([self.registers]).for_each(|block| memory.free(block));
    }
}
