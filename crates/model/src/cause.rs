//! How a run ended, and why.

use crate::secrets::Masker;
use crate::{FORMAT, Rank};
use serde::{Deserialize, Serialize};
use std::fmt;

/// rankrun's own exit statuses.
pub mod exit_code {
    pub const GOLDEN: u8 = 1;
    pub const USAGE: u8 = 2;
    pub const TIME_OUT: u8 = 124;
    /// A failed check, a lost node, no rendezvous, or a fault of rankrun's.
    pub const LAUNCH: u8 = 125;
}

macro_rules! kinds {
    ($($variant:ident $name:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Kind {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Kind {
            pub const NAMES: &[&str] = &[$($name),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

kinds! {
    Exception "exception"
    ExitCode "exit_code"
    EarlyExit "early_exit"
    Signal "signal"
    CudaOom "cuda_oom"
    HostOom "host_oom"
    GpuFault "gpu_fault"
    Network "network"
    CollectiveTimeout "collective_timeout"
    Hang "hang"
    NodeLost "node_lost"
    Rendezvous "rendezvous"
    DiskFull "disk_full"
    SharedMemory "shared_memory"
    BadLoss "bad_loss"
    Environment "environment"
    CheckFailed "check_failed"
    HookFailed "hook_failed"
    Deadline "deadline"
    Preempted "preempted"
    Cancelled "cancelled"
    Unknown "unknown"
}

impl Kind {
    /// Whether the job was stopped, and has not failed.
    pub fn is_from_outside(self) -> bool {
        matches!(self, Self::Cancelled | Self::Deadline | Self::Preempted)
    }

    /// Whether the node, rather than the program, is at fault.
    pub fn is_node_fault(self) -> bool {
        matches!(self, Self::NodeLost | Self::GpuFault | Self::CheckFailed)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: Kind,
    pub rank: Option<Rank>,
    pub host: Option<String>,
    /// Other ranks with the same fault of their own.
    pub also: Vec<Rank>,
    pub evidence: Vec<String>,
    pub advice: String,
    /// What happened, in one sentence.
    #[serde(default)]
    pub what: String,
    /// Ranks that failed only because of it.
    #[serde(default)]
    pub victims: Vec<Rank>,
    /// The error's own text, without the rank and the host, where there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The preflight check that stands for it, where one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<crate::findings::Check>,
    /// In a job with roles, the one within which `rank` counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// Only where that role has `replicas`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<u32>,
}

impl Cause {
    pub fn new(kind: Kind, what: impl Into<String>) -> Self {
        Self {
            kind,
            rank: None,
            host: None,
            also: Vec::new(),
            evidence: Vec::new(),
            advice: String::new(),
            what: what.into(),
            victims: Vec::new(),
            error: None,
            check: None,
            role: None,
            replica: None,
        }
    }

    /// A cause that reads `CONTEXT: ERROR`.
    pub fn of_error(kind: Kind, context: impl fmt::Display, error: impl fmt::Display) -> Self {
        Self {
            error: Some(error.to_string()),
            ..Self::new(kind, format!("{context}: {error}"))
        }
    }

    pub fn on(self, host: impl Into<String>) -> Self {
        Self {
            host: Some(host.into()),
            ..self
        }
    }

    /// Names the role, unless the cause has one or concerns the whole job.
    pub fn within(&mut self, role: &crate::spec::Role) {
        if self.role.is_none() && !self.kind.is_from_outside() {
            self.what = format!("{}: {}", role.group_name(), self.what);
            (self.role, self.replica) =
                (Some(role.name.clone()), role.replicas.map(|_| role.replica));
        }
    }

    /// The name of the role's group, as `--role` takes it.
    pub fn group_name(&self) -> Option<String> {
        let role = self.role.as_ref()?;
        Some(
            self.replica
                .map_or(role.clone(), |replica| format!("{role}.{replica}")),
        )
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self {
            advice: advice.into(),
            ..self
        }
    }

    pub fn masked(mut self, masker: &Masker) -> Self {
        for text in self
            .evidence
            .iter_mut()
            .chain([&mut self.what, &mut self.advice])
            .chain(&mut self.error)
        {
            *text = masker.output(text);
        }
        self
    }

    pub fn shown_by(self, evidence: Vec<String>) -> Self {
        Self { evidence, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Succeeded,
    Failed,
    Stopped,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }
}

/// A process that outlived the rank that started it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leftover {
    pub host: String,
    pub pid: u32,
    pub command: String,
    /// It was still computing or doing I/O when `stop.linger` had passed.
    pub was_busy: bool,
}

/// The content of `summary.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub format: u32,
    pub state: State,
    pub exit_code: u8,
    /// Tells a rank's 124 or 125 from rankrun's own.
    pub exit_code_from_rank: bool,
    pub attempts: u32,
    pub cause: Option<Cause>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub startup: Option<Box<crate::Startup>>,
    /// What the ranks left running.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub killed: Vec<Leftover>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Box<crate::Recovery>>,
}

impl Summary {
    /// Without long lists of ranks, for a copy that goes to every node.
    pub fn brief(&self) -> Self {
        const MOST_RANKS: usize = 256;
        let mut brief = self.clone();
        if let Some(cause) = &mut brief.cause {
            for ranks in [&mut cause.also, &mut cause.victims]
                .into_iter()
                .filter(|ranks| ranks.len() > MOST_RANKS)
            {
                *ranks = Vec::new();
            }
        }
        brief
    }

    /// Whether the coordinator has left a run that was to go on with another.
    pub fn awaits_replacement(&self) -> bool {
        self.state == State::Stopped
            && self
                .cause
                .as_ref()
                .is_some_and(|cause| cause.kind == Kind::NodeLost)
    }

    pub fn success() -> Self {
        Self {
            format: FORMAT,
            state: State::Succeeded,
            exit_code: 0,
            exit_code_from_rank: false,
            attempts: 0,
            cause: None,
            startup: None,
            killed: Vec::new(),
            recovery: None,
        }
    }

    /// A failure that no rank's exit status stands for.
    pub fn failure(cause: Cause) -> Self {
        let exit_code = match cause.kind {
            Kind::Hang | Kind::Deadline => exit_code::TIME_OUT,
            _ => exit_code::LAUNCH,
        };
        Self {
            state: State::Failed,
            exit_code,
            cause: Some(cause),
            ..Self::success()
        }
    }

    pub fn rank_failure(cause: Cause, exit_code: u8) -> Self {
        Self {
            exit_code,
            exit_code_from_rank: true,
            ..Self::failure(cause)
        }
    }

    pub fn stopped_by(signal: crate::Signal, host: Option<String>) -> Self {
        let cause = Cause {
            host,
            ..Cause::new(Kind::Cancelled, format!("stopped by {signal}"))
        };
        Self::stopped(cause, signal)
    }

    pub fn stopped(cause: Cause, signal: crate::Signal) -> Self {
        let exit_code = if cause.kind == Kind::Deadline {
            exit_code::TIME_OUT
        } else {
            signal.exit_code()
        };
        Self {
            state: State::Stopped,
            exit_code,
            ..Self::failure(cause)
        }
    }
}
