//! The words and table rows that `status`, `top` and the report share.

use jiff::Timestamp;
use rankrun_rundir::analysis::{GpuStatus, NodeStatus, Progress, RankStatus, Status};
use rankrun_text as text;
use std::time::Duration;

pub fn span(seconds: f64) -> String {
    let seconds = if seconds >= 10.0 {
        seconds.round()
    } else {
        seconds
    };
    text::duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}

pub fn local_time(time: Timestamp) -> String {
    time.to_zoned(jiff::tz::TimeZone::system())
        .strftime("%F %T %Z")
        .to_string()
}

/// To about four digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.001..1e6 => {
            let decimals = (3 - value.abs().log10().floor() as i32).max(0) as usize;
            let shown = format!("{value:.decimals$}");
            if decimals > 0 {
                shown.trim_end_matches('0').trim_end_matches('.').into()
            } else {
                shown
            }
        }
        _ => format!("{value:.2e}"),
    }
}

/// As in `step 120 of 1000 (12%), loss 2.31, 1.2 s a step`.
pub fn progress(progress: &Progress) -> String {
    let step = progress.step.map(|step| {
        match (progress.total.filter(|total| *total > 0), progress.epoch) {
            (Some(total), Some(epoch)) => format!("step {step} of {total} in epoch {epoch}"),
            (None, Some(epoch)) => format!("step {step} in epoch {epoch}"),
            (Some(total), None) => format!(
                "step {step} of {total} ({:.0}%)",
                (100.0 * step as f64 / total as f64).floor()
            ),
            (None, None) => format!("step {step}"),
        }
    });
    let loss = progress.loss.map(|loss| format!("loss {}", number(loss)));
    let pace = progress
        .step_seconds
        .map(|seconds| format!("{} a step", span(seconds)));
    Vec::from_iter([step, loss, pace].into_iter().flatten()).join(", ")
}

pub fn time_left(status: &Status) -> Option<String> {
    let to_train = status
        .progress
        .as_ref()
        .and_then(|progress| progress.seconds_left);
    match (to_train, status.allocation_seconds_left) {
        (Some(needed), Some(has)) if needed > has => Some(format!(
            "{} to train, but only {} of the allocation",
            span(needed),
            span(has)
        )),
        (Some(needed), Some(has)) => Some(format!(
            "{} to train, {} of the allocation",
            span(needed),
            span(has)
        )),
        (Some(needed), None) => Some(format!("{} to train", span(needed))),
        (None, has) => has.map(|has| format!("{} of the allocation", span(has))),
    }
}

/// Why a pending run waits, and until when.
pub fn waiting(waiting: &rankrun_model::Waiting) -> String {
    let reason = waiting.reason.as_ref().map(|reason| format!(" ({reason})"));
    reason.unwrap_or_default()
        + &waiting
            .expected_start
            .map(|start| format!(", expected to start at {}", local_time(start)))
            .unwrap_or_default()
}

pub fn breakpoint(at: &rankrun_rundir::analysis::Breakpoint) -> String {
    format!(
        "rank {0} waits in {1}; `rankrun attach{2} --rank {0}` debugs it",
        at.rank,
        at.place,
        at.role
            .as_ref()
            .map(|role| format!(" --role {role}"))
            .unwrap_or_default()
    )
}

/// As in `16 ranks on 2 nodes: 15 running, 1 failed`.
pub fn size(status: &Status) -> String {
    let nodes = status
        .nodes
        .iter()
        .filter(|node| !node.ranks.is_empty() || !status.roles.is_empty() && node.role == "member")
        .count();
    let mut states = std::collections::BTreeMap::<_, usize>::new();
    status
        .ranks
        .iter()
        .for_each(|rank| *states.entry(rank.state).or_default() += 1);
    let counts: Vec<String> = states
        .iter()
        .map(|(state, count)| format!("{count} {state}"))
        .collect();
    match counts.len() {
        0 => format!(
            "{} joined; no rank has started",
            text::counted(status.nodes.len(), "node")
        ),
        1 => format!(
            "{} on {}",
            text::counted(status.ranks.len(), "rank"),
            text::counted(nodes, "node")
        ),
        _ => format!(
            "{} on {}: {}",
            text::counted(status.ranks.len(), "rank"),
            text::counted(nodes, "node"),
            counts.join(", ")
        ),
    }
}

fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or("-".into(), show)
}

fn megabytes(mb: u64) -> String {
    match mb {
        0..1000 => format!("{mb}M"),
        1000..10_000 => format!("{:.1}G", mb as f64 / 1024.0),
        _ => format!("{:.0}G", mb as f64 / 1024.0),
    }
}

fn share(used: Option<u64>, total: Option<u64>) -> String {
    cell(used.zip(total), |(used, total)| {
        format!("{}/{}", megabytes(used), megabytes(total))
    })
}

