//! From a stack dump of ranks that do not advance to the one that holds up the rest.

use crate::{TimedExit, flight, left_early};
use rankrun_model::stack_dump::{Activity, NodeSnapshot, RankSnapshot, StackDump};
use rankrun_model::{Cause, Kind, Rank, Summary};
use rankrun_text as text;
use std::collections::BTreeSet;
use std::collections::{BTreeMap, HashMap};

const SHOWN_FRAMES: usize = 6;
const SHOWN_GROUPS: usize = 3;
/// A rank whose innermost frame is one of these waits for other ranks.
const WAITING_FRAMES: [&str; 6] = [
    "torch/distributed/",
    "torch/nn/parallel/distributed.py",
    "_engine_run_backward ",
    "backward (",
    "synchronize (",
    "deepspeed/comm/",
];

/// Joins the nodes' answers. The store knows its clients by address, and each agent its ranks'.
pub fn assemble(nodes: Vec<NodeSnapshot>, silent: Vec<String>) -> StackDump {
    let (mut ranks, mut waiters) = (Vec::new(), HashMap::new());
    for node in nodes {
        ranks.extend(node.ranks);
        waiters.extend(node.waiters);
    }
    for rank in &mut ranks {
        rank.awaited = rank
            .store_sockets
            .iter()
            .filter_map(|socket| waiters.remove(socket))
            .flatten()
            .collect();
    }
    ranks.sort_by_key(|snapshot| snapshot.rank);
    StackDump { ranks, silent }
}

/// Ranks that are in the same place, the smallest group first.
pub fn groups(stack_dump: &StackDump) -> Vec<Vec<&RankSnapshot>> {
    let mut by_place: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for snapshot in &stack_dump.ranks {
        by_place
            .entry((snapshot.activity, &snapshot.stack))
            .or_default()
            .push(snapshot);
    }
    let mut groups: Vec<_> = by_place.into_values().collect();
    groups.sort_by_key(|group| (group.len(), group[0].rank));
    groups
}

fn named<'a>(sights: impl IntoIterator<Item = &'a RankSnapshot>) -> String {
    text::numbered("rank", sights.into_iter().map(|snapshot| snapshot.rank.0))
}

/// A group's heading and its innermost `frames`.
pub fn describe(group: &[&RankSnapshot], frames: usize) -> Vec<String> {
    let RankSnapshot {
        activity,
        stack,
        source,
        ..
    } = group[0];
    let state = match activity {
        Activity::Exited => return vec![format!("{}: exited", named(group.iter().copied()))],
        Activity::Alive => "",
        Activity::Stopped => " (stopped)",
        Activity::Exiting => " (shutting down)",
        Activity::InKernel => " (stuck in the kernel)",
    };
    let lack = if stack.is_empty() {
        format!(" no stack: {source}")
    } else {
        String::new()
    };
    let heading = format!("{}{state}:{lack}", named(group.iter().copied()));
    std::iter::once(heading)
        .chain(stack.iter().take(frames).map(|frame| format!("  {frame}")))
        .collect()
}

/// Who waits in the store, and who never connected to it.
pub fn store_lines(stack_dump: &StackDump) -> Vec<String> {
    let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for snapshot in &stack_dump.ranks {
        by_key
            .entry(snapshot.awaited.first())
            .or_default()
            .push(snapshot);
    }
    let waits = by_key.into_iter().filter_map(|(key, sights)| {
        Some(format!(
            "{} waiting in the store for {:?}",
            named(sights),
            key?
        ))
    });
    let mut lines: Vec<_> = waits.take(SHOWN_GROUPS).collect();
    let absent = absent_from_store(stack_dump);
    lines.extend(
        (!absent.is_empty()).then(|| format!("{} never connected to the store", named(absent))),
    );
    lines
}

fn alive(stack_dump: &StackDump) -> impl Iterator<Item = &RankSnapshot> {
    stack_dump
        .ranks
        .iter()
        .filter(|snapshot| snapshot.activity != Activity::Exited)
}

