//! What faults have cost a run, and how often it should save.

use crate::analysis::goodput::{self, Use};
use crate::analysis::sampling::seconds_between;
use crate::analysis::{AttemptHistory, History, Status};
use rankrun_model::Recovery;

/// Young's formula: it minimises the time spent on saving and on repeating steps.
fn best_interval(save_seconds: f64, seconds_between_failures: f64) -> f64 {
    (2.0 * save_seconds * seconds_between_failures).sqrt()
}

pub fn recovery(status: &Status, history: &History) -> Recovery {
    let attempts = &history.attempts;
    let failures = attempts.iter().filter_map(AttemptHistory::failure).count() as u32;
    let running: f64 = attempts
        .iter()
        .map(|attempt| seconds_between(attempt.started, attempt.ended.unwrap_or(status.until)))
        .sum();
    let mut saves = history.save_seconds.clone();
    saves.sort_by(f64::total_cmp);
    let save_seconds = saves.get(saves.len() / 2).copied();
    let steps_repeated = goodput::steps_repeated(attempts, &status.readings);
    let useful = goodput::total(&status.time, Use::Useful);
    Recovery {
        resumed_from: attempts.last().and_then(|last| last.checkpoint.clone()),
        steps_repeated,
        goodput: (steps_repeated.is_some() && status.seconds > 0.0)
            .then(|| useful / status.seconds),
        first_cause: attempts
            .split_last()
            .and_then(|(_, earlier)| earlier.iter().find_map(AttemptHistory::failure))
            .cloned(),
        failures,
        save_seconds,
        recommended_interval_seconds: save_seconds
            .filter(|seconds| failures > 0 && *seconds > 0.0)
            .map(|seconds| best_interval(seconds, running / f64::from(failures))),
    }
}
