"""A job that stops advancing is noticed, and the rank that holds it up is named."""

import signal
import subprocess

import pytest

from harness import BINARY, PYTHON_BIN, ROOT, dev_tool, wait_until

# Rank 1 goes astray once all are up. No PyTorch is needed to have a stack.
ASTRAY = """
    import ctypes, glob, os, sys, time
    def load_batch():
        ctypes.PyDLL(None).sleep(999) if "gil" in sys.argv else time.sleep(999)
    def exchange():
        time.sleep(999)
    rank = os.environ["RANK"]
    open("up-" + rank, "w").close()
    while len(glob.glob("up-*")) < 3:
        time.sleep(0.01)
    if rank == "0":
        print("step 1")
    load_batch() if rank == "1" else exchange()
"""
GLOO = """
    import datetime, os, sys, time, torch, torch.distributed as dist
    def write_checkpoint():
        time.sleep(999)
    if sys.argv[1] == "late" and os.environ["RANK"] == "1":
        write_checkpoint()
    print("imported") if sys.argv[1] == "late" else None
    dist.init_process_group("gloo")
    seconds = 2 if sys.argv[1] == "timeout" else 999
    group = dist.new_group(timeout=datetime.timedelta(seconds=999))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds), group)
    print("step 1")
    if dist.get_rank() == 1:
        write_checkpoint()
    dist.all_reduce(torch.ones(1), group=group)
"""
# Like NCCL, this backend has a recorder of its own, under another name than the program gives.
RELAY = """
    import time, torch, torch.distributed as dist
    class Relay(torch._C._distributed_c10d.Backend):
        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)
            self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        def getBackendName(self):
            return "relay2"
        def allreduce(self, tensors, options):
            return self.gloo.allreduce(tensors, options)
    dist.Backend.register_backend("relay", Relay, devices=["cpu"])
    dist.init_process_group("relay")
    dist.all_reduce(torch.ones(1))
    print("step 1")
    if dist.get_rank() == 1:
        time.sleep(999)
    dist.all_reduce(torch.ones(1))
"""
# Native code sees variables that `os.environ` does not show.
BUFFER_SIZES = """
    import subprocess
    subprocess.run("env | grep '^TORCH_.*_BUFFER_SIZE'", shell=True)
"""
WITHOUT_PY_SPY = {"PATH": "/usr/bin:/bin"}


@pytest.fixture
def plain_python(rankrun):
    """An interpreter with no py-spy beside it."""
    rankrun.spawn(PYTHON_BIN / "python", "-m", "venv", "--without-pip", "plain").wait()
    return WITHOUT_PY_SPY | {"PYTHON_EXEC": rankrun.dir / "plain/bin/python"}


@pytest.mark.parametrize("source", ["py-spy", "faulthandler"])
@pytest.mark.parametrize("how", ["sleep", "gil"])
def test_the_odd_stack_is_blamed(rankrun, plain_python, source, how):
    env = plain_python if source == "faulthandler" else {}
    script = rankrun.write("t.py", ASTRAY)
    done = rankrun("--nproc-per-node=3", "--hang-timeout=1s", script, how, env=env, code=124)
    assert (rankrun.cause["kind"], rankrun.cause["rank"]) == ("hang", 1)
    assert "load_batch (" in done.err and "ranks 0,2:" in done.err
    assert {rank["source"] for rank in rankrun.json("stacks")["ranks"]} == {source}
    assert rankrun.processes() == []


def test_stacks_on_demand_and_a_silence_that_only_warns(rankrun):
    flags = ["--nproc-per-node=3", "--set=restart.warn_after=1s"]
    job = rankrun.start(*flags, rankrun.write("t.py", ASTRAY)).await_text("step 1")
    job.await_text("no progress for 1 s: rank 1 on")
    shown = rankrun("stacks").out
    assert "ranks 0,2:\n  exchange (" in shown and "The odd one out: rank 1" in shown
    assert "exchange" not in rankrun("stacks", "--rank=1").out
    assert job.popen.poll() is None


