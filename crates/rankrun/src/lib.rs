//! Loads, plans, runs and submits jobs. The command line and the views are built on that.

mod check;
pub mod cli;
mod commands;
mod doctor;
mod launch;
pub mod load;
mod plan;
pub mod run;
mod runs;
mod selftest;
mod snapshot;
mod submit;
mod sweep;
mod views;

pub use views::VIEW;
