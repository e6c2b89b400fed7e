//! Picks the rank whose own failure came first. The first to exit is often only a victim.

use rankrun_model::{Cause, ExitStatus, FinalError, Kind, Rank, RankExit, Signal, Summary};
use rankrun_text as text;
use std::time::Duration;

/// A rank's exit, at the time when the coordinator heard of it.
#[derive(Clone, Debug, PartialEq)]
pub struct TimedExit {
    pub at: Duration,
    pub host: String,
    pub exit: RankExit,
}

/// In a plain log, a process that nothing names.
pub(crate) const UNKNOWN_RANK: Rank = Rank(u32::MAX);
pub(crate) const OUT_OF_MEMORY_ADVICE: &str =
    "Ask for more memory, or use fewer ranks or data-loader workers on each node.";
pub(crate) const EARLY_EXIT_ADVICE: &str = "Every rank must take part in every collective. Look for a return, a break or a shorter data shard on this rank alone.";

/// The error of a rank that died when the kernel's count of out-of-memory kills had risen.
///
/// `None` where neither the rank nor one of its workers died of SIGKILL.
pub fn killed_for_memory(
    status: ExitStatus,
    error: Option<&FinalError>,
    counter: &str,
) -> Option<FinalError> {
    let lost_worker = |error: &FinalError| {
        ["killed by signal: Killed", "exited unexpectedly"]
            .iter()
            .any(|sign| error.line.contains(sign))
    };
    (status.exit_code() == Signal::KILL.exit_code() || error.is_some_and(lost_worker)).then(|| {
        FinalError {
            kind: Kind::HostOom,
            line: format!("the kernel killed for lack of memory (oom_kill rose in {counter})"),
            advice: OUT_OF_MEMORY_ADVICE.into(),
            recorded: true,
            ..FinalError::default()
        }
    })
}

/// An interpreter takes no longer than this from its traceback to its exit.
const SHUTDOWN: Duration = Duration::from_secs(30);

impl TimedExit {
    /// Its error, unless it then died of something that was not our doing.
    fn error(&self) -> Option<&FinalError> {
        let crashed =
            matches!(self.exit.status, ExitStatus::Signal(signal) if signal != Signal::ABRT);
        let stale = |error: &FinalError| crashed && (!self.exit.signalled || error.age > SHUTDOWN);
        self.exit
            .words
            .error
            .as_ref()
            .filter(|error| error.recorded || !stale(error))
    }

    /// When it began to fail: an interpreter may take seconds to exit after its traceback.
    pub fn failed_at(&self) -> Duration {
        self.at.saturating_sub(
            self.error()
                .map_or(Duration::ZERO, |error| error.age.min(SHUTDOWN)),
        )
    }

    fn is_victim(&self) -> bool {
        self.error().is_some_and(|error| error.about_peer)
    }

    fn failed_by_itself(&self) -> bool {
        let recorded_before_stop = self
            .error()
            .is_some_and(|error| error.recorded && !reacts_to_stop(error));
        (self.exit.failed() || recorded_before_stop && !self.exit.status.succeeded())
            && !self.is_victim()
    }

    /// It was already going down when it was told to stop.
    fn was_failing(&self) -> bool {
        let crashed = [Signal::SEGV, Signal::BUS, Signal::ILL, Signal::FPE].map(ExitStatus::Signal);
        let erred = self.error().is_some_and(|error| !reacts_to_stop(error));
        !self.is_victim() && (erred || crashed.contains(&self.exit.status))
    }

    fn fault(&self) -> (Kind, String) {
        match (self.error(), self.exit.status) {
            (Some(error), _) => (
                error.kind,
                error.line.split(':').next().unwrap_or_default().into(),
            ),
            (None, ExitStatus::Code(code)) => (Kind::ExitCode, code.to_string()),
            (None, ExitStatus::Signal(signal)) => (Kind::Signal, signal.to_string()),
        }
    }

