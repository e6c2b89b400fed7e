//! torchrun's command line, with rankrun's own flags beside it.
//!
//! [`Flags::parse`] cuts the words as Python's argparse does, and [`Flags::apply`] lays them over
//! a job. [`job`] does both for the drop-in form.

mod apply;
mod parse;
mod table;

pub use crate::values::count;
pub use apply::job;
pub use parse::{Flags, UsageError};
pub use table::{FLAGS, Flag, Source};

#[cfg(test)]
mod tests;
