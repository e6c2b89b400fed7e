//! Jobs with healthy ranks and default timeouts, to which harmless things happen.

use super::tests::{
    FIRST, MID_TRAINING, Named, hosts_by_attempt, kind, outcome, run, scheduled, shape,
};
use super::world::{Fault, Shape, TRAINING, Traffic, World};
use rankrun_model::{EventKind, Interrupt, Kind, Rank, State};
use rankrun_plan::JobSize;
use std::time::Duration;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn by_default(nodes: usize) -> Shape {
    let mut shape = shape(nodes, 0);
    shape.spec.restart.node_timeout = None;
    shape
}

fn with_spare() -> Shape {
    let mut shape = Shape {
        size: JobSize::exactly(3),
        ..by_default(4)
    };
    shape.spec.restart.spares = 1;
    shape
}

fn count(world: &World, is_wanted: impl Fn(&EventKind) -> bool) -> usize {
    world
        .events_of(FIRST)
        .filter(|event| is_wanted(&event.kind))
        .count()
}

#[test]
fn a_healthy_job_succeeds_in_one_attempt_under_any_outages_and_suspends() {
    for seed in 0..3000 {
        let (_named, mut rng) = (Named(seed), fastrand::Rng::with_seed(seed));
        let (nodes, closed) = (rng.usize(1..5), rng.bool());
        let mut shape = Shape {
            closed,
            hosts_first_agent: !closed,
            ..by_default(nodes)
        };
        if !closed && rng.bool() {
            shape.size = JobSize::Ranks(nodes as u32 * shape.procs);
        }
        let mut nuisance = || {
            let node = rng.usize(..nodes);
            let target = rng.bool().then_some(node);
            let fault = match rng.u8(..6) {
                0..3 => Fault::Outage(target, seconds(rng.u64(1..=120))),
                3 => Fault::Reset(node),
                4 => Fault::Suspend(target, seconds(rng.u64(1..=120))),
                _ => Fault::SuspendAll(seconds(rng.u64(1..=900))),
            };
            // By then every node has joined. Half of them fall into the start.
            let span = if rng.bool() {
                seconds(1)
            } else {
                TRAINING + seconds(2)
            };
            (Duration::from_millis(1500) + span.mul_f64(rng.f64()), fault)
        };
        let faults = [nuisance(), nuisance(), nuisance()];
        let world = run(seed, shape, &faults);
        assert_eq!(
            (outcome(&world).state, outcome(&world).attempts),
            (State::Succeeded, 1),
            "{faults:?}"
        );
        assert_eq!(
            count(&world, |event| matches!(event, EventKind::RankExited(_))),
            nodes * 2,
            "{faults:?}"
        );
    }
}

#[test]
fn a_suspend_may_outlast_the_node_timeout() {
    for target in [None, Some(1)] {
        for shape in [by_default(3), with_spare()] {
            let world = run(
                1,
                shape,
                &[(MID_TRAINING, Fault::Suspend(target, seconds(1200)))],
            );
            assert_eq!((kind(&world), outcome(&world).attempts), (None, 1));
        }
    }
}

#[test]
fn with_an_alternative_an_outage_costs_one_restart_that_is_not_counted() {
    for seed in 0..600 {
        let (_named, mut rng) = (Named(seed), fastrand::Rng::with_seed(seed));
        let elastic = Shape {
            size: JobSize::Nodes { min: 2, max: 3 },
            ..by_default(3)
        };
        let shape = Shape {
            closed: rng.bool(),
            ..if rng.bool() { with_spare() } else { elastic }
        };
        let (target, length) = (
            rng.bool().then(|| rng.usize(..shape.nodes)),
            seconds(rng.u64(1..=120)),
        );
        let world = run(
            seed,
            shape,
            &[(MID_TRAINING, Fault::Outage(target, length))],
        );
        let attempts = hosts_by_attempt(&world);
        assert!(
            outcome(&world).exit_code == 0 && attempts.len() <= 2,
            "{target:?} {length:?} {attempts:?} {:?}",
            outcome(&world)
        );
        assert_eq!(
            count(
                &world,
                |event| matches!(event, EventKind::RestartDecided { budget } if budget.counted > 0)
            ),
            0
        );
        // Where all nodes come back together, the job keeps its size.
        assert!(
            target.is_some() || attempts.last().unwrap().split(' ').count() == 3,
            "{attempts:?}"
        );
    }
}

