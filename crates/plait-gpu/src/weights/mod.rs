//! Packed matrices: where each goes, and getting it there.

pub mod layout;
mod pack;

use std::{
    collections::HashMap,
    ops::Range,
    sync::atomic::{AtomicU32, Ordering},
};

use layout::{Layout, STRIP, TILE};
use pack::Packer;
use plait_plan::{Error, Op, Result};
use plait_weights::Matrix;
use rayon::prelude::*;

use crate::{device::Device, trace::Buffer};

/// Larger weights could overflow a product in half precision, so their matrices get floats.
const LARGEST_TAME_WEIGHT: f32 = 250.0;
/// Matrices share buffers of up to this size.
const ARENA_BYTES: usize = 1 << 30;
/// One thread packs and sends about this much at a time.
const JOB_BYTES: usize = 4 << 20;
/// A product of few outputs is cut along its input into parts of this many strips, so that more
/// than a few blocks work on it.
const PART_STRIPS: usize = 8;

/// Matrices of one shape, side by side: a product's groups or parts, or a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stack {
    pub layout: Layout,
    pub buffer: Buffer,
    /// Its start there, in units of 16 bytes.
    pub address: usize,
    pub members: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// Whether the members are parts of one sum.
    pub is_cut: bool,
    /// Whether half precision can hold its products.
    pub is_tame: bool,
}

impl Stack {
    pub fn tiles(&self) -> usize {
        self.outputs.div_ceil(TILE)
    }

    pub fn strips(&self) -> usize {
        self.inputs.div_ceil(STRIP)
    }

    fn tile_bytes(&self) -> usize {
        self.strips() * self.layout.strip_bytes()
    }

    fn bytes(&self) -> usize {
        self.members * self.tiles() * self.tile_bytes()
    }
}

/// The matrices that a stack is made of, and how many members each gives.
#[derive(Clone)]
pub struct Origin {
    matrices: Vec<Matrix>,
    groups: usize,
    parts: usize,
}

impl Origin {
    /// The stacks that an operation reads. For experts, those are the gates, ups and downs.
    pub fn of(op: &Op) -> Vec<Self> {
        let whole = |matrices| Self { matrices, groups: 1, parts: 1 };
        match op {
            Op::Embed(table) => vec![whole(vec![table.clone()])],
            Op::Linear { weights, groups } => {
                let part = PART_STRIPS * STRIP;
                let is_slim = *groups == 1 && weights.rows() <= 4 * TILE;
                let is_long =
                    weights.columns() > 2 * part && weights.columns().is_multiple_of(part);
                let parts = if is_slim && is_long { weights.columns() / part } else { 1 };
                vec![Self { matrices: vec![weights.clone()], groups: *groups, parts }]
            }
            Op::Experts(_) => {
                let all = op.matrices();
                let each = |role| all.iter().skip(role).step_by(3).copied().cloned().collect();
                (0..3).map(|role| whole(each(role))).collect()
            }
            _ => Vec::new(),
        }
    }

    fn is(&self, other: &Self) -> bool {
        (self.groups, self.parts, self.matrices.len())
            == (other.groups, other.parts, other.matrices.len())
            && self.matrices.iter().zip(&other.matrices).all(|(a, b)| a.is(b))
    }

    /// Its stack, in no place yet.
    fn stack(&self) -> Stack {
        let first = &self.matrices[0];
        Stack {
            layout: Layout::new(first.format()),
            buffer: Buffer::Weights(0),
            address: 0,
            members: self.matrices.len() * self.groups * self.parts,
            outputs: first.rows() / self.groups,
            inputs: first.columns() / self.parts,
            is_cut: self.parts > 1,
            is_tame: true,
        }
    }

