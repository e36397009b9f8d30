//! State's blocks, cut from one buffer on the device.

use plait_plan::{Block, Error, Memory, Result, Tenancy};
use range_alloc::RangeAllocator;

use crate::{device::Device, trace::Buffer};

const ALIGNMENT: usize = 64;

pub struct Heap {
    pub device: Box<dyn Device>,
    room: RangeAllocator<usize>,
    tenancies: Vec<Tenancy>,
    spare_ids: Vec<usize>,
    used_bytes: usize,
    /// The first failure of an operation that had no way to report it.
    failure: Option<String>,
}

fn padded(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(ALIGNMENT)
}

impl Heap {
    pub fn new(mut device: Box<dyn Device>, bytes: usize) -> Result<Self> {
        device.allocate(Buffer::State, bytes)?;
        let room = RangeAllocator::new(0..bytes);
        Ok(Self {
            device,
            room,
            tenancies: Vec::new(),
            spare_ids: Vec::new(),
            used_bytes: 0,
            failure: None,
        })
    }

    /// A block that belongs to no state.
    pub fn set_aside(&mut self, bytes: usize) -> Result<Block> {
        self.allocate(bytes).inspect(|_| self.used_bytes -= bytes)
    }

    /// Fails from the moment that any state may be wrong.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |failure| Err(Error::Device(failure)))
    }

    fn note(&mut self, result: Result<()>) {
        self.failure = self.failure.take().or(result.err().map(|error| error.to_string()));
    }
}

impl Memory for Heap {
    fn allocate(&mut self, bytes: usize) -> Result<Block> {
        let range = self.room.allocate_range(padded(bytes)).map_err(|_| {
            let (reserved, free) = (self.room.initial_range().end, self.room.total_available());
            Error::NoRoom { bytes, reserved, free }
        })?;
        let id = self.spare_ids.pop().unwrap_or(self.tenancies.len());
        self.tenancies.resize(self.tenancies.len().max(id + 1), Tenancy::default());
        self.tenancies[id] = Tenancy { owners: 1, entries: 0 };
        self.used_bytes += bytes;
        Ok(Block { id, arena: 0, offset: range.start, bytes })
    }

    fn free(&mut self, block: Block) {
        self.room.free_range(block.offset..block.offset + padded(block.bytes));
        self.spare_ids.push(block.id);
        self.used_bytes -= block.bytes;
    }

    fn tenancy(&mut self, block: Block) -> &mut Tenancy {
        &mut self.tenancies[block.id]
    }

    fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    fn clear(&mut self, block: Block) {
        self.note(self.device.clear(Buffer::State, block.offset, block.bytes));
    }

    fn copy(&mut self, from: Block, to: Block) {
        let copied = self.device.copy(from.offset, to.offset, from.bytes);
        self.note(copied);
    }

    fn read(&self, block: Block, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + block.bytes, 0);
        self.check()?;
        self.device.read(Buffer::State, &mut [(block.offset, &mut out[start..])])
    }

    fn write(&mut self, block: Block, content: &[u8]) {
        self.note(self.device.write(Buffer::State, block.offset, content));
    }
}
