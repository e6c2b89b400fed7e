//! The front ends: flags, job files and Megatron configs to a job's specification.

pub mod batch_script;
pub mod file;
pub mod hostfile;

pub mod torchrun;
mod values;
mod yaml;
