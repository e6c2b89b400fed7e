//! What happened, as `events.jsonl` records it. Output and samples are not events.

use crate::{
    Address, Attempt, Cause, Checkpoint, NodeId, Place, Rank, RankExit, RunInfo, Signal, Summary,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// By the coordinator's clock.
    pub time: Timestamp,
    pub attempt: Attempt,
    /// The node that it is about; `None` for the job as a whole.
    pub node: Option<NodeId>,
    pub host: Option<String>,
    /// Counts the events of one `node` from 0, so that a missing one shows.
    pub seq: u64,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum EventKind {
    RunStarted {
        run: RunInfo,
        version: String,
        pid: u32,
        coordinator_host: String,
        /// The Slurm job and the job's name, by which a requeued job finds its run.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        requeue_key: Option<String>,
    },
    /// How long Slurm kept the job waiting.
    Queued {
        seconds: f64,
    },
    /// `waited` is the time for which the import held the node's ranks back.
    Preloaded {
        modules: Vec<String>,
        waited: f64,
    },
    NodeJoined {
        /// The node rank or first rank that it asked for. With its host, this identifies it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        position: Option<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        access: Option<NodeAccess>,
    },
    NodeRefused {
        peer: String,
        reason: String,
    },
    /// It has stopped answering. Its ranks go on.
    NodeUnreachable,
    /// It answers again, after a silence of this length.
    NodeReachable {
        seconds: f64,
    },
    NodeLost {
        reason: String,
    },
    StageEnded {
        stage: String,
        seconds: f64,
        failed: bool,
    },
    /// `hosts` are the nodes that were checked, in node-rank order.
    Checked {
        hosts: Vec<String>,
        /// How many they show in all.
        #[serde(default)]
        gpus: usize,
        findings: Vec<crate::findings::Finding>,
    },
    AttemptStarted {
        members: Vec<Member>,
        main_address: Address,
        main_port: u16,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        checkpoint: Option<Checkpoint>,
    },
    CheckpointSaved {
        checkpoint: Checkpoint,
        seconds: f64,
    },
    /// Two attempts have failed while loading it.
    CheckpointRejected {
        checkpoint: Checkpoint,
    },
    /// The job has failed, and waits this long for `rankrun restart`.
    Held {
        seconds: f64,
        cause: Option<Cause>,
    },
    /// `rankrun restart` has ended the wait.
    Released,
    RankStarted {
        rank: Rank,
        pid: u32,
    },
    FirstProgress,
    /// Where a role's next attempt listens.
    Listening {
        endpoint: crate::Endpoint,
    },
    /// A role's attempt has passed its readiness probe, this long after its start.
    Ready {
        seconds: f64,
    },
    /// The attempt's first loss that was not finite. JSON has no such numbers, so it is text.
    BadLoss {
        rank: Rank,
        step: Option<u64>,
        loss: String,
    },
    /// The rank waits for a debugger at `place`. Without one, it has gone on.
    Breakpoint {
        rank: Rank,
        #[serde(rename = "where")]
        place: Option<String>,
    },
    /// It replaces the attempt's earlier one.
    Stragglers {
        stragglers: Vec<crate::profile::Straggler>,
    },
    RankExited(RankExit),
    Signalled {
        signal: Signal,
    },
    AttemptEnded {
        cause: Option<Cause>,
    },
    /// A new coordinator goes on with a run, in the place of one whose node was replaced.
    Continued(GroupProgress),
    /// A failed attempt is followed by another.
    RestartDecided {
        budget: RestartBudget,
    },
    OutputLost(Loss),
    /// What ranks that had succeeded left running.
    LeftoversKilled {
        processes: Vec<crate::Leftover>,
    },
    /// The code in the working directory of the attempt's first node.
    CodeRecorded {
        #[serde(flatten)]
        code: crate::Code,
    },
    Notice {
        text: String,
    },
    RunEnded {
        summary: Summary,
    },
    /// Written by a later release.
    #[serde(other)]
    Other,
}

/// What the restart policy remembers of the attempts that have failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RestartBudget {
    /// Attempts that a failure ended, whether or not they were counted.
    pub restarts: u32,
    /// Those that count toward `restart.max`.
    pub counted: u32,
    pub furthest_step: Option<u64>,
    pub failures_without_progress: u32,
    pub last_error: Option<String>,
    /// Each host has one restart that is not counted, so that those cannot go on for ever.
    pub free_restart_used: std::collections::BTreeSet<String>,
}

/// How far a group has got, which is all that a new coordinator needs to know of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupProgress {
    pub attempts: u32,
    pub budget: RestartBudget,
    pub checkpoints: crate::CheckpointHistory,
    /// The latest attempt has not been counted in `budget`.
    pub is_uncounted: bool,
}

/// What `rankrun exec` needs to reach a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeAccess {
    /// What ssh or the scheduler calls it.
    pub name: String,
    /// Where rankrun is on that node.
    #[serde(with = "rankrun_text::os")]
    pub binary: std::path::PathBuf,
}

/// A node as part of one attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub node: NodeId,
    pub host: String,
    #[serde(flatten)]
    pub place: Place,
}

/// Output that did not reach one of its destinations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub destination: String,
    pub bytes: u64,
    pub reason: String,
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            destination,
            bytes,
            reason,
        } = self;
        write!(
            f,
            "{bytes} bytes of output were dropped from {destination}: {reason}"
        )
    }
}