    /// Where our signal cut an exception's exit short, the code that it would have given.
    fn exit_code(&self) -> u8 {
        if let Some(code) = self.error().and_then(|error| error.code) {
            return code.max(1);
        }
        match self.exit.status {
            ExitStatus::Signal(Signal::TERM | Signal::KILL) if self.exit.signalled => 1,
            status => status.exit_code(),
        }
    }

    fn cause(&self, kind: Kind, what: &str) -> Cause {
        let rank = Some(self.exit.rank).filter(|rank| *rank != UNKNOWN_RANK);
        let host = Some(self.host.clone()).filter(|host| !host.is_empty());
        let who = rank.map_or("a rank".into(), |rank| format!("rank {rank}"));
        let place = host
            .as_ref()
            .map(|host| format!(" on {host}"))
            .unwrap_or_default();
        let cause = Cause::new(kind, format!("{who}{place} {what}"));
        Cause {
            rank,
            host,
            ..cause.shown_by(self.exit.words.lines.clone())
        }
    }
}

fn reacts_to_stop(error: &FinalError) -> bool {
    [
        "KeyboardInterrupt",
        "SignalException",
        "killed by signal: Terminated",
    ]
    .iter()
    .any(|sign| error.line.contains(sign))
}

/// Own failures in order; failing those, ranks that were failing when they were stopped.
pub fn first_own_failure(exits: &[TimedExit]) -> Option<&TimedExit> {
    let first = |fits: fn(&TimedExit) -> bool| {
        exits
            .iter()
            .filter(|e| fits(e))
            .min_by_key(|e| e.failed_at())
    };
    first(TimedExit::failed_by_itself).or_else(|| first(TimedExit::was_failing))
}

pub fn victims(exits: &[TimedExit]) -> Vec<Rank> {
    sorted_ranks(exits.iter().filter(|exit| exit.is_victim()))
}

fn sorted_ranks<'a>(exits: impl Iterator<Item = &'a TimedExit>) -> Vec<Rank> {
    let mut ranks: Vec<Rank> = exits.map(|exit| exit.exit.rank).collect();
    ranks.retain(|rank| *rank != UNKNOWN_RANK);
    ranks.sort_unstable();
    ranks
}

/// Why an attempt failed, from all its exits. `None` if no rank failed.
pub fn blame(exits: &[TimedExit]) -> Option<Summary> {
    let first = exits
        .iter()
        .filter(|exit| exit.exit.failed())
        .min_by_key(|exit| exit.failed_at())?;
    let mut summary = match first_own_failure(exits) {
        Some(culprit) => own_failure(culprit, exits),
        None => only_victims(first, exits),
    };
    if let Some(cause) = &mut summary.cause {
        cause.victims = victims(exits);
        cause.victims.retain(|rank| Some(*rank) != cause.rank);
    }
    Some(summary)
}

fn own_failure(culprit: &TimedExit, exits: &[TimedExit]) -> Summary {
    let fault = culprit.fault();
    let ending = if culprit.exit.signalled || culprit.exit_code() != culprit.exit.status.exit_code()
    {
        "failed".into()
    } else {
        culprit.exit.status.to_string()
    };
    let mut cause = match culprit.error() {
        Some(error) => culprit
            .cause(fault.0, &format!("{ending}: {}", error.line))
            .advise(&error.advice),
        None => culprit.cause(fault.0, &ending),
    };
    cause.error = culprit.error().map(|error| error.line.clone());
    if cause.advice.is_empty() {
        cause.advice = general_advice(fault.0, culprit.exit.status).into();
    }
    let alike = |other: &&TimedExit| {
        (other.failed_by_itself() || other.was_failing()) && other.fault() == fault
    };
    cause.also = sorted_ranks(
        exits
            .iter()
            .filter(|other| other.exit.rank != culprit.exit.rank)
            .filter(alike),
    );
    Summary::rank_failure(cause, culprit.exit_code())
}