fn percent(value: Option<f64>) -> String {
    cell(value, |value| format!("{value:.0}%"))
}

/// Leaves out the columns that have no value in any row.
pub fn without_empty_columns<const N: usize>(
    heading: [&str; N],
    rows: Vec<[String; N]>,
) -> Vec<Vec<String>> {
    let is_used: [bool; N] =
        std::array::from_fn(|column| rows.is_empty() || rows.iter().any(|row| row[column] != "-"));
    let keep = |row: [String; N]| {
        row.into_iter()
            .zip(is_used)
            .filter_map(|(cell, used)| used.then_some(cell))
            .collect()
    };
    [heading.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(keep)
        .collect()
}

/// With its heading.
pub fn rank_table<'a>(
    ranks: impl IntoIterator<Item = &'a RankStatus>,
    now: Timestamp,
) -> Vec<Vec<String>> {
    let row = |rank: &RankStatus| {
        let gpu = rank.gpu.as_ref();
        [
            match &rank.role {
                Some(role) => format!("{role}:{}", rank.rank),
                None => rank.rank.to_string(),
            },
            rank.host
                .split('.')
                .next()
                .filter(|name| name.parse::<u8>().is_err())
                .unwrap_or(&rank.host)
                .into(),
            match rank.exit.filter(|_| rank.state == "failed") {
                Some(exit) => format!("exit {}", exit.exit_code()),
                None => rank.state.into(),
            },
            percent(gpu.and_then(|gpu| gpu.busy_percent)),
            cell(gpu.and_then(|gpu| gpu.memory_used_mb), megabytes),
            cell(gpu.and_then(|gpu| gpu.celsius), |celsius| {
                format!("{celsius:.0}")
            }),
            percent(rank.cpu_percent),
            cell(rank.resident_mb, megabytes),
            cell(rank.last_output_time, |time| age(time, now)),
            rank.last_output
                .as_deref()
                .map(str::trim)
                .unwrap_or_default()
                .into(),
        ]
    };
    let heading = [
        "RANK",
        "HOST",
        "STATE",
        "GPU",
        "VRAM",
        "°C",
        "CPU",
        "RAM",
        "AGE",
        "LAST OUTPUT",
    ];
    without_empty_columns(heading, ranks.into_iter().map(row).collect())
}

/// With its heading.
pub fn role_table(roles: &[Status]) -> Vec<Vec<String>> {
    let row = |status: &Status| {
        let role = status.role.as_ref()?;
        let mut hosts = Vec::from_iter(status.ranks.iter().map(|rank| &rank.host));
        hosts.dedup();

        Some([
            status.name.clone(),
            role.phase.into(),
            cell(status.attempt, |attempt| attempt.to_string()),
            cell(status.attempt, |_| status.ranks.len().to_string()),
            cell(hosts.first(), |_| text::listed(&hosts)),
            cell(role.listens_at.clone(), String::from),
            cell(status.progress.as_ref().filter(|_| !role.service), progress),
        ])
    };
    without_empty_columns(
        [
            "ROLE", "STATE", "ATTEMPT", "RANKS", "NODES", "ADDRESS", "PROGRESS",
        ],
        roles.iter().filter_map(row).collect(),
    )
}

/// With its heading.
pub fn node_table<'a>(
    nodes: impl IntoIterator<Item = &'a NodeStatus>,
    now: Timestamp,
) -> Vec<Vec<String>> {
    let row = |node: &NodeStatus| {
        let each = |figure: fn(&GpuStatus) -> Option<f64>| node.gpus.iter().filter_map(figure);
        let sum = |figure: fn(&GpuStatus) -> Option<u64>| {
            node.gpus.iter().filter_map(figure).reduce(|a, b| a + b)
        };
        let busy = || each(|gpu| gpu.busy_percent);
        [
            node.host.clone(),
            node.role.into(),
            cell((!node.ranks.is_empty()).then_some(&node.ranks), |ranks| {
                text::ranges(ranks.iter().copied())
            }),
            percent(
                busy()
                    .reduce(|a, b| a + b)
                    .map(|sum| sum / busy().count() as f64),
            ),
            percent(busy().reduce(f64::min)),
            share(
                sum(|gpu| gpu.memory_used_mb),
                sum(|gpu| gpu.memory_total_mb),
            ),
            cell(each(|gpu| gpu.celsius).reduce(f64::max), |celsius| {
                format!("{celsius:.0}")
            }),
            cell(each(|gpu| gpu.watts).reduce(|a, b| a + b), |watts| {
                format!("{watts:.0}")
            }),
            share(node.memory_used_mb, node.memory_total_mb),
            cell(node.sampled, |time| age(time, now)),
        ]
    };
    let heading = [
        "HOST", "ROLE", "RANKS", "GPU", "MIN", "VRAM", "°C", "WATTS", "RAM", "AGE",
    ];
    without_empty_columns(heading, nodes.into_iter().map(row).collect())
}
