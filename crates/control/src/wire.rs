//! What agents and their coordinator say to each other.
//!
//! [`ToAgent`] carries numbers, addresses and text to show. It never carries a command or a
//! variable, so a coordinator cannot make an agent run anything but the agent's own job.

pub use crate::sequence::Envelope;
pub use crate::timeouts::NodeTimeouts;

use rankrun_model::{
    Address, AgentId, Assignment, Attempt, Cause, Code, Interrupt, Leftover, Loss, Rank, RankExit,
    RankPlan, RunInfo, Signal, Stage, Summary,
};
use rankrun_plan::{JobSize, RankRequest};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

/// Pairs a request with its answer, so that a late answer is not taken for a new one.
pub type Round = u64;

/// Each node is set up once, as it joins, outside the numbered rounds.
pub const SETUP: Round = 0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub agent: AgentId,
    /// The agent has lost its coordinator before, and has killed its ranks since.
    pub rejoins: bool,
    pub group: rankrun_model::GroupId,
    pub host: String,
    pub pid: u32,
    /// Where rankrun is on this node.
    #[serde(with = "rankrun_text::os")]
    pub binary: PathBuf,
    pub claim: RankRequest,
    pub local_address: Option<Address>,
    pub size: JobSize,
    pub job_key: String,
    /// The agent's end of its link.
    pub link_address: Option<IpAddr>,
    /// The latest that a coordinator has given it.
    pub continuation: Option<Box<Continuation>>,
}

/// What agents keep for the launcher that takes their coordinator's place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Continuation {
    pub origin: Origin,
    /// `None` for a group that has succeeded.
    pub groups: Vec<Option<rankrun_model::GroupProgress>>,
}

/// A coordinator that others have started, and so may start again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Tells it from the coordinators before and after it.
    pub coordinator: u64,
    pub host: String,
    /// Tells its job from one with another command.
    pub job: u64,
    pub run: RunInfo,
    /// How long agents wait for its replacement.
    pub timeout: Duration,
}

/// What a stage left.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StageReport {
    pub procs: u32,
    /// A `before` hook has asked for this many of the attempt's nodes.
    pub nodes: Option<u32>,
    pub failure: Option<Cause>,
    /// The outcome that an `After` stage puts in the place of the one it was given.
    pub overruled: Option<Summary>,
    pub checkpoint: rankrun_model::CheckpointChoice,
    /// Of the ports that the node was to reserve, those that are in use.
    pub ports_taken: Vec<u16>,
    /// The node's address on the interface that the job names.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileOrder {
    pub round: Round,
    pub window: Duration,
    /// The user has asked, so ranks without the bootstrap are watched from outside.
    pub is_requested: bool,
}

/// Data of any amount for the run directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Upload {
    /// What a hook or a setup step printed.
    StepOutput { step: String, lines: Vec<String> },
    /// The next part of one of Ray's node-local logs.
    RayLog {
        attempt: Attempt,
        name: String,
        base64: String,
    },
    /// The next part of a flight-recorder dump.
    Dump {
        attempt: Attempt,
        name: String,
        base64: String,
    },
}

