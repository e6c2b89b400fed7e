//! Drives the real coordinator and supervisors through seeded schedules of faults.

mod election;
mod node_decisions;
mod outages;
mod roles;
mod tests;
mod world;