fn general_advice(kind: Kind, status: ExitStatus) -> &'static str {
    match (kind, status) {
        (
            Kind::Signal,
            ExitStatus::Signal(Signal::KILL | Signal::TERM | Signal::INT | Signal::HUP),
        ) => {
            "rankrun did not send this signal. Look for another user, a watchdog or a scheduler's limit."
        }
        (Kind::Signal, ExitStatus::Signal(Signal::USR1 | Signal::USR2)) => {
            "The program has no handler for this signal."
        }
        (Kind::Signal, _) => {
            "Native code crashed. Set PYTHONFAULTHANDLER=1 to see the Python stack at the crash."
        }
        (Kind::Exception, _) => "The full traceback is in this rank's log.",
        (Kind::ExitCode, _) => "The program chose this exit code; this rank's log may say why.",
        _ => "This rank's log may say more.",
    }
}

/// The rank that exited with 0 first, as the cause of what became of the others.
pub fn left_early(exits: &[TimedExit]) -> Option<Cause> {
    let left = || {
        exits
            .iter()
            .filter(|exit| exit.exit.status.succeeded() && !exit.exit.signalled)
    };
    let culprit = left().min_by_key(|exit| exit.at)?;
    let cause = culprit.cause(
        Kind::EarlyExit,
        "exited with code 0 while the others still needed it",
    );
    Some(Cause {
        also: sorted_ranks(left().filter(|exit| exit.exit.rank != culprit.exit.rank)),
        ..cause.advise(EARLY_EXIT_ADVICE)
    })
}

