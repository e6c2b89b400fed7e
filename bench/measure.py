"""What the benchmarks share: the binary, a workplace, and figures as tables."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "bench/programs"
if "RANKRUN_BINARY" not in os.environ:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    os.environ["RANKRUN_BINARY"] = str(ROOT / "target/release/rankrun")
sys.path.append(str(ROOT / "tests"))

import harness  # noqa: E402
import testbed  # noqa: E402

BINARY: Path = harness.BINARY
Cluster = testbed.Cluster
wait_until = harness.wait_until


@contextlib.contextmanager
def workplace(cluster: Any = None) -> Iterator[Any]:
    """A folder to run commands in. What they leave running is ended."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        place = harness.Rankrun(folder, cluster)
        place.env["TMPDIR"] = folder
        try:
            yield place
        finally:
            place.close()


@contextlib.contextmanager
def cluster_of(nodes: int, ssh: bool = False, slurm: bool = False) -> Iterator[Any]:
    if lack := testbed.missing(ssh=ssh, slurm=slurm):
        sys.exit(f"this benchmark needs {lack}")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, nodes, ssh, slurm) as cluster:
        yield cluster


def pss_mib(processes: Iterable[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def figure(samples: Sequence[float], unit: str) -> str:
    """The median, with the least and the most."""
    if not samples:
        return "-"
    digits = 0 if statistics.median(samples) >= 100 else 1 if max(samples) >= 2 else 2
    low, middle, high = (f"{pick(samples):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{middle} {unit}" + (f" ({low} to {high})" if len(samples) > 1 else "")


def ratio(over: Sequence[float], under: Sequence[float]) -> str:
    return f"{statistics.median(over) / statistics.median(under):.1f}x" if over and under else "-"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
