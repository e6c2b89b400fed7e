"""`rankrun exec` and `rankrun attach`."""

import os
import pty
import subprocess

import pytest

from harness import both_slurms, wait_until
from jobs import job

IDLE = """
    nodes: 2
    procs_per_node: 2
    workdir: work
    preload: json
    command: [python, -c, "import time; print('up'); time.sleep(999)"]
    hooks: {before: export HOOKED=$(hostname)}
    slurm: {gpus-per-node: 2}
"""
SHOW = ["sh", "-c", 'echo "$RANK $HOOKED $(hostname) $PWD $1"; exit $RANK', "-", "$(id) 'a b'"]

STOPS = """
    import os, pathlib, time

    def train(rank):
        secret = 6 * rank
        if rank == int(os.environ["STOPS"]):
            breakpoint()
            print("then", secret)
            pathlib.Path("done").touch()
        while not os.path.exists("done"):
            time.sleep(0.05)

    print("step 1")
    train(int(os.environ["RANK"]))
"""


def start(rankrun, way, text):
    job(rankrun, text)
    (rankrun.dir / "work").mkdir(exist_ok=True)
    if way == "slurm":
        return rankrun("submit", "job.yaml", on="login")
    flags = ["--hosts=n1,n2"] if way == "ssh" else ["--nnodes=1", "--nproc-per-node=4"]
    return rankrun.start("run", "job.yaml", *flags, on="login")


def typing(rankrun, text, *words, **options):
    with rankrun.write("typed", text).open() as stdin:
        return rankrun(*words, stdin=stdin, **options)


@pytest.mark.parametrize("way", ["here", "ssh", "slurm"])
def test_exec_runs_beside_a_rank(rankrun, cluster, way):
    start(rankrun, way, IDLE)
    wait_until(lambda: all(rankrun.log(rank) for rank in range(4)), "the ranks")
    hosts = ["login"] * 4 if way == "here" else ["n1", "n1", "n2", "n2"]
    lines = [f"{n} {host} {host} {rankrun.dir}/work $(id) 'a b'" for n, host in enumerate(hosts)]
    assert rankrun("exec", "--rank=3", "--", *SHOW, on="login", code=3).out == lines[3] + "\n"
    everywhere = rankrun("exec", "job", "--all", "--", *SHOW, on="login", code=None)
    assert sorted(everywhere.out.splitlines()) == [f"[rank {n}] {lines[n]}" for n in range(4)]
    assert everywhere.code != 0
    assert typing(rankrun, "echo $((RANK + 40))\n", "exec", "-r2", on="login").out == "42\n"
    assert "nonesuch" in rankrun("exec", "--", "nonesuch", on="login", code=127).err
    assert "only 0-3" in rankrun("exec", "--rank=4", "--", "true", on="login", code=2).err

    ours, theirs = pty.openpty()
    shell = rankrun.start("exec", "-r3", on="login", stdin=theirs, stdout=theirs)
    os.write(ours, b"test -t 0 && test -t 1 && exit $((RANK + 4))\n")
    shell.wait(7)
    assert rankrun.json("status", on="login")["state"] == "running"
    rankrun("stop", on="login")
    assert "is not running" in rankrun("exec", "job", "--", "true", on="login", code=2).err


@both_slurms
def test_exec_is_a_step_of_the_job_and_ends_with_it(rankrun, cluster):
    start(rankrun, "slurm", IDLE)
    wait_until(lambda: rankrun.log(3), "the ranks")
    busy = rankrun.start("exec", "-r3", "--", "sh", "-c", "echo busy; sleep 999", on="login")
    busy.await_text("busy")
    assert "rankrun-exec n2" in cluster.run("login", "squeue", "-h", "-s", "-o", "%j %N")
    rankrun("stop", on="login")
    busy.wait(None)
    rankrun.await_no_survivor()


def test_exec_reaches_a_held_job(rankrun):
    job(rankrun, "command: [sh, -c, 'exit 3']\nenv: {MINE: '{rank}'}\nrestart: {hold: 1h}")
    rankrun.start("run", "job.yaml").await_text("held for")
    wait_until(lambda: rankrun.events("held"), "the hold")
    assert rankrun("exec", "--", "printenv", "MINE").out == "0\n"


@pytest.mark.parametrize("way", ["here", "ssh", "slurm"])
def test_a_breakpoint_waits_for_attach(rankrun, cluster, way):
    rankrun.write("stops.py", STOPS)
    text = "nodes: 2\nprocs_per_node: 2\ncommand: [python, stops.py]\nenv: {STOPS: 3}\n"
    start(rankrun, way, text + ("preload: json" if way == "ssh" else ""))
    wait_until(lambda: rankrun.events("breakpoint"), "the breakpoint")
    assert "rank 3 waits in train (stops.py:" in rankrun("status", on="login").out
    assert "rank 3 does" in rankrun("attach", "--rank=1", on="login", code=2).err
    first = typing(rankrun, "p secret\nsecret = 7\n", "attach", "--rank=3", on="login")
    assert "stops.py" in first.out and "(Pdb) 18\n" in first.out
    second = rankrun.start("attach", on="login", stdin=subprocess.PIPE).await_text("(Pdb) ")
    second.popen.stdin.write(b"next\ncontinue\n")
    second.popen.stdin.flush()
    second.wait()
    rankrun("wait", on="login")
    assert rankrun.log(3) == "step 1\nthen 7\n"


def test_the_hang_timeout_pauses_and_a_forgotten_breakpoint_ends_the_job(rankrun):
    rankrun.write("stops.py", STOPS)
    limits = ["--hang-timeout=1s", "--set=restart.breakpoint_timeout=4s"]
    said = rankrun(*limits, "--nproc-per-node=2", "stops.py", env={"STOPS": 1}, code=1).err
    assert "rank 1 on" in said and "rankrun attach" in said and "nobody attached" in said
    assert (rankrun.cause["kind"], rankrun.cause["rank"]) == ("exception", 1)


def test_the_hang_timeout_goes_on_after_a_breakpoint(rankrun):
    rankrun.write("stops.py", "import time\nprint('step 1')\nbreakpoint()\ntime.sleep(999)")
    running = rankrun.start("--hang-timeout=1s", "stops.py").await_text("waits at a breakpoint")
    wait_until(lambda: rankrun.events("breakpoint"), "the breakpoint")
    typing(rankrun, "c\n", "attach")
    running.wait(124)


def test_a_torchrun_command_still_takes_debugger_commands_from_stdin(rankrun):
    rankrun.write("stops.py", STOPS)
    done = typing(rankrun, "p 6 * 7\nc\n", "stops.py", env={"STOPS": 0})
    assert "(Pdb) 42\n" in done.out and "then 0" in done.out
    rankrun("stops.py", env={"STOPS": 0, "PYTHONBREAKPOINT": "0"})
    assert not rankrun.events("breakpoint")
