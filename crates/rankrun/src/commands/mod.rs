//! One module for each command.

pub mod compare;
pub mod doctor;
pub mod exec;
pub mod golden;
pub mod in_pod;
pub mod init;
pub mod list;
pub mod logs;
pub mod plan;
pub mod prune;
pub mod report;
pub mod request;
pub mod selftest;
pub mod slow;
pub mod status;
pub mod stop;
pub mod submit;
pub mod top;
pub mod topo;
pub mod wait;
pub mod why;
