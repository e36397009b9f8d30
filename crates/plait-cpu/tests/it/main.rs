//! Every kernel, on every instruction set that the processor has, against the interpreter.

mod attention;
mod drafts;
mod harness;
mod products;
mod recurrences;
mod row_wise;
