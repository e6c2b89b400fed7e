//! How a job notices faults, and what it does about them.

use crate::Signal;
use crate::spec::{Argument, GroupSpec};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restart {
    pub max: u32,
    /// Nodes beyond the job's own, which take the place of bad ones.
    pub spares: u32,
    /// The first wait between attempts that get no further.
    pub backoff: Option<Duration>,
    /// These follow the program's arguments in every attempt but the first.
    pub arguments: Vec<Argument>,
    /// How long a node may go unheard, and may train without hearing the coordinator.
    pub node_timeout: Option<Duration>,
    pub hang_timeout: Option<Duration>,
    /// The allowance until the first progress.
    pub start_timeout: Option<Duration>,
    /// Without a `hang_timeout`, a silence of this length is reported.
    pub warn_after: Option<Duration>,
    /// With this or `progress_file`, other output is no progress.
    pub progress_pattern: Option<String>,
    #[serde(with = "rankrun_text::os")]
    pub progress_file: Option<PathBuf>,
    /// This many reports in a row of a loss that is not finite end the attempt.
    pub bad_losses: Option<u32>,
    /// Ranks can be asked for their stacks without ptrace. `None` leaves it to the kind of job.
    pub stacks: Option<bool>,
    /// How long a job that has failed for good waits for `rankrun restart`.
    pub hold: Option<Duration>,
    /// How long a rank waits at a breakpoint with nobody attached.
    pub breakpoint_timeout: Option<Duration>,
    /// The roles that restart whenever this one does.
    pub with: Vec<String>,
}

impl Restart {
    pub fn start_allowance(&self) -> Option<Duration> {
        let by_default = |timeout: Duration| (timeout * 3).max(Duration::from_secs(60));
        self.start_timeout.or(self.hang_timeout.map(by_default))
    }

    /// The silence after which something happens: the end of the attempt, or else a warning.
    pub fn longest_silence(&self) -> Duration {
        self.hang_timeout
            .or(self.warn_after)
            .unwrap_or(Duration::from_secs(600))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deadline {
    /// How long before the limit the ranks get `signal`.
    pub margin: Duration,
    /// `None` where the job names none. See [`Self::signal_for`].
    pub signal: Option<Signal>,
    pub requeue: bool,
    pub max_requeues: u32,
    /// A limit of the job's own, counted from its start.
    pub limit: Option<Duration>,
}

impl Deadline {
    /// A job that declares its checkpoints can stop after the next one, so it gets no signal by default.
    pub fn signal_for(&self, group: &GroupSpec) -> Option<Signal> {
        match &group.checkpoints {
            // A service must work until the others have saved.
            _ if group.is_service() => None,
            Some(checkpoints) => checkpoints.signal,
            None => self.signal.or(Some(Signal::USR1)),
        }
    }
}

impl Default for Deadline {
    fn default() -> Self {
        Self {
            margin: Duration::from_secs(300),
            signal: None,
            requeue: false,
            max_requeues: 100,
            limit: None,
        }
    }
}