    /// Packs some tiles of one member, and gives a bound on their weights.
    fn pack(&self, stack: &Stack, member: usize, tiles: Range<usize>, out: &mut Vec<u32>) -> f32 {
        let matrix = &self.matrices[member / (self.groups * self.parts)];
        let (format, first) = (matrix.format(), member % self.groups * stack.outputs);
        let rows = first + tiles.start * TILE..first + stack.outputs.min(tiles.end * TILE);
        let part = format.bytes_for(stack.inputs);
        let (mut packer, mut scratch) = (Packer::new(stack.layout), Vec::new());
        out.clear();
        out.resize(tiles.len() * stack.tile_bytes() / 4, 0);
        for (start, tile) in rows.clone().step_by(TILE).zip(out.chunks_mut(stack.tile_bytes() / 4))
        {
            let bytes = matrix.read_rows(start..rows.end.min(start + TILE), &mut scratch);
            for (row, bytes) in bytes.chunks(matrix.row_bytes()).enumerate() {
                let strips =
                    bytes[member % self.parts * part..][..part].chunks(format.bytes_for(STRIP));
                for (bytes, out) in strips.zip(tile.chunks_mut(stack.layout.strip_bytes() / 4)) {
                    packer.pack(row, bytes, out);
                }
            }
        }
        matrix.release_rows(rows);
        packer.peak
    }
}

/// Every stack of a program.
#[derive(Default)]
pub struct Weights {
    stacks: Vec<(Origin, Stack)>,
    /// The stacks that start with a matrix of each name.
    by_name: HashMap<String, Vec<usize>>,
    arenas: Vec<usize>,
}

impl Weights {
    /// Finds a place for the matrices of these operations.
    pub fn new<'a>(ops: impl Iterator<Item = &'a Op>) -> Self {
        let mut weights = Self::default();
        for origin in ops.flat_map(Origin::of) {
            if weights.find(&origin).is_some() {
                continue;
            }
            let mut stack = origin.stack();
            if weights.arenas.last().is_none_or(|used| used + stack.bytes() > ARENA_BYTES) {
                weights.arenas.push(0);
            }
            let arena = weights.arenas.len() - 1;
            (stack.buffer, stack.address) = (Buffer::Weights(arena), weights.arenas[arena] / 16);
            weights.arenas[arena] += stack.bytes().next_multiple_of(256);
            let name = origin.matrices[0].name().to_owned();
            weights.by_name.entry(name).or_default().push(weights.stacks.len());
            weights.stacks.push((origin, stack));
        }
        weights
    }

    fn find(&self, origin: &Origin) -> Option<Stack> {
        let named = self.by_name.get(origin.matrices[0].name())?.iter();
        named.map(|&index| &self.stacks[index]).find(|(own, _)| own.is(origin)).map(|own| own.1)
    }

    /// The stacks of one of the operations that it was made for.
    pub fn of(&self, op: &Op) -> Vec<Stack> {
        Origin::of(op).iter().map(|origin| self.find(origin).expect("it has a place")).collect()
    }

    /// The size of each buffer.
    pub fn arenas(&self) -> impl Iterator<Item = (Buffer, usize)> {
        self.arenas.iter().enumerate().map(|(index, &bytes)| (Buffer::Weights(index), bytes))
    }

    /// Packs every matrix into its buffer.
    pub fn send(&mut self, device: &dyn Device) -> Result<()> {
        let mut jobs = Vec::new();
        for (index, (origin, stack)) in self.stacks.iter().enumerate() {
            if let Some(odd) = origin.matrices.iter().find(|m| m.format() != stack.layout.format) {
                let (name, first) = (odd.name(), origin.matrices[0].name());
                let problem = format!("{name} and {first} are experts of different formats");
                return Err(Error::Device(format!("{problem}, which only the CPU can run")));
            }
            let step = (JOB_BYTES / stack.tile_bytes()).max(1);
            for member in 0..stack.members {
                let starts = (0..stack.tiles()).step_by(step);
                jobs.extend(starts.map(|at| (index, member, at..stack.tiles().min(at + step))));
            }
        }
        let peaks: Vec<AtomicU32> = self.stacks.iter().map(|_| AtomicU32::new(0)).collect();
        jobs.into_par_iter().try_for_each_init(Vec::new, |words, (index, member, tiles)| {
            let (origin, stack) = &self.stacks[index];
            let start = (member * stack.tiles() + tiles.start) * stack.tile_bytes();
            let peak = origin.pack(stack, member, tiles, words);
            peaks[index].fetch_max(peak.to_bits(), Ordering::Relaxed);
            device.write(stack.buffer, 16 * stack.address + start, bytemuck::cast_slice(words))
        })?;
        for ((_, stack), peak) in self.stacks.iter_mut().zip(peaks) {
            stack.is_tame = f32::from_bits(peak.into_inner()) <= LARGEST_TAME_WEIGHT;
        }
        Ok(())
    }
}
