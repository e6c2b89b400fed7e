//! What launchers, schedulers and shells say about the processes that they ran.

use crate::signatures::{number_after, word_after};
use rankrun_model::{Cause, ExitStatus, Kind, Rank, Signal};
use std::collections::BTreeSet;

pub const TRIGGERS: [&str; 28] = [
    "] Signal: ",
    "] Child process with PID",
    "ProcessExitedException",
    "Killed",
    "Segmentation fault",
    "(core dumped)",
    "Bus error",
    "Fatal Python error: ",
    "EXIT CODE: ",
    "stopped sending heartbeats",
    "PBS: job killed",
    "TERM_RUNLIMIT",
    "TERM_MEMLIMIT",
    "failed (exitcode: ",
    "closing signal",
    "Root Cause (first observed",
    "ChildFailedError",
    "death signal",
    "exits with return code = ",
    "noticed that process rank",
    "has exited due to process rank",
    "  Process name: [[",
    "srun: error: ",
    "error: *** ",
    "oom_kill event",
    "oom-kill event",
    "exceeded memory limit",
    "Exceeded job memory limit",
];
const MOST_EXITS: usize = 200_000;

/// A process's end, as its launcher reports it.
#[derive(Clone, Debug)]
pub struct Exit {
    pub line_number: u64,
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
    pub host: Option<String>,
    pub status: ExitStatus,
    pub line: String,
}

#[derive(Clone, Default)]
pub struct Reports {
    /// From torchrun's closing table, which has global ranks and hosts.
    pub table: Vec<Exit>,
    /// From other lines about ranks.
    pub ranks: Vec<Exit>,
    /// From `srun`, whose tasks may be launchers rather than ranks.
    pub tasks: Vec<Exit>,
    /// From a shell or from a launcher's last exception. They name no rank, and are often only an echo.
    pub others: Vec<Exit>,
    /// A launcher other than srun is at work, so srun's tasks are no ranks.
    pub has_launcher: bool,
    /// A launcher has printed its last word.
    has_given_up: bool,
    /// JAX's coordinator has lost a process.
    pub lost_task: Option<Cause>,
    /// Processes that torchrun told to stop and that its table has not listed.
    pub unlisted: BTreeSet<u32>,
    /// Why Slurm ended the whole job.
    pub job_ended: Option<Cause>,
    pub out_of_memory: Option<Cause>,
    /// A launcher got a signal, which may be only because another had failed.
    pub signalled: Option<Cause>,
    /// The entry that is being read, where one takes several lines.
    host: Option<String>,
    rank: Option<(u32, Option<u32>)>,
}

fn status(code: i32) -> ExitStatus {
    if code < 0 {
        ExitStatus::Signal(Signal(code.saturating_neg()))
    } else {
        ExitStatus::Code(code as u8)
    }
}

/// What `srun` prints after `task 3: `, from `strsignal`.
fn task_status(words: &str) -> Option<ExitStatus> {
    let signals = [
        ("Killed", Signal::KILL),
        ("Out Of Memory", Signal::KILL),
        ("Terminated", Signal::TERM),
        ("Segmentation fault", Signal::SEGV),
        ("Aborted", Signal::ABRT),
        ("Bus error", Signal::BUS),
        ("Illegal instruction", Signal::ILL),
        ("Floating point exception", Signal::FPE),
    ];
    let signal = signals.iter().find(|(name, _)| words.starts_with(name));
    signal
        .map(|(_, signal)| ExitStatus::Signal(*signal))
        .or_else(|| number_after(words, "exit code ").map(status))
}

/// What bash says of a command that a signal ended, and what `faulthandler` says before that.
fn shell_report(text: &str) -> Option<ExitStatus> {
    let after_pid = || {
        Some(
            text.split_once(": line ")?
                .1
                .split_once(": ")?
                .1
                .trim_start()
                .split_once(' ')?,
        )
        .filter(|(pid, _)| pid.parse::<u32>().is_ok())
    };
    let words = after_pid()
        .map(|(_, words)| words)
        .or(text.strip_prefix("Fatal Python error: "));
    let is_bare = ["Killed", "Segmentation fault", "Bus error"].contains(&text.trim())
        || text.ends_with("(core dumped)") && !text.starts_with("srun");
    words
        .or(is_bare.then(|| text.trim()))
        .and_then(task_status)
        .filter(|ending| *ending != ExitStatus::Signal(Signal::TERM))
}

