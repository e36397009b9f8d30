//! Loads and stores.

use std::{array, hash::Hash, ops::Add};

use cubecl_core::{
    ir::{
        Scope,
        dialect::{
            memory::{IndexOp, LoadOp, StoreOp},
            vector::{CompositeConstructOp, CompositeExtractOp},
        },
        pliron::{r#type::TypeHandle, value::Value},
        types::VectorType,
    },
    prelude::{CubePrimitive, reinterpret_value},
};

use super::{F, Reg, U, Values, compute, halves::f16, perform, primitives, ptx, recording, word};

primitives! {
    #[cube]
    fn widen(index: u32) -> usize { usize::cast_from(index) }
    fn advance(index: usize, by: u32) -> usize { index + usize::cast_from(by) }
    fn stretch(index: u32, by: u32) -> usize { usize::cast_from(index) * usize::cast_from(by) }
}

/// One of a program's allocations on its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The rows that pass between kernels.
    Work,
    /// Every sequence's pages and registers.
    State,
    /// What the host says about the pass at hand.
    Tables,
    /// Gains, biases and the like.
    Constants,
    /// The time that each launch has taken.
    Clock,
    /// Packed matrices.
    Weights(usize),
}

impl Buffer {
    fn view<const N: usize>(self, index: Reg<usize>) -> Pointer<N> {
        let view = recording(|kernel| {
            kernel.views.iter().position(|&view| view == (self, N)).unwrap_or_else(|| {
                kernel.views.push((self, N));
                ("view", N).hash(&mut kernel.hasher);
                kernel.views.len() - 1
            })
        });
        Pointer { array: Array::View(view), index }
    }

    /// Run number `index` of `N` words.
    pub fn at<const N: usize>(self, index: impl Into<U>) -> Pointer<N> {
        self.view(call::widen(index.into()))
    }

    /// The first `N` words at an `address` that counts 16 bytes, and so reaches past 4 GB.
    pub fn far<const N: usize>(self, address: U) -> Pointer<N> {
        self.view(call::stretch(address, word(4 / N)))
    }
}

/// What an array of shared memory holds. It matters only to [`super::Cooperative`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Word,
    Float,
    Half,
}

impl Element {
    pub(super) fn scalar(self, scope: &Scope) -> TypeHandle {
        match self {
            Self::Word => u32::__expand_as_type(scope),
            Self::Float => f32::__expand_as_type(scope),
            Self::Half => f16::__expand_as_type(scope),
        }
    }

    pub(super) fn per_word(self) -> usize {
        if self == Self::Half { 2 } else { 1 }
    }

    /// The type of as many as fill these `words`.
    pub(super) fn run(self, scope: &Scope, words: usize) -> TypeHandle {
        match words * self.per_word() {
            1 => self.scalar(scope),
            count => VectorType::get(scope.ctx(), self.scalar(scope), count).into(),
        }
    }
}

/// An array of runs of `N` words that the threads of a block share.
#[derive(Clone, Copy)]
pub struct Shared<const N: usize>(Array);

impl<const N: usize> Shared<N> {
    pub fn new(element: Element, len: usize) -> Self {
        recording(|kernel| {
            ("shared", element, N, len).hash(&mut kernel.hasher);
            kernel.shared.push((element, N, len));
            Self(Array::Shared(kernel.shared.len() - 1, element))
        })
    }

    pub fn at(&self, index: impl Into<U>) -> Pointer<N> {
        Pointer { array: self.0, index: call::widen(index.into()) }
    }
}

#[derive(Clone, Copy, Hash)]
enum Array {
    View(usize),
    Shared(usize, Element),
}

/// The place of `N` aligned words. Adding to it counts in such runs.
#[derive(Clone, Copy, Hash)]
pub struct Pointer<const N: usize> {
    array: Array,
    index: Reg<usize>,
}

impl<const N: usize> Add<U> for Pointer<N> {
    type Output = Self;

    fn add(self, runs: U) -> Self {
        Self { index: call::advance(self.index, runs), ..self }
    }
}

impl<const N: usize> Pointer<N> {
    pub fn skip(self, runs: usize) -> Self {
        if runs == 0 { self } else { self + word(runs) }
    }

    pub(super) fn element(self) -> Element {
        match self.array {
            Array::View(_) => Element::Word,
            Array::Shared(_, element) => element,
        }
    }

    pub(super) fn value(self, scope: &Scope, values: &Values) -> Value {
        let array = match self.array {
            Array::View(index) => values.views[index],
            Array::Shared(index, _) => values.shared[index],
        };
        let index = values.read(scope, self.index);
        scope.register_with_result(&IndexOp::maybe_checked(scope.ctx_mut(), array, index, false))
    }

    pub(super) fn address(self) -> Reg<Self> {
        compute(("address", self), move |scope, values| self.value(scope, values).into())
    }

    pub fn load(self) -> [U; N] {
        split(compute::<()>(("load", self), move |scope, values| {
            let place = self.value(scope, values);
            let run = scope.register_with_result(&LoadOp::new(scope.ctx_mut(), place));
            reinterpret_value(scope, run, Element::Word.run(scope, N)).into()
        }))
    }

    /// Loads what is read once, without pushing anything else out of the nearest cache.
    pub fn stream(self) -> [U; N] {
        if ptx::is_spoken() { ptx::stream(self) } else { self.load() }
    }

    pub fn store(self, words: [U; N]) {
        perform(("store", self, words), move |scope, values| {
            let run = match &words.map(|word| values.read(scope, word))[..] {
                &[word] => word,
                words => {
                    let kind = Element::Word.run(scope, N);
                    let join = CompositeConstructOp::new(scope.ctx_mut(), kind, words.to_vec());
                    scope.register_with_result(&join)
                }
            };
            let run = reinterpret_value(scope, run, self.element().run(scope, N));
            let place = self.value(scope, values);
            scope.register(&StoreOp::new(scope.ctx_mut(), place, run));
        });
    }

    /// Loads numbers.
    pub fn get(self) -> [F; N] {
        self.load().map(U::to_float_bits)
    }

    /// Stores numbers.
    pub fn set(self, numbers: [F; N]) {
        self.store(numbers.map(F::bits));
    }
}

impl Pointer<1> {
    pub fn word(self) -> U {
        self.load()[0]
    }

    pub fn float(self) -> F {
        self.get()[0]
    }
}

/// The elements of a vector of `N`.
pub(super) fn split<V: 'static, T: 'static, const N: usize>(run: Reg<V>) -> [Reg<T>; N] {
    array::from_fn(|index| {
        compute(("element", run.0, index), move |scope, values| {
            let run = values.read(scope, run);
            if N == 1 {
                return run.into();
            }
            scope.register_with_result(&CompositeExtractOp::new(scope.ctx_mut(), run, index)).into()
        })
    })
}
