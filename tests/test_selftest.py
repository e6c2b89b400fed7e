"""`rankrun selftest`, with real PyTorch on CPUs."""

import json
import re
import signal
import venv
from pathlib import Path

import pytest

from harness import wait_until
from machines import GPU_BUSES

PASSED_ON_CPUS = {"pytorch", "training", "preload", "torchrun", "monitor"}
PASSED_ON_CPUS |= {"kill", "hang", "straggler", "host_oom", "host_illegal_access"}
NEEDS_GPUS = {"discovery", "gpu_count", "nccl_peers", "dirty_gpu", "gpu_monitor"}
NEEDS_GPUS |= {"gpu_oom", "gpu_illegal_access"}
RESULTS_ON_CPUS = dict.fromkeys(PASSED_ON_CPUS, "passed") | dict.fromkeys(NEEDS_GPUS, "not_checked")


@pytest.fixture(autouse=True)
def temporary_files_in_the_tests_directory(rankrun):
    rankrun.env |= {"TMPDIR": str(rankrun.dir), "CUDA_VISIBLE_DEVICES": ""}


def by_name(report):
    return {row["check"]: row for row in report["checks"]}


def assert_nothing_is_left(rankrun):
    assert not rankrun.processes()
    assert not list(rankrun.dir.glob("rankrun-selftest-*"))
    assert not rankrun.runs.exists()


def test_one_machine_passes_what_cpus_allow_and_names_the_rest(rankrun):
    # A variable that is meant for the user's own jobs must not reach the selftest's.
    out = rankrun("selftest", env={"PET_NPROC_PER_NODE": 3}).out
    rows = re.findall(r"^(\w+) +(passed|not checked|FAILED) +(.*)", out, re.M)
    assert {name: result.replace(" ", "_") for name, result, _ in rows} == RESULTS_ON_CPUS
    details = {name: detail for name, _, detail in rows}
    for launcher in ("training", "preload", "torchrun"):
        assert re.match(r"[\d.]+ s +[\d.]+ s ", details[launcher])
    assert "2 ranks over gloo" in details["training"]
    assert "cause hang on rank 1" in details["hang"]
    assert details["gpu_oom"] == "PyTorch sees no GPU"
    assert "10 passed, 0 failed, 7 not checked, on 1 node" in out
    assert_nothing_is_left(rankrun)


def test_an_allocation_is_checked_from_its_login_node(rankrun, cluster):
    command = ["salloc", "-N2", "-w", "n[2-3]", "rankrun", "selftest", "--json"]
    report = json.loads(rankrun.spawn(*command, on="login").wait().out)
    assert (report["format"], report["passed"], report["kept"]) == (1, True, None)
    assert (report["hosts"], report["backend"], report["ranks"]) == (["n2", "n3"], "gloo", 2)
    checks = by_name(report)
    assert {name: row["result"] for name, row in checks.items()} == RESULTS_ON_CPUS
    assert checks["torchrun"]["restart_seconds"] is not None
    assert_nothing_is_left(rankrun)


@pytest.mark.parametrize(
    ("change", "result", "detail"),
    [
        ("", "passed", "has 7 GPUs"),
        ("s/:35:/:36:/", "failed", '0000:35:00.0, NVIDIA H100" to rankrun'),
        ("/GPU-0007/d", "failed", "rankrun finds 7 GPUs and nvidia-smi 6"),
    ],
    ids=["agreement", "another bus id", "a missing GPU"],
)
def test_discovery_is_compared_with_nvidia_smi(rankrun, gpus, change, result, detail):
    """A cgroup withholds GPU 1, and only a MIG instance of GPU 3 is visible."""
    gpus.set(1, withheld=1)
    gpus.set(3, migs=1)
    allowed = [(f"GPU-{n:04}-0000", bus) for n, bus in enumerate(GPU_BUSES) if n != 1]
    csv = [f"{uuid}, 00000000:{bus:02X}:00.0, NVIDIA H100" for uuid, bus in allowed]
    listing = [f"GPU {n}: NVIDIA H100 (UUID: {uuid})" for n, (uuid, _) in enumerate(allowed)]
    listing.insert(3, "  MIG 1g.10gb     Device  0: (UUID: MIG-0003-0001)")
    rankrun.write("csv", "\n".join(csv))
    rankrun.write("listing", "\n".join(listing))
    script = f"#!/bin/sh\nif [ $1 = -L ]; then cat listing; else sed '{change}' csv; fi"
    smi = rankrun.write("bin/nvidia-smi", script)
    env = {
        "PATH": f"{smi.parent}:{rankrun.env['PATH']}",
        "CUDA_VISIBLE_DEVICES": "MIG-0003-0001",
        # Training then fails at once, which ends the selftest early.
        "GLOO_SOCKET_IFNAME": "missing0",
    }
    report = rankrun.json("selftest", env=env, code=125)
    checks = by_name(report)
    assert checks["discovery"]["result"] == result
    assert detail in checks["discovery"]["detail"]
    # The stand-in is no GPU to CUDA.
    assert checks["gpu_count"]["detail"].endswith("counts 1 visible GPU and PyTorch 0")
    assert checks["training"]["result"] == "failed" and "missing0" in checks["training"]["detail"]
    assert checks["kill"]["result"] == "not_checked"
    assert "missing0" in rankrun("why", Path(report["kept"]) / "plain").out


def test_a_python_without_pytorch_is_an_error_with_a_hint(rankrun):
    venv.create(rankrun.dir / "bare", symlinks=True)
    err = rankrun("selftest", env={"PYTHON_EXEC": "bare/bin/python"}, code=125).err
    assert re.search(r"error: .*No module named 'torch'", err)
    assert "hint: activate an environment that has PyTorch" in err
    (kept,) = rankrun.dir.glob("rankrun-selftest-*")
    assert f"kept in {kept}" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_signal_ends_its_launch_and_removes_its_files(rankrun, number):
    selftest = rankrun.start("selftest")
    logs = "rankrun-selftest-*/plain/logs/attempt-0/rank-1.out"
    wait_until(lambda: list(rankrun.dir.glob(logs)), "the ranks")
    selftest.signal(number)
    if number == signal.SIGINT:
        assert "stopped by SIGINT" in selftest.wait(130).err
    else:
        rankrun.await_no_survivor()
    assert_nothing_is_left(rankrun)
