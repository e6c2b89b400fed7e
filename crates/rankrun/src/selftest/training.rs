//! Judges the runs of `train.py`: their weights, causes, restarts and times.

use super::fault::Fault;
use super::record::{Body, Message, Record};
use super::report::{Status, Verdict};
use super::setup::{HANG_TIMEOUT, Setup};
use rankrun_model::profile::StragglerReport;
use rankrun_model::{Attempt, EventKind, Rank};
use rankrun_text as text;
use std::collections::BTreeMap;

const FIRST: Attempt = Attempt(0);

/// The digest of the weights that all ranks of an attempt reached.
pub fn weights<'a>(run: &'a Record, setup: &Setup, attempt: Attempt) -> Result<&'a str, String> {
    let by_rank: BTreeMap<Rank, &str> = run
        .messages_of(attempt)
        .filter_map(|message| match &message.body {
            Body::Trained { weights, .. } => Some((message.rank, weights.as_str())),
            _ => None,
        })
        .collect();
    if by_rank.len() != setup.ranks() as usize {
        let why = run.cause_of(attempt).map(|cause| cause.what.clone());
        return Err(why
            .or_else(|| run.failure())
            .unwrap_or("not every rank reported its weights".into()));
    }
    let first = by_rank.values().next().copied().unwrap_or_default();
    match by_rank.iter().find(|(_, digest)| **digest != first) {
        Some((rank, _)) => Err(format!("rank {rank} has other weights than rank 0")),
        None => Ok(first),
    }
}

fn time_of(run: &Record, attempt: Attempt, rank: Rank, fits: fn(&Body) -> bool) -> Option<f64> {
    let is_wanted = |message: &&Message| message.rank == rank && fits(&message.body);
    Some(run.messages_of(attempt).find(is_wanted)?.time)
}

fn first_step(run: &Record, attempt: Attempt, rank: Rank) -> Option<f64> {
    time_of(run, attempt, rank, |body| matches!(body, Body::FirstStep))
}

/// Both times are the faulty rank's, so they come from one clock.
fn restart_seconds(run: &Record, setup: &Setup, attempt: Attempt) -> Option<f64> {
    let rank = setup.last_rank();
    let fault = time_of(run, attempt, rank, |body| {
        matches!(body, Body::Fault { .. })
    })?;
    Some(first_step(run, Attempt(attempt.0 + 1), rank)? - fault)
}

/// Adds the times of the run's start, and of its restart after the kill.
fn timed(verdict: Verdict, run: &Record, setup: &Setup) -> Verdict {
    let launched = run.launched.as_duration().as_secs_f64();
    Verdict {
        start_seconds: first_step(run, FIRST, Rank(0)).map(|time| time - launched),
        restart_seconds: restart_seconds(run, setup, FIRST),
        ..verdict
    }
}