/// Every failed rank points at a peer: find the one that left, or that never came.
fn only_victims(first: &TimedExit, exits: &[TimedExit]) -> Summary {
    // An error that only says that a worker failed is still all that there is to show.
    let Some(error) = first.error().filter(|error| error.kind != Kind::Exception) else {
        return own_failure(first, exits);
    };
    let code = first.exit_code();
    let others: Vec<_> = exits.iter().filter(|exit| !exit.is_victim()).collect();
    let told = match first.exit.rank {
        UNKNOWN_RANK => error.line.clone(),
        rank => format!("rank {rank}: {}", error.line),
    };
    if let Some(mut cause) = left_early(exits) {
        cause.evidence.push(told);
        return Summary::rank_failure(cause, code);
    }
    let with_peer = exits
        .iter()
        .filter_map(|exit| Some((exit, exit.error().filter(|error| error.peer.is_some())?)));
    if let Some((
        exit,
        FinalError {
            kind,
            peer: Some(peer),
            line,
            advice,
            ..
        },
    )) = with_peer.min_by_key(|(exit, _)| exit.failed_at())
    {
        let cause = exit.cause(
            *kind,
            &format!("lost its connection to {peer}, though no rank had failed"),
        );
        return Summary::rank_failure(cause.shown_by(vec![line.clone()]).advise(advice), code);
    }
    // The first to time out closes its connections, and one of its peers may report that sooner.
    let timed_out = |exit: &TimedExit| {
        exit.error()
            .is_some_and(|error| error.kind == Kind::CollectiveTimeout)
    };
    let kind = if exits.iter().any(timed_out) {
        Kind::CollectiveTimeout
    } else {
        error.kind
    };
    if let ([culprit], Kind::CollectiveTimeout | Kind::Rendezvous) = (&others[..], kind) {
        let advice =
            "It is the only rank that did not time out. Look at what it does after its last lines.";
        let mut cause = culprit.cause(
            Kind::Hang,
            "never came to a collective that the others waited in",
        );
        cause.evidence.push(told);
        return Summary::failure(cause.advise(advice));
    }
    let ranks = match &victims(exits)[..] {
        [] => "ranks".into(),
        ranks => text::numbered("rank", ranks.iter().map(|rank| rank.0)),
    };
    let (what, advice) = match kind {
        Kind::Rendezvous => (
            "timed out waiting for the other ranks",
            "Check that all ranks were started, and reach the main address.",
        ),
        Kind::Unknown => (
            "were ended by the MPI launcher",
            "Its own messages may say why.",
        ),
        Kind::CollectiveTimeout => (
            "timed out in a collective",
            "No one rank stands out. Check that all ranks make the same calls in the same order.",
        ),
        _ => (
            "lost a connection, though no rank had failed",
            "Check the network between the nodes, and the interface that the ranks use.",
        ),
    };
    let cause = Cause::new(kind, format!("{ranks} {what}"));
    Summary::rank_failure(cause.shown_by(vec![told]).advise(advice), code)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rankrun_model::OutputTail;

    fn exit(rank: u32, at: u64, status: ExitStatus, signalled: bool) -> TimedExit {
        let exit = RankExit {
            rank: Rank(rank),
            status,
            signalled,
            words: OutputTail::default(),
        };
        TimedExit {
            at: Duration::from_secs(at),
            host: "n1".into(),
            exit,
        }
    }

    fn saying(mut exit: TimedExit, kind: Kind, age: u64) -> TimedExit {
        exit.exit.words.error = Some(FinalError {
            kind,
            about_peer: kind != Kind::Exception,
            line: "Error: x".into(),
            age: Duration::from_secs(age),
            ..FinalError::default()
        });
        exit
    }

    fn verdict(exits: &[TimedExit]) -> (Kind, Option<u32>, u8) {
        let summary = blame(exits).unwrap();
        let cause = summary.cause.unwrap();
        (cause.kind, cause.rank.map(|rank| rank.0), summary.exit_code)
    }

    const ONE: ExitStatus = ExitStatus::Code(1);
    const TERM: ExitStatus = ExitStatus::Signal(Signal::TERM);

    #[test]
    fn ranks_that_were_stopped_are_innocent() {
        let caught_earlier = saying(exit(0, 6, TERM, true), Kind::Exception, 4);
        let exits = [
            caught_earlier,
            exit(1, 5, ExitStatus::Code(7), false),
            exit(2, 6, ONE, true),
        ];
        assert_eq!(verdict(&exits), (Kind::ExitCode, Some(1), 7));
        assert_eq!(blame(&[exit(0, 1, TERM, true)]), None);
    }

    #[test]
    fn a_victim_may_exit_first() {
        let victim = saying(exit(0, 5, ONE, false), Kind::Network, 0);
        let crash = exit(1, 6, ExitStatus::Signal(Signal::SEGV), false);
        assert_eq!(
            verdict(&[victim.clone(), crash]),
            (Kind::Signal, Some(1), 139)
        );
        let slow = saying(exit(1, 9, TERM, true), Kind::Exception, 5);
        assert_eq!(
            verdict(&[victim.clone(), slow]),
            (Kind::Exception, Some(1), 1)
        );
        let left = exit(1, 6, ExitStatus::SUCCESS, false);
        assert_eq!(
            verdict(&[victim.clone(), left]),
            (Kind::EarlyExit, Some(1), 1)
        );
        assert_eq!(
            verdict(&[victim, exit(1, 9, TERM, true)]),
            (Kind::Network, None, 1)
        );
    }

    #[test]
    fn failure_is_timed_from_the_traceback() {
        let exits = [
            exit(0, 5, ExitStatus::Code(3), false),
            saying(exit(1, 6, ONE, false), Kind::Exception, 2),
        ];
        assert_eq!(verdict(&exits), (Kind::Exception, Some(1), 1));
    }

    #[test]
    fn the_one_that_did_not_time_out_hangs() {
        let waited = |rank| saying(exit(rank, 5, ONE, false), Kind::CollectiveTimeout, 0);
        assert_eq!(
            verdict(&[waited(0), waited(2), exit(1, 9, TERM, true)]),
            (Kind::Hang, Some(1), 124)
        );
        assert_eq!(
            verdict(&[waited(0), waited(1)]),
            (Kind::CollectiveTimeout, None, 1)
        );
    }
}
