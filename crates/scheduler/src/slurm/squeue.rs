//! Asks what has become of a user's jobs, in one call of `squeue`.

use crate::queue::QueueState;
use rankrun_model::{Environment, Signal, Waiting, exit_code};
use rankrun_sys::{command, process};
use std::collections::HashMap;
use std::time::Duration;

/// A view is better late or unsure than stuck.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The reason comes last, since it may hold anything.
const FIELDS: &str = "--Format=JobArrayID:|,State:|,StartTime:|,exit_code:|,Reason:|";
const ENDED: [&str; 9] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
];

/// `None` while the job has not ended. Slurm writes `code` as `CODE:SIGNAL`, or as the number that `wait` gives.
pub fn exit_status(state: &str, code: &str) -> Option<u8> {
    let by_wait = || {
        code.parse::<u16>()
            .ok()
            .map(|status| ((status >> 8) as u8, (status & 0x7f) as u8))
    };
    let by_colon = || {
        code.split_once(':')
            .and_then(|(code, signal)| code.parse().ok().zip(signal.parse().ok()))
    };
    ENDED.contains(&state).then(
        || match (state, by_colon().or_else(by_wait).unwrap_or_default()) {
            ("COMPLETED", _) => 0,
            (_, (code @ 1.., _)) => code,
            (_, (_, signal @ 1..128)) => 128 + signal,
            ("CANCELLED" | "PREEMPTED", _) => Signal::TERM.exit_code(),
            ("TIMEOUT" | "DEADLINE", _) => exit_code::TIME_OUT,
            _ => exit_code::LAUNCH,
        },
    )
}

fn parse(line: &str) -> Option<(String, QueueState)> {
    let fields: Vec<_> = line
        .trim()
        .strip_suffix('|')?
        .splitn(5, '|')
        .map(str::trim)
        .collect();
    let [id, state, start, code, reason] = fields[..] else {
        return None;
    };
    let reason = (reason != "None").then(|| reason.to_owned());
    let state = match exit_status(state, code) {
        Some(exit_code) => QueueState::Ended {
            was_cancelled: state == "CANCELLED",
            state: state.into(),
            reason,
            exit_code,
        },
        None if ["PENDING", "SPECIAL_EXIT"].contains(&state)
            || state.starts_with("REQUEUE")
            || state.ends_with("_HOLD") =>
        {
            QueueState::Waiting(Waiting {
                cause: None,
                reason,
                expected_start: start
                    .parse()
                    .ok()
                    .and_then(|second| jiff::Timestamp::from_second(second).ok()),
            })
        }
        None => QueueState::Running,
    };
    Some((id.into(), state))
}

/// By job id. Slurm serves one user's jobs in one request, however many they are.
pub fn of_user(
    user: u32,
    cluster: Option<&str>,
    env: &Environment,
) -> Option<HashMap<String, QueueState>> {
    let mut argv = [
        "squeue",
        "--noheader",
        "--all",
        "--array",
        "--states=all",
        FIELDS,
    ]
    .map(String::from)
    .to_vec();
    argv.push(format!("--user={user}"));
    argv.extend(cluster.map(|name| format!("--clusters={name}")));
    let listed = command::stdout_of(
        process::command(&argv, &super::job::for_queries(env)),
        TIMEOUT,
    )?;
    Some(listed.lines().filter_map(parse).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_of_every_release_are_read() {
        let state = |line| parse(line).unwrap().1;
        let waiting = Waiting {
            cause: None,
            reason: Some("ReqNodeNotAvail, Unavailable|n1".into()),
            expected_start: jiff::Timestamp::from_second(100).ok(),
        };
        assert_eq!(
            state("7_1|PENDING|100|0|ReqNodeNotAvail, Unavailable|n1|"),
            QueueState::Waiting(waiting)
        );
        assert_eq!(state("7|COMPLETING|N/A|0|None|"), QueueState::Running);
        assert_eq!(
            ["1792", "7:0", "9", "0:9"].map(|code| exit_status("FAILED", code)),
            [7, 7, 137, 137].map(Some)
        );
        assert!(parse("CLUSTER: other").is_none());
    }
}
