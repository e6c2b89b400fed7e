"""Restarts and stops that wait for a checkpoint, and jobs that are held after a failure."""

import pytest

from harness import wait_until
from jobs import job

# It takes a step whenever the test allows one, so the test knows what a restart repeats. A save
# cannot finish while the file `slow` exists.
TRAIN = """
    import os, signal, sys, time
    from pathlib import Path
    is_first, asked = os.environ["RANK"] == "0", []
    if "deaf" not in sys.argv:
        signal.signal(signal.SIGUSR1, lambda *_: asked.append(print("signalled")))
    step = int(os.environ.get("RANKRUN_CHECKPOINT", "-0").rsplit("-", 1)[1])
    print("begins at", step)
    while not Path("finish").exists():
        time.sleep(0.01)
        is_due = False
        if step < int(Path("allowed").read_text() or 0):
            step += 1
            print("step", step, "loss 1.0")
            is_due = step % 10 == 0
        if (is_due or asked) and is_first:
            folder = Path(f"out/checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            while Path("slow").exists():
                (folder / "data").write_text(str(time.time()))
                time.sleep(0.02)
            (folder / "DONE").touch()
        if asked and "exits" in sys.argv:
            sys.exit(int(sys.argv[-1]))
        asked.clear()
"""
SIGNAL = ", signal: USR1"


def start(rankrun, checkpoints="", words="", more="procs_per_node: 2", steps=3, **options):
    rankrun.write("t.py", TRAIN)
    rankrun.write("allowed", str(steps))
    text = f"command: python t.py {words}\ncheckpoints: {{dir: out, complete: {{file: DONE}}{checkpoints}}}\n{more}"
    return rankrun.start("run", job(rankrun, text), **options).await_text(f"step {steps} ", 2)


def finish(rankrun, started, step):
    started.await_text(f"begins at {step}\n", 2 if step else 4)
    rankrun.write("finish", "")
    return started.wait()


def hosts(rankrun):
    return [
        [member["host"] for member in event["members"]]
        for event in rankrun.events("attempt_started")
    ]


@pytest.mark.parametrize("words", ["", "exits 0", "exits 1"])
def test_a_restart_with_save_waits_for_the_checkpoint(rankrun, words):
    started = start(rankrun, SIGNAL, words)
    rankrun.write("slow", "")
    rankrun("restart", "--save")
    wait_until((rankrun.dir / "out/checkpoint-3/data").exists, "the save")
    assert rankrun.json("stacks")["ranks"] and not rankrun.events("attempt_ended")
    (rankrun.dir / "slow").unlink()
    started.await_text("begins at 3", 2)
    rankrun.write("allowed", "5")
    finish(rankrun, started.await_text("step 5", 2), 3)
    assert rankrun.summary["recovery"]["steps_repeated"] == 0 and "warning" not in started.err


def test_without_a_signal_the_next_checkpoint_is_awaited(rankrun):
    started = start(rankrun, steps=13)
    rankrun("restart", "--save")
    started.await_text("waiting for the next checkpoint")
    rankrun.write("allowed", "20")
    assert "signalled" not in finish(rankrun, started, 20).out


def test_a_signal_that_the_program_does_not_handle_costs_no_restart(rankrun):
    started = start(rankrun, SIGNAL, "deaf")
    rankrun("restart", "--save")
    assert "SIGUSR1 killed the ranks" in finish(rankrun, started, 0).err


@pytest.mark.parametrize("command", ["restart", "stop"])
def test_a_request_lets_a_save_finish(rankrun, command):
    rankrun.write("slow", "")
    started = start(rankrun, steps=10)
    wait_until((rankrun.dir / "out/checkpoint-10/data").exists, "the save")
    rankrun.start(command)
    started.await_text("waiting for the save of checkpoint-10")
    (rankrun.dir / "slow").unlink()
    finish(rankrun, started, 10) if command == "restart" else started.wait(143)
    assert (rankrun.dir / "out/checkpoint-10/DONE").exists()


def test_a_long_save_is_no_hang_and_one_that_is_cut_short_is_named(rankrun):
    rankrun.write("slow", "")
    more = "procs_per_node: 2\nrestart: {hang_timeout: 2s}\ndeadline: {limit: 7s, margin: 1s}"
    done = start(rankrun, more=more, steps=10).wait(124)
    assert rankrun.cause["kind"] == "deadline" and "signalled" not in done.out
    assert "checkpoint-10 was still being saved when the ranks were stopped" in done.err


