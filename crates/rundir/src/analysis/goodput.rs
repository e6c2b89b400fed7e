//! Where a run's time went.

use crate::analysis::sampling::seconds_between;
use crate::analysis::{AttemptHistory, Reading};
use jiff::{SignedDuration, Timestamp};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    Useful,
    /// Before the first attempt and after the last.
    SetUp,
    /// From an attempt's start to its first step.
    StartUp,
    /// Steps that a later attempt did again.
    Repeated,
    /// From the last step of an attempt that failed to its end; all of it, if it showed no step.
    Failing,
    /// Between attempts.
    Restart,
}

impl Use {
    pub const ALL: [Self; 6] = [
        Self::Useful,
        Self::SetUp,
        Self::StartUp,
        Self::Repeated,
        Self::Failing,
        Self::Restart,
    ];

    pub fn name(self) -> &'static str {
        [
            "useful", "set-up", "start-up", "repeated", "failing", "restart",
        ][self as usize]
    }
}

/// In seconds from the run's start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Span {
    #[serde(rename = "use")]
    pub spent_on: Use,
    pub attempt: u32,
    pub from: f64,
    pub to: f64,
}

pub fn total(spans: &[Span], spent_on: Use) -> f64 {
    let chosen = spans.iter().filter(|span| span.spent_on == spent_on);
    chosen.fold(0.0, |sum, span| sum + span.to - span.from)
}

/// The number of steps from one report to the next.
fn interval(readings: &[&Reading]) -> Option<u64> {
    readings
        .get(1)?
        .overall_step()?
        .checked_sub(readings[0].overall_step()?)
}

fn steps_of<'a>(attempt: &AttemptHistory, readings: &'a [Reading]) -> Vec<&'a Reading> {
    readings
        .iter()
        .filter(|reading| reading.attempt == attempt.number && reading.overall_step().is_some())
        .collect()
}

/// The steps that were reported and then taken again. `None` if no attempt reported any.
pub fn steps_repeated(attempts: &[AttemptHistory], readings: &[Reading]) -> Option<u64> {
    let mut series: Vec<_> = attempts
        .iter()
        .map(|attempt| steps_of(attempt, readings))
        .collect();
    series.retain(|steps| !steps.is_empty());
    // A progress bar skips steps, so the smallest gap is the best measure of how often they are reported.
    let every = series
        .iter()
        .flat_map(|steps| steps.windows(2))
        .filter_map(interval)
        .filter(|gap| *gap > 0)
        .min();
    let repeated = |pair: &[Vec<&Reading>]| {
        Some(
            pair[0]
                .last()?
                .overall_step()?
                .saturating_add(every.unwrap_or(1))
                .saturating_sub(pair[1][0].overall_step()?),
        )
    };
    (!series.is_empty()).then(|| {
        series
            .windows(2)
            .filter_map(repeated)
            .fold(0, u64::saturating_add)
    })
}

/// The step that an attempt began from, and when. Its first report comes one interval later.
fn beginning(readings: &[&Reading]) -> Option<(u64, Timestamp)> {
    let first = readings.first()?;
    let interval = interval(readings).unwrap_or(1).min(first.overall_step()?);
    let pace = readings
        .iter()
        .find_map(|reading| reading.seconds)
        .unwrap_or(0.0);
    let lead = SignedDuration::try_from_secs_f64(pace * interval as f64).unwrap_or_default();
    Some((
        first.overall_step()? - interval,
        first.time.saturating_sub(lead).ok()?,
    ))
}

