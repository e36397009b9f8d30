use crate::simd::{CACHE_LINE, prefetch};

/// Fetches the weights that come next, a little at each of a kernel's steps.
///
/// A burst of prefetches would stall like the loads that it stands in for, so memory and arithmetic
/// overlap only if the fetches are spread over all the work on the current strip.
#[derive(Clone, Copy)]
pub struct Ahead<'a> {
    data: &'a [u8],
    next: usize,
    end: usize,
    lines_per_step: usize,
}

impl<'a> Ahead<'a> {
    /// Will fetch `bytes` bytes from `offset` after the start of `data`, over `steps` steps.
    #[inline(always)]
    pub fn new(data: &'a [u8], offset: usize, bytes: usize, steps: usize) -> Self {
        let lines_per_step = if bytes == 0 { 0 } else { bytes.div_ceil(CACHE_LINE * steps) };
        Self { data, next: offset, end: offset + bytes, lines_per_step }
    }

    /// Will stay a little ahead of a kernel that reads `strip` in so many `steps`.
    #[inline(always)]
    pub fn along(strip: &'a [u8], steps: usize) -> Self {
        Self::new(strip, 2048, strip.len(), steps)
    }

    #[inline(always)]
    pub fn step(&mut self) {
        if self.next < self.end {
            prefetch(self.data, self.next, self.lines_per_step);
            self.next += self.lines_per_step * CACHE_LINE;
        }
    }
}
