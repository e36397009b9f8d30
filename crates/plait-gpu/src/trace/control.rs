//! Branches, loops, variables, and what the threads of a block do together.

use std::{hash::Hash, mem};

use cubecl_core::{
    ir::dialect::memory::StoreOp,
    prelude::{RangeExpand, for_expand, if_expand, init_expand, sync_cube},
};

use super::{
    B, Element, F, Reg, Shared, Step, U, compute, fresh, perform, primitives, recording, threads,
    traits, word,
};

primitives! {
    #[cube]
    fn thread() -> u32 { UNIT_POS_X }
    fn block_x() -> u32 { CUBE_POS_X }
    fn block_y() -> u32 { CUBE_POS_Y }
    fn block_z() -> u32 { CUBE_POS_Z }
    fn blocks_x() -> u32 { CUBE_COUNT_X }
    fn blocks_y() -> u32 { CUBE_COUNT_Y }
    fn swap(value: f32, mask: u32) -> f32 { plane_shuffle_xor(value, mask) }
}

/// The thread's index in its block.
pub fn thread() -> U {
    call::thread()
}

/// The block's place in the grid.
pub fn block() -> [U; 3] {
    [call::block_x(), call::block_y(), call::block_z()]
}

/// The first two sides of the grid.
pub fn blocks() -> [U; 2] {
    [call::blocks_x(), call::blocks_y()]
}

/// Records `body` apart from what surrounds it.
fn nested(identity: impl Hash, body: impl FnOnce()) -> Step {
    let outer = recording(|kernel| {
        identity.hash(&mut kernel.hasher);
        mem::take(&mut kernel.steps)
    });
    body();
    let inner: Vec<Step> = recording(|kernel| mem::replace(&mut kernel.steps, outer));
    Box::new(move |scope, values| inner.iter().for_each(|step| step(scope, values)))
}

/// Runs `body` if `condition` holds. Registers that it writes mean nothing afterwards.
pub fn when(condition: B, body: impl FnOnce()) {
    let body = nested(("when", condition.0), body);
    perform("end", move |scope, values| {
        if_expand(scope, values.typed(condition), |scope| body(scope, values));
    });
}

/// Runs `body` for `start`, `start + step` and so on below `end`.
pub fn repeat(start: impl Into<U>, end: impl Into<U>, step: impl Into<U>, body: impl FnOnce(U)) {
    let (bounds, index): ([U; 3], U) = ([start.into(), end.into(), step.into()], fresh());
    let body = nested(("repeat", bounds), || body(index));
    perform("end", move |scope, values| {
        let [start, end, step] = bounds.map(|bound| values.typed(bound));
        let range = RangeExpand::new(start, end).__expand_step_by_method(scope, step);
        for_expand(scope, range, false, |scope, value| {
            values.registers[index.0 as usize] = Some(value.expand.read_value(scope).into());
            body(scope, values);
        });
    });
}

/// Shares the numbers below `count` among the block's threads.
pub fn each(count: usize, mut body: impl FnMut(U)) {
    for first in (0..count).step_by(threads()) {
        let index = thread() + first;
        if first + threads() <= count {
            body(index);
        } else {
            when(index.is_below(count), || body(index));
        }
    }
}

/// A register that branches and loops can change.
pub struct Var<T>(Reg<T>);

impl<T: 'static> Var<T> {
    pub fn new(value: Reg<T>) -> Self {
        Self(compute(("variable", value.0), move |scope, values| {
            init_expand(scope, values.get(value), true)
        }))
    }

    pub fn get(&self) -> Reg<T> {
        let place = self.0;
        compute(("get", place.0), move |scope, values| values.read(scope, place).into())
    }

    pub fn set(&self, value: Reg<T>) {
        let place = self.0;
        perform(("set", place.0, value.0), move |scope, values| {
            let (place, value) = (values.get(place).value(scope), values.read(scope, value));
            scope.register(&StoreOp::new(scope.ctx_mut(), place, value));
        });
    }

    pub fn update(&self, change: impl FnOnce(Reg<T>) -> Reg<T>) {
        self.set(change(self.get()));
    }
}

/// This many variables that start from one value.
pub fn vars<T: 'static>(count: usize, value: Reg<T>) -> Vec<Var<T>> {
    (0..count).map(|_| Var::new(value)).collect()
}

/// Waits for the block's other threads, and makes their writes to shared memory visible.
pub fn barrier() {
    perform("barrier", |scope, _| sync_cube::expand(scope));
}

/// Merges the values of each aligned `group` of threads, a power of two, for all of them.
/// Every thread of the block must take part.
pub fn reduce(mut value: F, group: usize, merge: impl Fn(F, F) -> F) -> F {
    let lanes = group.min(traits().lanes);
    for level in 0..lanes.ilog2() {
        value = merge(value, call::swap(value, word(1 << level)));
    }
    if lanes == group {
        return value;
    }
    let parts = Shared::<1>::new(Element::Float, threads() / lanes);
    when((thread() % lanes).is(0), || parts.at(thread() / lanes).set([value]));
    barrier();
    let first = parts.at(thread() / group * (group / lanes));
    let merged = (0..group / lanes).map(|part| first.skip(part).float()).reduce(merge);
    // In a loop, the next round would overwrite what a slow thread has yet to read.
    barrier();
    merged.unwrap_or(value)
}

/// The sum of the counts of the block's earlier threads, and of all its threads.
pub fn prefix_sum(count: U) -> (U, U) {
    const RUN: usize = 16;
    let sums = |counts: &Shared<1>, first: U, len: usize, own: U| {
        (0..len).fold((word(0), word(0)), |(before, all), index| {
            let [count] = counts.at(first).skip(index).load();
            (before + word(index).is_below(own).word(count, 0), all + count)
        })
    };
    let [counts, runs] = [threads(), threads() / RUN].map(|len| Shared::new(Element::Word, len));
    counts.at(thread()).store([count]);
    barrier();
    let (within, run) = sums(&counts, thread() / RUN * RUN, RUN, thread() % RUN);
    when((thread() % RUN).is(0), || runs.at(thread() / RUN).store([run]));
    barrier();
    let (before, all) = sums(&runs, word(0), threads() / RUN, thread() / RUN);
    (before + within, all)
}