def test_the_stacks_of_busy_ranks_are_whole(rankrun):
    busy = "import pathlib\nprint('up')\nwhile True: pathlib.Path('a/b').with_suffix('.c').exists()"
    rankrun.start("--nproc-per-node=2", rankrun.write("t.py", busy)).await_text("up", 2)
    # About half of all single readings of this program fail or are cut short.
    ranks = [rank for _ in range(5) for rank in rankrun.json("stacks")["ranks"]]
    assert all(rank["source"] == "py-spy" for rank in ranks), ranks
    assert all(rank["stack"][-1].startswith("<module> (") for rank in ranks), ranks


def test_a_python_without_the_handler_is_not_killed_by_the_request(rankrun, plain_python):
    command = [plain_python["PYTHON_EXEC"], "-I", "-uc", "print('up'); input()"]
    flags = ["--hang-timeout=1h", "--no-python"]
    job = rankrun.start(*flags, *command, env=plain_python, stdin=subprocess.PIPE).await_text("up")
    assert "no stack" in rankrun("stacks").out
    job.popen.communicate(b"\n")
    job.wait()


def test_the_bootstrap_leaves_no_trace_and_keeps_a_sitecustomize(rankrun):
    rankrun.write("lib/sitecustomize.py", "MARK = 'theirs'")
    rankrun.write(
        "t.py",
        """
        import os, sitecustomize, sys, threading
        print(sitecustomize.MARK, os.environ["PYTHONPATH"], sys.path, threading.active_count())
        """,
    )
    env = {"PYTHONPATH": "lib"}
    assert rankrun("--hang-timeout=1h", "t.py", env=env).out == rankrun("t.py", env=env).out


def test_a_stopped_rank(rankrun):
    flags = ["--nproc-per-node=2", "--hang-timeout=2s", "--no-python"]
    script = "[ $RANK = 1 ] && kill -STOP $$$$; echo up; exec sleep 999"
    done = rankrun(*flags, "sh", "-c", script, code=124)
    assert "rank 1 was stopped by SIGSTOP" in done.err
    assert rankrun.cause["rank"] == 1 and "is stopped" in rankrun.cause["what"]


def test_start_up_has_its_own_allowance(rankrun):
    flags = ["--hang-timeout=1ms", "--set=restart.start_timeout=1s", "--no-python"]
    rankrun(*flags, "sh", "-c", "echo 'FutureWarning: x' >&2; exec sleep 999", code=124)
    assert "within 1 s of the start" in rankrun.cause["what"]


@pytest.mark.parametrize(
    ("option", "progress"),
    [
        ("restart.progress_pattern=^step \\d+", "print('step', n)"),
        ("restart.progress_file=alive", "open('alive', 'w').write(str(n))"),
        ("restart.max=0", "rankrun.heartbeat()"),
    ],
)
def test_chosen_progress_keeps_a_job_alive_and_chatter_does_not(rankrun, option, progress):
    rankrun.write(
        "t.py",
        f"""
        import itertools, os, rankrun, time
        for n in itertools.count():
            if n < 60 and os.environ["RANK"] == "0":
                {progress}
            print("still here", n)
            time.sleep(0.05)
        """,
    )
    flags = ["--nproc-per-node=2", "--hang-timeout=2s", "--set", option]
    rankrun(*flags, "t.py", env={"PYTHONPATH": ROOT / "python"}, code=124)
    assert "still here 70\n" in rankrun.log(0)


def test_the_store_knows_who_never_came(rankrun):
    job = rankrun.start("--nproc-per-node=2", rankrun.write("t.py", GLOO), "late")
    job.await_text("imported")
    wait_until(lambda: rankrun.json("stacks")["ranks"][0]["awaited"], "rank 0 to wait")
    shown = rankrun("stacks").out
    assert "rank 0 waiting in the store for" in shown and "rank 1 never connected" in shown


