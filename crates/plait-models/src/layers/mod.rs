//! The parts that families share.

pub mod attention;
pub mod decoder;
pub mod delta_net;
pub mod feed_forward;
pub mod hyper_connection;
pub mod indexer;
pub mod norm;
pub mod rotary;
pub mod time_mix;
