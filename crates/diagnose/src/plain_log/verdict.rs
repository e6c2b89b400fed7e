//! Turns what a log held into exits, so that it is judged as a run is.

use super::launch::LoggedError;
use super::launchers::{Exit, Reports};
use crate::blame::{TimedExit, UNKNOWN_RANK, blame};
use rankrun_model::{Cause, ExitStatus, Kind, OutputTail, Rank, RankExit, Signal};

use std::collections::BTreeMap;
use std::time::Duration;

const KILLED: ExitStatus = ExitStatus::Signal(Signal::KILL);
const STOPPED: ExitStatus = ExitStatus::Signal(Signal::TERM);

fn timed(
    line_number: u64,
    rank: Option<u32>,
    host: Option<String>,
    status: ExitStatus,
) -> TimedExit {
    let exit = RankExit {
        rank: rank.map_or(UNKNOWN_RANK, Rank),
        status,
        signalled: status == STOPPED,
        words: OutputTail::default(),
    };
    TimedExit {
        at: Duration::from_secs(line_number),
        host: host.unwrap_or_default(),
        exit,
    }
}

/// The most exact account of the ranks that the log has.
fn reported_exits(reports: &Reports) -> Vec<Exit> {
    if !reports.table.is_empty() {
        // The table lists the first failure last.
        let mut table = reports.table.clone();
        for first in &reports.ranks {
            let same = |exit: &&mut Exit| {
                (exit.local_rank, exit.status) == (first.local_rank, first.status)
            };
            table
                .iter_mut()
                .filter(same)
                .for_each(|exit| exit.line_number = exit.line_number.min(first.line_number));
        }
        return table;
    }
    let mut exits = [&reports.ranks, &reports.tasks, &reports.others]
        .into_iter()
        .find(|exits| !exits.is_empty())
        .cloned()
        .unwrap_or_default();
    // The shell saw the signal, where srun saw only the shell's exit code.
    if let Some(seen) = reports
        .others
        .first()
        .filter(|seen| reports.ranks.is_empty() && matches!(seen.status, ExitStatus::Signal(_)))
        && let Some(first) = exits.first_mut()
    {
        (first.status, first.line) = (seen.status, seen.line.clone());
    }
    // srun kills the other tasks after the first has failed.
    let later = exits
        .iter_mut()
        .skip(1)
        .filter(|exit| exit.status == ExitStatus::Signal(Signal::KILL));
    later.for_each(|exit| exit.status = STOPPED);
    exits
}

/// Whether all that failed did so because of a process that must be this one.
fn explains_victims(exits: &[TimedExit], said: &LoggedError) -> bool {
    said.is_traceback
        && exits
            .iter()
            .filter(|exit| exit.exit.failed())
            .all(|exit| exit.exit.is_victim())
}

fn attach(exits: &mut Vec<TimedExit>, by_rank: &mut BTreeMap<u32, usize>, said: LoggedError) {
    let origin = &said.origin;
    let may_be_its = |exit: &TimedExit| {
        let fits = matches!(
            exit.exit.status,
            ExitStatus::Code(1) | ExitStatus::Signal(Signal::ABRT)
        ) || (!said.is_traceback || said.ends_process && exit.exit.status != KILLED)
            && !exit.exit.signalled;
        fits && exit.exit.words.error.is_none()
            && origin
                .host
                .as_ref()
                .is_none_or(|host| exit.host.is_empty() || exit.host.starts_with(host))
    };
    let unnamed = || {
        exits
            .iter()
            .position(|exit| exit.exit.rank == UNKNOWN_RANK && may_be_its(exit))
    };
    let known = match origin.rank {
        Some(rank) => by_rank
            .get(&rank)
            .copied()
            .or_else(|| unnamed().filter(|_| exits.len() < 1000)),
        None if said.error.about_peer && !said.ends_process || origin.label == "launcher" => None,
        None => exits
            .iter()
            .enumerate()
            .filter(|(_, exit)| may_be_its(exit))
            .min_by_key(|(_, exit)| exit.at)
            .map(|(at, _)| at),
    };
    // A process that nothing names, and whose exit code an exception would not give, caught it.
    if known.is_none()
        && origin.rank.is_none()
        && !said.error.about_peer
        && !said.ends_process
        && !explains_victims(exits, &said)
        && exits.iter().any(|exit| exit.exit.failed())
    {
        return;
    }
    let at = known.unwrap_or_else(|| {
        exits.push(timed(
            said.line_number,
            None,
            origin.host.clone(),
            ExitStatus::Code(1),
        ));
        exits.len() - 1
    });
    let exit = &mut exits[at];
    if let Some(rank) = origin.rank {
        exit.exit.rank = Rank(rank);
        by_rank.insert(rank, at);
    }
    let is_fatal = said.is_fatal() || said.ends_process;
    let was_caught = said.is_traceback
        && !is_fatal
        && said.error.kind == Kind::Exception
        && matches!(exit.exit.status, ExitStatus::Code(2..));
    if exit.exit.words.error.is_none() && !was_caught {
        exit.at = exit.at.min(Duration::from_secs(said.line_number));
        exit.exit.signalled &= !is_fatal;
        let error = rankrun_model::FinalError {
            recorded: is_fatal,
            ..said.error
        };
        exit.exit.words = OutputTail {
            lines: said.lines,
            error: Some(error),
            step: None,
        };
    }
}

