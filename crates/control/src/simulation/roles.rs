//! Jobs of several roles.

use super::tests::{Named, kind, outcome, random_fault, run, scheduled, shape};
use super::world::{Fault, Shape, World, run_info};
use crate::wire::{Continuation, Origin};
use rankrun_model::spec::{Checkpoints, Probe, Readiness, Role, Template};
use rankrun_model::{EventKind, GroupId, GroupProgress, Kind, Request, Signal};
use std::time::Duration;

const NODES: usize = 2;
const SERVER: usize = 0;
const ROUTER: usize = 1;
const TRAINER: usize = 2;

fn role(name: &str, service: bool, needs: &[&str], with: &[&str]) -> (Role, Vec<String>) {
    let names = |names: &[&str]| Vec::from_iter(names.iter().map(ToString::to_string));
    let ready = service.then(|| Readiness {
        probe: Probe::Tcp(Template::field("port.http")),
        timeout: Duration::from_secs(60),
        every_node: false,
    });
    (
        Role {
            name: name.into(),
            service,
            needs: names(needs),
            ready,
            ports: names(&["http", "sync"]),
            ..Role::default()
        },
        names(with),
    )
}

/// The trainer needs the router, which needs the server.
fn chain(base: Shape, trainer_with: &[&str]) -> Shape {
    Shape {
        roles: vec![
            role("server", true, &[], &[]),
            role("router", true, &["server"], &[]),
            role("trainer", false, &["router"], trainer_with),
        ],
        ..base
    }
}

fn attempts(world: &World) -> [usize; 3] {
    [0, 1, 2].map(|group| {
        world
            .events_of(GroupId(group))
            .filter(|event| matches!(event.kind, EventKind::AttemptStarted { .. }))
            .count()
    })
}

fn blamed(world: &World) -> Option<&str> {
    outcome(world).cause.as_ref()?.role.as_deref()
}

/// The groups in the order in which they ended.
fn endings(world: &World) -> Vec<usize> {
    world
        .events
        .iter()
        .filter(|(_, event)| matches!(event.kind, EventKind::RunEnded { .. }))
        .map(|(group, _)| group.0 as usize)
        .collect()
}

/// By then all three roles run.
const LATER: Duration = Duration::from_secs(15);

#[test]
fn roles_stop_in_reverse_order_however_the_job_ends() {
    for seed in 0..100 {
        for (base, fault, code) in [
            (shape(NODES, 0), None, 0),
            (shape(NODES, 0), Some(Fault::Crash(TRAINER * NODES)), 7),
            (shape(NODES, 0), Some(Fault::JobRequest(Request::Stop)), 143),
            (scheduled(NODES, 3600), Some(Fault::TermToAll), 143),
            (scheduled(NODES, 20), None, 124),
        ] {
            let world = run(
                seed,
                chain(base, &[]),
                &Vec::from_iter(fault.map(|fault| (LATER, fault))),
            );
            assert_eq!(
                (endings(&world), outcome(&world).exit_code),
                (vec![TRAINER, ROUTER, SERVER], code),
                "seed {seed}"
            );
            assert_eq!(world.requeue.is_some(), code == 124);
            assert!(
                world
                    .signals
                    .iter()
                    .filter(|(_, signal)| *signal == Signal::USR1)
                    .count()
                    <= NODES
            );
        }
    }
}

#[test]
fn the_role_that_failed_first_is_the_cause() {
    for seed in 0..300 {
        for (group, name) in ["server", "router", "trainer"].into_iter().enumerate() {
            let node = group * NODES + seed as usize % NODES;
            for (fault, expected) in [
                (Fault::Crash(node), Kind::ExitCode),
                (Fault::Freeze(node), Kind::Hang),
                (Fault::KillAgent(node), Kind::NodeLost),
            ] {
                let world = run(seed, chain(shape(NODES, 0), &[]), &[(LATER, fault.clone())]);
                assert_eq!(
                    (blamed(&world), kind(&world)),
                    (Some(name), Some(expected)),
                    "seed {seed}, {fault:?}"
                );
            }
        }
    }
}

