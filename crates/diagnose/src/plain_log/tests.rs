use super::tracebacks::TRACEBACK;
use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const STEPS: &str = "step 1 loss 2.0\nstep 2 loss 1.9\nstep 3 loss 1.8\n";

fn cause(log: &str) -> Cause {
    let mut scan = LogScan::new(Signatures::default(), Default::default()).unwrap();
    scan.push(log.as_bytes());
    scan.cause()
}

fn verdict(log: &str) -> (Kind, Option<u32>) {
    let cause = cause(log);
    (cause.kind, cause.rank.map(|rank| rank.0))
}

fn traceback(prefix: &str, error: &str) -> String {
    format!(
        "{prefix}{TRACEBACK}:\n{prefix}  File \"t.py\", line 1, in f\n{prefix}    g()\n{prefix}{error}\n"
    )
}

fn timeout(rank: u32) -> String {
    format!(
        "[rank{rank}]:[E101 ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n"
    )
}

const TIME_LIMIT: &str =
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n";
const OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB";

#[test]
fn every_launchers_prefix_gives_the_rank() {
    for prefix in [
        "[rank3]: ",
        " 3: ",
        "[1,3]<stderr>:",
        "[default3]:",
        "gpu-07: [rank3]: ",
        "1: [default0]:[rank3]: ",
    ] {
        assert_eq!(
            verdict(&traceback(prefix, OOM)),
            (Kind::CudaOom, Some(3)),
            "{prefix}"
        );
    }
    assert_eq!(
        cause(&traceback("gpu-07: [rank3]: ", OOM)).host.unwrap(),
        "gpu-07"
    );
    assert_eq!(
        cause(&traceback("", "KeyError: 1")).what,
        "a rank failed: KeyError: 1"
    );
}

#[test]
fn an_error_that_was_survived_is_no_cause() {
    let caught = traceback("", OOM) + STEPS;
    assert_eq!(verdict(&caught), (Kind::Unknown, None));
    assert_eq!(
        verdict(&(caught.clone() + TIME_LIMIT)),
        (Kind::Deadline, None)
    );
    assert_eq!(
        verdict(&(caught + "failed (exitcode: 17) local_rank: 2 (pid: 5)\n")),
        (Kind::ExitCode, Some(2))
    );
    let restarted = traceback("[rank1]: ", OOM) + "failed (exitcode: 1) local_rank: 1\n" + STEPS;
    assert_eq!(
        verdict(&(restarted + &traceback("[rank0]: ", "KeyError: 1"))),
        (Kind::Exception, Some(0))
    );
}

#[test]
fn a_crash_before_the_time_limit_is_the_cause_and_one_after_it_is_not() {
    let crash = traceback("[rank1]: ", "KeyError: 1");
    assert_eq!(
        verdict(&(crash.clone() + TIME_LIMIT)),
        (Kind::Exception, Some(1))
    );
    assert_eq!(
        verdict(&(TIME_LIMIT.to_owned() + &crash)),
        (Kind::Deadline, None)
    );
}

#[test]
fn the_rank_that_did_not_time_out_is_named_only_if_it_is_alone() {
    assert_eq!(
        verdict(&[0, 1, 3].map(timeout).concat()),
        (Kind::Hang, Some(2))
    );
    assert_eq!(
        verdict(&[0, 1, 2].map(timeout).concat()),
        (Kind::CollectiveTimeout, None)
    );
    assert_eq!(
        verdict(&[0, 3].map(timeout).concat()),
        (Kind::CollectiveTimeout, None)
    );
}

#[test]
fn an_rdma_error_names_both_ends_unless_the_peer_died() {
    let retry = "gpu1:10:11 [0] net_ib.cc:1 NCCL WARN NET/IB: Got completion from peer 10.0.0.9<4242> with status=12 opcode=0\n";
    let flood = traceback(
        "[rank5]: ",
        "torch.distributed.DistBackendError: remote process exited or there was a network error",
    );
    let found = cause(&(retry.to_owned() + &flood));
    assert_eq!(
        (found.kind, found.host.as_deref()),
        (Kind::Network, Some("gpu1"))
    );
    assert!(found.what.contains("10.0.0.9"), "{}", found.what);
    assert_eq!(
        verdict(&(traceback("[rank8]: ", OOM) + retry + &flood)),
        (Kind::CudaOom, Some(8))
    );
}