#[test]
fn a_node_that_returns_is_the_next_spare() {
    let faults = [
        (seconds(3), Fault::Outage(Some(1), seconds(20))),
        (seconds(30), Fault::Partition(2)),
    ];
    let world = run(1, with_spare(), &faults);
    assert_eq!(
        hosts_by_attempt(&world),
        ["n0 n1 n2", "n0 n3 n2", "n0 n3 n1"]
    );
    assert_eq!(kind(&world), None);
}

#[test]
fn agents_are_started_again_after_their_launcher_was_killed() {
    let world = run(1, by_default(3), &[(MID_TRAINING, Fault::KillLauncher)]);
    assert_eq!((kind(&world), outcome(&world).attempts), (None, 2));
    // An agent's own death is a fault, for which this job has no restart.
    assert_eq!(
        kind(&run(
            1,
            by_default(3),
            &[(MID_TRAINING, Fault::KillAgent(1))]
        )),
        Some(Kind::NodeLost)
    );
    let world = run(1, shape(3, 1), &[(MID_TRAINING, Fault::KillAgent(1))]);
    assert_eq!(hosts_by_attempt(&world), ["n0 n1 n2"; 2]);
}

#[test]
fn a_node_without_power_is_named_and_does_not_hold_up_a_stop() {
    let world = run(1, by_default(3), &[(MID_TRAINING, Fault::Partition(1))]);
    assert_eq!(
        outcome(&world).cause.as_ref().unwrap().host.as_deref(),
        Some("n1")
    );
    let stop = (
        MID_TRAINING + seconds(5),
        Fault::Interrupt(Interrupt::TERMINATE),
    );
    let world = run(
        1,
        by_default(3),
        &[(MID_TRAINING, Fault::Partition(1)), stop],
    );
    assert!(outcome(&world).state == State::Stopped && world.ended_at < seconds(30));
}

#[test]
fn a_replacement_takes_the_place_of_a_launcher_that_is_silent() {
    let mut shape = Shape {
        closed: false,
        size: JobSize::Ranks(4),
        ..by_default(2)
    };
    shape.spec.restart.max = 1;
    let power_cut = [Fault::Partition(1), Fault::KillAgent(1)].map(|fault| (MID_TRAINING, fault));
    let world = run(
        1,
        shape,
        &[&power_cut[..], &[(seconds(30), Fault::Reboot(1))]].concat(),
    );
    assert_eq!((kind(&world), outcome(&world).attempts), (None, 2));
}

#[test]
fn failed_stages_and_probes_end_the_job_with_their_cause() {
    for (fault, cause) in [
        (Fault::FailStage(1), Kind::HookFailed),
        (Fault::FailProbes(1), Kind::Network),
    ] {
        let world = run(1, by_default(3), &[(Duration::ZERO, fault)]);
        assert_eq!((kind(&world), outcome(&world).attempts), (Some(cause), 0));
    }
}

#[test]
fn one_fault_costs_messages_and_bytes_in_proportion_to_the_nodes() {
    for fault in [Fault::Crash(77), Fault::TermToAll] {
        let traffic = |nodes| {
            let shape = Shape {
                procs: 8,
                counts_traffic: true,
                ..scheduled(nodes, 3600)
            };
            let world = run(1, shape, &[(seconds(4), fault.clone())]);
            let culprit = outcome(&world).cause.as_ref().unwrap().rank;
            assert_eq!(
                culprit,
                matches!(fault, Fault::Crash(_)).then_some(Rank(77 * 8))
            );
            world.traffic
        };
        let (Traffic { messages, bytes }, large) = (traffic(125), traffic(12_500));
        assert!(
            large.messages < messages * 110 && large.bytes < bytes * 110,
            "{messages} messages, {bytes} bytes; {large:?}"
        );
    }
}
