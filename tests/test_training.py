"""Real PyTorch training on one node."""

import re

import pytest

from harness import ROOT

EXAMPLE = ROOT / "examples/ddp/train.py"


def test_the_example_learns_and_resumes(rankrun):
    first = rankrun("--nproc-per-node=2", EXAMPLE, "--steps=60").out
    second = rankrun("--nproc-per-node=2", EXAMPLE, "--steps=120").out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first + second)]
    assert losses[-1] < losses[0] / 3
    assert second.startswith("resumed from step 60\nstep 80 ")


def test_each_attempt_has_a_clean_rendezvous(rankrun):
    rankrun.write(
        "t.py",
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        total = torch.ones(1)
        dist.all_reduce(total)
        if attempt == 0 and dist.get_rank() == 1:
            os._exit(9)
        dist.barrier()
        print(attempt, total.item())
        """,
    )
    assert rankrun("--nproc-per-node=2", "--max-restarts=1", "t.py").out == "1 2.0\n" * 2
    assert rankrun.summary["attempts"] == 2


@pytest.mark.parametrize("flag", ["--preload=auto", "--hang-timeout=5m"])
def test_a_gloo_worker_that_is_still_busy_does_not_abort_a_finished_rank(rankrun, flag):
    rankrun.write(
        "t.py",
        """
        import hashlib, threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        store, busy = dist.distributed_c10d._get_default_store(), threading.Event()
        def in_the_worker(_):
            busy.set()
            # This takes the GIL again and again, as a worker does when it frees tensors.
            for _ in range(200):
                hashlib.pbkdf2_hmac("sha1", b"", b"", 5000)
            print("done")
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(in_the_worker)
            store.set("attached", "")
            busy.wait()
        else:
            store.wait(["attached"])
            dist.all_reduce(torch.ones(1))
        """,
    )
    assert rankrun("--nproc-per-node=2", flag, "t.py").out == "done\n"


@pytest.mark.parametrize("example", ["ddp", "tutorial"])
def test_an_example_stops_gloos_workers_before_it_exits(rankrun, example):
    threads = 'import os; os.system(f"cat /proc/{os.getpid()}/task/*/comm")'
    rankrun.write("t.py", (ROOT / f"examples/{example}/train.py").read_text() + threads)
    rankrun("--nproc-per-node=2", "t.py")
    assert "python" in rankrun.log(1) and "gloo" not in rankrun.log(1)


def test_the_restart_budget_is_kept(rankrun):
    say = "echo $TORCHELASTIC_RESTART_COUNT; exit 3"
    assert rankrun("--max-restarts=2", "--no-python", "sh", "-c", say, code=3).out == "0\n1\n2\n"
