//! Why a job cannot be planned.

use crate::JobSize;
use rankrun_model::LocalRank;
use rankrun_model::hardware::CpuSet;
use rankrun_model::spec::{NodeCount, Template};
use rankrun_text::{ParseError, counted};
use std::path::PathBuf;

/// The job's size or addresses do not fit the nodes that it was given.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LaunchModeError {
    #[error(transparent)]
    Variable(#[from] ParseError),
    #[error("first rank {first} is outside a world of {world_size}")]
    FirstRankOutside { first: u32, world_size: u32 },
    #[error("node rank {node_rank} is outside a job of {}", counted(*.nodes, "node"))]
    NodeRankOutside { node_rank: u32, nodes: u32 },
    #[error("this is node {0}, but nothing says of how many; give --nnodes")]
    UnknownSize(u32),
    #[error("WORLD_SIZE: more than {} nodes", NodeCount::MOST)]
    TooManyNodes,
    #[error("the job needs {}, but {provider} has {offered}", nodes_and_spares(*.nodes, *.spares))]
    TooFewNodes {
        nodes: u32,
        spares: u32,
        provider: &'static str,
        offered: u32,
    },
    #[error("the job takes {size}, but {provider} has {offered}; use --nnodes all")]
    SurplusLaunchers {
        size: JobSize,
        provider: &'static str,
        offered: u32,
    },
    #[error("the host name {0} does not end in JOB_COMPLETION_INDEX; give --master-addr")]
    UnindexedPod(String),
}

fn nodes_and_spares(nodes: u32, spares: u32) -> String {
    match spares {
        0 => counted(nodes, "node"),
        _ => format!(
            "{} and {}",
            counted(nodes, "node"),
            counted(spares, "spare")
        ),
    }
}

/// A rank's command or variables cannot be made.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    #[error("--virtual-local-rank has no GPU for local rank {local} in {variable}={list}")]
    NoGpuForRank {
        local: LocalRank,
        variable: &'static str,
        list: String,
    },
    #[error("${{{{ {0} }}}} cannot be worked out: {1}")]
    Arithmetic(String, rankrun_text::arithmetic::ArithmeticError),
    #[error("{variable} is still not set, but the argument {argument} needs it")]
    UnsetVariable {
        variable: String,
        argument: Template,
    },
}

/// Why a node's ranks cannot be forked from one process.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PreloadError {
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error("MPI ranks are started by srun or mpirun")]
    Mpi,
    #[error("the node has no ranks")]
    NoRanks,
    #[error("the command begins with {0}, not with python")]
    NotPython(PathBuf),
    #[error("python has the option {0}")]
    PythonOption(String),
    #[error("python is given no program")]
    NoProgram,
    #[error("{0} differs between ranks or attempts, and native code reads it as it loads")]
    ReadAtLoad(String),
    #[error("with {0}, each rank must load OpenMP on its own CPUs")]
    PlacesThreads(&'static str),
}

/// The node's hardware cannot be shared out as the job asks.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlacementError {
    #[error("the per-node launcher starts no ranks of its own, so it cannot bind any")]
    PerNodeLauncher,
    #[error("{} cannot each have a GPU of their own: {host} shows {}", counted(*.ranks, "rank"), counted(*.gpus, "GPU"))]
    TooFewGpus {
        host: String,
        ranks: usize,
        gpus: usize,
    },
    #[error("NICs are paired with GPUs, and {0} shows no GPU")]
    NoGpu(String),
    /// With a table of the pairing as far as it goes.
    #[error("{0}")]
    UnpairedGpu(String),
    #[error(
        "the pairing on {host} is not the expected one; check the hardware, or correct bind.expect{table}"
    )]
    UnexpectedPairing { host: String, table: String },
    #[error("the job uses {{{field}}}, but {nic} has no {lacking}; configure IP on it")]
    NicWithoutIp {
        field: String,
        nic: String,
        lacking: &'static str,
    },
    #[error("no NUMA node is known to have CPUs")]
    NoNumaNodes,
    #[error(
        "local rank {local} belongs on NUMA node {numa}, but this job may use only CPUs {allowed} and none is there; ask for CPUs near the GPUs, or do not bind"
    )]
    NoCpuOnNode {
        local: usize,
        numa: u32,
        allowed: CpuSet,
    },
    #[error("NUMA node {numa} has {} for this job, too few to divide by {ranks}; bind to the whole node instead", counted(*.cores, "core"))]
    TooFewCores {
        numa: u32,
        cores: usize,
        ranks: usize,
    },
}