/// Checks the cause of the attempt that had `fault`, and that the next one trained as the first.
pub fn fault(run: &Record, setup: &Setup, attempt: Attempt, fault: Fault) -> Verdict {
    let bodies = || run.messages_of(attempt).map(|message| &message.body);
    if !bodies().any(|body| matches!(body, Body::Fault { fault: sent } if *sent == fault)) {
        // Where the attempt did not train, the check of the attempt before has failed.
        return match weights(run, setup, attempt) {
            Ok(_) => Verdict::failed("the attempt ended before its fault was injected"),
            Err(_) => Verdict::not_checked("the attempt that was to have it did not train"),
        };
    }
    let next = Attempt(attempt.0 + 1);
    match weights(run, setup, next) {
        Err(why) => return Verdict::failed(format!("the restart did not train: {why}")),
        again if again != weights(run, setup, FIRST) => {
            return Verdict::failed("the restart trained to other weights");
        }
        Ok(_) => {}
    }
    let mut later = run
        .messages
        .iter()
        .filter(|message| message.attempt >= next);
    let is_last = !later.any(|message| matches!(message.body, Body::Fault { .. }));
    if let Some(why) = run.failure().filter(|_| is_last) {
        return Verdict::failed(format!("the run failed after the restart: {why}"));
    }
    if bodies().any(|body| matches!(body, Body::FaultHadNoEffect)) {
        return Verdict::not_checked("it could not be provoked with this PyTorch");
    }
    let Some(cause) = run.cause_of(attempt) else {
        return Verdict::failed("rankrun recorded no cause");
    };
    let ((kind, sign), rank) = (fault.expected_cause(), setup.last_rank());
    let mut lines = std::iter::once(&cause.what).chain(&cause.evidence);
    let is_shown = sign.is_none_or(|sign| lines.any(|line| line.contains(sign)));
    let expected = match sign {
        Some(sign) => format!("{kind} ({sign}) on rank {rank}"),
        None => format!("{kind} on rank {rank}"),
    };
    let verdict = if cause.kind == kind && cause.rank == Some(rank) && is_shown {
        let wait = match fault {
            Fault::Hang => format!(", after a timeout of {}", text::duration(HANG_TIMEOUT)),
            _ => String::new(),
        };
        Verdict::passed(format!("cause {expected}{wait}"))
    } else {
        let (found, what) = (cause.kind, &cause.what);
        Verdict::failed(format!("expected {expected}, but got {found}: {what}"))
    };
    Verdict {
        restart_seconds: restart_seconds(run, setup, attempt),
        ..verdict
    }
}

/// Judges the run without preloading, which is killed once.
pub fn plain(run: &Record, setup: &Setup) -> Verdict {
    let verdict = match (
        weights(run, setup, FIRST),
        fault(run, setup, FIRST, Fault::Kill),
    ) {
        (Err(why), _) => Verdict::failed(why),
        (Ok(_), kill) if kill.result != Status::Passed => {
            Verdict::failed(format!("after a kill, {}", kill.detail))
        }
        (Ok(digest), _) => Verdict::passed(format!(
            "{} over {}, weights {digest:.8}",
            text::counted(setup.ranks(), "rank"),
            setup.backend()
        )),
    };
    timed(verdict, run, setup)
}

fn compare(digest: &str, reference: &str) -> Verdict {
    if digest == reference {
        Verdict::passed("the same weights")
    } else {
        Verdict::failed(format!("weights {digest:.8}, not {reference:.8}"))
    }
}

/// Equal weights prove nothing about preloading if rankrun fell back to plain starts.
pub fn preloaded(run: &Record, setup: &Setup, reference: &str) -> Verdict {
    let started_plainly =
        |message: &Message| matches!(message.body, Body::Trained { preloaded, .. } if !preloaded);
    let verdict = match weights(run, setup, FIRST) {
        Err(why) => Verdict::failed(why),
        Ok(_) if run.messages.iter().any(started_plainly) => {
            let notice = run.events.iter().find_map(|event| match &event.kind {
                EventKind::Notice { text } if text.contains("preload") => Some(text.as_str()),
                _ => None,
            });
            let why = notice.unwrap_or("rankrun gave no reason");
            Verdict::failed(format!("PyTorch was not preloaded ({why})"))
        }
        Ok(digest) => compare(digest, reference),
    };
    timed(verdict, run, setup)
}

/// A torchrun that does not work here is no fault of this installation of rankrun.
pub fn torchrun(run: &Record, setup: &Setup, reference: &str) -> Verdict {
    let mut verdict = match weights(run, setup, FIRST) {
        Ok(digest) => timed(compare(digest, reference), run, setup),
        Err(why) => return Verdict::not_checked(format!("torchrun did not train: {why}")),
    };
    if verdict.restart_seconds.is_none() {
        verdict.detail += "; torchrun's restart did not reach a step";
    }
    verdict
}

