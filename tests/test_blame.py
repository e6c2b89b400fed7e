"""One cause, on the right rank: from runs, from other launchers' logs and from dumps."""

import re
import signal

import psutil
import pytest

import testbed
import verdicts
from harness import lacking, shared_data, wait_until

# Rank 1 does `sys.argv[1]` between two all-reduces.
GLOO = """
    import atexit, ctypes, os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        exec(sys.argv[1])
    dist.all_reduce(torch.ones(1))
"""
# The same without PyTorch: the others wait to be stopped.
PLAIN = """
    import ctypes, os, sys, time
    exec(sys.argv[1]) if os.environ["RANK"] == "1" else time.sleep(999)
"""
# Its peer sees the connection close, and exits, before this rank does.
SLOW_TO_DIE = "atexit.register(time.sleep, 999); atexit.register(dist.destroy_process_group); {}[0]"


def verdict(cause):
    return cause["kind"], cause["rank"]


@pytest.mark.parametrize(
    ("fault", "kind", "code"),
    [
        (SLOW_TO_DIE, "exception", 1),
        ("ctypes.string_at(0)", "signal", 139),
        ("exit()", "early_exit", 1),
    ],
)
def test_victims_are_folded_even_when_they_exit_first(rankrun, fault, kind, code):
    done = rankrun("--nproc-per-node=2", rankrun.write("t.py", GLOO), fault, code=code)
    assert verdict(rankrun.cause) == (kind, 1)
    assert rankrun.json("why") == rankrun.cause
    assert rankrun.cause["what"] in done.err and rankrun.cause["what"] in rankrun("why").out


@pytest.mark.parametrize(
    ("fault", "kind", "code"),
    [
        ("print('last words'); sys.exit(125)", "exit_code", 125),
        ("os.kill(os.getpid(), 9)", "signal", 137),
        ("import no_such_module", "environment", 1),
        (
            "import argparse; argparse.ArgumentParser().parse_args(['--local-rank=1'])",
            "environment",
            2,
        ),
        ("open('/dev/full', 'wb', 0).write(b'x')", "disk_full", 1),
        ("bytearray(1 << 60)", "host_oom", 1),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')", "cuda_oom", 1),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", "gpu_fault", 1),
        ("raise RuntimeError('CUDA error: unspecified launch failure')", "exception", 1),
        ("raise RuntimeError('CUDA error: unknown error')", "exception", 1),
        ("raise ValueError('Rank 1: found NaN in local forward loss calculation')", "bad_loss", 1),
        (
            "import traceback\ntry: 1/0\nexcept Exception: traceback.print_exc()\nsys.exit(3)",
            "exit_code",
            3,
        ),
    ],
)
def test_kinds(rankrun, fault, kind, code):
    rankrun("--nproc-per-node=2", rankrun.write("t.py", PLAIN), fault, code=code)
    assert verdict(rankrun.cause) == (kind, 1)
    assert rankrun.summary["exit_code_from_rank"] and rankrun.cause["advice"]


def test_output_that_is_read_after_the_exception_does_not_hide_it(rankrun):
    rankrun.write(
        "t.py",
        """
        import os, sys, time
        while not os.path.exists("go"):
            time.sleep(0.02)
        print("a warning", file=sys.stderr)
        print("a\\nb\\nc")
        raise KeyError("last")
        """,
    )
    job = rankrun.start("t.py")
    rank = rankrun.rank_process(0)
    # A launcher that gets no CPU finds both pipes full, and reads stderr first.
    launcher = rank.parent()
    launcher.send_signal(signal.SIGSTOP)
    wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED, "the stop")
    rankrun.write("go", "")
    wait_until(lambda: rank.status() == psutil.STATUS_ZOMBIE, "the exception")
    launcher.send_signal(signal.SIGCONT)
    job.wait(1)
    assert verdict(rankrun.cause) == ("exception", 0)


def test_a_record_file_is_read_where_nothing_was_printed(rankrun):
    rankrun.write(
        "t.py",
        """
        import os
        from torch.distributed.elastic.multiprocessing.errors import record
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        record(lambda: {}["quiet"])()
        """,
    )
    assert "KeyError: 'quiet'" in rankrun("t.py", code=1).err


@pytest.mark.parametrize("call", ["main()", "record(main)()"])
def test_nccls_reason_is_found_below_the_exception(rankrun, call):
    rankrun.write(
        "t.py",
        f"""
        from torch.distributed.elastic.multiprocessing.errors import record
        def main():
            reason = "Multiple Ranks are using the same GPU/Partition."
            raise RuntimeError("NCCL error in: a.cpp:1, invalid usage\\nLast error:\\n" + reason)
        {call}
        """,
    )
    rankrun("t.py", code=1)
    assert rankrun.cause["kind"] == "environment" and "same GPU" in rankrun.cause["what"]


def test_the_rank_that_no_watchdog_aborted_hangs(rankrun):
    said = "Aborting process on rank 1 due to timeout - timeout watchdog detected operation timeout"
    fault = f"print({said!r}, file=sys.stderr); os.abort()"
    rankrun("--nproc-per-node=2", rankrun.write("t.py", PLAIN), fault, code=124)
    assert verdict(rankrun.cause) == ("hang", 0)


def test_losses_that_are_not_finite_end_the_attempt_if_asked(rankrun):
    losses = "for l in 1 nan 2 nan nan inf; do echo step 1 loss=$l; done; exec sleep 999"
    rankrun("--set=restart.bad_losses=3", "--no-python", "sh", "-c", losses, code=125)
    assert verdict(rankrun.cause) == ("bad_loss", 0)
    assert rankrun.cause["evidence"] == ["step 1 loss=inf"]