#[test]
fn slurms_own_words() {
    let killed = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\nsrun: error: n2: task 5: Out Of Memory\n";
    assert_eq!(verdict(killed), (Kind::HostOom, Some(5)));
    assert_eq!(
        cause("srun: error: Node failure on n4\n").host.unwrap(),
        "n4"
    );
    assert_eq!(
        verdict(&TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION")),
        (Kind::Preempted, None)
    );
    assert_eq!(
        verdict(&TIME_LIMIT.replace(" DUE TO TIME LIMIT", "")),
        (Kind::Cancelled, None)
    );
    let step = "srun: error: n1: task 1: Segmentation fault\nerror: *** STEP 7.0 ON n1 CANCELLED AT 1 ***\nsrun: error: n1: tasks 2-3: Killed\n";
    assert_eq!(verdict(step), (Kind::Signal, Some(1)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

    #[test]
    fn any_mix_of_fragments_reads_the_same_in_any_chunks(picks in prop::collection::vec(0..40usize, 0..200)) {
        let own = ["\n", "\n", "\n", "[rank4294967295]: ", "[rank1]: ", "-9", "4294967295", " é", "  rank : ", "  exitcode : ", TRACEBACK, OOM, STEPS, TIME_LIMIT, ": task ", "E: x"];
        let fragments: Vec<_> = own.into_iter().chain(launchers::TRIGGERS).collect();
        let log: String = picks.iter().map(|pick| fragments[pick % fragments.len()]).collect();
        let mut by_line = LogScan::new(Signatures::default(), Default::default()).unwrap();
        log.split_inclusive('\n').for_each(|line| by_line.push(line.as_bytes()));
        prop_assert_eq!(by_line.cause(), cause(&log));
    }
}

fn uncaught(prefix: &str, error: &str) -> String {
    traceback(prefix, error).replace("in f", "in <module>")
}

#[test]
fn the_first_launch_that_failed_leads_and_a_restart_that_recovered_is_no_failure() {
    let start = "Setting OMP_NUM_THREADS environment variable for each process\n";
    let found = cause(
        &[
            start,
            &uncaught("", OOM),
            start,
            &uncaught("", "KeyError: 1"),
            start,
            STEPS,
        ]
        .concat(),
    );
    assert_eq!(found.kind, Kind::CudaOom);
    assert!(found.evidence.ends_with(&[
        "a later launch: a rank failed: KeyError: 1".into(),
        "the last launch in the log shows no failure".into()
    ]));
    let recovered =
        uncaught("[rank1]: ", OOM) + "failed (exitcode: 1) local_rank: 1\n" + &STEPS.repeat(9);
    assert_eq!(cause(&recovered).what, "the log shows no failure");
}

#[test]
fn the_error_behind_a_wrapper_is_found() {
    let logged = "(VllmWorker rank=2 pid=9) ERROR 05-01 10:00:00 [core.py:7] ";
    let vllm = traceback(logged, OOM)
        + &uncaught(
            "",
            "RuntimeError: Engine core initialization failed. See root cause above.",
        );
    let spawned = uncaught("", "torch.multiprocessing.spawn.ProcessRaisedException: ")
        + "\n-- Process 3 terminated with the following error:\n"
        + &traceback("", OOM);
    let chained = traceback("[rank1]: ", OOM)
        + "[rank1]: The above exception was the direct cause of the following exception:\n"
        + &uncaught("[rank1]: ", "RuntimeError: step failed");
    assert_eq!(
        [vllm, spawned, chained].map(|log| verdict(&log)),
        [2, 3, 1].map(|rank| (Kind::CudaOom, Some(rank)))
    );
}

#[test]
fn shells_and_other_schedulers() {
    for (line, kind) in [
        (
            "/var/spool/slurmd/job1/slurm_script: line 12: 4141 Segmentation fault      (core dumped) python t.py",
            Kind::Signal,
        ),
        (
            "/var/spool/slurmd/job1/slurm_script: line 12: torchrun: command not found",
            Kind::Environment,
        ),
        (
            "=>> PBS: job killed: walltime 3610 exceeded limit 3600",
            Kind::Deadline,
        ),
        (
            "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
            Kind::HostOom,
        ),
    ] {
        assert_eq!(cause(&format!("{STEPS}{line}\n")).kind, kind, "{line}");
    }
}

#[test]
fn thin_evidence_is_called_thin_and_hints_fit() {
    let thin = cause("loading\n10:00 ERROR the server said no\n");
    assert!(thin.what.contains("thin") && thin.evidence == ["10:00 ERROR the server said no"]);
    assert_eq!(
        cause("10:00 ERROR the server said no\nall done\n").what,
        "the log shows no failure"
    );
    assert!(
        cause(&uncaught("", "bdb.BdbQuit"))
            .advice
            .contains("breakpoint")
    );
    assert!(
        cause(&uncaught("", "EOFError: Ran out of input"))
            .advice
            .contains("truncated")
    );
}

#[test]
fn an_exception_that_was_handled_is_no_cause() {
    let in_an_import = format!(
        "{TRACEBACK}:\n  File \"/v/site-packages/bnb/ext.py\", line 8, in <module>\n    f()\nAttributeError: no split\n"
    );
    let later = "more lines of the library's advice\n".repeat(8);
    assert_eq!(
        cause(&format!("{in_an_import}{later}{STEPS}")).kind,
        Kind::Unknown
    );
    let interrupted = format!(
        "{}\nDuring handling of the above exception, another exception occurred:\n\n{}",
        traceback("", "KeyError: 30"),
        uncaught("", "KeyboardInterrupt")
    );
    assert_eq!(cause(&interrupted).kind, Kind::Cancelled);
}

#[test]
fn preparing_a_dataset_is_not_a_new_launch() {
    let bars = "Tokenizing train: 8%|▊  | 1331/16994 [01:11<07:39, 34.11 examples/s]\n".repeat(30);
    let killed = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch. Some of the step tasks have been OOM Killed.\n";
    let log = format!(
        "{}{bars}{killed}",
        uncaught("[rank1]: ", "RuntimeError: a subprocess died")
    );
    assert_eq!(cause(&log).kind, Kind::HostOom);
}
