//! What a node is about to run.

use crate::secrets::Masker;
use crate::{Attempt, Channel, LocalRank, NodeRank, Rank, Summary};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

/// A point in the job at which nodes run steps, and the coordinator waits for them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// On each node, as it joins.
    Setup,
    /// On each node of a role, which keeps those of these ports that are free.
    ReservePorts(Vec<u16>),
    /// On the first node, once all are set up.
    Once {
        /// The run has had an attempt on other nodes, so what it has written must stay.
        is_continued: bool,
    },
    /// On the first node of an attempt, in a job that declares its checkpoints.
    ChooseCheckpoint(crate::CheckpointHistory),
    /// On each node of an attempt, before its ranks.
    Before {
        attempt: Attempt,
        node_rank: NodeRank,
        nodes: u32,
        /// The ranks have succeeded once, and now run the second half of a resume test.
        resumed: bool,
        /// The name of the checkpoint to resume from.
        checkpoint: Option<String>,
        /// Only in a job with roles.
        endpoints: Option<Box<crate::Endpoints>>,
    },
    /// On each node, whatever the outcome.
    After { outcome: Box<Summary> },
}

/// A file that gets a copy of a stream, beside the run directory's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileCopy {
    #[serde(with = "rankrun_text::os")]
    pub path: PathBuf,
    /// Written before the stream's first byte.
    pub header: String,
    /// Written before each line.
    pub prefix: String,
    /// Only lines that hold one of these are copied. Empty copies all.
    pub needles: Vec<String>,
    /// Other streams write to it too, so it takes whole lines.
    pub shared: bool,
    /// Other nodes have lines for it too. Appending from several hosts loses lines on NFS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_coordinator: bool,
}

/// Where a stream goes. The run directory always gets it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The prefix of its lines on the console; `None` keeps it off the console.
    pub console: Option<String>,
    pub files: Vec<FileCopy>,
    /// Whether the rank sees a terminal where the console is one.
    pub terminal: bool,
    /// On the console, a line that several ranks print is shown once.
    #[serde(default)]
    pub folds: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankPlan {
    pub rank: Rank,
    pub local_rank: LocalRank,
    pub host: String,
    #[serde(with = "rankrun_text::os")]
    pub argv: Vec<OsString>,
    /// What rankrun sets or changes. `None` unsets.
    pub env: BTreeMap<String, Option<String>>,
    /// Where each variable of `env` came from.
    pub origins: BTreeMap<String, String>,
    #[serde(with = "rankrun_text::os")]
    pub cwd: PathBuf,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub limits: Vec<crate::SoftLimit>,
    pub stdout: Route,
    pub stderr: Route,
    pub placement: Option<crate::hardware::Placement>,
}

impl RankPlan {
    /// The environment that this plan makes of `inherited`.
    pub fn environment(&self, inherited: &crate::Environment) -> crate::Environment {
        let mut env = inherited.clone();
        for (name, value) in &self.env {
            match value {
                Some(value) => env.insert(name.clone(), value.clone()),
                None => env.remove(name),
            };
        }
        env
    }

    pub fn route(&self, channel: Channel) -> &Route {
        match channel {
            Channel::Stdout => &self.stdout,
            Channel::Stderr => &self.stderr,
        }
    }

    /// The plan as it may be shown or recorded.
    pub fn masked(mut self, masker: &Masker) -> Self {
        self.argv = masker.command(&self.argv);
        for (name, value) in &mut self.env {
            if let Some(value) = value {
                *value = masker.variable(name, value);
            }
        }
        self
    }
}
