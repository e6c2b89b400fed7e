//! Slurm: its queue, and the allocation that a launcher runs in.

mod agents;
mod allocation;
mod arrays;
mod batch;
mod gpus;
mod job;
mod launch_mode;
mod mpi;
mod own_step;
mod placement;
mod pyxis;
mod queue;
mod sbatch;
mod site;
mod squeue;
mod srun;
mod status;
pub(crate) mod variables;

pub(crate) use allocation::SlurmAllocation;
pub use allocation::take_over_in_own_step;
pub use pyxis::HAS_NVIDIA_GPUS;
pub(crate) use queue::Slurm;
pub(crate) use srun::is_about_our_options;
