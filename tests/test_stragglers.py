"""`rankrun slow`, and the search for stragglers that a job does by itself."""

import pytest

from harness import wait_until

TRAIN = """
    import os, time, torch, torch.distributed as dist
    def load():
        time.sleep(0.1 if os.path.exists(f"slow-{dist.get_rank()}") else 0)
    def save_checkpoint():
        time.sleep(0.1 if os.path.exists(f"saves-{dist.get_rank()}") else 0)
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    print("training", flush=True)
    while True:
        load()
        time.sleep(0.1)
        model(torch.ones(8)).sum().backward()
        save_checkpoint()
"""


def start(rankrun, *flags, ranks=2, **options):
    return rankrun.start(*flags, rankrun.write("train.py", TRAIN), **options).await_text(
        "training", ranks
    )


def test_a_job_finds_its_straggler_by_itself_and_on_request(rankrun, cluster):
    rankrun.write("slow-2", "")
    started = start(rankrun, "--hosts=n1,n2,n3", "--hang-timeout=1h", ranks=3, on="login")
    started.await_text("warning: straggler: rank 2 on n3 spends more time in load (train.py:3)")
    status = wait_until(
        lambda: (status := rankrun.json("status"))["stragglers"] and status, "the flag"
    )
    assert [
        (flag["kind"], flag["rank"]) for flag in status["flags"] if flag["kind"] == "slow_rank"
    ] == [("slow_rank", 2)]
    assert 'host="n3",rank="2"} 0.' in rankrun("status", "--prometheus").out
    assert "load (train.py:3)" in rankrun("report", "--output=-").out
    (found,) = rankrun.json("slow", "--seconds=3", on="login")["stragglers"]
    assert (found["rank"], found["host"], found["where"]) == (2, "n3", "load (train.py:3)")
    assert 0.25 < found["cost"] < 0.6 and found["always"]
    (rankrun.dir / "slow-2").rename(rankrun.dir / "saves-0")
    assert "No rank holds the others up" in rankrun("slow", "--seconds=3", on="login").out
    wait_until(lambda: not rankrun.json("status")["stragglers"], "the flag to go")
    assert started.popen.poll() is None


@pytest.mark.parametrize("has_py_spy", [True, False])
def test_a_plain_torchrun_command_is_watched_from_outside(rankrun, has_py_spy):
    rankrun.write("slow-0", "")
    if not has_py_spy:
        rankrun.write("bin/py-spy", "#!/bin/sh\nexit 1")
        rankrun.env["PATH"] = f"{rankrun.dir}/bin:{rankrun.env['PATH']}"
    start(rankrun, "--nproc-per-node=2")
    if has_py_spy:
        (found,) = rankrun.json("slow", "--seconds=3")["stragglers"]
        assert (found["rank"], found["where"]) == (0, "load (train.py:3)")
    else:
        assert "restart.stacks=true" in rankrun("slow", code=2).err


def test_a_script_named_slow_still_runs(rankrun):
    rankrun.write("slow", "print('mine')")
    assert rankrun("slow").out == "mine\n"
