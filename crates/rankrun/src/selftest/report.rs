//! The selftest's results, as `--json` prints them.

use serde::{Serialize, Serializer};
use std::path::PathBuf;

/// The variants are in the table's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Pytorch,
    Discovery,
    GpuCount,
    Training,
    Preload,
    Torchrun,
    NcclPeers,
    Kill,
    Hang,
    Straggler,
    GpuOom,
    GpuIllegalAccess,
    HostOom,
    HostIllegalAccess,
    DirtyGpu,
    Monitor,
    GpuMonitor,
}

impl Check {
    /// Every report has these. The host's faults appear only in the place of the GPU's.
    pub const ALWAYS: [Self; 15] = [
        Self::Pytorch,
        Self::Discovery,
        Self::GpuCount,
        Self::Training,
        Self::Preload,
        Self::Torchrun,
        Self::NcclPeers,
        Self::Kill,
        Self::Hang,
        Self::Straggler,
        Self::GpuOom,
        Self::GpuIllegalAccess,
        Self::DirtyGpu,
        Self::Monitor,
        Self::GpuMonitor,
    ];

    /// `train.py` knows a fault by the name of its check.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pytorch => "pytorch",
            Self::Discovery => "discovery",
            Self::GpuCount => "gpu_count",
            Self::Training => "training",
            Self::Preload => "preload",
            Self::Torchrun => "torchrun",
            Self::NcclPeers => "nccl_peers",
            Self::Kill => "kill",
            Self::Hang => "hang",
            Self::Straggler => "straggler",
            Self::GpuOom => "gpu_oom",
            Self::GpuIllegalAccess => "gpu_illegal_access",
            Self::HostOom => "host_oom",
            Self::HostIllegalAccess => "host_illegal_access",
            Self::DirtyGpu => "dirty_gpu",
            Self::Monitor => "monitor",
            Self::GpuMonitor => "gpu_monitor",
        }
    }
}

impl Serialize for Check {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The variants are ordered so that the worst of several is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    NotChecked,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub result: Status,
    /// What was seen, or why nothing could be.
    pub detail: String,
    /// From the command to the first training step.
    pub start_seconds: Option<f64>,
    /// From the fault to the first step of the next attempt.
    pub restart_seconds: Option<f64>,
}

impl Verdict {
    fn new(result: Status, detail: String) -> Self {
        Self {
            result,
            detail,
            start_seconds: None,
            restart_seconds: None,
        }
    }

    pub fn passed(detail: impl Into<String>) -> Self {
        Self::new(Status::Passed, detail.into())
    }

    pub fn failed(detail: impl Into<String>) -> Self {
        Self::new(Status::Failed, detail.into())
    }

    pub fn not_checked(why: impl Into<String>) -> Self {
        Self::new(Status::NotChecked, why.into())
    }

    /// The first of the worst verdicts of several nodes.
    pub fn worst(verdicts: impl DoubleEndedIterator<Item = Self>) -> Self {
        let worst = verdicts.rev().max_by_key(|verdict| verdict.result);
        worst.unwrap_or_else(|| Self::not_checked("no node answered"))
    }
}

#[derive(Serialize)]
pub struct Row {
    pub check: Check,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub format: u32,
    /// No check failed.
    pub passed: bool,
    pub hosts: Vec<String>,
    pub backend: Option<&'static str>,
    pub ranks: u32,
    pub seconds: f64,
    pub checks: Vec<Row>,
    /// Where the run directories were kept, after a failure.
    pub kept: Option<PathBuf>,
    /// What to do where nothing could be checked.
    #[serde(skip)]
    pub hint: Option<String>,
}

impl Report {
    pub fn add(&mut self, check: Check, verdict: Verdict) {
        self.checks.push(Row { check, verdict });
    }

    /// Marks every check that has no verdict yet as not checked.
    pub fn skip_the_rest(&mut self, why: &str) {
        for check in Check::ALWAYS {
            if self.checks.iter().all(|row| row.check != check) {
                self.add(check, Verdict::not_checked(why));
            }
        }
    }

    pub fn with_result(&self, result: Status) -> impl Iterator<Item = &Row> {
        let rows = self.checks.iter();
        rows.filter(move |row| row.verdict.result == result)
    }
}
