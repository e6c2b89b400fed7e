//! Points out a loss that is not a number, a slowdown, and whatever stands out from its peers.

use crate::analysis::sampling::{median, seconds_between};
use crate::analysis::{Anomaly, AnomalyKind, AttemptHistory, RankStatus, Reading};
use jiff::Timestamp;
use rankrun_text as text;

use std::time::Duration;

const SLOWDOWN: f64 = 1.3;
const LATEST_STEPS: usize = 5;
/// Among fewer, no one can be said to stand out.
const FEWEST_PEERS: usize = 3;

fn span(seconds: f64) -> String {
    text::duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// The median time of the latest steps.
pub(crate) fn pace(readings: &[Reading]) -> Option<f64> {
    median(
        readings
            .iter()
            .rev()
            .filter_map(|reading| reading.seconds)
            .take(LATEST_STEPS),
    )
}

fn of_progress(
    recorded: Option<(Option<u64>, String)>,
    readings: &[Reading],
) -> impl Iterator<Item = (AnomalyKind, String)> {
    let latest_attempt = readings
        .iter()
        .filter(|reading| Some(reading.attempt) == readings.last().map(|last| last.attempt));
    let bad_loss = latest_attempt
        .filter_map(|reading| Some((reading.step, reading.loss?)))
        .find(|(_, loss)| !loss.is_finite());
    // The readings of a long log are only a sample, and the agents see every line.
    let bad_loss = recorded
        .or(bad_loss.map(|(step, loss)| (step, loss.to_string())))
        .map(|(step, loss)| {
            let place = step
                .map(|step| format!(" at step {step}"))
                .unwrap_or_default();
            (AnomalyKind::BadLoss, format!("the loss was {loss}{place}"))
        });
    let times: Vec<f64> = readings
        .iter()
        .filter_map(|reading| reading.seconds)
        .collect();
    // The latest steps are most of a long file's sample, so the first half stands for the past.
    let before = median(times[..times.len() / 2].iter().copied())
        .filter(|_| times.len() >= 2 * LATEST_STEPS);
    let slowdown = pace(readings)
        .zip(before)
        .filter(|(now, before)| *now > SLOWDOWN * before);
    let slowdown = slowdown.map(|(now, before)| {
        (
            AnomalyKind::Slowdown,
            format!("steps take {}, up from {}", span(now), span(before)),
        )
    });
    bad_loss.into_iter().chain(slowdown)
}

/// A rank's figure, when it is far from the median of its peers, and what to say then.
struct Comparison<'a>(
    AnomalyKind,
    &'a dyn Fn(&RankStatus) -> Option<f64>,
    fn(f64, f64) -> bool,
    fn(f64, f64) -> String,
);

fn of_ranks(ranks: &[RankStatus], now: Timestamp) -> Vec<(AnomalyKind, &RankStatus, String)> {
    let silence = |rank: &RankStatus| {
        let since = rank
            .last_output_time
            .filter(|_| rank.state == "running" && rank.step.is_some())?;
        Some(seconds_between(since, now))
    };
    #[rustfmt::skip]
    let comparisons = [
        Comparison(AnomalyKind::SilentRank, &silence, |own, usual| own > 60.0 + 10.0 * usual,
            |own, _| format!("has been silent for {} while its peers go on", span(own))),
        Comparison(AnomalyKind::SlowRank, &|rank| rank.step_seconds, |own, usual| own > 1.5 * usual,
            |own, usual| format!("takes {} a step, its peers {}", span(own), span(usual))),
        Comparison(AnomalyKind::IdleGpu, &|rank| rank.gpu.as_ref()?.usual_busy_percent, |own, usual| usual >= 50.0 && own < usual / 2.0,
            |own, usual| format!("keeps its GPU {own:.0}% busy, its peers {usual:.0}%")),
        Comparison(AnomalyKind::HotGpu, &|rank| rank.gpu.as_ref()?.usual_celsius, |own, usual| own >= usual + 15.0,
            |own, usual| format!("has a GPU at {own:.0} °C, its peers at {usual:.0} °C")),
        Comparison(AnomalyKind::CpuUse, &|rank| rank.usual_cpu_percent, |own, usual| usual >= 50.0 && own < usual / 4.0 || own > 3.0 * usual + 100.0,
            |own, usual| format!("uses {own:.0}% of a core, its peers {usual:.0}%")),
        Comparison(AnomalyKind::MemoryUse, &|rank| rank.resident_mb.map(|mb| mb as f64), |own, usual| own > 2.0 * usual + 1024.0,
            |own, usual| format!("holds {own:.0} MiB of memory, its peers {usual:.0} MiB")),
    ];
    let mut found = Vec::new();
    for Comparison(kind, figure, stands_out, describe) in comparisons {
        let figures: Vec<_> = ranks
            .iter()
            .filter_map(|rank| Some((rank, figure(rank)?)))
            .collect();
        let usual =
            median(figures.iter().map(|(_, own)| *own)).filter(|_| figures.len() >= FEWEST_PEERS);
        let flagged = |(rank, own)| {
            usual
                .filter(|usual| stands_out(own, *usual))
                .map(|usual| (kind, rank, describe(own, usual)))
        };
        found.extend(figures.into_iter().filter_map(flagged));
    }
    for (rank, gpu) in ranks
        .iter()
        .filter_map(|rank| Some((rank, rank.gpu.as_ref()?)))
    {
        found.extend(gpu.xids.iter().map(|xid| {
            (
                AnomalyKind::Xid,
                rank,
                format!("had {xid} on GPU {}", gpu.index),
            )
        }));
        // A GPU that works hard sits at its power cap by design.
        let reasons = gpu
            .throttled_by
            .iter()
            .filter(|reasons| *reasons != "sw_power_cap");
        found.extend(reasons.map(|reasons| {
            (
                AnomalyKind::Throttled,
                rank,
                format!("has GPU {} held back by {reasons}", gpu.index),
            )
        }));
    }
    found
}

