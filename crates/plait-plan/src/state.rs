//! A sequence's state: pages of each log, and one block of registers.
//!
//! Forks share blocks. A page is only ever appended to, so the state that has the most of it goes
//! on writing in place while others read its start; any other writer takes a copy first.

use std::{collections::VecDeque, ops::Range};

use crate::{
    Block, Error, LogId, Memory, PAGE_ENTRIES, Result, StateLayout, layout::page_bytes, span::Draft,
};

#[derive(Clone, Debug, Default)]
struct Pages {
    /// The number of earlier pages, which have left the window.
    freed: usize,
    live: VecDeque<Block>,
    /// The first entry that holds anything. Loading skips those that had left the window.
    oldest: usize,
}

/// What a sequence remembers of its tokens. Its blocks live in its program's [`Memory`].
///
/// Methods that take a layout and a memory expect those of [`crate::Program::storage`].
#[derive(Debug)]
pub struct State {
    layout: u64,
    position: usize,
    logs: Vec<Pages>,
    registers: Block,
    pub(crate) draft: Option<Draft>,
}

fn let_go(block: Block, memory: &mut dyn Memory) {
    let tenancy = memory.tenancy(block);
    tenancy.owners -= 1;
    if tenancy.owners == 0 {
        memory.free(block);
    }
}

/// Swaps a shared block for a private one with the same first `bytes`.
fn make_private(block: &mut Block, bytes: usize, memory: &mut dyn Memory) -> Result<()> {
    if memory.tenancy(*block).owners > 1 {
        let copy = memory.allocate(block.bytes)?;
        memory.copy(block.part(0..bytes), copy.part(0..bytes));
        let_go(std::mem::replace(block, copy), memory);
    }
    Ok(())
}

impl State {
    pub(crate) fn new(layout: &StateLayout, memory: &mut dyn Memory) -> Result<Self> {
        let registers = memory.allocate(layout.register_bytes())?;
        memory.clear(registers);
        let logs = vec![Pages::default(); layout.logs.len()];
        Ok(Self { layout: layout.id, position: 0, logs, registers, draft: None })
    }

    pub(crate) fn check(&self, layout: &StateLayout) -> Result<()> {
        if self.layout == layout.id { Ok(()) } else { Err(Error::ForeignState) }
    }

    pub(crate) fn fork(&self, layout: &StateLayout, memory: &mut dyn Memory) -> Result<Self> {
        self.check(layout)?;
        self.blocks().for_each(|block| memory.tenancy(block).owners += 1);
        Ok(Self { logs: self.logs.clone(), draft: None, ..*self })
    }

    pub(crate) fn release(self, layout: &StateLayout, memory: &mut dyn Memory) -> Result<()> {
        self.check(layout)?;
        self.blocks().for_each(|block| let_go(block, memory));
        Ok(())
    }

    /// The number of tokens read so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The block that holds every register.
    pub fn registers(&self) -> Block {
        self.registers
    }

