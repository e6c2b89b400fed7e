//! Waits for runs and sweeps to end.

use super::{Queue, Selected};
use anyhow::Result;
use rankrun_model::Environment;
use rankrun_rundir::analysis::Run;
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Reading takes at most this share of the time, since a login node is shared.
const PAUSE_PER_READING: u32 = 10;

/// `false` if the time ran out first.
pub fn until_ended(
    selected: &[Selected],
    timeout: Option<Duration>,
    env: &Environment,
) -> Result<bool> {
    let (began, host, mut queue) = (
        Instant::now(),
        rankrun_sys::process::host_name(),
        Queue::for_whole_records(env),
    );
    let mut open: Vec<_> = selected.iter().flat_map(Selected::dirs).collect();
    loop {
        let reading = Instant::now();
        // Asked first: a trial that starts in between has its record by the time that is read.
        let will_start = selected
            .iter()
            .any(|each| matches!(each, Selected::Sweep(sweep) if sweep.is_starting()));
        let (known, unstarted): (Vec<_>, Vec<_>) = open.into_iter().partition(|dir| dir.is_known());
        let mut runs: Vec<_> = known
            .into_iter()
            .map(|dir| Run::brief(dir, host.clone()))
            .collect();
        queue.update(&mut runs);
        open = if will_start { unstarted } else { Vec::new() };
        for run in runs {
            if run.is_live() || queue.is_undecided(&run.dir) || !run.status()?.state.has_ended() {
                open.push(run.dir);
            }
        }
        let left = timeout.map_or(Duration::MAX, |timeout| {
            timeout.saturating_sub(began.elapsed())
        });
        if open.is_empty() || left.is_zero() {
            return Ok(open.is_empty());
        }
        std::thread::sleep(
            (began.elapsed() / 20)
                .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
                .max(reading.elapsed() * PAUSE_PER_READING)
                .min(left),
        );
    }
}
