//! Memory that kernels work in.

use std::{marker::PhantomData, ops::Range};

use bytemuck::Pod;
use memmap2::MmapMut;
use plait_plan::{Error, Result};

/// Zeroed, page-aligned memory, taken from the system only as it is written.
pub fn reserve(bytes: usize) -> Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes).map_err(|cause| Error::OutOfMemory { bytes, cause })?;
    // Only a hint: without huge pages, everything works a little slower.
    #[cfg(target_os = "linux")]
    if bytes >= 8 << 20 {
        let _ = memory.advise(memmap2::Advice::HugePage);
    }
    Ok(memory)
}

/// Scratch space, which grows to the largest size asked of it and then stays.
#[derive(Default)]
pub struct Buffer(Option<MmapMut>);

impl Buffer {
    /// `len` elements, holding whatever an earlier use left there.
    #[inline]
    pub fn take<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.as_ref().is_none_or(|memory| memory.len() < bytes) {
            self.grow(bytes);
        }
        bytemuck::cast_slice_mut(&mut self.0.as_mut().expect("it has grown")[..bytes])
    }

    /// All that was last taken, and perhaps more.
    pub fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    #[cold]
    fn grow(&mut self, bytes: usize) {
        self.0 = Some(reserve((2 * bytes).max(1 << 20)).expect("scratch space"));
    }
}

/// A slice whose parts are written by different threads.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through `part` and `part_mut`, whose callers rule out
// races, so this is a `&mut [T]` sent in pieces.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing may write to `range` while the result lives.
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &'a [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing else may read or write `range` while the result lives.
    #[inline(always)]
    pub unsafe fn part_mut(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// The elements of item `index`, when each has `len`.
#[inline(always)]
pub fn nth(index: usize, len: usize) -> Range<usize> {
    index * len..(index + 1) * len
}
