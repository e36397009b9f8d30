//! A model as data, and what it takes to run one.
//!
//! A family describes its model as a [`Plan`]: a flat list of [`Op`]s over rows of tokens, with
//! the state that they keep. A backend compiles the plan to a [`Program`], which advances
//! [`State`]s that its caller owns.

mod cache;
mod error;
mod interpreter;
mod layout;
mod memory;
mod op;
mod plan;
mod program;
pub mod rewrite;
mod route;
mod shape;
mod sinkhorn;
mod span;
mod sparse;
mod state;

pub use cache::CacheFormat;
pub use error::{Error, Result};
pub use interpreter::Interpreter;
pub use layout::{PAGE_ENTRIES, StateLayout};
pub use memory::{Block, HostMemory, Memory, Tenancy};
pub use op::*;
pub use plan::{Log, LogId, Node, Plan, RegisterId, Stage, Value};
pub use program::{Host, PEAK_RUN, Program, Settings, StageTimes};
pub use route::{Route, Scoring};
pub use sinkhorn::Sinkhorn;
pub use span::{DRAFT_STEP_ROWS, Span};
pub use sparse::{Pool, PoolScores, Ranking, Select};
pub use state::State;
