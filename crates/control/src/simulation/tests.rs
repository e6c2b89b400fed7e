use super::world::{Fault, Shape, TRAINING, World};
use crate::coordinator::JobSettings;
use rankrun_model::spec::{Checkpoints, Deadline, GroupSpec};
use rankrun_model::{EventKind, Interrupt, Kind, Signal, State, StopMode, Summary};
use rankrun_model::{GroupId, Request};
use rankrun_plan::JobSize;
use std::time::Duration;

pub(super) const MID_TRAINING: Duration = Duration::from_secs(10);
pub(super) const FIRST: GroupId = GroupId(0);

pub(super) fn shape(nodes: usize, max_restarts: u32) -> Shape {
    let mut spec = GroupSpec::default();
    (spec.restart.max, spec.restart.node_timeout) = (max_restarts, Some(Duration::from_secs(8)));
    Shape {
        roles: Vec::new(),
        nodes,
        procs: 2,
        size: JobSize::exactly(nodes as u32),
        closed: true,
        hosts_first_agent: false,
        counts_traffic: false,
        spec,
        job: JobSettings::default(),
        time_limit: None,
        earlier: Vec::new(),
        continuation: None,
        boot_spread: Duration::from_secs(1),
    }
}

const MARGIN: u64 = 6;

/// In a scheduler's job with this time limit, and with leave to requeue twice.
pub(super) fn scheduled(nodes: usize, seconds: u64) -> Shape {
    let deadline = Deadline {
        margin: Duration::from_secs(MARGIN),
        requeue: true,
        max_requeues: 2,
        ..Deadline::default()
    };
    Shape {
        job: JobSettings {
            deadline: Some(deadline),
            requeues: Some(0),
            ..JobSettings::default()
        },
        time_limit: Some(Duration::from_secs(seconds)),
        ..shape(nodes, 0)
    }
}

pub(super) fn run(seed: u64, shape: Shape, faults: &[(Duration, Fault)]) -> World {
    let mut world = World::new(seed, shape, faults);
    world.run();
    world
}

pub(super) fn outcome(world: &World) -> &Summary {
    world.outcome.as_ref().expect("the coordinator lived")
}

pub(super) fn kind(world: &World) -> Option<Kind> {
    outcome(world).cause.as_ref().map(|cause| cause.kind)
}

/// The hosts of each attempt, in node-rank order.
pub(super) fn hosts_by_attempt(world: &World) -> Vec<String> {
    let hosts = |kind: &EventKind| match kind {
        EventKind::AttemptStarted { members, .. } => Some(
            members
                .iter()
                .map(|m| m.host.as_str())
                .collect::<Vec<_>>()
                .join(" "),
        ),
        _ => None,
    };
    world
        .events_of(FIRST)
        .filter_map(|event| hosts(&event.kind))
        .collect()
}

pub(super) fn random_fault(rng: &mut fastrand::Rng, shape: &Shape) -> (Duration, Fault) {
    let (node, group) = (
        rng.usize(..shape.groups() * shape.nodes),
        GroupId(rng.usize(..shape.groups()) as _),
    );
    let mode = [StopMode::Graceful, StopMode::Graceful, StopMode::Immediate][rng.usize(..3)];
    let interrupt = Interrupt {
        signal: Signal::INT,
        mode,
    };
    let fault = match rng.u8(..33) {
        0..3 => Fault::Crash(node),
        3 => Fault::Leave(node),
        4..6 => Fault::KillAgent(node),
        6..9 => Fault::Partition(node),
        9 => Fault::Interrupt(interrupt),
        10 => Fault::InterruptNode(node, interrupt),
        11 => Fault::Freeze(node),
        12 => Fault::BadGpu(node),
        13 => Fault::Preempt,
        14 => Fault::Request(group, Request::Restart),
        15 => Fault::Request(group, Request::Stacks),
        16 => Fault::MoveLimit(TRAINING),
        17 | 18 if !shape.closed => Fault::Reboot(node),
        20..23 => Fault::Outage(
            rng.bool().then_some(node),
            Duration::from_secs(rng.u64(1..40)),
        ),
        23 => Fault::Reset(node),
        24 => Fault::SuspendAll(Duration::from_secs(rng.u64(1..100))),
        25 => Fault::TermToAll,
        26 => Fault::FailStage(node),
        27 => Fault::FailProbes(node),
        28 if shape.closed => Fault::KillLauncher,
        30 => Fault::Request(group, Request::Stop),
        31 | 32 => Fault::Request(
            group,
            Request::PlannedRestart {
                save: rng.bool(),
                exclude: Vec::from_iter(rng.bool().then(|| format!("n{node}"))),
            },
        ),
        _ => Fault::KillCoordinator,
    };
    // Half of them fall into the start, where the phases are short.
    let span = if rng.bool() {
        Duration::from_secs(3)
    } else {
        TRAINING * 2
    };
    (span.mul_f64(rng.f64()), fault)
}

