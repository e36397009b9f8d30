//! The instructions that only NVIDIA's devices have.

use std::{marker::PhantomData, ops::Add};

use cubecl_core::{
    ir::{
        Scope,
        dialect::{InlineAsmOp, InputKind, InputSpec, MemoryClobbers, RegSpec},
        pliron::{op::Op, r#type::TypeHandle, value::Value},
    },
    prelude::CubePrimitive,
};
use cubecl_cpp::cuda::ptx::GenericToSharedOp;

use super::{
    Buffer, Element, F, Pointer, Reg, Shared, U, Values, block, compute, memory::split, parameter,
    perform, thread, traits, when,
};
use crate::device::Target;

pub(super) fn is_spoken() -> bool {
    matches!(traits().target, Target::Cuda { .. })
}

/// Whether a kernel can start while the one before it is still running.
fn overlaps() -> bool {
    traits().target.overlaps_kernels()
}

fn untyped<T>(register: Reg<T>) -> Reg<()> {
    Reg(register.0, PhantomData)
}

/// What an instruction depends on besides its operands.
#[derive(Clone, Copy, Hash)]
enum Effect {
    None,
    /// It must stay in place, but touches no memory that the compiler knows of.
    Hidden,
    Reads,
    Writes,
}

/// An instruction, in which `$0` is the result if there is one, and the inputs follow.
#[derive(Clone, Hash)]
struct Instruction {
    code: String,
    inputs: Vec<Reg<()>>,
    effect: Effect,
}

impl Instruction {
    fn new(code: impl Into<String>, inputs: &[Reg<()>], effect: Effect) -> Self {
        Self { code: code.into(), inputs: inputs.to_vec(), effect }
    }

    fn emit(&self, scope: &Scope, values: &Values, result: Option<TypeHandle>) -> Option<Value> {
        let inputs: Vec<Value> = self.inputs.iter().map(|&x| values.get(x).value(scope)).collect();
        let kinds = inputs.iter().map(|_| InputSpec::new(InputKind::In, RegSpec::Inferred));
        let clobbers = match self.effect {
            Effect::None | Effect::Hidden => MemoryClobbers::Nomem,
            Effect::Reads => MemoryClobbers::Readonly,
            Effect::Writes => MemoryClobbers::ReadWrite,
        };
        let (results, specs) = result.map(|kind| (kind, RegSpec::Inferred)).into_iter().unzip();
        let (code, kinds) = (self.code.clone(), kinds.collect());
        let op = InlineAsmOp::new(scope.ctx_mut(), results, specs, code, clobbers, inputs, kinds);
        if matches!(self.effect, Effect::None) {
            op.set_pure(scope.ctx_mut());
        }
        scope.register(&op);
        op.get_operation().deref(scope.ctx()).results().next()
    }

    fn run(self) {
        perform(self.clone(), move |scope, values| {
            self.emit(scope, values, None);
        });
    }

    fn result<T: 'static>(
        self,
        kind: impl Fn(&Scope) -> TypeHandle + Send + Sync + 'static,
    ) -> Reg<T> {
        compute(self.clone(), move |scope, values| {
            self.emit(scope, values, Some(kind(scope))).expect("it has a result").into()
        })
    }

    fn results<T: 'static, const N: usize>(self, element: Element) -> [Reg<T>; N] {
        split(self.result::<()>(move |scope| element.run(scope, N)))
    }
}

/// An instruction whose result depends on its inputs alone.
pub(super) fn pure<I, T: CubePrimitive>(code: &str, inputs: &[Reg<I>]) -> Reg<T> {
    let inputs: Vec<_> = inputs.iter().copied().map(untyped).collect();
    Instruction::new(code, &inputs, Effect::None).result(T::__expand_as_type)
}

pub(super) fn start_next_kernel() {
    if overlaps() {
        Instruction::new("griddepcontrol.launch_dependents;", &[], Effect::Hidden).run();
    }
}

/// Waits for the kernels before this one. Until then, it may only read what none of them writes.
///
/// It also adds the time to its launch's clock, so two neighbouring clocks differ by a duration.
pub fn await_inputs() {
    if overlaps() {
        Instruction::new("griddepcontrol.wait;", &[], Effect::Writes).run();
    }
    if is_spoken() {
        const TICK: &str = "{.reg .u64 t; mov.u64 t, %%globaltimer; red.global.add.u64 [$0], t;}";
        let [x, y, z] = block();
        when((thread() | x | y | z).is(0), || {
            let clock =
                Buffer::Clock.at::<2>(parameter(super::recording(|kernel| kernel.clock))).address();
            Instruction::new(TICK, &[untyped(clock)], Effect::Writes).run();
        });
    }
}

