//! The first and the last thing that a launcher says.

use super::{Colour, paint};
use rankrun_scheduler::Launch;

use rankrun_model::{Cause, Recovery, RunInfo, Startup, State, Summary};
use rankrun_text as text;
use std::fmt::Write;
use std::time::Duration;

const MOST_KILLED: usize = 8;

pub fn banner(launch: &Launch, run: &RunInfo) -> String {
    let how = match launch
        .job
        .groups
        .iter()
        .filter(|group| group.role.as_ref().is_some_and(|role| role.replica == 0))
        .count()
    {
        0 => super::plan::mode(&launch.modes[0]),
        roles => text::counted(roles, "role"),
    };
    format!(
        "rankrun: starting {how}; run directory: {}{}",
        run.dir.display(),
        super::job::opening(launch)
    )
}

/// A cause as indented lines, each after a newline.
pub fn explain(cause: &Cause) -> String {
    let ranks =
        |ranks: &[rankrun_model::Rank]| text::numbered("rank", ranks.iter().map(|rank| rank.0));
    let mut lines = format!("\n  cause: {} ({})", cause.what, cause.kind);
    for line in &cause.evidence {
        let _ = write!(lines, "\n    | {line}");
    }
    if !cause.also.is_empty() {
        let _ = write!(
            lines,
            "\n  also:  {} had the same fault",
            ranks(&cause.also)
        );
    }
    if !cause.victims.is_empty() {
        let _ = write!(
            lines,
            "\n  then:  {} failed because of it",
            ranks(&cause.victims)
        );
    }
    if !cause.advice.is_empty() {
        let _ = write!(lines, "\n  hint:  {}", cause.advice);
    }
    lines
}

/// Nothing for a start too quick to wonder about.
fn startup(startup: &Startup) -> String {
    let parts = startup
        .parts()
        .into_iter()
        .filter(|(_, seconds)| *seconds >= 0.05);
    let parts: Vec<_> = parts
        .map(|(name, seconds)| format!("{name} {seconds:.1} s"))
        .collect();
    match startup
        .parts()
        .iter()
        .map(|(_, seconds)| seconds)
        .sum::<f64>()
    {
        ..1.0 => String::new(),
        _ => format!("\n  start: {}", parts.join(", ")),
    }
}

/// The first failure is shown only beside a later one that it may explain.
fn describe_recovery(recovery: &Recovery, last: Option<&Cause>) -> String {
    let seconds =
        |seconds: f64| text::duration(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let mut lines = String::new();
    if let Some(first) = recovery
        .first_cause
        .as_ref()
        .filter(|first| last.is_some_and(|last| last.what != first.what))
    {
        let _ = write!(lines, "\n  first: {} ({})", first.what, first.kind);
    }
    let costs = [
        recovery
            .resumed_from
            .as_ref()
            .map(|name| format!("resumed from {name}")),
        recovery
            .steps_repeated
            .map(|steps| format!("{} repeated", text::counted(steps, "step"))),
        recovery
            .goodput
            .map(|share| format!("goodput {:.0}%", share * 100.0)),
    ];
    let costs: Vec<_> = costs.into_iter().flatten().collect();
    if !costs.is_empty() {
        let _ = write!(lines, "\n  work:  {}", costs.join(", "));
    }
    if let Some((save, interval)) = recovery
        .save_seconds
        .zip(recovery.recommended_interval_seconds)
    {
        let _ = write!(
            lines,
            "\n  saves: one takes {}; at this run's failure rate ({}), the best checkpoint interval is about {}",
            seconds(save),
            text::counted(recovery.failures, "failure"),
            seconds(interval)
        );
    }
    lines
}

pub fn held(launch: &Launch, run: &RunInfo, hold: Duration) -> String {
    let dir = text::shell_line(&[run.dir.as_path()]);
    let code = launch
        .state
        .snapshot
        .as_ref()
        .map_or("the code".into(), |taken| {
            format!("the job's copy of the code in {}", taken.dir.display())
        });
    format!(
        "\nrankrun: held for {}\n  hint: fix {code} and run `rankrun restart {dir}`, or end the job with `rankrun stop {dir}`",
        text::duration(hold)
    )
}

/// A run directory inside a pod goes when the pod does.
fn logs_command(run: &RunInfo, options: &str) -> String {
    let (env, host) = (
        rankrun_sys::process::environment(),
        rankrun_sys::process::host_name(),
    );
    let job = env
        .get("JOB_COMPLETION_INDEX")
        .and_then(|index| host.strip_suffix(&format!("-{index}")));
    let is_in_home = env
        .get("HOME")
        .is_some_and(|home| run.dir.starts_with(text::to_path(home).join(".local")));
    match job.filter(|_| rankrun_model::is_in_pod(&env)) {
        _ if env.contains_key(rankrun_scheduler::kubernetes::FAILURES_VARIABLE) => {
            format!("rankrun logs {}{options}", run.id)
        }
        Some(job) if is_in_home => format!("kubectl logs --prefix --tail=-1 -l job-name={job}"),
        _ => format!(
            "rankrun logs {}{options}",
            text::shell_line(&[run.dir.as_path()])
        ),
    }
}

pub fn closing(summary: &Summary, run: Option<&RunInfo>) -> String {
    let colour = match summary.state {
        State::Succeeded => Colour::Green,
        State::Failed => Colour::Red,
        State::Stopped => Colour::Yellow,
    };
    let mut lines = format!(
        "rankrun: {}",
        paint(summary.state.name(), colour, &std::io::stderr())
    );
    if let Some(took) = run.and_then(|run| {
        jiff::Timestamp::now()
            .duration_since(run.started)
            .try_into()
            .ok()
    }) {
        let _ = write!(lines, " after {}", text::duration(took));
    }
    if summary.attempts > 1 {
        let _ = write!(lines, " and {} attempts", summary.attempts);
    }
    if summary.state == State::Failed && summary.exit_code == 0 {
        lines += ", which the job allows";
    }
    if let Some(cause) = &summary.cause {
        let _ = write!(
            lines,
            ", exit status {}{}",
            summary.exit_code,
            explain(cause)
        );
        if let Some(run) = run {
            let role = cause
                .group_name()
                .map(|role| format!(" --role {role}"))
                .unwrap_or_default();
            let rank = role
                + &cause
                    .rank
                    .map(|rank| format!(" --rank {rank}"))
                    .unwrap_or_default();
            let _ = match summary.attempts {
                0 if cause.rank.is_none() => write!(lines, "\n  run:   {}", run.dir.display()),
                _ => write!(lines, "\n  logs:  {}", logs_command(run, &rank)),
            };
        }
    }
    lines.extend(
        summary
            .recovery
            .as_deref()
            .map(|recovery| describe_recovery(recovery, summary.cause.as_ref())),
    );
    for process in summary.killed.iter().take(MOST_KILLED) {
        let state = if process.was_busy {
            "still busy after stop.linger"
        } else {
            "idle"
        };
        let _ = write!(
            lines,
            "\n  left:  {} (pid {} on {}, started by a rank, killed while {state})",
            process.command, process.pid, process.host
        );
    }
    if summary.killed.len() > MOST_KILLED {
        lines += "\n  left:  more that were killed, which events.jsonl lists";
    }
    lines + &summary.startup.as_deref().map(startup).unwrap_or_default()
}
