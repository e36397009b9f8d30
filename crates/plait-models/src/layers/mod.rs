//! The parts that families share.

pub mod attention;
pub mod decoder;
pub mod delta_net;
pub mod feed_forward;
pub mod norm;
pub mod rotary;