/// Prints the seed of a schedule that breaks an invariant.
pub(super) struct Named(pub u64);

impl Drop for Named {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}", self.0);
        }
    }
}

#[test]
fn the_invariants_hold_under_any_schedule() {
    let mut restarted_and_succeeded = 0;
    for seed in 0..10_000 {
        let _named = Named(seed);
        let mut rng = fastrand::Rng::with_seed(seed);
        let nodes = rng.usize(1..6);
        let max = rng.u32(1..=nodes as u32);
        let base = if rng.bool() {
            shape(nodes, 0)
        } else {
            scheduled(nodes, 3600)
        };
        let mut shape = Shape {
            size: JobSize::Nodes {
                min: rng.u32(1..=max),
                max,
            },
            closed: rng.bool(),
            boot_spread: Duration::from_secs(if rng.bool() { 1 } else { 15 }),
            ..base
        };
        (shape.spec.restart.max, shape.spec.restart.spares) = (rng.u32(..3), rng.u32(..2));
        shape.spec.behaviour.restarts_by_cause = rng.bool();
        let signal = rng.bool().then_some(Signal::USR1);
        shape.spec.checkpoints = rng.bool().then(|| Checkpoints {
            signal,
            ..Checkpoints::default()
        });
        shape.spec.restart.hold = (rng.u8(..4) == 0).then_some(Duration::from_secs(20));
        shape.spec.behaviour.backoff = Duration::from_secs(1);
        shape.hosts_first_agent = !shape.closed && rng.bool();
        shape
            .spec
            .restart
            .node_timeout
            .take_if(|_| rng.u8(..8) == 0);
        if !shape.closed && rng.u8(..4) == 0 {
            (shape.size, shape.spec.restart.spares) =
                (JobSize::Ranks(nodes as u32 * shape.procs), 0);
        }
        let faults: Vec<_> = (0..rng.u8(..4))
            .map(|_| random_fault(&mut rng, &shape))
            .collect();
        let world = run(seed, shape, &faults);
        assert!(
            !faults.is_empty() || outcome(&world).exit_code == 0,
            "a sound job failed"
        );
        restarted_and_succeeded += u32::from(
            world
                .outcome
                .is_some_and(|s| s.attempts > 1 && s.exit_code == 0),
        );
    }
    assert!(
        restarted_and_succeeded > 500,
        "the schedules are too harsh to test recovery"
    );
}

#[test]
fn every_launcher_blames_the_rank_at_fault() {
    for seed in 0..300 {
        let _named = Named(seed);
        let node = seed as usize % 3;
        for (fault, expected, code) in [
            (Fault::Crash(node), Kind::ExitCode, 7),
            (Fault::Leave(node), Kind::EarlyExit, 1),
            (Fault::Freeze(node), Kind::Hang, 124),
        ] {
            let world = run(seed, shape(3, 0), &[(MID_TRAINING, fault)]);
            let summary = outcome(&world);
            assert_eq!((kind(&world), summary.exit_code), (Some(expected), code));
            assert_eq!(
                summary.cause.as_ref().and_then(|cause| cause.rank),
                Some(world.culprits[0])
            );
            assert!(
                world
                    .launcher_outcomes()
                    .all(|theirs| theirs == Some(summary))
            );
        }
    }
}

#[test]
fn restarts_share_one_budget() {
    let crashes = [
        (MID_TRAINING, Fault::Crash(0)),
        (MID_TRAINING + TRAINING / 2, Fault::Crash(1)),
    ];
    let spent = run(1, shape(2, 1), &crashes);
    assert_eq!(
        (outcome(&spent).attempts, outcome(&spent).exit_code),
        (2, 7)
    );
    let enough = run(1, shape(2, 2), &crashes);
    assert_eq!(
        (outcome(&enough).attempts, outcome(&enough).exit_code),
        (3, 0)
    );
}

