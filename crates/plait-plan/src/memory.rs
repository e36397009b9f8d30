//! Where state lives.

use std::{collections::HashMap, ops::Range};

use memmap2::MmapMut;

use crate::{Error, Result};

/// A piece of a backend's memory: one page of a log, or all of a sequence's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Tells it from the memory's other blocks. A part of a block has the same number.
    pub id: usize,
    /// The backend's allocation that holds it.
    pub arena: usize,
    /// Where it starts there.
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
}

impl Block {
    /// Some of its bytes.
    #[inline]
    pub fn part(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        Self { offset: self.offset + bytes.start, bytes: bytes.len(), ..self }
    }

    fn range(self) -> Range<usize> {
        self.offset..self.offset + self.bytes
    }
}

/// Who is using a block.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tenancy {
    /// The states that hold it.
    pub owners: u32,
    /// For a page, the most entries that any of them has. The rest is free to append to.
    pub entries: u32,
}

/// Hands out blocks on a backend's device.
pub trait Memory {
    /// A block with one owner, and any content.
    fn allocate(&mut self, bytes: usize) -> Result<Block>;
    /// Takes back a block that has no owner left.
    fn free(&mut self, block: Block);
    /// A block's record.
    fn tenancy(&mut self, block: Block) -> &mut Tenancy;
    /// The size of all blocks that have an owner.
    fn used_bytes(&self) -> usize;

    /// Fills a block, or a part of one, with zeros.
    fn clear(&mut self, block: Block);
    /// Copies between blocks or parts of one size.
    fn copy(&mut self, from: Block, to: Block);
    /// Appends the content of a block, or of a part of one, to `out`. It fails if the device has
    /// failed at any time since the block was written.
    fn read(&self, block: Block, out: &mut Vec<u8>) -> Result<()>;
    /// Overwrites a block or a part of one.
    fn write(&mut self, block: Block, content: &[u8]);
}

/// Blocks in main memory. Arenas are only address space until their blocks are written.
#[derive(Debug)]
pub struct HostMemory {
    arenas: Vec<MmapMut>,
    used_of_last: usize,
    tenancies: Vec<Tenancy>,
    /// By size: the blocks that are still resident, and those given back to the system.
    spare: HashMap<usize, [Vec<Block>; 2]>,
    used_bytes: usize,
    idle_bytes: usize,
}

const ARENA_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

impl Default for HostMemory {
    fn default() -> Self {
        Self {
            arenas: Vec::with_capacity(Self::ROOM),
            used_of_last: 0,
            tenancies: Vec::with_capacity(Self::ROOM * Self::ROOM),
            spare: HashMap::with_capacity(16),
            used_bytes: 0,
            idle_bytes: 0,
        }
    }
}

impl HostMemory {
    /// Bookkeeping starts with room for this many, so that decoding does not have to grow it.
    pub const ROOM: usize = 1024;
    /// Freed blocks stay resident for quick reuse up to this size in all.
    pub const IDLE_BYTES: usize = 64 << 20;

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

    fn spare(&mut self, bytes: usize) -> &mut [Vec<Block>; 2] {
        self.spare.entry(bytes).or_insert_with(|| [(); 2].map(|()| Vec::with_capacity(Self::ROOM)))
    }

    fn carve(&mut self, bytes: usize) -> Result<Block> {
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
        let (id, arena) = (self.tenancies.len(), self.arenas.len() - 1);
        let block = Block { id, arena, offset: self.used_of_last, bytes };
        self.used_of_last += bytes.next_multiple_of(CACHE_LINE);
        self.tenancies.push(Tenancy::default());
        Ok(block)
    }

    /// Lets the system have the whole pages within a block.
    #[allow(unsafe_code, reason = "advice that discards memory")]
    fn give_back(&mut self, block: Block) {
        /// A multiple of every system's page size.
        const PAGE: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
        let (start, end) = (block.offset.next_multiple_of(PAGE), block.range().end / PAGE * PAGE);
        #[cfg(unix)]
        if start < end {
            let discard = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the pages lie within a block that has no owner, and `&mut self` rules out
            // any borrow of their content. If the hint fails, they only stay resident.
            let _ = unsafe {
                self.arenas[block.arena].unchecked_advise_range(discard, start, end - start)
            };
        }
    }
}

impl Memory for HostMemory {
    fn allocate(&mut self, bytes: usize) -> Result<Block> {
        let [resident, given_back] = self.spare(bytes);
        let block = if let Some(block) = resident.pop() {
            self.idle_bytes -= bytes;
            block
        } else if let Some(block) = given_back.pop() {
            block
        } else {
            self.carve(bytes)?
        };
        self.tenancies[block.id] = Tenancy { owners: 1, entries: 0 };
        self.used_bytes += bytes;
        Ok(block)
    }

    fn free(&mut self, block: Block) {
        self.used_bytes -= block.bytes;
        let is_surplus = self.idle_bytes + block.bytes > Self::IDLE_BYTES;
        if is_surplus {
            self.give_back(block);
        } else {
            self.idle_bytes += block.bytes;
        }
        self.spare(block.bytes)[usize::from(is_surplus)].push(block);
    }

    fn tenancy(&mut self, block: Block) -> &mut Tenancy {
        &mut self.tenancies[block.id]
    }

    fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    fn clear(&mut self, block: Block) {
        self.bytes_mut(block).fill(0);
    }

    fn copy(&mut self, from: Block, to: Block) {
        match self.arenas.get_disjoint_mut([from.arena, to.arena]) {
            Ok([source, target]) => target[to.range()].copy_from_slice(&source[from.range()]),
            Err(_) => self.arenas[from.arena].copy_within(from.range(), to.offset),
        }
    }

    fn read(&self, block: Block, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(self.bytes(block));
        Ok(())
    }

    fn write(&mut self, block: Block, content: &[u8]) {
        self.bytes_mut(block).copy_from_slice(content);
    }
}