/// The gravest first.
pub(crate) fn flags(
    attempt: Option<&AttemptHistory>,
    readings: &[Reading],
    ranks: &[RankStatus],
    now: Timestamp,
) -> Vec<Anomaly> {
    let mut flags: Vec<Anomaly> = of_progress(
        attempt.and_then(|attempt| attempt.bad_loss.clone()),
        readings,
    )
    .map(|(kind, text)| Anomaly {
        kind,
        rank: None,
        host: None,
        text,
    })
    .collect();
    let mut of_ranks = of_ranks(ranks, now);
    if flags.iter().all(|flag| flag.kind != AnomalyKind::BadLoss) {
        let losses = ranks
            .iter()
            .filter_map(|rank| Some((rank, rank.loss.filter(|loss| !loss.is_finite())?)));
        of_ranks.extend(
            losses
                .map(|(rank, loss)| (AnomalyKind::BadLoss, rank, format!("has a loss of {loss}"))),
        );
    }
    flags.extend(
        of_ranks
            .into_iter()
            .map(|(kind, RankStatus { rank, host, .. }, text)| Anomaly {
                kind,
                rank: Some(*rank),
                host: Some(host.clone()),
                text: format!("rank {rank} on {host} {text}"),
            }),
    );
    let stragglers = attempt.iter().flat_map(|attempt| &attempt.stragglers);
    flags.extend(stragglers.map(|straggler| Anomaly {
        kind: AnomalyKind::SlowRank,
        rank: straggler.rank.map(|rank| rank.0),
        host: Some(straggler.host.clone()),
        text: straggler.what.clone(),
    }));
    flags.sort_by_key(|flag| flag.kind);
    flags
}

#[cfg(test)]
mod tests {
    use super::*;
    use rankrun_model::Attempt;

    fn kinds(step_times: impl IntoIterator<Item = f64>) -> Vec<AnomalyKind> {
        let reading = |seconds| Reading {
            epoch: None,
            time: Timestamp::UNIX_EPOCH,
            attempt: Attempt(0),
            step: None,
            total: None,
            loss: Some(1.0),
            seconds: Some(seconds),
        };
        let readings: Vec<_> = step_times.into_iter().map(reading).collect();
        flags(None, &readings, &[], Timestamp::UNIX_EPOCH)
            .iter()
            .map(|flag| flag.kind)
            .collect()
    }

    #[test]
    fn warm_up_and_checkpoints_are_no_slowdown() {
        assert_eq!(
            kinds([30.0, 1.0, 1.1, 1.0, 1.0, 9.0, 1.0, 1.0, 1.2, 9.0, 9.0]),
            []
        );
        assert_eq!(
            kinds([30.0, 1.0, 1.1, 1.0, 1.0, 9.0, 1.0, 1.5, 1.5, 1.5, 1.5]),
            [AnomalyKind::Slowdown]
        );
    }

    #[test]
    fn only_a_rank_whose_peers_speak_is_silent() {
        let flagged = |last_spoke: [i64; 3]| {
            let rank = |(rank, second)| RankStatus {
                rank,
                state: "running",
                step: Some(1),
                last_output_time: Timestamp::from_second(second).ok(),
                ..RankStatus::default()
            };
            let ranks: Vec<_> = (0..).zip(last_spoke).map(rank).collect();
            Vec::from_iter(
                flags(None, &[], &ranks, Timestamp::from_second(600).unwrap())
                    .iter()
                    .filter_map(|flag| flag.rank),
            )
        };
        assert_eq!(flagged([599, 300, 598]), [1]);
        assert_eq!(flagged([301, 300, 302]), [0; 0]);
    }
}
