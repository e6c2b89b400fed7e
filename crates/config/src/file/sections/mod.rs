//! The shape and the reader of each section.

pub mod bind;
pub mod checkpoints;
pub mod checks;
pub mod cluster;
pub mod command;
pub mod environment;
pub mod faults;
pub mod folders;
pub mod hooks;
pub mod kubernetes;
pub mod metrics;
pub mod output;
pub mod role;
pub mod setup;