/// Judges the run of `straggle.py`, whose last rank is slow in `load_slowly`.
pub fn straggler(run: &Record, setup: &Setup) -> Verdict {
    let printed = run.messages.iter().find_map(|message| match &message.body {
        Body::Stragglers { report } => Some(report),
        _ => None,
    });
    let Some(printed) = printed else {
        return Verdict::failed(run.failure().unwrap_or("`rankrun slow` was not run".into()));
    };
    let Ok(StragglerReport { stragglers, .. }) = serde_json::from_str(printed) else {
        return Verdict::failed(printed.trim());
    };
    let is_in_loader = |frame: &String| frame.starts_with("load_slowly ");
    match &stragglers[..] {
        [found]
            if found.rank == Some(setup.last_rank())
                && found.frame.as_ref().is_some_and(is_in_loader) =>
        {
            Verdict::passed(&found.what)
        }
        [] => Verdict::failed(format!(
            "rank {} was slow, but no straggler was found",
            setup.last_rank()
        )),
        [first, ..] => Verdict::failed(format!(
            "expected only rank {} in load_slowly, but {}",
            setup.last_rank(),
            first.what
        )),
    }
}

/// Judges a setup whose ranks have trained to equal weights.
pub fn nccl_peers(setup: &Setup) -> Verdict {
    match (&setup.no_gpus, setup.ranks()) {
        (Some(why), _) => Verdict::not_checked(why),
        (None, 1) => Verdict::not_checked(
            "one GPU allows one NCCL rank, so no data was exchanged and no rank waited for another",
        ),
        (None, ranks) => Verdict::passed(format!(
            "{ranks} GPUs on {} exchanged gradients",
            text::counted(setup.nodes, "node")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::super::setup::tests::node;
    use super::*;
    use rankrun_model::{Cause, Event, Kind, Summary};

    const ILLEGAL: &str = "CUDA error: an illegal memory access was encountered";

    /// Judges an illegal access on rank 1 of 2, after which these ranks train to these weights.
    fn judge(kind: Kind, blamed: u32, what: &str, restarted: &[&str]) -> Status {
        let message = |rank, attempt, body| Message {
            rank: Rank(rank),
            attempt: Attempt(attempt),
            time: 0.0,
            body,
        };
        let mut messages = Vec::new();
        for (attempt, digests) in [(0, &["a", "a"][..]), (1, restarted)] {
            for (rank, digest) in (0..).zip(digests) {
                let (weights, preloaded) = (digest.to_string(), true);
                messages.push(message(rank, attempt, Body::Trained { weights, preloaded }));
            }
        }
        let injected = Fault::GpuIllegalAccess;
        messages.push(message(1, 0, Body::Fault { fault: injected }));
        let cause = Some(Cause {
            rank: Some(Rank(blamed)),
            ..Cause::new(kind, what)
        });
        let ended = Event {
            time: Default::default(),
            attempt: FIRST,
            node: None,
            host: None,
            seq: 0,
            kind: EventKind::AttemptEnded { cause },
        };
        let run = Record {
            summary: Some(Summary::success()),
            events: vec![ended],
            messages,
            ..Record::default()
        };
        let setup = Setup::choose(&[&node(2)], Default::default(), None);
        fault(&run, &setup, FIRST, injected).result
    }

    #[test]
    fn a_fault_passes_only_with_its_kind_rank_and_text() {
        let same = &["a", "a"];
        assert_eq!(judge(Kind::Exception, 1, ILLEGAL, same), Status::Passed);
        assert_eq!(judge(Kind::GpuFault, 1, ILLEGAL, same), Status::Failed);
        assert_eq!(judge(Kind::Exception, 0, ILLEGAL, same), Status::Failed);
        assert_eq!(judge(Kind::Exception, 1, "KeyError", same), Status::Failed);
    }

    #[test]
    fn a_restart_must_bring_every_rank_to_the_same_weights() {
        for restarted in [&["a"][..], &["a", "b"], &["b", "b"]] {
            assert_eq!(
                judge(Kind::Exception, 1, ILLEGAL, restarted),
                Status::Failed
            );
        }
    }
}