#[test]
fn a_spare_takes_a_lost_nodes_place() {
    let mut with_spare = Shape {
        size: JobSize::exactly(3),
        ..shape(4, 1)
    };

    with_spare.spec.restart.spares = 1;
    for fault in [Fault::Partition(1), Fault::KillAgent(1)] {
        let world = run(1, with_spare.clone(), &[(MID_TRAINING, fault)]);
        assert_eq!(hosts_by_attempt(&world), ["n0 n1 n2", "n0 n3 n2"]);
        assert_eq!(outcome(&world).state, State::Succeeded);
    }
    assert_eq!(
        kind(&run(1, shape(3, 1), &[(MID_TRAINING, Fault::Partition(1))])),
        Some(Kind::NodeLost)
    );
}

#[test]
fn a_faulty_gpu_costs_no_restart_where_a_spare_is_ready() {
    let mut shape = Shape {
        size: JobSize::exactly(3),
        ..shape(4, 0)
    };
    shape.spec.restart.spares = 1;
    let world = run(1, shape, &[(MID_TRAINING, Fault::BadGpu(0))]);
    assert_eq!(hosts_by_attempt(&world), ["n0 n1 n2", "n3 n1 n2"]);
    assert_eq!(outcome(&world).state, State::Succeeded);
}

#[test]
fn a_planned_restart_follows_the_checkpoint_and_is_not_counted() {
    let mut shape = Shape {
        size: JobSize::exactly(2),
        ..shape(3, 0)
    };
    (shape.spec.restart.spares, shape.spec.checkpoints) = (1, Some(Checkpoints::default()));
    let request = Request::PlannedRestart {
        save: true,
        exclude: vec!["n1".into()],
    };
    for seed in 0..50 {
        let world = run(
            seed,
            shape.clone(),
            &[(MID_TRAINING, Fault::Request(FIRST, request.clone()))],
        );
        let first = |fits: fn(&EventKind) -> bool| {
            world
                .events_of(FIRST)
                .position(|event| fits(&event.kind))
                .unwrap()
        };
        assert!(
            first(|kind| matches!(kind, EventKind::CheckpointSaved { .. }))
                < first(|kind| matches!(kind, EventKind::RankExited(_)))
        );
        assert_eq!(hosts_by_attempt(&world), ["n0 n1", "n0 n2"]);
        assert_eq!(outcome(&world).state, State::Succeeded);
    }
}

#[test]
fn a_held_job_restarts_on_request_or_ends_with_its_failure() {
    let mut shape = shape(2, 0);
    shape.spec.restart.hold = Some(MID_TRAINING * 10);
    let crash = (MID_TRAINING, Fault::Crash(0));
    for (request, exit_code) in [
        (Request::Restart, 0),
        (Request::Stop, 7),
        (Request::Stacks, 7),
    ] {
        let world = run(
            1,
            shape.clone(),
            &[
                crash.clone(),
                (MID_TRAINING * 6, Fault::Request(FIRST, request)),
            ],
        );
        assert_eq!(outcome(&world).exit_code, exit_code);
    }
}

#[test]
fn ranks_that_exit_0_at_the_deadline_have_not_finished() {
    let world = run(1, scheduled(2, TRAINING.as_secs() + MARGIN), &[]);
    assert_eq!(
        (
            kind(&world),
            outcome(&world).exit_code,
            outcome(&world).attempts
        ),
        (Some(Kind::Deadline), 124, 1)
    );
}

#[test]
fn a_hang_is_noticed_while_an_earlier_attempts_stack_dump_is_open() {
    let after = |seconds| MID_TRAINING + Duration::from_secs(seconds);
    let faults = [
        (after(0), Fault::Request(FIRST, Request::Stacks)),
        (after(0), Fault::Request(FIRST, Request::Restart)),
        (after(4), Fault::Freeze(1)),
    ];
    // Every job must end. In some the freeze meets a rank that is being restarted.
    let hung = (0..50).filter(|seed| kind(&run(*seed, shape(3, 0), &faults)) == Some(Kind::Hang));
    assert!(hung.count() > 15);
}

#[test]
fn a_signal_stops_the_job_and_is_not_restarted() {
    let world = run(
        1,
        shape(2, 5),
        &[(MID_TRAINING, Fault::Interrupt(Interrupt::TERMINATE))],
    );
    let summary = outcome(&world);
    assert_eq!(
        (summary.state, summary.exit_code, summary.attempts),
        (State::Stopped, 143, 1)
    );
}

fn first_signal(world: &World) -> Option<(u64, Signal)> {
    world
        .signals
        .first()
        .map(|(time, signal)| (time.as_secs(), *signal))
}

