//! Turns what a program said into one series of steps.

use crate::analysis::sampling::seconds_between;
use jiff::Timestamp;
use rankrun_diagnose::step_line::StepReport;
use rankrun_model::Attempt;
use std::collections::BTreeMap;

/// Lines carry their time only to 20 ms, so a step time is taken over at least this many seconds.
const SHORTEST_MEASURE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub time: Timestamp,
    pub attempt: Attempt,
    pub step: Option<u64>,
    pub total: Option<u64>,
    /// Only where `step` and `total` count within it.
    pub epoch: Option<u64>,
    pub loss: Option<f64>,
    /// For one step.
    pub seconds: Option<f64>,
}

impl Reading {
    /// It goes on rising from one epoch to the next.
    pub fn overall_step(&self) -> Option<u64> {
        let before = self
            .epoch
            .zip(self.total)
            .map_or(0, |(epoch, total)| epoch.saturating_mul(total));
        Some(before.saturating_add(self.step?))
    }
}

/// Leaves a report's epoch only if its steps count within that, and numbers the epochs of a bar that names none.
fn settle_epochs(reports: &mut [(i64, StepReport)]) {
    let mut counted: Vec<_> = reports
        .iter_mut()
        .map(|(_, report)| report)
        .filter(|report| report.step.is_some())
        .collect();
    let mut changes = counted.windows(2).filter(|pair| {
        pair[0]
            .epoch
            .zip(pair[1].epoch)
            .is_some_and(|(before, after)| before < after)
    });
    let starts_anew = changes.clone().any(|pair| pair[1].step <= pair[0].step);
    let goes_on =
        !starts_anew && changes.any(|pair| pair[0].total.is_none() || pair[0].step < pair[0].total);
    let (mut passes, mut was_full) = (0, false);
    for report in &mut counted {
        if goes_on || !starts_anew && report.total.is_none() {
            report.epoch = None;
        }
        passes += u64::from(was_full && report.step < report.total);
        was_full = report.is_bar && report.step == report.total;
        report.epoch = report
            .epoch
            .or((passes > 0 && report.is_bar).then_some(passes));
    }
}

/// The total of the bar that was shown for longest, which is training's and not an evaluation's.
fn main_bar(report: &[(i64, StepReport)]) -> Option<u64> {
    let mut spans = BTreeMap::<u64, (i64, i64, usize)>::new();
    for (time, report) in report.iter().filter(|(_, report)| report.is_bar) {
        let span = spans
            .entry(report.total.unwrap_or(0))
            .or_insert((*time, *time, 0));
        (span.1, span.2) = (*time, span.2 + 1);
    }
    let longest = spans
        .into_iter()
        .max_by_key(|(_, (first, last, count))| (last - first, *count));
    longest.map(|(total, _)| total)
}

