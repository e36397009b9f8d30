//! The matrix units of Vulkan and Metal, which keep their layout to themselves.

use cubecl_core::{
    cmma::{MatrixIdent, MatrixLayout, MatrixType},
    ir::{
        attributes::ZeroAttr,
        dialect::matrix::{FillOp, LoadOp, MultiplyAccumulateOp, StoreOp},
        types::MatrixScope,
    },
};

use super::{Element, Pointer, Reg, U, compute, float, perform, primitives, traits, word};
use crate::device::Target;

primitives! {
    #[cube]
    fn subgroup() -> u32 { PLANE_POS }
}

/// The index in its block of the group of threads that holds a [`Cooperative`] together.
pub fn subgroup() -> U {
    call::subgroup()
}

/// A matrix's place in `sums += left * right`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Left,
    /// Stored with a line for each column of the sums.
    Right,
    /// Stored with a line for each step of the sum.
    RightByStep,
    Sums,
}

impl Role {
    fn layout(self) -> MatrixLayout {
        if self == Self::Right { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor }
    }
}

/// A small matrix spread over a subgroup's registers. Sums are floats, and the others halves.
#[derive(Clone, Copy, Hash)]
pub struct Cooperative(Reg<()>, Role);

impl Cooperative {
    /// With any content. `size` is the product's lines, columns and steps.
    pub fn new(role: Role, size: [usize; 3]) -> Self {
        let place = compute(("matrix", role, size), move |scope, _| {
            let (ident, element, layout) = match role {
                Role::Left => (MatrixIdent::A, Element::Half, role.layout()),
                Role::Right | Role::RightByStep => (MatrixIdent::B, Element::Half, role.layout()),
                Role::Sums => (MatrixIdent::Accumulator, Element::Float, MatrixLayout::Undefined),
            };
            let (shape, element) = ((size[0], size[1], size[2]).into(), element.scalar(scope));
            let kind =
                MatrixType::get(scope.ctx(), ident, shape, element, layout, MatrixScope::Plane);
            scope.create_local_mut(kind, Some(ZeroAttr::new(kind).into())).into()
        });
        Self(place, role)
    }

    pub fn clear(self) {
        let zero = float(0.0);
        perform(("clear", self), move |scope, values| {
            let (matrix, zero) = (values.get(self.0).value(scope), values.read(scope, zero));
            scope.register(&FillOp::new(scope.ctx_mut(), matrix, zero));
        });
    }

    /// Reads lines that are `pitch` runs apart.
    pub fn load(self, first: Pointer<2>, pitch: usize) {
        self.transfer(first, pitch, false);
    }

    pub fn store(self, first: Pointer<2>, pitch: usize) {
        self.transfer(first, pitch, true);
    }

    fn transfer(self, first: Pointer<2>, pitch: usize, outward: bool) {
        debug_assert!(!matches!(traits().target, Target::Cuda { .. }));
        let stride = word(pitch * 2 * first.element().per_word());
        perform(("transfer", self, first, stride, outward), move |scope, values| {
            let (matrix, place) = (values.get(self.0).value(scope), first.value(scope, values));
            let (stride, layout) = (values.read(scope, stride), self.1.layout());
            if outward {
                scope.register(&StoreOp::new(scope.ctx_mut(), matrix, place, stride, layout));
            } else {
                scope.register(&LoadOp::new(scope.ctx_mut(), matrix, place, stride, layout));
            }
        });
    }

    pub fn add_product(self, left: Self, right: Self) {
        perform(("product", self, left, right), move |scope, values| {
            let [sums, a, b] = [self, left, right].map(|matrix| values.get(matrix.0).value(scope));
            scope.register(&MultiplyAccumulateOp::new(scope.ctx_mut(), a, b, sums, sums));
        });
    }
}
