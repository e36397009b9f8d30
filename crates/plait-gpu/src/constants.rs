//! The small arrays that operations hold, all in one buffer.

use std::{collections::HashMap, f64::consts::TAU, sync::Arc};

use plait_plan::Op;

use crate::trace::{Buffer, Pointer, U, parameter, thread};

/// An array's place in [`Buffer::Constants`], in words.
#[derive(Clone, Copy, Debug)]
pub struct Constant {
    start: usize,
    len: usize,
}

impl Constant {
    pub fn words(self) -> Pointer<1> {
        Buffer::Constants.at(parameter(self.start))
    }

    pub fn quads(self) -> Pointer<4> {
        Buffer::Constants.at(parameter(self.start / 4))
    }

    /// Has the first `block` ask for it early, since the weights push it out of every cache.
    pub fn prefetch(self, block: U) {
        if self.len > 1 {
            self.quads().prefetch((thread() | block).is(0), 4 * self.len.next_multiple_of(4));
        }
    }
}

#[derive(Default)]
pub struct Constants {
    pub words: Vec<u32>,
    /// By the address of the plan's own copy, which the graphs keep alive.
    places: HashMap<usize, Constant>,
}

fn address<T>(array: &Arc<[T]>) -> usize {
    Arc::as_ptr(array).addr()
}

/// An array's address, and a way to get its words.
type Array<'a> = (usize, Box<dyn Fn() -> Vec<u32> + 'a>);

fn arrays(op: &Op) -> Vec<Array<'_>> {
    let mut all: Vec<Array> = Vec::new();
    let vectors = match op {
        Op::Norm(norm) => vec![norm.gain.as_ref()],
        Op::Affine { scale, bias } => vec![Some(scale), Some(bias)],
        Op::Convolve { taps, .. } => vec![Some(taps)],
        Op::Pool(pool) => vec![pool.scores.as_ref().map(|scores| &scores.bias)],
        Op::Attention(attention) => vec![attention.sinks.as_ref()],
        Op::Route(route) => {
            if let Some(table) = &route.by_token {
                all.push((address(table), Box::new(|| table.to_vec())));
            }
            vec![route.bias.as_ref(), Some(&route.scale)]
        }
        Op::Angles(frequencies) => {
            let turns =
                |frequency: &f64| ((frequency / TAU).fract() * 2_f64.powi(64)) as i128 as u64;
            let words = move || {
                frequencies.iter().map(turns).flat_map(|x| [x as u32, (x >> 32) as u32]).collect()
            };
            all.push((address(frequencies), Box::new(words)));
            Vec::new()
        }
        _ => Vec::new(),
    };
    for vector in vectors.into_iter().flatten() {
        all.push((address(vector), Box::new(|| bytemuck::cast_slice(vector).to_vec())));
    }
    all
}

impl Constants {
    pub fn push(&mut self, words: &[u32]) -> Constant {
        let constant = Constant { start: self.words.len(), len: words.len() };
        self.words.extend(words);
        self.words.resize(self.words.len().next_multiple_of(8), 0);
        constant
    }

    /// Takes in an operation's arrays. A frequency becomes its turns per token, in 64 bits.
    pub fn add(&mut self, op: &Op) {
        for (address, words) in arrays(op) {
            if !self.places.contains_key(&address) {
                let constant = self.push(&words());
                self.places.insert(address, constant);
            }
        }
    }

    pub fn find<T>(&self, array: &Arc<[T]>) -> Constant {
        self.places[&address(array)]
    }

    pub fn of(&self, op: &Op) -> impl Iterator<Item = Constant> {
        arrays(op)
            .into_iter()
            .map(|(address, _)| self.places[&address])
            .collect::<Vec<_>>()
            .into_iter()
    }
}