def test_a_deadline_ends_the_job_as_soon_as_it_has_saved(rankrun):
    start(
        rankrun, more="procs_per_node: 2\ndeadline: {limit: 1h, margin: 3597s, signal: USR1}"
    ).wait(124)
    assert [event["checkpoint"]["name"] for event in rankrun.events("checkpoint_saved")] == [
        "checkpoint-3"
    ]


def test_requests_that_cannot_be_met_change_nothing(rankrun):
    started = rankrun.start("--no-python", "sh", "-c", "echo ready; sleep 999").await_text("ready")
    host = hosts(rankrun)[0][0]
    for flags, why in [
        (["--save"], "no `checkpoints` key"),
        (["--exclude=other"], "not one of its nodes"),
        ([f"--exclude={host}"], "--spares"),
    ]:
        assert why in rankrun("restart", *flags, code=2).err
    assert started.popen.poll() is None and len(hosts(rankrun)) == 1


WITH_SPARE = "nodes: 2\nprocs_per_node: 1\nrestart: {spares: 1}"


def test_a_host_is_replaced_on_request(rankrun, cluster):
    rankrun.write("t.py", TRAIN)
    rankrun.write("allowed", "3")
    path = job(
        rankrun,
        f"command: python t.py\ncheckpoints: {{dir: out, complete: {{file: DONE}}{SIGNAL}}}\n{WITH_SPARE}",
    )
    started = rankrun.start("run", path, "--hosts=n1,n2,n3", on="login").await_text("step 3", 2)
    rankrun("restart", "--save", "--exclude=n1", on="login")
    finish(rankrun, started, 3)
    assert hosts(rankrun) == [["n1", "n2"], ["n3", "n2"]]


@pytest.mark.parametrize("notice", ["drain", "gpu"])
def test_a_job_moves_off_a_node_that_needs_repair(rankrun, cluster, gpus, notice):
    rankrun.write("t.py", TRAIN)
    rankrun.write("allowed", "3")
    path = job(
        rankrun,
        f"command: python t.py\nmonitor: {{every: 200ms}}\ncheckpoints: {{dir: out, complete: {{file: DONE}}{SIGNAL}}}\n{WITH_SPARE}",
    )
    started = rankrun.spawn("salloc", "-N3", "rankrun", "run", path, on="login").await_text(
        "step 3", 2
    )
    if notice == "drain":
        cluster.run("login", "scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=repair")
    else:
        wait_until(lambda: list(rankrun.run_dir.glob("monitor/*n2*")), "a sample")
        gpus.set(0, "n2", xid=63)
    assert "moving to a spare, since n2" in finish(rankrun, started, 3).err
    assert hosts(rankrun) == [["n1", "n2"], ["n1", "n3"]]


def hold(rankrun, time="5m"):
    rankrun.write("t.py", "import pytest, os\nprint(os.getppid(), pytest.__name__)\nprnt('done')")
    started = rankrun.start(f"--hold={time}", "--preload=auto", "--max-restarts=1", "t.py")
    return started.await_text("held for")


def test_a_held_job_runs_the_edited_code(rankrun):
    started = hold(rankrun)
    status = wait_until(
        lambda: (status := rankrun.json("status"))["state"] == "held" and status, "the state"
    )
    assert "NameError" in status["cause"]["what"] and "cause: rank 0" in started.err
    assert rankrun.json("list")["runs"][0]["state"] == "held"
    rankrun("restart")
    started.await_text("held for", 2)
    assert len(rankrun.events("attempt_started")) == 4
    script = rankrun.dir / "t.py"
    script.write_text(script.read_text().replace("prnt", "print"))
    rankrun("restart")
    assert "done" in started.wait().out and rankrun.summary["state"] == "succeeded"


@pytest.mark.parametrize("ending", ["time", "stop", "signal"])
def test_a_held_job_ends_with_its_failure(rankrun, ending):
    started = hold(rankrun, "1s" if ending == "time" else "5m")
    if ending == "stop":
        rankrun("stop")
    elif ending == "signal":
        started.signal(15)
    started.wait(1)
    assert (rankrun.summary["state"], rankrun.cause["kind"]) == ("failed", "exception")
    rankrun.await_no_survivor()


def test_a_failed_hook_is_held_in_its_allocation(rankrun, cluster):
    path = job(
        rankrun, "nodes: 2\nprocs_per_node: 1\nhooks: {before: test -e fixed}\nrestart: {hold: 5m}"
    )
    job_id = rankrun.json("submit", path, on="login")["job_id"]
    wait_until(lambda: rankrun.events("held"), "the failure")
    rankrun.write("fixed", "")
    rankrun("restart", on="login")
    assert rankrun.await_job(job_id)["JobState"] == "COMPLETED"
