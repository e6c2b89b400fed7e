//! A server for PyTorch's c10d TCPStore protocol, through which ranks find each other.

mod admission;
mod ident;
mod reinit;
pub mod request;
mod server;
pub mod table;

pub use ident::{Node, answer_queries};
pub use server::{Server, probe};