/// The spans follow each other from `started` to `ended` without a gap.
pub fn spans(
    started: Timestamp,
    ended: Timestamp,
    attempts: &[AttemptHistory],
    readings: &[Reading],
) -> Vec<Span> {
    let of = |attempt| steps_of(attempt, readings);
    let beginnings: Vec<_> = attempts
        .iter()
        .map(|attempt| beginning(&of(attempt)))
        .collect();
    let mut spans: Vec<Span> = Vec::new();
    let mut until = |time: Timestamp, spent_on, attempt| {
        let (from, to) = (
            spans.last().map_or(0.0, |last| last.to),
            seconds_between(started, time.min(ended)),
        );
        spans.extend((to > from).then_some(Span {
            spent_on,
            attempt,
            from,
            to,
        }));
    };
    for (position, attempt) in attempts.iter().enumerate() {
        let (number, end, own) = (
            attempt.number.0,
            attempt.ended.unwrap_or(ended),
            of(attempt),
        );
        let mut until = |time: Timestamp, spent_on| until(time.min(end), spent_on, number);
        until(
            attempt.started,
            if position == 0 {
                Use::SetUp
            } else {
                Use::Restart
            },
        );
        if let Some((_, time)) = beginnings[position] {
            until(time, Use::StartUp);
        }
        let resumed_from = beginnings[position + 1..]
            .iter()
            .flatten()
            .map(|(step, _)| *step)
            .min();
        let kept = own
            .iter()
            .rfind(|reading| resumed_from.is_none_or(|step| reading.overall_step() <= Some(step)));
        let failed = attempt.failure().is_some();
        if !failed && kept == own.last() {
            until(end, Use::Useful);
        }
        kept.into_iter()
            .for_each(|reading| until(reading.time, Use::Useful));
        if let Some(reading) = own.last() {
            until(reading.time, Use::Repeated);
        }
        until(end, if failed { Use::Failing } else { Use::Restart });
    }
    until(
        ended,
        Use::SetUp,
        attempts.last().map_or(0, |last| last.number.0),
    );
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use rankrun_model::Kind;
    use rankrun_model::{Attempt, Cause};

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn attempt(number: u32, from: i64, to: i64, failed: bool) -> AttemptHistory {
        AttemptHistory {
            checkpoint: None,
            stragglers: Vec::new(),
            breakpoints: Default::default(),
            bad_loss: None,
            is_ready: false,
            number: Attempt(number),
            started: at(from),
            ended: Some(at(to)),
            cause: failed.then(|| Cause::new(Kind::Hang, "")),
            members: Vec::new(),
            pids: Default::default(),
            exits: Default::default(),
        }
    }

    fn reading(attempt: u32, second: i64, step: u64) -> Reading {
        Reading {
            epoch: None,
            time: at(second),
            attempt: Attempt(attempt),
            step: Some(step),
            total: None,
            loss: None,
            seconds: Some(1.0),
        }
    }

    #[test]
    fn a_hang_costs_its_wait_a_restart_and_the_steps_since_the_checkpoint() {
        let attempts = [attempt(0, 5, 100, true), attempt(1, 103, 150, false)];
        let first = (1..=5).map(|n| reading(0, 20 + 10 * n, 10 * n as u64));
        let second = (1..=3).map(|n| reading(1, 120 + 10 * n, 30 + 10 * n as u64));
        let spans = spans(
            at(0),
            at(151),
            &attempts,
            &Vec::from_iter(first.chain(second)),
        );
        assert_eq!(
            Use::ALL.map(|spent_on| total(&spans, spent_on)),
            [60.0, 6.0, 32.0, 20.0, 30.0, 3.0]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_second_is_counted_once_whatever_the_clocks_say(
            attempts in prop::collection::vec((0..120i64, 0..120i64, any::<bool>()), 0..4),
            readings in prop::collection::vec((0..4u32, 0..120i64, 0..50u64), 0..12),
        ) {
            let attempts: Vec<_> = (0..).zip(attempts).map(|(number, (from, to, failed))| attempt(number, from, to, failed)).collect();
            let readings: Vec<_> = readings.into_iter().map(|(attempt, second, step)| reading(attempt, second, step)).collect();
            let spans = spans(at(10), at(110), &attempts, &readings);
            prop_assert_eq!(Use::ALL.map(|spent_on| total(&spans, spent_on)).iter().sum::<f64>(), 100.0);
        }
    }
}