def test_too_little_shared_memory(rankrun):
    if lack := testbed.missing(ssh=False, slurm=False):
        lacking(lack)
    rankrun.write("t.py", "import torch; torch.ones(1 << 22).share_memory_()")
    line = "mount -t tmpfs -o size=1m tmpfs /dev/shm; rankrun t.py"
    rankrun.spawn("unshare", "--mount", "sh", "-ec", line).wait(None)
    assert verdict(rankrun.cause) == ("shared_memory", 0)


def test_the_kernels_oom_kill_is_told_from_any_other(rankrun):
    with testbed.memory_limit(150 << 20) as tasks:
        if not tasks:
            lacking("a memory control group of its own")
        script = rankrun.write("t.py", PLAIN)
        line = ["sh", "-c", f'echo $$ >{tasks}; exec "$@"', "sh", "rankrun", "--nproc-per-node=2"]
        for fault, kind in [
            ("b'x' * (1 << 30)", "host_oom"),
            ("os.kill(os.getpid(), 9)", "signal"),
        ]:
            rankrun.spawn(*line, script, fault).wait(137)
            assert verdict(rankrun.cause) == (kind, 1)


def test_a_site_extends_the_table(rankrun):
    table = "\ufeff# ours\r\n- kind: network\r\n  any: [lustre evicted]\r\n  advice: Call 4711.\r\n"
    env = {"RANKRUN_SIGNATURES": rankrun.write("site.yaml", table)}
    script = rankrun.write("t.py", "raise OSError('lustre evicted us')")
    log = rankrun.write("plain.log", rankrun(script, env=env, code=1).err)
    for cause in (rankrun.cause, rankrun.json("why", log, env=env)):
        assert (cause["kind"], cause["advice"]) == ("network", "Call 4711.")
    rankrun.write("site.yaml", "- kind: weather\n  any: rain")
    assert "site.yaml:1:9: kind must be one of" in rankrun(script, env=env, code=2).err


@pytest.mark.parametrize(
    ("name", "kind", "rank"),
    [
        ("exception", "exception", 2),
        ("segfault", "signal", 3),
        ("exit", "exit_code", 2),
        ("hang", "hang", 2),
        ("early-success", "early_exit", 1),
    ],
)
def test_torchruns_logs(rankrun, name, kind, rank):
    log = shared_data(f"failure-logs/{name}.log")
    saved_on_windows = rankrun.dir / "crlf.log"
    saved_on_windows.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n"))
    cause = rankrun.json("why", log)
    assert (*verdict(cause), cause["host"]) == (kind, rank, "gpu01")
    assert rankrun.json("why", saved_on_windows) == cause


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_the_shapes_of_real_logs(rankrun, ending):
    folder, wrong = shared_data("log-shapes"), {}
    for label in verdicts.labels(folder):
        (rankrun.dir / "job.log").write_bytes(
            (folder / label["log"]).read_bytes().replace(b"\n", ending)
        )
        wrong[label["log"]] = verdicts.mistakes(rankrun.json("why", "job.log"), label)
    assert len(wrong) == 22 and not any(wrong.values()), wrong


@pytest.mark.parametrize("name", ["gpu_error_2nd", "lock_gil_2nd"])
def test_flight_recorder_dumps(rankrun, name):
    folder = shared_data(f"flight-recorder/{name}")
    injected = re.findall(r"Rank (\d+),", (folder / "fault_injection.log").read_text())
    cause = rankrun.json("why", folder)
    assert [cause["rank"], *cause["also"]] == [int(rank) for rank in injected]


LAUNCHERS = {
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port 29500",
    "deepspeed": "python -m deepspeed.launcher.launch --world_info eyJoIjpbMCwxXX0=",
    "mpirun": "mpirun --allow-run-as-root --oversubscribe -n 2 --tag-output python",
    "srun": "srun -N2 --label --kill-on-bad-exit python",
}


@pytest.mark.parametrize(
    ("launcher", "fault", "expected"),
    [
        ("accelerate", "{}[0]", ("exception", 1)),
        ("deepspeed", "{}[0]", ("exception", None)),
        ("mpirun", "{}[0]", ("exception", 1)),
        ("mpirun", "sys.exit(5)", ("exit_code", 1)),
        ("mpirun", "ctypes.string_at(0)", ("signal", 1)),
        ("srun", "{}[0]", ("exception", 1)),
        ("srun", "ctypes.string_at(0)", ("signal", 1)),
    ],
)
def test_logs_that_other_launchers_write_now(rankrun, cluster, launcher, fault, expected):
    rankrun.write(
        "t.py",
        f"""
        import atexit, ctypes, os, sys, time

        # srun may drop the last output of a step that it ends.
        @atexit.register
        def await_the_traceback():
            while hasattr(sys, "last_value") and "KeyError" not in open("job.log").read():
                time.sleep(0.02)

        names = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        os.environ["RANK"] = next(filter(None, map(os.getenv, names)))
        exec({fault!r}) if os.environ["RANK"] == "1" else time.sleep(999)
        """,
    )
    rankrun.spawn("sh", "-c", f"{LAUNCHERS[launcher]} t.py >job.log 2>&1", on="login").wait(None)
    assert verdict(rankrun.json("why", "job.log")) == expected, (
        rankrun.dir / "job.log"
    ).read_text()


def test_what_why_cannot_read_or_does_not_know(rankrun):
    assert "missing.log" in rankrun("why", "missing.log", code=2).err
    assert rankrun.json("why", rankrun.write("fine.log", "step 1\n"))["kind"] == "unknown"
    rankrun("--no-python", "true")
    assert rankrun.json("why") is None