fn waits(snapshot: &RankSnapshot) -> bool {
    let is_waiting = |frame: &String| WAITING_FRAMES.iter().any(|sign| frame.contains(sign));
    snapshot.stack.first().is_some_and(is_waiting) || !snapshot.awaited.is_empty()
}

/// Only while others wait there does a rank's absence mean anything.
fn absent_from_store(stack_dump: &StackDump) -> Vec<&RankSnapshot> {
    let any_waits = stack_dump
        .ranks
        .iter()
        .any(|snapshot| !snapshot.awaited.is_empty());
    alive(stack_dump)
        .filter(|snapshot| any_waits && snapshot.store_sockets.is_empty())
        .collect()
}

/// The ranks that the others wait for, and what shows it.
#[derive(Debug, PartialEq)]
pub struct Suspects {
    pub ranks: Vec<Rank>,
    pub why: &'static str,
    pub evidence: Vec<String>,
}

/// Goes from the surest sign to the weakest. `None` where no rank stands out.
pub fn suspects(stack_dump: &StackDump) -> Option<Suspects> {
    let count = alive(stack_dump).count();
    let some = |sights: Vec<&RankSnapshot>, why| {
        let ranks: Vec<_> = sights.iter().map(|snapshot| snapshot.rank).collect();
        (!ranks.is_empty() && (ranks.len() < count || count == 1)).then_some(Suspects {
            ranks,
            why,
            evidence: Vec::new(),
        })
    };
    let such = |fits: &dyn Fn(&RankSnapshot) -> bool| {
        alive(stack_dump)
            .filter(|snapshot| fits(snapshot))
            .collect::<Vec<_>>()
    };
    let by_flight = || {
        let flights = stack_dump
            .ranks
            .iter()
            .filter_map(|snapshot| Some((snapshot.rank, snapshot.flight.as_ref()?)))
            .collect();
        let flight::Verdict {
            culprits,
            evidence,
            mismatch,
        } = flight::judge(&flights);
        let why = if mismatch {
            "called another collective than the others"
        } else {
            "never came to a collective that the others wait in"
        };
        (!culprits.is_empty()).then_some(Suspects {
            ranks: culprits,
            why,
            evidence,
        })
    };

    let odd_one_out = || {
        let mut groups = groups(stack_dump);
        groups.retain(|group| group[0].activity != Activity::Exited && !group[0].stack.is_empty());
        let is_odd = matches!(&groups[..], [odd, next, ..] if odd.len() < next.len());
        some(
            groups.into_iter().next().filter(|_| is_odd)?,
            "is elsewhere than the other ranks",
        )
    };
    some(
        such(&|snapshot| snapshot.activity == Activity::Stopped),
        "is stopped",
    )
    .or_else(|| {
        some(
            absent_from_store(stack_dump),
            "never connected to the store, where the others wait",
        )
    })
    .or_else(|| {
        some(
            such(&|snapshot| snapshot.activity == Activity::Exiting),
            "is shutting down",
        )
        .filter(|_| stack_dump.ranks.iter().any(waits))
    })
    .or_else(by_flight)
    .or_else(|| {
        some(
            such(&|snapshot| snapshot.activity == Activity::InKernel),
            "is stuck in the kernel",
        )
    })
    .or_else(|| {
        let elsewhere = such(&|snapshot| !waits(snapshot));
        // Where many gave no stack, they may be waiting too.
        let is_clear = 2 * elsewhere.len() <= count
            || elsewhere.iter().all(|snapshot| !snapshot.stack.is_empty());
        some(elsewhere, "is not where the others wait for it").filter(|_| is_clear && count > 1)
    })
    .or_else(odd_one_out)
    .or_else(|| some(such(&|_| true), "is the only rank that still runs"))
}

