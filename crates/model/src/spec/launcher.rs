//! The conventions by which ranks are started and find each other.

use rankrun_text::ParseError;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launcher {
    #[default]
    Torch,
    Accelerate(Accelerate),
    Deepspeed {
        local_rank_arg: bool,
    },
    Jax,
    Mpi,
    /// One process on each node, which starts the ranks itself.
    PerNode,
    /// A Ray cluster on all nodes, with the command as its driver.
    Ray(super::ray::Ray),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Accelerate {
    #[serde(with = "rankrun_text::os")]
    pub config: Option<PathBuf>,
    /// The config as it was when the job was read.
    pub config_text: Option<String>,
    /// The config's processes for each machine.
    pub procs: Option<u32>,
    /// Further flags of `accelerate launch`.
    pub options: Vec<String>,
}

impl Launcher {
    pub const NAMES: &[&str] = &[
        "torch",
        "accelerate",
        "deepspeed",
        "jax",
        "mpi",
        "per-node",
        "ray",
    ];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Torch => "torch",
            Self::Accelerate(_) => "accelerate",
            Self::Deepspeed { .. } => "deepspeed",
            Self::Jax => "jax",
            Self::Mpi => "mpi",
            Self::PerNode => "per-node",
            Self::Ray(_) => "ray",
        }
    }

    /// The program listens on the main port itself, so no store may hold it.
    pub fn needs_main_port(&self) -> bool {
        matches!(self, Self::Jax | Self::PerNode | Self::Ray(_))
    }

    /// A node has one process, which is not a rank of PyTorch's.
    pub fn is_per_node(&self) -> bool {
        matches!(self, Self::PerNode | Self::Ray(_))
    }
}

impl FromStr for Launcher {
    type Err = ParseError;

    fn from_str(name: &str) -> Result<Self, ParseError> {
        match name {
            "torch" => Ok(Self::Torch),
            "accelerate" => Ok(Self::Accelerate(Accelerate::default())),
            "deepspeed" => Ok(Self::Deepspeed {
                local_rank_arg: true,
            }),
            "jax" => Ok(Self::Jax),
            "mpi" => Ok(Self::Mpi),
            "ray" => Ok(Self::Ray(Default::default())),
            "per-node" | "per_node" => Ok(Self::PerNode),
            _ => Err(ParseError::invalid(
                name,
                format!("a launcher; use {}", Self::NAMES.join(", ")),
            )),
        }
    }
}