/// Node 0's store, ready for an attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreOffer {
    pub port: u16,
    /// What the store answers to a probe, since another host may have the same address.
    pub mark: u64,
    pub addresses: OfferedAddresses,
    pub owner: rankrun_model::StoreOwner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OfferedAddresses {
    /// The user's own, to be used as given.
    Given(Address),
    /// Those of the named interface. Probes decide among them.
    OfInterface(Vec<IpAddr>),
    /// All of the node's. Probes decide among them.
    Any(Vec<IpAddr>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MpiFamily {
    #[default]
    OpenMpi,
    /// MPICH and its relatives, whose `mpirun` is Hydra.
    Mpich { has_pmix: bool },
}

/// The MPI that the first node has once it is set up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MpiInstallation {
    #[serde(with = "rankrun_text::os")]
    pub mpirun: Option<PathBuf>,
    pub family: MpiFamily,
    /// The variables that `mpirun` needs.
    pub env: rankrun_model::Environment,
    /// The scheduler's name for the step in which the agent runs.
    pub agent_step: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToCoordinator {
    /// The first message of a session.
    Join(Join),
    /// The first message on each later connection of a session.
    Resume(AgentId),
    Ping {
        sent: Duration,
    },
    StageDone {
        round: Round,
        report: Box<StageReport>,
    },
    StoreOpened {
        round: Round,
        offer: Result<StoreOffer, Cause>,
    },
    /// `from` is the node's own address if it reached the store.
    Probed {
        round: Round,
        from: Option<IpAddr>,
    },
    Planned {
        attempt: Attempt,
        plans: Vec<RankPlan>,
    },
    RankStarted {
        attempt: Attempt,
        rank: Rank,
        pid: u32,
    },
    RankExited {
        attempt: Attempt,
        exit: Box<RankExit>,
    },
    /// The attempt cannot go on, and no rank's exit says why.
    Fault {
        attempt: Attempt,
        cause: Cause,
    },
    /// No process of the attempt is left on the node.
    Cleared {
        attempt: Attempt,
    },
    /// `signalled` is progress by a pattern, a file or a heartbeat, rather than by any output.
    Progress {
        attempt: Attempt,
        signalled: bool,
    },
    StacksDumped {
        round: Round,
        snapshot: rankrun_model::stack_dump::NodeSnapshot,
    },
    Preloaded {
        modules: Vec<String>,
        waited: Duration,
    },
    FoundMpi(MpiInstallation),
    /// `answers` is the round of the latest [`ToAgent::WatchSaves`] that came before this look.
    Saves {
        attempt: Attempt,
        answers: Option<Round>,
        report: rankrun_model::SaveReport,
    },
    /// `missing` says why a rank of the node could not be watched.
    Profiled {
        round: Round,
        ranks: Vec<rankrun_model::profile::RankProfile>,
        missing: Option<String>,
    },
    /// The node's first loss in the attempt that is not finite.
    BadLoss {
        attempt: Attempt,
        rank: Rank,
        step: Option<u64>,
        loss: String,
    },
    /// The rank waits for a debugger at `place`. Without one, it has gone on.
    Breakpoint {
        attempt: Attempt,
        rank: Rank,
        place: Option<String>,
    },
    /// What a role's probe has found. `answers` is the round of a [`ToAgent::CheckHealth`].
    Health {
        attempt: Attempt,
        answers: Option<Round>,
        problem: Option<String>,
    },
    /// A GPU of this node still works, but is about to need repair.
    Degraded,
    Interrupted(Interrupt),
    OutputLost(Loss),
    PreflightDone {
        round: Round,
        answer: crate::preflight::Answer,
    },
    Sampled(Vec<(jiff::Timestamp, rankrun_model::health::Sample)>),
    Notice(String),
    /// The answer is [`ToAgent::Recorded`].
    Upload(Upload),
    /// The ranks have succeeded, and these processes of theirs are being ended.
    LeftBehind(Vec<Leftover>),
    Code {
        attempt: Attempt,
        code: Code,
        diff: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    Welcome {
        run: RunInfo,
        /// `None` for an agent in the coordinator's own process.
        timeouts: Option<NodeTimeouts>,
        /// Somebody else started the agent, and reads what it prints.
        has_console: bool,
    },
    /// It shows whether the kernel of a silent node still acknowledges data.
    KeepAlive,
    /// The session that the agent would resume is over, since its node was lost.
    Expired,
    Pong {
        sent: Duration,
    },
    /// Replaces any stage that is still running.
    Prepare {
        round: Round,
        stage: Stage,
    },
    OpenStore {
        round: Round,
    },
    Probe {
        round: Round,
        address: IpAddr,
        port: u16,
        mark: u64,
    },
    Preflight {
        round: Round,
        order: crate::preflight::Order,
    },
    Start(Assignment),
    /// Where are the ranks of the latest attempt?
    DumpStacks {
        round: Round,
    },
    /// Answer with [`ToCoordinator::Profiled`].
    Profile(ProfileOrder),
    /// Report on the checkpoint directory now, and report each change without delay from now on.
    WatchSaves {
        round: Round,
    },
    /// Answer with [`ToCoordinator::Health`].
    CheckHealth {
        round: Round,
    },
    Stop(Interrupt),
    /// A signal for each rank's main process, after which the job goes on.
    Pass(Signal),
    Notice(String),
    /// The oldest [`ToCoordinator::Upload`] that had no answer yet is on the disk.
    Recorded,
    /// `None` says that the job would not go on without this coordinator.
    Continuation(Option<Box<Continuation>>),
    /// The coordinator leaves. The agent waits for the one that takes its place.
    Handover,
    /// Its place is about to be free, so the agent tries again for up to `timeout`.
    Later {
        why: String,
        timeout: Duration,
    },
    /// The job goes on without this node, or with one that replaces it.
    Dismissed(Summary),
    /// The last message: the job has ended, or this node has no part in it.
    Finish(Summary),
}

impl ToCoordinator {
    /// What comes all the time, or in bulk, is logged only at the finest level.
    pub(crate) fn log(&self, host: &str) {
        match self {
            Self::Ping { .. }
            | Self::Progress { .. }
            | Self::Sampled(_)
            | Self::Saves { .. }
            | Self::Health { .. }
            | Self::Profiled { .. }
            | Self::Planned { .. }
            | Self::Code { .. }
            | Self::Upload(_) => tracing::trace!("from {host}: {self:?}"),
            _ => tracing::debug!("from {host}: {self:?}"),
        }
    }
}

impl ToAgent {
    pub(crate) fn log(&self, host: &str) {
        match self {
            Self::Pong { .. } | Self::KeepAlive | Self::Recorded => {
                tracing::trace!("to {host}: {self:?}")
            }
            _ => tracing::debug!("to {host}: {self:?}"),
        }
    }
}

/// How an agent is connected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// It runs in the coordinator's process.
    Direct,
    Network {
        peer: IpAddr,
        reached_at: IpAddr,
    },
}

/// One attempt's MPI ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct MpiLaunch {
    pub attempt: Attempt,
    pub installation: MpiInstallation,
    /// In node-rank order.
    pub nodes: Vec<MpiNode>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MpiNode {
    /// Among the hosts or the allocated nodes.
    pub position: u32,
    pub procs: u32,
    /// Where rankrun is on that node.
    pub binary: PathBuf,
}

/// How an agent that rankrun started has ended, as far as the program that started it can tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentEnd {
    Exited,
    /// Its `ssh` or `srun` was killed, which is no fault of the node or of the job.
    LauncherKilled,
    /// The scheduler has given its node up.
    NodeDown,
}
