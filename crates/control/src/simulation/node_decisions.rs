//! Seeded sequences for what an agent decides about its steps, its GPUs and its ranks' output.

use crate::StageOutcome;
use rankrun_diagnose::{GpuFaults, GpuVerdict, Occasion, ProgressTracker};
use rankrun_model::health::{GpuSample, Incident, Sample};
use rankrun_model::spec::Restart;
use rankrun_model::{Cause, Kind, LocalRank, Place, Rank, Stage, Summary};

#[test]
fn nothing_excuses_a_last_step_that_failed() {
    let cause = || Cause::new(Kind::Environment, "a step failed");
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let given = Summary {
            attempts: 1,
            ..if rng.bool() {
                Summary::success()
            } else {
                Summary::failure(cause())
            }
        };
        let mut outcome = StageOutcome::new(&Stage::After {
            outcome: Box::new(given.clone()),
        });
        let (mut has_failed, mut code) = (false, given.exit_code);
        for _ in 0..rng.u8(..5) {
            assert!(outcome.goes_on(), "the last steps all run");
            if rng.bool() {
                has_failed = true;
                outcome.handle_failed_step(cause());
            } else {
                code = rng.u8(..3);
                outcome.handle_hook_status("after", code, cause());
            }
        }
        let report = outcome.finish(1, None);
        assert_eq!(report.failure.is_some(), has_failed);
        match report.overruled.map(|summary| summary.exit_code) {
            None => assert_eq!(code, given.exit_code, "seed {seed}"),
            Some(overruled) if has_failed => assert_ne!(overruled, 0, "seed {seed}"),
            Some(overruled) => assert_eq!(overruled, code, "seed {seed}"),
        }
    }
}

#[test]
fn only_a_fatal_xid_on_the_jobs_own_gpu_ends_an_attempt() {
    const OFF_THE_BUS: u64 = 79;
    const APPLICATION_ERROR: u64 = 13;
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let stops_on_xid = rng.bool();
        let mut faults = GpuFaults::new(
            "n0",
            Place {
                procs: 2,
                node_rank: rankrun_model::NodeRank(0),
                first_rank: Rank(0),
            },
            2,
            stops_on_xid,
        );
        for local in 0..2 {
            faults.handle_rank_started(LocalRank(local), 100 + local);
        }
        let mut seen = std::collections::BTreeSet::new();
        let mut was_warned_of_fatal = false;
        for _ in 0..rng.u8(..6) {
            let (gpu, code) = (
                rng.u32(..4),
                if rng.bool() {
                    OFF_THE_BUS
                } else {
                    APPLICATION_ERROR
                },
            );
            let sample = Sample {
                gpus: (0..4)
                    .map(|index| GpuSample {
                        index,
                        ..GpuSample::default()
                    })
                    .collect(),
                incidents: vec![Incident::Xid { gpu, code }],
                ..Sample::default()
            };
            let is_news = gpu < 2 && seen.insert((gpu, code));
            match &faults.handle_sample(&sample, Occasion::Regular)[..] {
                [] => assert!(!is_news),
                [GpuVerdict::EndAttempt(cause)] => {
                    assert!(is_news && stops_on_xid && code == OFF_THE_BUS);
                    assert_eq!(cause.rank, Some(Rank(gpu)));
                }
                [GpuVerdict::Warn { .. }] => {
                    assert!(is_news && !(stops_on_xid && code == OFF_THE_BUS));
                    was_warned_of_fatal |= code == OFF_THE_BUS;
                }
                several => panic!("{several:?}"),
            }
        }
        assert_eq!(faults.handle_rank_exited(LocalRank(0), false), None);
        assert_eq!(
            faults.handle_rank_exited(LocalRank(1), true).is_some(),
            was_warned_of_fatal
        );
    }
}

#[test]
fn only_one_ranks_bad_losses_in_a_row_end_an_attempt() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tracker = ProgressTracker::new(
            &Restart {
                bad_losses: Some(3),
                ..Restart::default()
            },
            None,
            "n0",
        );
        let mut in_a_row = [0; 2];
        for _ in 0..20 {
            let (rank, kind) = (rng.usize(..2), rng.usize(..4));
            let line = [
                "loss: nan\n",
                "loss=inf\n",
                "loss: 2.5\n",
                "UserWarning: slow\n",
            ][kind];
            in_a_row[rank] = [in_a_row[rank] + 1, in_a_row[rank] + 1, 0, in_a_row[rank]][kind];
            let blamed = tracker
                .handle_output(
                    Rank(rank as u32),
                    rankrun_model::Channel::Stdout,
                    line.as_bytes(),
                )
                .and_then(|cause| cause.rank);
            assert_eq!(
                blamed,
                (kind < 2 && in_a_row[rank] == 3).then_some(Rank(rank as u32)),
                "seed {seed}"
            );
            // A warning is no progress.
            assert_eq!(tracker.take_progress(), (kind < 3).then_some(false));
        }
        tracker.handle_file_change();
        assert_eq!(tracker.take_progress(), Some(true));
        tracker.handle_output(
            Rank(0),
            rankrun_model::Channel::Stdout,
            b"output no longer counts\n",
        );
        assert_eq!(tracker.take_progress(), None);
    }
}