/// Stops NVIDIA's compiler from moving loads past this point, which it does to save registers or
/// to fill them, whatever that costs. Every thread of the warp must take part.
pub fn keep_loads_in_place() {
    if is_spoken() {
        Instruction::new("bar.warp.sync 0xffffffff;", &[], Effect::Writes).run();
    }
}

fn vector(words: usize) -> String {
    if words == 1 { String::new() } else { format!(".v{words}") }
}

pub(super) fn stream<const N: usize>(place: Pointer<N>) -> [U; N] {
    let code = format!("ld.global.L1::no_allocate{}.u32 $0, [$1];", vector(N));
    Instruction::new(code, &[untyped(place.address())], Effect::Reads).results(Element::Word)
}

impl Pointer<4> {
    /// Where `wanted`, asks for these `bytes` to be brought to the second-level cache.
    pub fn prefetch(self, wanted: super::B, bytes: impl Into<U>) {
        if overlaps() {
            when(wanted, || {
                let inputs = [untyped(self.address()), untyped(bytes.into())];
                let code = "cp.async.bulk.prefetch.L2.global [$0], $1;";
                Instruction::new(code, &inputs, Effect::Reads).run();
            });
        }
    }
}

/// A byte of shared memory.
#[derive(Clone, Copy)]
pub struct SharedAddress(U);

impl Pointer<4> {
    fn shared_address(self) -> SharedAddress {
        SharedAddress(compute(("shared address", self), move |scope, values| {
            let place = self.value(scope, values);
            scope.register_with_result(&GenericToSharedOp::new(scope.ctx_mut(), place)).into()
        }))
    }
}

impl Shared<4> {
    pub fn address(&self) -> SharedAddress {
        self.at(0).shared_address()
    }
}

impl Add<U> for SharedAddress {
    type Output = Self;

    fn add(self, bytes: U) -> Self {
        Self(self.0 + bytes)
    }
}

impl SharedAddress {
    pub fn load<const N: usize>(self, offset: usize) -> [U; N] {
        let code = format!("ld.shared{}.u32 $0, [$1+{offset}];", vector(N));
        Instruction::new(code, &[untyped(self.0)], Effect::Reads).results(Element::Word)
    }

    /// Starts a copy to `offset` bytes from here.
    pub fn copy<const N: usize>(self, offset: usize, from: Pointer<N>) {
        let caches = if N == 4 { "cg" } else { "ca" };
        let code = format!("cp.async.{caches}.shared.global [$0+{offset}], [$1], {};", 4 * N);
        Instruction::new(code, &[untyped(self.0), untyped(from.address())], Effect::Writes).run();
    }
}

/// Makes a batch of the copies that have been started since the last one.
pub fn close_copies() {
    Instruction::new("cp.async.commit_group;", &[], Effect::Writes).run();
}

/// Waits for all but the `latest` batches of the whole warp.
pub fn await_copies(latest: usize) {
    Instruction::new(format!("cp.async.wait_group {latest};"), &[], Effect::Writes).run();
    keep_loads_in_place();
}

/// A warp's share of four 8 by 8 matrices of halves in shared memory. Each thread gives the place
/// of one of their lines.
pub fn load_fragment(line: Pointer<4>, transposed: bool) -> [U; 4] {
    let address = line.shared_address().0;
    let order = if transposed { ".trans" } else { "" };
    let code = format!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 $0, [$1];");
    Instruction::new(code, &[untyped(address)], Effect::Reads).results(Element::Word)
}

/// A warp's `a * b + sums`, where `a` is 16 by 16 and `b` is 16 by 8.
pub fn multiply_fragments(a: [U; 4], b: [U; 2], sums: [F; 4]) -> [F; 4] {
    const CODE: &str = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 \
        $0, {$1, $2, $3, $4}, {$5, $6}, {$7, $8, $9, $10};";
    let inputs: Vec<_> = a.into_iter().chain(b).map(untyped).chain(sums.map(untyped)).collect();
    Instruction::new(CODE, &inputs, Effect::Hidden).results(Element::Float)
}