/// The one rank that is missing among those that failed, if exactly one is.
fn missing_rank(exits: &[TimedExit], reports: &Reports) -> Option<TimedExit> {
    let mut ranks: Vec<_> = exits
        .iter()
        .map(|exit| exit.exit.rank)
        .filter(|rank| *rank != UNKNOWN_RANK)
        .collect();
    ranks.sort_unstable();
    ranks.dedup();
    let node_start = |exit: &Exit| exit.rank?.checked_sub(exit.local_rank?);
    let first = reports
        .table
        .iter()
        .filter_map(node_start)
        .min()
        .unwrap_or(0);
    if ranks.last()?.0.checked_sub(first)? as usize != ranks.len() {
        return None;
    }
    let missing = (first..)
        .zip(&ranks)
        .find(|(wanted, rank)| rank.0 != *wanted)?
        .0;
    let neighbour = reports
        .table
        .iter()
        .filter(|exit| node_start(exit) <= Some(missing))
        .max_by_key(|exit| node_start(exit));
    let timed_out = exits.iter().any(|exit| {
        exit.exit
            .words
            .error
            .as_ref()
            .is_some_and(|error| error.kind == Kind::CollectiveTimeout)
    });
    // A table that lists all that were stopped leaves out only the ranks that succeeded.
    let succeeded = !reports.table.is_empty() && reports.unlisted.is_empty() && !timed_out;
    // Beside one rank's error, a gap shows little: the log may be a part of a larger job's.
    let has_lost_gloo_peer = exits
        .iter()
        .filter_map(|exit| exit.exit.words.error.as_ref())
        .any(|error| error.line.contains("gloo"));
    let has_unnamed_culprit = exits.iter().any(is_unnamed_culprit);
    if ranks.len() == 1
        && !has_unnamed_culprit
        && !(succeeded && has_lost_gloo_peer)
        && (!timed_out || reports.table.is_empty())
    {
        return None;
    }
    Some(timed(
        0,
        Some(missing),
        neighbour.and_then(|exit| exit.host.clone()),
        if succeeded {
            ExitStatus::SUCCESS
        } else {
            STOPPED
        },
    ))
}

fn is_unnamed_culprit(exit: &TimedExit) -> bool {
    exit.exit.rank == UNKNOWN_RANK && exit.exit.words.error.is_some() && !exit.exit.is_victim()
}

/// Takes the host from the table's entry for a higher rank of the same node, or from a rank with the same fault.
fn add_host(cause: &mut Cause, exits: &[TimedExit], table: &[Exit]) {
    let Some(rank) = cause.rank.filter(|_| cause.host.is_none()) else {
        return;
    };
    let is_neighbour = |exit: &&Exit| {
        exit.rank
            .zip(exit.local_rank)
            .is_some_and(|(other, local)| (other.saturating_sub(local)..=other).contains(&rank.0))
    };
    let alike = || {
        exits
            .iter()
            .find(|exit| !exit.host.is_empty() && cause.also.contains(&exit.exit.rank))
    };
    let (named, host) = match (
        table
            .iter()
            .find(is_neighbour)
            .and_then(|exit| exit.host.clone()),
        alike(),
    ) {
        (Some(host), _) => (rank, host),
        (None, Some(other)) => (other.exit.rank, other.host.clone()),
        (None, None) => return,
    };
    cause.what = cause.what.replacen(
        &format!("rank {rank} "),
        &format!("rank {named} on {host} "),
        1,
    );
    for other in cause.also.iter_mut().filter(|other| **other == named) {
        *other = rank;
    }
    cause.also.sort_unstable();
    (cause.rank, cause.host) = (Some(named), Some(host));
}