    /// Every block that it holds, alone or with others.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.logs.iter().flat_map(|pages| &pages.live).copied().chain([self.registers])
    }

    /// The number of the first page of a log that it still holds, and the pages from there on.
    pub fn pages(&self, log: LogId) -> (usize, &VecDeque<Block>) {
        (self.logs[log.0].freed, &self.logs[log.0].live)
    }

    /// Where an entry of a log is stored.
    #[inline]
    pub fn entry(&self, log: LogId, index: usize) -> Block {
        self.entries(log, index..index + 1)
    }

    /// Where some entries that lie in one page are stored.
    #[inline]
    pub fn entries(&self, log: LogId, entries: Range<usize>) -> Block {
        let pages = &self.logs[log.0];
        let page = pages.live[entries.start / PAGE_ENTRIES - pages.freed];
        let (first, bytes) = (entries.start % PAGE_ENTRIES, page.bytes / PAGE_ENTRIES);
        page.part(first * bytes..(first + entries.len()) * bytes)
    }

    /// Makes the registers its own, and gets room for what the next `tokens` tokens will log.
    pub(crate) fn reserve(
        &mut self,
        tokens: usize,
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        make_private(&mut self.registers, layout.register_bytes(), memory)?;
        self.reserve_pages(self.position..self.position + tokens, layout, memory)
    }

    fn reserve_pages(
        &mut self,
        tokens: Range<usize>,
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        for (pages, (log, format)) in self.logs.iter_mut().zip(&layout.logs) {
            // Only a state that grows needs the room, and then it needs it but once.
            let most = layout.most_pages(log, layout.settings().context);
            pages.live.reserve(most.saturating_sub(pages.live.len()));
            let entries = (tokens.start / log.stride).max(pages.oldest)..tokens.end / log.stride;
            for (number, within) in by_page(entries) {
                if number - pages.freed == pages.live.len() {
                    pages.live.push_back(memory.allocate(page_bytes(log, *format))?);
                }
                let page = &mut pages.live[number - pages.freed];
                if memory.tenancy(*page).entries as usize != within.start {
                    make_private(page, within.start * format.entry_bytes(log.width), memory)?;
                }
                memory.tenancy(*page).entries = within.end as u32;
            }
        }
        Ok(())
    }

    /// Moves past `tokens` tokens, and lets go of the pages that no later token can see.
    pub(crate) fn advance(&mut self, tokens: usize, layout: &StateLayout, memory: &mut dyn Memory) {
        (self.position, self.draft) = (self.position + tokens, None);
        for (pages, (log, _)) in self.logs.iter_mut().zip(&layout.logs) {
            let first = log.still_visible(0..self.position).start / PAGE_ENTRIES;
            let stale = first.saturating_sub(pages.freed).min(pages.live.len());
            pages.live.drain(..stale).for_each(|page| let_go(page, memory));
            pages.freed = pages.freed.max(first);
            pages.oldest = pages.oldest.max(pages.freed * PAGE_ENTRIES);
        }
    }

    /// Whether [`Self::rewind`] can go to `position`: only if there are no registers, which keep no
    /// past, and no window has lost an entry that is visible from there.
    pub fn can_rewind(&self, position: usize, layout: &StateLayout) -> bool {
        let mut logs = self.logs.iter().zip(&layout.logs);
        position == self.position
            || (position < self.position
                && layout.register_bytes() == 0
                && logs
                    .all(|(pages, (log, _))| pages.oldest <= log.still_visible(0..position).start))
    }

    /// Forgets the tokens from `position` on.
    pub fn rewind(
        &mut self,
        position: usize,
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        self.check(layout)?;
        if !self.can_rewind(position, layout) {
            return Err(Error::CannotRewind { from: self.position, to: position });
        }
        (self.position, self.draft) = (position, None);
        for (pages, (log, _)) in self.logs.iter_mut().zip(&layout.logs) {
            let kept = (position / log.stride).div_ceil(PAGE_ENTRIES) - pages.freed;
            pages.live.drain(kept.min(pages.live.len())..).for_each(|page| let_go(page, memory));
        }
        Ok(())
    }

    /// The stored entries that the tokens from `since` on wrote, and that are still visible.
    pub fn logged_since(&self, since: usize, layout: &StateLayout) -> impl Iterator<Item = Block> {
        layout.logs.iter().enumerate().flat_map(move |(index, (log, _))| {
            by_page(log.still_visible(since..self.position)).map(move |(page, within)| {
                self.entries(
                    LogId(index),
                    page * PAGE_ENTRIES + within.start..page * PAGE_ENTRIES + within.end,
                )
            })
        })
    }

    /// Appends to `out` what the logs have gained since the state was at token `since`.
    pub fn save_logs(
        &self,
        since: usize,
        layout: &StateLayout,
        memory: &dyn Memory,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.check(layout)?;
        self.logged_since(since, layout).try_for_each(|entries| memory.read(entries, out))
    }

    /// Moves on to `position` with what [`Self::save_logs`] gave there, `since` where this state is
    /// now. The registers are left for [`Self::load_registers`]. After an error, release the state.
    pub fn load_logs(
        &mut self,
        position: usize,
        mut saved: &[u8],
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        let since = self.position;
        self.skip_to(position, layout, memory)?;
        expect_size(saved, layout.saved_log_bytes(since..position))?;
        for entries in self.logged_since(since, layout) {
            memory.write(entries, saved.split_off(..entries.bytes).expect("a checked size"));
        }
        Ok(())
    }

    /// Like [`Self::load_logs`], but leaves it to the caller to fill [`Self::logged_since`].
    pub fn skip_to(
        &mut self,
        position: usize,
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        self.check(layout)?;
        let (since, context) = (self.position, layout.settings().context);
        if position > context {
            return Err(Error::ContextFull { needed: position, context });
        } else if position < since {
            return Err(Error::CannotRewind { from: since, to: position });
        }
        self.advance(position - since, layout, memory);
        for (pages, (log, _)) in self.logs.iter_mut().zip(&layout.logs) {
            let first = log.still_visible(0..position).start;
            if first > since / log.stride {
                pages.oldest = first;
            }
        }
        self.reserve_pages(since..position, layout, memory)
    }

    /// Appends the registers to `out`.
    pub fn save_registers(
        &self,
        layout: &StateLayout,
        memory: &dyn Memory,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.check(layout).and_then(|()| memory.read(self.registers, out))
    }

    /// Replaces the registers with what [`Self::save_registers`] gave.
    pub fn load_registers(
        &mut self,
        saved: &[u8],
        layout: &StateLayout,
        memory: &mut dyn Memory,
    ) -> Result<()> {
        self.check(layout)?;
        expect_size(saved, self.registers.bytes)?;
        make_private(&mut self.registers, 0, memory)?;
        memory.write(self.registers, saved);
        Ok(())
    }
}

fn expect_size(saved: &[u8], expected: usize) -> Result<()> {
    if saved.len() == expected {
        Ok(())
    } else {
        Err(Error::BadSave { found: saved.len(), expected })
    }
}

/// Each page that holds some of `entries`, and where they are within it.
fn by_page(entries: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let pages = entries.start / PAGE_ENTRIES..entries.end.div_ceil(PAGE_ENTRIES);
    let within = move |page: usize| {
        let first = page * PAGE_ENTRIES;
        (page, entries.start.saturating_sub(first)..(entries.end - first).min(PAGE_ENTRIES))
    };
    pages.map(within).filter(|(_, within)| !within.is_empty())
}
