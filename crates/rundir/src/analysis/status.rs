//! A run at one moment. `rankrun status --json` prints it as it is.

use crate::Liveness;
use crate::analysis::Reading;
use crate::analysis::goodput::Span;
use jiff::Timestamp;
use rankrun_model::findings::Finding;
use rankrun_model::{Cause, ExitStatus, Summary};
use serde::{Serialize, Serializer};
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub format: u32,
    pub id: String,
    pub name: String,
    #[serde(with = "rankrun_text::os")]
    pub run_dir: PathBuf,
    pub job_id: Option<String>,
    pub state: RunPhase,
    pub exit_code: Option<u8>,
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Timestamp>,
    /// Only while it is pending.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<rankrun_model::Waiting>,
    /// Until it has begun, when it was submitted.
    pub started: Timestamp,
    #[serde(skip)]
    pub has_begun: bool,
    /// Now; or the run's end; or the last sign of life of a launcher that has gone.
    pub until: Timestamp,
    pub seconds: f64,
    /// The latest, counted from 0.
    pub attempt: Option<u32>,
    /// The latest has ended, and the run has not.
    pub between_attempts: bool,
    /// Why the attempt before the latest ended; between attempts, why the latest did.
    pub restarted_after: Option<Cause>,
    /// When a held job will end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_until: Option<Timestamp>,
    /// The name of the latest that the run has saved or was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The ranks that wait for `rankrun attach`, each with its place in the code.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub breakpoints: Vec<Breakpoint>,
    pub progress: Option<Progress>,
    pub allocation_seconds_left: Option<f64>,
    pub flags: Vec<Anomaly>,
    /// Of the latest attempt, as they were last seen.
    pub stragglers: Vec<rankrun_model::profile::Straggler>,
    pub findings: Vec<Finding>,
    pub time: Vec<Span>,
    pub nodes: Vec<NodeStatus>,
    pub ranks: Vec<RankStatus>,
    /// Where this is one replica of a role.
    #[serde(flatten)]
    pub role: Option<RoleStatus>,
    /// Where this is a job with roles, each of their replicas.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub roles: Vec<Status>,
    /// Of all attempts, in order.
    #[serde(skip)]
    pub readings: Vec<Reading>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RoleStatus {
    pub role: String,
    pub replica: Option<u32>,
    pub service: bool,
    /// `waiting`, `starting`, `ready` or `running` while it goes on, and otherwise its state.
    pub phase: &'static str,
    pub ready: bool,
    pub address: Option<rankrun_model::Address>,
    pub ports: std::collections::BTreeMap<String, u16>,
    /// Its address with the first of its ports.
    #[serde(skip)]
    pub listens_at: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Breakpoint {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    pub rank: u32,
    #[serde(rename = "where")]
    pub place: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Progress {
    /// Where it was read.
    pub source: String,
    pub time: Timestamp,
    pub step: Option<u64>,
    pub total: Option<u64>,
    /// Only where `step` and `total` count within it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<u64>,
    #[serde(serialize_with = "any_number")]
    pub loss: Option<f64>,
    pub step_seconds: Option<f64>,
    /// Until the last step, at the present pace.
    pub seconds_left: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct NodeStatus {
    pub host: String,
    /// `member` of the latest attempt, `idle` or `lost`.
    pub role: &'static str,
    pub unreachable_since: Option<Timestamp>,
    pub ranks: Vec<u32>,
    pub sampled: Option<Timestamp>,
    pub memory_used_mb: Option<u64>,
    pub memory_total_mb: Option<u64>,
    pub gpus: Vec<GpuStatus>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct GpuStatus {
    pub index: u32,
    pub name: Option<String>,
    pub busy_percent: Option<f64>,
    pub memory_used_mb: Option<u64>,
    pub memory_total_mb: Option<u64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    pub throttled_by: Option<String>,
    pub xids: Vec<String>,
    #[serde(skip)]
    pub pids: Vec<u32>,
    /// Medians of the latest samples, where there are enough of them.
    #[serde(skip)]
    pub usual_busy_percent: Option<f64>,
    #[serde(skip)]
    pub usual_celsius: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct RankStatus {
    /// Where the ranks of several roles are listed, the name of its replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    pub rank: u32,
    pub host: String,
    pub pid: Option<u32>,
    /// `starting`, `running`, `done`, `failed`, `stopped`, `lost` or `unconfirmed`.
    pub state: &'static str,
    pub exit: Option<ExitStatus>,
    pub gpu: Option<GpuStatus>,
    pub cpu_percent: Option<f64>,
    pub resident_mb: Option<u64>,
    pub last_output: Option<String>,
    pub last_output_time: Option<Timestamp>,
    /// These three are from the rank's own last lines.
    pub step: Option<u64>,
    #[serde(serialize_with = "any_number")]
    pub loss: Option<f64>,
    pub step_seconds: Option<f64>,
    #[serde(skip)]
    pub usual_cpu_percent: Option<f64>,
}

/// JSON has no NaN and no infinity, so they go as text.
pub fn any_number<S: Serializer>(number: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
    match number {
        Some(number) if !number.is_finite() => {
            number.to_string().to_lowercase().serialize(serializer)
        }
        _ => number.serialize(serializer),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AnomalyKind {
    BadLoss,
    Xid,
    Slowdown,
    SilentRank,
    SlowRank,
    IdleGpu,
    HotGpu,
    Throttled,
    CpuUse,
    MemoryUse,
}

impl AnomalyKind {
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 10] = [
            "bad_loss",
            "xid",
            "slowdown",
            "silent_rank",
            "slow_rank",
            "idle_gpu",
            "hot_gpu",
            "throttled",
            "cpu_use",
            "memory_use",
        ];
        NAMES[self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Anomaly {
    pub kind: AnomalyKind,
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunPhase {
    /// It waits in a queue, or for its turn in a sweep.
    Pending,
    Running,
    /// It has failed, and keeps its nodes until `rankrun restart`.
    Held,
    /// Its launcher was alive a moment ago, on another host, and this file system cannot say more.
    Unconfirmed,
    /// Its launcher has gone without an outcome.
    Lost,
    Succeeded,
    Failed,
    Stopped,
}

impl RunPhase {
    pub const NAMES: [&str; 8] = [
        "pending",
        "running",
        "held",
        "unconfirmed",
        "lost",
        "succeeded",
        "failed",
        "stopped",
    ];

    pub fn of(
        liveness: Liveness,
        is_locked: bool,
        is_held: bool,
        summary: Option<&Summary>,
    ) -> Self {
        match (summary.map(|summary| summary.state), liveness) {
            (Some(rankrun_model::State::Succeeded), _) => Self::Succeeded,
            (Some(rankrun_model::State::Failed), _) => Self::Failed,
            (Some(rankrun_model::State::Stopped), _) => Self::Stopped,
            (None, Liveness::Running) if is_held => Self::Held,
            (None, Liveness::Running) if is_locked => Self::Running,
            (None, Liveness::Running) => Self::Unconfirmed,
            (None, Liveness::Over) => Self::Lost,
        }
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    pub fn has_ended(self) -> bool {
        self != Self::Pending && !self.goes_on()
    }

    pub fn goes_on(self) -> bool {
        matches!(self, Self::Running | Self::Held | Self::Unconfirmed)
    }
}