#[test]
fn a_role_restarts_alone_or_with_those_that_it_names() {
    for seed in 0..200 {
        for (with, group, expected) in [
            (&[][..], TRAINER, [1, 1, 2]),
            (&["router"], TRAINER, [1, 2, 2]),
            (&[], ROUTER, [1, 2, 2]),
        ] {
            let world = run(
                seed,
                chain(shape(NODES, 1), with),
                &[(LATER, Fault::Crash(group * NODES))],
            );
            assert_eq!(
                (attempts(&world), outcome(&world).exit_code),
                (expected, 0),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_clients_restart_after_its_servers_is_not_counted() {
    let faults = [
        (LATER, Fault::Crash(ROUTER * NODES)),
        (
            LATER * 2 + Duration::from_secs(3),
            Fault::Crash(TRAINER * NODES),
        ),
    ];
    let world = run(1, chain(shape(NODES, 1), &[]), &faults);
    assert_eq!(
        (attempts(&world), outcome(&world).exit_code),
        ([1, 2, 3], 0)
    );
}

#[test]
fn the_invariants_hold_for_any_roles_under_any_schedule() {
    let mut restarted_and_succeeded = 0;
    for seed in 0..3000 {
        let (_named, mut rng) = (Named(seed), fastrand::Rng::with_seed(seed));
        let (nodes, names) = (rng.usize(1..4), &["a", "b", "c", "d"][..rng.usize(2..5)]);
        let (mut shape, task) = (
            if rng.bool() {
                shape(nodes, 0)
            } else {
                scheduled(nodes, 3600)
            },
            rng.usize(..names.len()),
        );
        for (at, name) in names.iter().enumerate() {
            let needs = Vec::from_iter(names[..at].iter().copied().filter(|_| rng.bool()));
            let with = Vec::from_iter(names.iter().copied().filter(|_| rng.u8(..4) == 0));
            shape
                .roles
                .push(role(name, at != task && rng.u8(..3) > 0, &needs, &with));
        }
        (
            shape.spec.restart.max,
            shape.spec.behaviour.restarts_by_cause,
        ) = (rng.u32(..3), true);
        shape.spec.checkpoints = rng.bool().then(Checkpoints::default);
        shape.spec.restart.hold = (rng.u8(..4) == 0).then_some(Duration::from_secs(20));
        let mut faults = Vec::from_iter((0..rng.u8(..4)).map(|_| random_fault(&mut rng, &shape)));
        for (_, fault) in faults.iter_mut().filter(|_| rng.u8(..10) == 0) {
            *fault = Fault::JobRequest(
                [Request::Restart, Request::Stop, Request::Kill]
                    [fastrand::Rng::with_seed(seed).usize(..3)]
                .clone(),
            );
        }
        let world = run(seed, shape, &faults);
        assert!(
            !faults.is_empty() || outcome(&world).exit_code == 0,
            "a sound job failed"
        );
        let has_restarted = world.events.iter().any(|(_, event)| event.attempt.0 > 0);
        restarted_and_succeeded += u32::from(
            has_restarted
                && world
                    .outcome
                    .as_ref()
                    .is_some_and(|summary| summary.exit_code == 0),
        );
    }
    assert!(restarted_and_succeeded > 200, "{restarted_and_succeeded}");
}

#[test]
fn a_new_coordinator_does_not_repeat_a_role_that_has_succeeded() {
    let origin = |coordinator| Origin {
        coordinator,
        host: "n0".into(),
        job: 1,
        run: run_info(),
        timeout: Duration::from_secs(60),
    };
    let begun = GroupProgress {
        attempts: 1,
        ..GroupProgress::default()
    };
    let mut shape = Shape {
        roles: vec![
            role("prepare", false, &[], &[]),
            role("server", true, &[], &[]),
            role("trainer", false, &["prepare", "server"], &[]),
        ],
        continuation: Some(Box::new(Continuation {
            origin: origin(1),
            groups: vec![None, Some(begun.clone()), Some(begun)],
        })),
        ..shape(NODES, 1)
    };
    shape.job.origin = Some(origin(2));
    // The agent that knows of it joins before, among or after that role's own.
    for seed in 0..200 {
        let world = run(seed, shape.clone(), &[]);
        assert_eq!(
            (attempts(&world), outcome(&world).exit_code),
            ([0, 1, 1], 0),
            "seed {seed}"
        );
    }
}