/// `None` if nothing shows a failure.
pub fn decide(
    mut said: Vec<LoggedError>,
    mut reports: Reports,
    launchers_error: Option<Cause>,
) -> Option<Cause> {
    if reports.has_launcher
        || !reports.table.is_empty()
        || !reports.ranks.is_empty()
        || launchers_error.is_some()
    {
        for origin in said
            .iter_mut()
            .map(|said| &mut said.origin)
            .filter(|origin| origin.is_task)
        {
            let task = reports.tasks.iter().find(|task| task.rank == origin.rank);
            (origin.rank, origin.host) = (None, task.and_then(|task| task.host.clone()));
        }
        for task in &mut reports.tasks {
            task.rank = None;
        }
    }
    let reported = reported_exits(&reports);
    let to_timed = |report: &Exit| {
        let mut exit = timed(
            report.line_number,
            report.rank.or(report.local_rank),
            report.host.clone(),
            report.status,
        );
        exit.exit.words.lines.push(report.line.clone());
        exit
    };
    let mut exits: Vec<_> = reported.iter().map(to_timed).collect();
    let mut by_rank = exits
        .iter()
        .enumerate()
        .map(|(at, exit)| (exit.exit.rank.0, at))
        .collect();
    let has_error = said.iter().any(|said| {
        said.is_fatal() || said.ends_process || said.is_traceback && reports.has_failures()
    });
    let has_own_error = said.iter().any(|said| !said.error.about_peer);
    let (named, unnamed): (Vec<_>, Vec<_>) = said
        .into_iter()
        .partition(|said| said.origin.rank.is_some());
    for said in named.into_iter().chain(unnamed) {
        attach(&mut exits, &mut by_rank, said);
    }
    match (
        missing_rank(&exits, &reports),
        exits.iter().position(is_unnamed_culprit),
    ) {
        (Some(missing), Some(at)) => {
            (exits[at].exit.rank, exits[at].host) = (missing.exit.rank, missing.host)
        }
        (missing, _) => exits.extend(missing),
    }
    let mut blamed = blame(&exits)
        .and_then(|summary| summary.cause)
        .or_else(|| crate::blame::left_early(&exits));
    if let Some(cause) = &mut blamed {
        // With one rank's error alone, that rank is where to look.
        if let (Kind::Network, None, [rank]) = (cause.kind, cause.rank, &cause.victims[..]) {
            (cause.rank, cause.victims) = (Some(*rank), Vec::new());
        }
        add_host(cause, &exits, &reports.table);
    }
    // No launcher has confirmed the status that such an error usually gives.
    if let Some(cause) = blamed.as_mut().filter(|_| reported.is_empty()) {
        cause.what = cause
            .what
            .replacen(&ExitStatus::Code(1).to_string(), "failed", 1);
    }
    if let Some(mut cause) = reports.out_of_memory.take() {
        let killed = reported
            .iter()
            .find(|exit| exit.status == ExitStatus::Signal(Signal::KILL));
        cause.rank = killed
            .and_then(|exit| exit.rank.or(exit.local_rank))
            .map(Rank);
        cause.host = killed.and_then(|exit| exit.host.clone()).or(cause.host);
        return Some(cause);
    }
    // An exit status alone says less than these do.
    let outside = reports
        .lost_task
        .or(launchers_error.filter(|_| reports.table.is_empty() && reports.ranks.is_empty()));
    let is_only_an_echo = reports.table.is_empty()
        && reports.ranks.is_empty()
        && reported
            .iter()
            .all(|exit| matches!(exit.status, ExitStatus::Code(_)));
    match (blamed, reports.job_ended) {
        (_, Some(ended))
            if ended.kind == Kind::NodeLost || !has_error && reports.table.is_empty() =>
        {
            Some(ended)
        }
        (Some(cause), _) if has_own_error => Some(cause),
        (blamed, ended) if is_only_an_echo => ended
            .or(reports
                .signalled
                .filter(|_| !has_error && reports.tasks.is_empty() && outside.is_none()))
            .or(outside)
            .or(blamed),
        (blamed, ended) => outside.or(blamed).or(ended).or(reports.signalled),
    }
}
