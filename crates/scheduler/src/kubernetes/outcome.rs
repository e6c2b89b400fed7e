//! How a job has ended, where its pods know more than its run directory does.

use super::MAIN;
use super::listing::{Listing, Pod, condition, text};
use rankrun_model::{Cause, Kind, Signal, State, Summary};
use serde_json::Value;

fn ended(pod: Pod<'_>) -> &Value {
    &pod.container(MAIN)["state"]["terminated"]
}

/// What its launcher left as its termination message.
fn reported(pod: Pod) -> Option<Summary> {
    serde_json::from_str(text(&ended(pod)["message"])).ok()
}

/// What Kubernetes or the kernel has done to it.
fn fate(pod: Pod) -> Option<Summary> {
    let host = pod.host();
    if ended(pod)["reason"] == "OOMKilled" {
        let cause = Cause::new(
            Kind::HostOom,
            format!("{host} ran out of memory, and its container was killed (OOMKilled)"),
        );
        let advice = "Raise the container's memory limit in kubernetes.pod, or use less. Files in /dev/shm count too.";
        return Some(Summary {
            exit_code: Signal::KILL.exit_code(),
            ..Summary::failure(cause.on(host).advise(advice))
        });
    }
    let why = condition(pod.0, "DisruptionTarget", "True")
        .or(Some(&pod.0["status"]).filter(|status| status["reason"] == "Evicted"))?;
    let what = format!(
        "Kubernetes ended {host} ({}): {}",
        text(&why["reason"]),
        text(&why["message"])
    );
    Some(Summary::stopped(
        Cause::new(Kind::Preempted, what).on(host),
        Signal::TERM,
    ))
}

/// Where no launcher has said anything.
fn of_job(listing: &Listing) -> Summary {
    let id = &listing.id;
    let Some(ending) = listing.ending() else {
        return Summary::stopped(
            Cause::new(
                Kind::Cancelled,
                format!("the Kubernetes Job {id} was deleted"),
            ),
            Signal::TERM,
        );
    };
    if ending["type"] == "Complete" {
        return Summary::success();
    }
    let failed = listing.pods().rfind(|pod| {
        ended(*pod)["exitCode"]
            .as_i64()
            .is_some_and(|code| code != 0)
    });
    if failed.is_none() && listing.coordinator_pods().next().is_none() {
        let cause = Cause::new(
            Kind::NodeLost,
            format!("{id}-0 was deleted before its outcome was read"),
        );
        return Summary::failure(
            cause
                .on(format!("{id}-0"))
                .shown_by(vec![text(&ending["message"]).into()]),
        );
    }
    let lines = failed
        .map_or("", |pod| text(&ended(pod)["message"]))
        .lines()
        .map(String::from);
    let cause = Cause::new(
        Kind::Unknown,
        format!(
            "the Kubernetes Job {id} failed ({}): {}",
            text(&ending["reason"]),
            text(&ending["message"])
        ),
    );
    Summary::failure(Cause {
        host: failed.map(|pod| pod.host().into()),
        ..cause.shown_by(lines.collect())
    })
}

/// `recorded` is the run's own outcome. `events` gives the namespace's warnings, which take a query.
pub fn outcome<'a>(
    listing: &Listing,
    recorded: Option<Summary>,
    events: impl FnOnce() -> &'a [Value],
) -> Summary {
    let is_final = |summary: &Summary| !summary.awaits_replacement();
    let of_coordinator = || listing.coordinator_pods().next_back().and_then(reported);
    let of_others = || {
        listing
            .pods()
            .rev()
            .filter_map(reported)
            .find(|summary| summary.exit_code != 0 && is_final(summary))
    };
    let summary = recorded
        .or_else(of_coordinator)
        .filter(is_final)
        .or_else(of_others)
        .unwrap_or_else(|| of_job(listing));
    let Some(cause) = &summary.cause else {
        return summary;
    };
    let is_blamed = |pod: &Pod| {
        cause
            .host
            .as_deref()
            .is_none_or(|host| host == pod.host() || pod.0["spec"]["nodeName"] == host)
    };
    let better = match cause.kind {
        Kind::NodeLost | Kind::Unknown => listing.pods().rev().filter(is_blamed).find_map(fate),
        Kind::Cancelled => listing
            .pods()
            .rev()
            .filter(is_blamed)
            .filter_map(fate)
            .find(|fate| fate.state == State::Stopped),
        Kind::Rendezvous => {
            let has_run = |object: &str| {
                listing
                    .pods()
                    .any(|pod| pod.name() == object && pod.has_started())
            };
            listing
                .warning(events(), |object| !has_run(object))
                .map(Summary::failure)
        }
        _ => None,
    };
    let is_late = listing
        .ending()
        .is_some_and(|ending| ending["reason"] == "DeadlineExceeded");
    let deadline = || {
        Summary::stopped(
            Cause::new(Kind::Deadline, "the Job's activeDeadlineSeconds had passed"),
            Signal::TERM,
        )
    };
    let Some(mut better) = is_late.then(deadline).or(better) else {
        return summary;
    };
    if let Some(own) = &mut better.cause {
        own.evidence.push(format!("then {}", cause.what));
    }
    Summary {
        state: better.state,
        exit_code: better.exit_code,
        exit_code_from_rank: false,
        cause: better.cause,
        ..summary
    }
}