/// The lines that show where the ranks are, those of `first` at the top.
pub fn evidence(stack_dump: &StackDump, first: Option<Rank>) -> Vec<String> {
    let mut groups = groups(stack_dump);
    groups.sort_by_key(|group| !group.iter().any(|snapshot| Some(snapshot.rank) == first));
    if groups.len() > SHOWN_GROUPS {
        groups.drain(SHOWN_GROUPS - 1..groups.len() - 1);
    }
    let mut lines = store_lines(stack_dump);
    lines.extend(
        groups
            .iter()
            .flat_map(|group| describe(group, SHOWN_FRAMES)),
    );
    lines.extend(
        (!stack_dump.silent.is_empty())
            .then(|| format!("no answer from {}", text::listed(&stack_dump.silent))),
    );
    lines
}

/// The cause of a hang. `lead` says how it was noticed.
pub fn explain(stack_dump: &StackDump, exits: &[TimedExit], lead: &str) -> Cause {
    let has_own_error = |snapshot: &&RankSnapshot| {
        snapshot.error.as_ref().is_some_and(|error| {
            !error.about_peer && (error.recorded || snapshot.activity == Activity::Exiting)
        })
    };
    let failed = alive(stack_dump)
        .filter(has_own_error)
        .max_by_key(|snapshot| snapshot.error.as_ref().map(|error| error.age));
    if let Some(RankSnapshot {
        rank,
        host,
        error: Some(error),
        ..
    }) = failed
    {
        let cause = Cause::new(
            error.kind,
            format!(
                "rank {rank} on {host} failed and did not exit: {}",
                error.line
            ),
        );
        let advice = format!(
            "{} A thread or an exit handler kept the process alive.",
            error.advice
        );
        return Cause {
            rank: Some(*rank),
            ..cause
                .on(host)
                .advise(advice.trim())
                .shown_by(evidence(stack_dump, Some(*rank)))
        };
    }
    let gone: BTreeSet<_> = exits.iter().map(|exit| exit.exit.rank).collect();
    let is_gone = |snapshot: &RankSnapshot| gone.contains(&snapshot.rank);
    // NCCL does not notice a peer that has left. One rank that saves after the rest is no such case.
    let is_deserted = |snapshot: &RankSnapshot| {
        is_gone(snapshot)
            || waits(snapshot)
            || snapshot.stack.is_empty() && 2 * exits.len() < stack_dump.ranks.len()
    };
    if let Some(mut cause) = left_early(exits).filter(|_| alive(stack_dump).all(is_deserted)) {
        cause.what = format!("{lead}: {}", cause.what);
        cause.evidence.extend(evidence(stack_dump, cause.rank));
        return cause;
    }
    let snapshot = |rank: Rank| {
        stack_dump
            .ranks
            .iter()
            .find(|snapshot| snapshot.rank == rank)
    };
    let accuse = |culprit: &RankSnapshot, kind, why: &str, advice: &str| {
        let cause = Cause::new(
            kind,
            format!("{lead}: rank {} on {} {why}", culprit.rank, culprit.host),
        );
        Cause {
            rank: Some(culprit.rank),
            ..cause
                .on(&culprit.host)
                .advise(advice)
                .shown_by(evidence(stack_dump, Some(culprit.rank)))
        }
    };
    let Some((found, culprit)) = suspects(stack_dump)
        .and_then(|found| snapshot(found.ranks[0]).map(|culprit| (found, culprit)))
    else {
        let advice = "No one rank stands out. Check the network, what all ranks wait for, and whether the timeout is too short for a checkpoint or an evaluation.";
        return Cause::new(Kind::Hang, lead)
            .advise(advice)
            .shown_by(evidence(stack_dump, None));
    };
    let mut cause = match culprit.activity {
        Activity::Stopped => accuse(
            culprit,
            Kind::Hang,
            found.why,
            "A signal or a debugger stopped it. Find who sent it.",
        ),
        Activity::Exiting if stack_dump.ranks.iter().any(waits) => accuse(
            culprit,
            Kind::EarlyExit,
            "has left its program while the others still need it",
            crate::blame::EARLY_EXIT_ADVICE,
        ),
        Activity::InKernel => accuse(
            culprit,
            Kind::Hang,
            found.why,
            "A driver or a file system does not answer on this node. Have it checked.",
        ),
        _ => accuse(
            culprit,
            Kind::Hang,
            found.why,
            "Look at what this rank does there. If that work is only slow, raise the timeout.",
        ),
    };
    cause.also = found.ranks[1..].into();
    cause.evidence.splice(..0, found.evidence);
    cause
}

