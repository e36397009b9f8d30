use crate::{buffer::Buffer, matmul, pool::Pool, simd::Simd};

/// One thread's scratch memory.
pub struct Workspace<S: Simd> {
    pub matmul: matmul::Scratch<S>,
    /// For the other kernels, which each name the ones they use.
    pub buffers: [Buffer; 6],
}

impl<S: Simd> Workspace<S> {
    pub fn new(s: S) -> Self {
        Self { matmul: matmul::Scratch::new(s), buffers: Default::default() }
    }
}

/// The threads that run a program.
pub type Workers<S> = Pool<Workspace<S>>;
