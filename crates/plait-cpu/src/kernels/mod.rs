//! One module for each kind of job.

pub mod attention;
mod elementwise;
pub mod experts;
pub mod products;
pub mod recurrence;
pub mod row_wise;
pub mod sparse;
mod tiles;

/// Below about this many elements, one thread is done before another could have joined it.
const ELEMENTS_PER_TASK: usize = 16_384;

/// Cuts `rows` rows, each the work of `elements` elements, into tasks. Returns their number and
/// the rows of each.
fn row_tasks(rows: usize, elements: usize) -> (usize, impl Fn(usize) -> std::ops::Range<usize>) {
    let step = ELEMENTS_PER_TASK.div_ceil(elements.max(1));
    (rows.div_ceil(step), move |task| task * step..rows.min((task + 1) * step))
}