/// `report` is one attempt's, with times in microseconds.
pub(crate) fn readings(attempt: Attempt, mut report: Vec<(i64, StepReport)>) -> Vec<Reading> {
    // Where times are equal, a bar's step comes before a loss that has no step of its own.
    report.sort_by_key(|(time, report)| (*time, report.step.is_none()));
    let lines_tell_all = report
        .iter()
        .any(|(_, report)| !report.is_bar && report.step.is_some() && report.loss.is_some());
    let main = main_bar(&report);
    let last_step = |is_bar: bool| {
        report
            .iter()
            .rev()
            .filter(|(_, report)| report.is_bar == is_bar && (!is_bar || report.total == main))
            .find_map(|(_, report)| report.step)
    };
    // A bar that keeps up with the lines knows their total.
    let bars_total = main.filter(|_| {
        last_step(true)
            .zip(last_step(false))
            .is_some_and(|(bar, line)| bar.abs_diff(line) <= 1)
    });
    let bar = main.filter(|_| !lines_tell_all);
    // A bar shows 0 before its first step, even when it resumes.
    report.retain(|(_, report)| !report.is_bar || report.total == bar && report.step > Some(0));
    settle_epochs(&mut report);
    let mut readings: Vec<Reading> = Vec::new();
    let mut measured_from: Option<(Timestamp, u64)> = None;
    for (time, report) in report {
        let time = Timestamp::from_microsecond(time).unwrap_or_default();
        let last = readings.last().copied();
        let mut reading = Reading {
            time,
            attempt,
            step: report.step.or(last.and_then(|last| last.step)),
            total: report
                .total
                .or(last.and_then(|last| last.total))
                .or(bars_total),
            epoch: if report.step.is_some() {
                report.epoch
            } else {
                last.and_then(|last| last.epoch)
            },
            loss: report.loss,
            seconds: report.seconds,
        };
        match (measured_from, report.step) {
            (Some((then, from)), Some(step)) if step >= from => {
                let span = seconds_between(then, time);
                if step > from && span >= SHORTEST_MEASURE {
                    reading.seconds.get_or_insert(span / (step - from) as f64);
                    measured_from = Some((time, step));
                }
            }
            (_, step) => measured_from = step.map(|step| (time, step)).or(measured_from),
        }
        let is_same_step = |last: &&mut Reading| {
            (last.step, last.epoch) == (reading.step, reading.epoch)
                && (report.step.is_some() || last.loss.is_none())
        };
        match readings.last_mut().filter(is_same_step) {
            Some(last) => {
                (last.loss, last.seconds) =
                    (reading.loss.or(last.loss), last.seconds.or(reading.seconds))
            }
            None => readings.push(reading),
        }
    }
    readings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &[&str]) -> Vec<(Option<u64>, Option<f64>, Option<f64>)> {
        let report = (0..).zip(lines).filter_map(|(second, line)| {
            Some((
                second * 1_000_000,
                rankrun_diagnose::step_line::read_built_in(line)?,
            ))
        });
        readings(Attempt(0), report.collect())
            .iter()
            .map(|reading| (reading.step, reading.loss, reading.seconds))
            .collect()
    }

    #[test]
    fn a_trainers_loss_gets_the_step_of_its_main_bar() {
        let lines = [
            "  0%|  | 0/9 [00:00<?, ?it/s]",
            " 11%|  | 1/9 [00:01<00:08,  2.00it/s]",
            "{'loss': 3.0}",
            " 50%|  | 2/4 [00:01<00:01,  9.00it/s]",
            " 11%|  | 1/9 [00:01<00:08,  2.00it/s]",
            " 22%|  | 2/9 [00:02<00:07,  4.00it/s]",
        ];
        assert_eq!(
            read(&lines),
            [(Some(1), Some(3.0), Some(0.5)), (Some(2), None, Some(0.25))]
        );
    }

    #[test]
    fn an_epoch_is_kept_only_where_steps_count_within_it() {
        let last = |lines: &[&str]| {
            let reports = lines
                .iter()
                .filter_map(|line| Some((0, rankrun_diagnose::step_line::read_built_in(line)?)));
            readings(Attempt(0), reports.collect())
                .last()
                .map(|last| (last.epoch, last.overall_step()))
        };
        assert_eq!(
            last(&["epoch 0 step 9/10 loss 1", "epoch 1 step 2/10 loss 1"]),
            Some((Some(1), Some(12)))
        );
        assert_eq!(
            last(&["epoch 0 step 9/99 loss 1", "epoch 1 step 12/99 loss 1"]),
            Some((None, Some(12)))
        );
        assert_eq!(
            last(&[
                "100%|| 9/9 [00:01<00:00, 2.0it/s]",
                " 11%|| 1/9 [00:01<00:00, 2.0it/s]"
            ]),
            Some((Some(1), Some(10)))
        );
    }

    #[test]
    fn step_time_comes_from_the_lines_times_where_none_is_printed() {
        let expected = [
            (Some(10), Some(3.0), None),
            (Some(20), Some(2.0), Some(0.2)),
        ];
        assert_eq!(
            read(&["step 10 loss 3", "saving", "step 20 loss 2"]),
            expected
        );
    }
}
