//! Every operation, on every backend, against the interpreter.
//!
//! `PLAIT_TEST_DEVICES` lists the devices to test, as in `cpu,vulkan`. The default is `cpu`, which
//! stands for every instruction set that the processor has. A device that is missing is a failure.

mod attention;
mod backend;
mod drafts;
mod families;
#[cfg(feature = "gpu")]
mod gpu;
mod harness;
mod hosting;
mod products;
mod recurrences;
mod routing;
mod row_wise;
mod sparse;
#[cfg(feature = "gpu")]
mod translations;