fn schedulers_ending(text: &str) -> Option<Cause> {
    let is_other_limit =
        text.contains("PBS: job killed: walltime") || text.starts_with("TERM_RUNLIMIT");
    let (kind, what, advice) = match if is_other_limit {
        "TIME LIMIT"
    } else {
        text.split_once(" CANCELLED AT ")?.1
    } {
        why if why.contains("TIME LIMIT") => (
            Kind::Deadline,
            "the job reached its time limit",
            "Ask for more time, or checkpoint and requeue before the limit. If its output stopped long before, it hung.",
        ),
        why if why.contains("PREEMPTION") => (
            Kind::Preempted,
            "the job was preempted",
            "Resume from the last checkpoint.",
        ),
        why if why.contains("NODE FAILURE") => (
            Kind::NodeLost,
            "a node of the job failed",
            "The Slurm controller's log names the node.",
        ),
        why if why.contains("REQUEUE") => (Kind::Preempted, "the job was requeued", ""),
        // A step is also cancelled when one of its tasks fails.
        _ if text.contains("*** JOB ") => (
            Kind::Cancelled,
            "the job was cancelled",
            "`sacct` shows by whom.",
        ),
        _ => return None,
    };
    Some(
        Cause::new(kind, what)
            .advise(advice)
            .shown_by(vec![text.into()]),
    )
}

impl Reports {
    pub fn has_failures(&self) -> bool {
        !self.ranks.is_empty()
            || !self.table.is_empty()
            || !self.tasks.is_empty()
            || !self.others.is_empty()
            || self.lost_task.is_some()
    }

    /// Whatever comes after this belongs to other nodes of the launch, or to the next launch.
    pub fn has_ended(&self) -> bool {
        let endings = [&self.job_ended, &self.out_of_memory, &self.signalled];
        self.has_given_up
            || !self.table.is_empty()
            || !self.tasks.is_empty()
            || !self.others.is_empty()
            || endings.iter().any(|ending| ending.is_some())
    }

    pub fn is_restarting(&self) -> bool {
        !self.ranks.is_empty() && !self.has_ended()
    }

    pub fn has_listed(&self, rank: u32) -> bool {
        self.table
            .iter()
            .rev()
            .take(1024)
            .any(|exit| exit.rank == Some(rank))
    }

    /// The rank of the table's latest entry.
    pub fn entry_rank(&self) -> Option<u32> {
        self.table.last()?.rank
    }

    /// Whether a line reports a failure that only another launch can have.
    pub fn is_repeated_by(&self, text: &str) -> bool {
        let job = |line: &str| number_after::<u64>(line, "*** JOB ");
        let ended = || job(self.job_ended.as_ref()?.evidence.first()?);
        let listed = || number_after(text.trim_start().strip_prefix("rank ")?, ": ");
        job(text).is_some_and(|id| ended().is_some_and(|ended| ended != id))
            || listed().is_some_and(|rank| self.has_listed(rank))
    }

    /// An exception of a launcher's that says only that a rank has failed.
    pub fn read_wrapper(&mut self, text: &str, line_number: u64) {
        self.has_given_up = true;
        let signal = || {
            Some(ExitStatus::Signal(
                word_after(text, "<Signals.")?
                    .trim_end_matches(':')
                    .parse()
                    .ok()?,
            ))
        };
        let ending = number_after(text, "returned non-zero exit status ")
            .map(status)
            .or_else(signal);
        self.others.extend(ending.map(|status| Exit {
            line_number,
            rank: None,
            local_rank: None,
            host: None,
            status,
            line: text.into(),
        }));
    }