/// Adds to the cause of a timeout in a collective where the missing ranks were.
pub fn locate(summary: Summary, stack_dump: &StackDump) -> Summary {
    let is_timeout = |cause: &&Cause| {
        matches!(
            cause.kind,
            Kind::Hang | Kind::CollectiveTimeout | Kind::Rendezvous
        )
    };
    let Some(mut cause) = summary.cause.as_ref().filter(is_timeout).cloned() else {
        return summary;
    };
    let found = explain(stack_dump, &[], "the others timed out");
    let victims: BTreeSet<_> = cause.victims.iter().copied().collect();
    let is_innocent = |rank| victims.contains(&rank);
    if cause.rank.is_none()
        && found.rank.is_some_and(|rank| {
            !is_innocent(rank)
                || stack_dump
                    .ranks
                    .iter()
                    .any(|snapshot| snapshot.flight.is_some())
        })
    {
        let evidence = [cause.evidence, found.evidence].concat();
        cause.victims.retain(|rank| Some(*rank) != found.rank);
        return Summary::failure(Cause {
            victims: cause.victims,
            evidence,
            ..found
        });
    }
    cause.evidence.extend(evidence(stack_dump, cause.rank));
    Summary {
        cause: Some(cause),
        ..summary
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITS: &str = "all_reduce (torch/distributed/distributed_c10d.py:1)";

    fn stack_dump(frames: &[&str]) -> StackDump {
        let snapshot = |(rank, frame): (u32, &&str)| RankSnapshot {
            rank: Rank(rank),
            stack: vec![frame.to_string()],
            ..RankSnapshot::default()
        };
        StackDump {
            ranks: (0..).zip(frames).map(snapshot).collect(),
            silent: Vec::new(),
        }
    }

    fn blamed(stack_dump: &StackDump) -> Option<u32> {
        explain(stack_dump, &[], "").rank.map(|rank| rank.0)
    }

    #[test]
    fn the_rank_that_does_not_wait_is_blamed_even_among_two() {
        assert_eq!(blamed(&stack_dump(&[WAITS, "save (t.py:9)"])), Some(1));
        assert_eq!(blamed(&stack_dump(&["a", "b", "a"])), Some(1));
    }

    #[test]
    fn no_rank_is_guessed() {
        assert_eq!(blamed(&stack_dump(&[WAITS, WAITS])), None);
        assert_eq!(blamed(&stack_dump(&["a", "b"])), None);
    }

    #[test]
    fn a_stopped_rank_comes_before_any_stack() {
        let mut stack_dump = stack_dump(&["a", "b", "a"]);
        stack_dump.ranks[2].activity = Activity::Stopped;
        assert_eq!(blamed(&stack_dump), Some(2));
    }

    #[test]
    fn the_store_knows_who_never_came() {
        let socket = "10.0.0.1:5".parse().unwrap();
        let mut ranks = stack_dump(&["a", "a"]).ranks;
        ranks[0].store_sockets.push(socket);
        let stack_dump = assemble(
            vec![NodeSnapshot {
                ranks,
                waiters: vec![(socket, vec!["k".into()])],
            }],
            Vec::new(),
        );
        assert_eq!(
            store_lines(&stack_dump),
            [
                "rank 0 waiting in the store for \"k\"",
                "rank 1 never connected to the store"
            ]
        );
        assert_eq!(blamed(&stack_dump), Some(1));
    }
}
