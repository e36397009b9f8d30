//! Kernels as ordinary Rust functions.
//!
//! Calling one records the CubeCL operations that a thread performs. Rust's own loops, closures and
//! recursion run while recording, which is how a kernel follows a plan or takes on a weight format;
//! [`when`] and [`repeat`] run on the device. A recording is quick to make and has a fingerprint,
//! so only kernels that have never been seen reach a compiler.

mod control;
mod halves;
mod matrices;
mod memory;
mod numbers;
mod ptx;
mod translate;

use std::{cell::RefCell, hash::Hash, marker::PhantomData};

pub use control::{
    Var, barrier, block, blocks, each, prefix_sum, reduce, repeat, thread, vars, when,
};
use cubecl_core::{
    ir::{ExpandValue, Scope, pliron::value::Value},
    prelude::{CubeType, NativeExpand},
};
pub use halves::{Halves, Piece, saturate};
pub use matrices::{Cooperative, Role, subgroup};
pub use memory::{Buffer, Element, Pointer, Shared};
pub use numbers::{B, F, U, float, parameter, word};
pub use ptx::{
    SharedAddress, await_copies, await_inputs, close_copies, keep_loads_in_place, load_fragment,
    multiply_fragments,
};
pub use translate::Code;
use xxhash_rust::xxh3::Xxh3Default;

use crate::device::Traits;

/// A value in one of a thread's registers.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Reg<T>(u32, PhantomData<fn() -> T>);

impl<T> Clone for Reg<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Reg<T> {}

/// Adds one recorded operation to CubeCL's form of a kernel.
type Step = Box<dyn Fn(&Scope, &mut Values) + Send + Sync>;

/// What a recording's registers and arrays have become in CubeCL.
struct Values {
    registers: Vec<Option<ExpandValue>>,
    views: Vec<Value>,
    shared: Vec<Value>,
}

impl Values {
    fn get<T>(&self, register: Reg<T>) -> ExpandValue {
        self.registers[register.0 as usize].expect("a register is written before it is read")
    }

    fn typed<T: CubeType>(&self, register: Reg<T>) -> NativeExpand<T> {
        self.get(register).into()
    }

    fn read<T>(&self, scope: &Scope, register: Reg<T>) -> Value {
        self.get(register).read_value(scope)
    }
}

/// A recorded kernel, with the arguments of one launch.
pub struct Kernel {
    pub name: &'static str,
    pub threads: usize,
    /// Each buffer that it uses, once for each number of words that it moves at a time.
    pub views: Vec<(Buffer, usize)>,
    pub parameters: Vec<u32>,
    traits: Traits,
    clock: usize,
    shared: Vec<(Element, usize, usize)>,
    registers: u32,
    steps: Vec<Step>,
    hasher: Xxh3Default,
}

thread_local! {
    static RECORDING: RefCell<Option<Kernel>> = const { RefCell::new(None) };
}

impl Kernel {
    /// Records `body` for blocks of this many threads, as the launch that has this `clock`.
    pub fn record(
        name: &'static str,
        traits: Traits,
        threads: usize,
        clock: usize,
        body: impl FnOnce(),
    ) -> Self {
        let mut hasher = Xxh3Default::new();
        (name, threads, traits.target).hash(&mut hasher);
        RECORDING.set(Some(Self {
            name,
            threads,
            views: Vec::new(),
            parameters: Vec::new(),
            traits,
            clock,
            shared: Vec::new(),
            registers: 0,
            steps: Vec::new(),
            hasher,
        }));
        ptx::start_next_kernel();
        body();
        RECORDING.take().expect("recordings do not nest")
    }

    /// The same for kernels that differ only in their buffers and parameters.
    pub fn fingerprint(&self) -> u128 {
        self.hasher.digest128()
    }
}

fn recording<T>(visit: impl FnOnce(&mut Kernel) -> T) -> T {
    RECORDING.with_borrow_mut(|kernel| visit(kernel.as_mut().expect("a kernel is being recorded")))
}

/// What the device of the kernel at hand can do.
pub fn traits() -> Traits {
    recording(|kernel| kernel.traits)
}

/// The threads in a block of the kernel at hand.
pub fn threads() -> usize {
    recording(|kernel| kernel.threads)
}

fn fresh<T>() -> Reg<T> {
    recording(|kernel| {
        kernel.registers += 1;
        Reg(kernel.registers - 1, PhantomData)
    })
}

/// Records an operation. Its `identity` must cover everything that `step` depends on.
fn perform(identity: impl Hash, step: impl Fn(&Scope, &mut Values) + Send + Sync + 'static) {
    recording(|kernel| {
        identity.hash(&mut kernel.hasher);
        kernel.steps.push(Box::new(step));
    });
}

/// Records an operation that has a result.
fn compute<T: 'static>(
    identity: impl Hash,
    step: impl Fn(&Scope, &Values) -> ExpandValue + Send + Sync + 'static,
) -> Reg<T> {
    let result = fresh();
    perform(identity, move |scope, values| {
        values.registers[result.0 as usize] = Some(step(scope, values));
    });
    result
}

/// Defines functions in CubeCL, and for each, one of the same name that records a call. The
/// caller spells out `#[cube]`, whose expansion has to see the same names as the functions do.
macro_rules! primitives {
    ($hash:tt $cube:tt $(fn $name:ident($($argument:ident: $type:ident),*) -> $result:ident $body:block)*) => {
        mod cube {
            use cubecl_core::{self as cubecl, prelude::*};

            #[allow(unused_imports, reason = "not every set of functions needs these")]
            use super::super::halves::{Pair, f16};
            $($hash $cube pub fn $name($($argument: $type),*) -> $result $body)*
        }

        mod call {
            use super::super::{Reg, compute};
            $(pub fn $name($($argument: Reg<$type>),*) -> Reg<$result> {
                compute((stringify!($name), $($argument.0),*), move |scope, _values| {
                    super::cube::$name::expand(scope, $(_values.typed($argument)),*).expand
                })
            })*
        }
    };
}
use primitives;