    pub fn merge(&mut self, other: Self) {
        self.table.extend(other.table);
        self.ranks.extend(other.ranks);
        self.tasks.extend(other.tasks);
        self.others.extend(other.others);
        self.has_launcher |= other.has_launcher;
        self.has_given_up |= other.has_given_up;
        self.lost_task = self.lost_task.take().or(other.lost_task);
        self.unlisted.extend(other.unlisted);
        self.job_ended = self.job_ended.take().or(other.job_ended);
        self.out_of_memory = self.out_of_memory.take().or(other.out_of_memory);
        self.signalled = self.signalled.take().or(other.signalled);
    }

    /// Whether the line was a launcher's.
    pub fn read(&mut self, text: &str, line_number: u64) -> bool {
        let exit = |status| Exit {
            line_number,
            rank: None,
            local_rank: None,
            host: None,
            status,
            line: text.trim().into(),
        };
        let field = |name: &str| {
            text.trim_start()
                .strip_prefix(name)?
                .trim_start()
                .strip_prefix(':')
        };
        let on_node = || word_after(text, " on node ").map(String::from);
        if self.table.len()
            + self.ranks.len()
            + self.tasks.len()
            + self.others.len()
            + self.unlisted.len()
            > MOST_EXITS
        {
            return false;
        } else if let Some(host) = field("host") {
            self.host = Some(host.trim().into());
        } else if let Some(rank) = field("rank").and_then(|rank| number_after(rank, " ")) {
            self.rank = Some((rank, number_after(text, "local_rank: ")));
        } else if let Some(code) = field("exitcode")
            .filter(|_| self.rank.is_some())
            .and_then(|code| number_after(code, " "))
        {
            let (rank, local_rank) = self.rank.take().unzip();
            number_after(text, "pid: ").map(|pid| self.unlisted.remove(&pid));
            self.table.push(Exit {
                rank,
                local_rank: local_rank.flatten(),
                host: self.host.take(),
                ..exit(status(code))
            });
        } else if let Some(pid) = number_after(text, "Sending process ") {
            self.unlisted.insert(pid);
        } else if let Some(code) = number_after(text, "failed (exitcode: ") {
            self.ranks.push(Exit {
                local_rank: number_after(text, "local_rank: "),
                ..exit(status(code))
            });
        } else if let Some(code) = number_after(text, "exits with return code = ") {
            // The command on this line is that of the last rank started, not of the one that failed.
            self.ranks.push(exit(status(code)));
            self.has_given_up = true;
        } else if let Some(code) =
            number_after(text, " terminated with code ").filter(|_| text.contains("Child process"))
        {
            self.ranks.push(Exit {
                rank: number_after(text, "[rank: "),
                ..exit(status(code))
            });
            self.has_given_up = true;
        } else if let Some(rank) = number_after(text, "ProcessExitedException: process ") {
            let signal = word_after(text, "with signal ").and_then(|name| name.parse().ok());
            let ending = signal
                .map(ExitStatus::Signal)
                .or_else(|| number_after(text, "with exit code ").map(status));
            self.ranks.extend(ending.map(|ending| Exit {
                rank: Some(rank),
                ..exit(ending)
            }));
            self.has_given_up = true;
        } else if let Some(code) = number_after(text, "=   EXIT CODE: ") {
            // MPICH gives a signal's number here as if it were a code.
            let is_signal = [6, 9, 11].contains(&code);
            self.others
                .push(exit(status(if is_signal { -code } else { code })));
        } else if let Some((process, words)) = text.split_once("] Signal: ")
            && let Some(ending) = task_status(words)
        {
            let host = process
                .rsplit('[')
                .next()
                .and_then(|process| process.split(':').next());
            self.others.push(Exit {
                host: host.map(String::from),
                ..exit(ending)
            });
        } else if let Some(ending) = shell_report(text) {
            self.others.push(exit(ending));
        } else if text.contains("stopped sending heartbeats") {
            let advice = "That process was killed or stalled, or its host was lost. Its own log may say which.";
            self.lost_task.get_or_insert(
                Cause::new(Kind::NodeLost, "a process stopped sending heartbeats")
                    .shown_by(vec![text.into()])
                    .advise(advice),
            );
        } else if let Some(lost) = self.lost_task.as_mut().filter(|lost| lost.rank.is_none())
            && text.starts_with("/job:")
        {
            lost.rank = number_after(text, "/task:").map(Rank);
            lost.evidence.push(text.into());
        } else if let Some(rank) = number_after(text, "noticed that process rank ") {
            let signal = Signal(number_after(text, "on signal ").unwrap_or(Signal::KILL.0));
            self.ranks.push(Exit {
                rank: Some(rank),
                host: on_node(),
                ..exit(ExitStatus::Signal(signal))
            });
        } else if let Some(rank) = number_after(text, "has exited due to process rank ") {
            self.rank = Some((rank, None));
        } else if text.contains("exiting improperly")
            && let Some((rank, _)) = self.rank.take()
        {
            let host = word_after(text, "node ").map(String::from);
            self.ranks.push(Exit {
                rank: Some(rank),
                host,
                ..exit(ExitStatus::SUCCESS)
            });
        } else if let Some(name) = field("Process name") {
            self.rank = number_after(name, "],").map(|rank| (rank, None));
        } else if let Some(code) = field("Exit code").and_then(|code| number_after(code, " ")) {
            self.ranks.push(Exit {
                rank: self.rank.take().map(|(rank, _)| rank),
                ..exit(status(code))
            });
        } else if let Some(host) = word_after(text, "error: Node failure on ") {
            let cause = Cause::new(Kind::NodeLost, format!("{host} failed"))
                .on(host)
                .shown_by(vec![text.into()]);
            self.job_ended.take_if(|ended| ended.host.is_none());
            self.job_ended.get_or_insert(
                cause.advise("Have the node checked, and resume from the last checkpoint."),
            );
        } else if let Some((host, rest)) = text
            .strip_prefix("srun: error: ")
            .and_then(|rest| rest.split_once(": task"))
        {
            let ending = rest
                .split_once(": ")
                .and_then(|(_, words)| task_status(words));
            let task = ending.map(|ending| Exit {
                rank: number_after(rest, " ").or_else(|| {
                    word_after(rest, " ")?
                        .split(['-', ','])
                        .next()?
                        .parse()
                        .ok()
                }),
                host: Some(host.into()),
                ..exit(ending)
            });
            self.tasks.extend(task);
            if rest.contains("Out Of Memory") {
                self.ran_out_of_memory(text).host = Some(host.into());
            }
        } else if [
            "oom_kill event",
            "oom-kill event",
            "exceeded memory limit",
            "Exceeded job memory",
            "TERM_MEMLIMIT",
            "PBS: job killed: mem",
            "PBS: job killed: vmem",
        ]
        .iter()
        .any(|sign| text.contains(sign))
        {
            self.ran_out_of_memory(text);
        } else if let Some(cause) = schedulers_ending(text) {
            self.job_ended.get_or_insert(cause);
        } else if text.contains("*** STEP ") && text.contains(" CANCELLED AT ") {
            self.signalled.get_or_insert(
                Cause::new(Kind::Cancelled, "the job's step was cancelled")
                    .shown_by(vec![text.into()]),
            );
        } else if text.contains("death signal") {
            self.has_launcher = true;
            let cause = Cause::new(Kind::Cancelled, "the launcher was stopped by a signal")
                .shown_by(vec![text.into()]);
            self.signalled.get_or_insert(cause);
        } else {
            return false;
        }
        true
    }

    fn ran_out_of_memory(&mut self, text: &str) -> &mut Cause {
        let cause = Cause::new(Kind::HostOom, "the job ran out of host memory")
            .advise(crate::blame::OUT_OF_MEMORY_ADVICE);
        self.out_of_memory
            .get_or_insert(cause.shown_by(vec![text.into()]))
    }
}