#[test]
fn the_signal_comes_a_margin_before_the_limit_as_it_then_stands() {
    let world = run(1, scheduled(2, 16), &[]);
    assert_eq!(first_signal(&world), Some((16 - MARGIN, Signal::USR1)));
    assert_eq!(
        (kind(&world), &world.requeue),
        (Some(Kind::Deadline), &Some(Vec::new()))
    );

    let raised = (
        Duration::from_secs(9),
        Fault::MoveLimit(Duration::from_secs(100)),
    );
    let world = run(1, scheduled(2, 16), &[raised]);
    assert_eq!(
        (first_signal(&world), kind(&world), world.requeue),
        (None, None, None)
    );

    // A margin as long as the limit would leave no time to train.
    assert_eq!(
        first_signal(&run(1, scheduled(2, MARGIN), &[])),
        Some((MARGIN / 2, Signal::USR1))
    );
}

#[test]
fn a_preemption_asks_for_a_checkpoint_and_requeues_but_a_cancellation_does_not() {
    let preempted = run(1, scheduled(2, 3600), &[(MID_TRAINING, Fault::Preempt)]);
    assert_eq!(
        (kind(&preempted), preempted.signals[0].1),
        (Some(Kind::Preempted), Signal::USR1)
    );
    assert_eq!(preempted.requeue, Some(Vec::new()));

    let cancelled = run(
        1,
        scheduled(2, 3600),
        &[(MID_TRAINING, Fault::Interrupt(Interrupt::TERMINATE))],
    );
    assert_eq!(
        (cancelled.signals[0].1, cancelled.requeue),
        (Signal::TERM, None)
    );
}

#[test]
fn a_requeue_leaves_out_a_lost_node_and_has_a_limit() {
    let requeue = |requeues, fault| {
        let mut shape = scheduled(3, 3600);
        shape.job.requeues = Some(requeues);
        run(1, shape, &[(MID_TRAINING, fault)]).requeue
    };
    assert_eq!(requeue(1, Fault::Partition(1)), Some(vec!["n1".into()]));
    assert_eq!(requeue(2, Fault::Partition(1)), None);
    assert_eq!(requeue(0, Fault::Crash(1)), None);
}

#[test]
fn idle_gpus_are_named_once() {
    for (gpus, warnings) in [(2, 0), (8, 1)] {
        let mut shape = scheduled(2, 3600);
        shape.spec.restart.max = 1;
        shape.job.runs_in_allocation = true;
        shape.job.allocated_gpus = Some([("n0".into(), gpus), ("n1".into(), gpus)].into());
        let world = run(1, shape, &[(MID_TRAINING, Fault::Crash(0))]);
        let said = world.events_of(FIRST).filter(
            |event| matches!(&event.kind, EventKind::Notice { text } if text.contains("16 GPUs")),
        );
        assert_eq!(said.count(), warnings);
    }
}

fn joins(world: &World, host: &str) -> Vec<u32> {
    let joined = world
        .events_of(FIRST)
        .filter(|event| matches!(event.kind, EventKind::NodeJoined { .. }));
    joined
        .filter(|event| event.host.as_deref() == Some(host))
        .map(|event| event.node.unwrap().0)
        .collect()
}

#[test]
fn a_node_that_comes_back_is_the_same_node() {
    let faults = [
        (MID_TRAINING, Fault::KillAgent(1)),
        (MID_TRAINING * 2, Fault::Reboot(1)),
    ];
    let world = run(
        1,
        Shape {
            closed: false,
            ..shape(3, 1)
        },
        &faults,
    );
    let ids = joins(&world, "n1");
    assert_eq!(
        (ids.len(), ids[0], outcome(&world).exit_code),
        (2, ids[1], 0)
    );
}

#[test]
fn a_coordinator_goes_on_from_the_event_log() {
    let first = run(
        1,
        shape(3, 1),
        &[
            (MID_TRAINING, Fault::Crash(0)),
            (MID_TRAINING * 2, Fault::KillCoordinator),
        ],
    );
    let earlier = first.events_of(FIRST).cloned().collect();
    let second = run(
        2,
        Shape {
            earlier,
            ..shape(3, 1)
        },
        &[(MID_TRAINING, Fault::Crash(0))],
    );
    // The attempts count on, and the one restart is already spent.
    assert_eq!(
        (outcome(&second).attempts, outcome(&second).exit_code),
        (3, 7)
    );
    for host in ["n0", "n1", "n2"] {
        assert_eq!(joins(&first, host), joins(&second, host));
    }
}
