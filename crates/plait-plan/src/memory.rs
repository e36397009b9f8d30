//! Where state lives.

use std::{collections::HashMap, ops::Range};

use memmap2::MmapMut;

use crate::{Error, Result};

/// A piece of a backend's memory: one page of a log, or all of a sequence's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The backend's allocation that holds it.
    pub arena: usize,
    /// Where it starts there.
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
}

impl Block {
    fn range(self) -> Range<usize> {
        self.offset..self.offset + self.bytes
    }
}

/// Hands out blocks on a backend's device.
pub trait Memory {
    /// A block of zeros.
    fn allocate(&mut self, bytes: usize) -> Result<Block>;
    /// A block with the same content.
    fn duplicate(&mut self, block: Block) -> Result<Block>;
    /// Takes a block back for reuse.
    fn free(&mut self, block: Block);
}

/// Blocks in main memory. Arenas are only address space until their blocks are written.
#[derive(Debug)]
pub struct HostMemory {
    arenas: Vec<MmapMut>,
    used_of_last: usize,
    free_by_size: HashMap<usize, Vec<Block>>,
}

const ARENA_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

impl Default for HostMemory {
    fn default() -> Self {
        Self {
            arenas: Vec::with_capacity(Self::ROOM),
            used_of_last: 0,
            free_by_size: HashMap::new(),
        }
    }
}

impl HostMemory {
    /// Bookkeeping starts with room for this many, so that decoding does not have to grow it.
    pub const ROOM: usize = 1024;

    /// A block's content.
    pub fn bytes(&self, block: Block) -> &[u8] {
        &self.arenas[block.arena][block.range()]
    }

    /// A block's content, to change.
    pub fn bytes_mut(&mut self, block: Block) -> &mut [u8] {
        &mut self.arenas[block.arena][block.range()]
    }

    /// Every arena, for backends whose threads write to several blocks at once.
    pub fn arenas_mut(&mut self) -> &mut [MmapMut] {
        &mut self.arenas
    }
}

impl Memory for HostMemory {
    fn allocate(&mut self, bytes: usize) -> Result<Block> {
        let free = self.free_by_size.entry(bytes).or_insert_with(|| Vec::with_capacity(Self::ROOM));
        if let Some(block) = free.pop() {
            self.bytes_mut(block).fill(0);
            return Ok(block);
        }
        if self.arenas.last().is_none_or(|last| last.len() - self.used_of_last < bytes) {
            let bytes = bytes.max(ARENA_BYTES).next_multiple_of(CACHE_LINE);
            let arena =
                MmapMut::map_anon(bytes).map_err(|cause| Error::OutOfMemory { bytes, cause })?;
            // Only a hint: without huge pages, everything works a little slower.
            #[cfg(target_os = "linux")]
            let _ = arena.advise(memmap2::Advice::HugePage);
            self.arenas.push(arena);
            self.used_of_last = 0;
        }
        let block = Block { arena: self.arenas.len() - 1, offset: self.used_of_last, bytes };
        self.used_of_last += bytes.next_multiple_of(CACHE_LINE);
        Ok(block)
    }

    fn duplicate(&mut self, block: Block) -> Result<Block> {
        let copy = self.allocate(block.bytes)?;
        match self.arenas.get_disjoint_mut([block.arena, copy.arena]) {
            Ok([from, to]) => to[copy.range()].copy_from_slice(&from[block.range()]),
            Err(_) => self.arenas[block.arena].copy_within(block.range(), copy.offset),
        }
        Ok(copy)
    }

    fn free(&mut self, block: Block) {
        self.free_by_size.entry(block.bytes).or_default().push(block);
    }
}