def test_the_flight_recorder_names_the_collective(rankrun):
    script = rankrun.write("t.py", GLOO)
    done = rankrun("--nproc-per-node=2", "--hang-timeout=3s", script, "hang", code=124)
    assert rankrun.cause["rank"] == 1
    assert "rank 1 never issued all_reduce" in done.err


def test_every_backends_flight_recorder_is_dumped(rankrun):
    script = rankrun.write("t.py", RELAY)
    done = rankrun("--nproc-per-node=2", "--hang-timeout=3s", script, code=124)
    assert rankrun.cause["rank"] == 1
    assert "rank 1 never issued all_reduce #2" in done.err


@pytest.mark.parametrize(
    ("version", "env", "seen"),
    [
        ("2.7.1+cu126", {}, "TORCH_NCCL_TRACE_BUFFER_SIZE=2000"),
        ("2.10.0a0+git1", {}, "TORCH_FR_BUFFER_SIZE=2000"),
        ("2.10.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": 0}, "TORCH_NCCL_TRACE_BUFFER_SIZE=0"),
        ("2.11.0", {}, ""),
        ("unknown", {}, ""),
    ],
)
def test_the_flight_recorder_is_turned_on_under_its_releases_name(rankrun, version, env, seen):
    rankrun.write("lib/torch/__init__.py", "raise SystemExit('it must not be imported')")
    rankrun.write("lib/torch/version.py", f"__version__ = {version!r}")
    script = rankrun.write("t.py", BUFFER_SIZES)
    assert rankrun("--hang-timeout=1h", script, env=env | {"PYTHONPATH": "lib"}).out.strip() == seen


def test_the_flight_recorder_of_a_real_old_release_is_turned_on(rankrun):
    env = {"PYTHON_EXEC": dev_tool("old-torch/bin/python")}
    done = rankrun("--hang-timeout=1h", rankrun.write("t.py", BUFFER_SIZES), env=env)
    assert done.out == "TORCH_NCCL_TRACE_BUFFER_SIZE=2000\n"


def test_a_collective_time_out_says_where_the_missing_rank_was(rankrun):
    done = rankrun("--nproc-per-node=3", rankrun.write("t.py", GLOO), "timeout", code=124)
    assert (rankrun.cause["kind"], rankrun.cause["rank"]) == ("hang", 1)
    assert "write_checkpoint (" in done.err and rankrun.cause["victims"] == [0, 2]


def test_stacks_from_a_login_node(rankrun, cluster):
    rankrun.write("t.py", ASTRAY)
    job = rankrun.sbatch(f"exec {BINARY} --nnodes all t.py", "-N3")
    wait_until(lambda: "step 1" in rankrun.slurm_output(job), "the first step")
    wait_until(lambda: rankrun.json("stacks", on="login")["odd_ones"] == [1], "rank 1 to stand out")
    rankrun.rank_process(2).send_signal(signal.SIGSTOP)
    assert "rank 2 (stopped):\n  exchange (" in rankrun("stacks", on="login").out


@pytest.mark.parametrize(("ending", "kind"), [("{}[0]", "exception"), ("sys.exit()", "early_exit")])
def test_a_rank_that_has_ended_and_cannot_exit_is_no_mere_hang(rankrun, ending, kind):
    stuck = f"import threading; threading.Thread(target=time.sleep, args=[999]).start(); {ending}"
    script = rankrun.write(
        "t.py",
        GLOO.replace("1:\n        write_checkpoint()\n    dist", f"1:\n        {stuck}\n    dist"),
    )
    rankrun("--nproc-per-node=2", "--preload=torch", "--hang-timeout=3s", script, "hang", code=124)
    assert (rankrun.cause["kind"], rankrun.cause["rank"]) == (kind, 1)
