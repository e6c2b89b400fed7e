"""The fault campaign: real gloo training on 2 hosts x 2 ranks and a spare. It needs root.

A trial is one fault, at a random rank and moment. A job has eight in a row, one of which takes a
whole node, and must end with the weights of an undisturbed job.
"""

import argparse
import contextlib
import itertools
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from measure import PROGRAMS, cluster_of, figure, table, wait_until, workplace

PROGRAM = PROGRAMS / "faulty.py"
SIGNALS = {"SIGSEGV": "signal", "SIGKILL": "signal", "SIGSTOP": "hang"}
RANK_FAULTS = SIGNALS | {
    "exception": "exception",
    "exit code": "exit_code",
    "early exit": "early_exit",
    "CUDA out of memory": "cuda_oom",
    "ECC error": "gpu_fault",
    "host allocation": "host_oom",
    "shared memory": "shared_memory",
    "full disk": "disk_full",
    "missing module": "environment",
    "NaN loss": "bad_loss",
    "sleep": "hang",
    "GIL held": "hang",
}
NODE_FAULTS = dict.fromkeys(["power cut", "partition", "launcher killed"], "node_lost")
KINDS = RANK_FAULTS | NODE_FAULTS
PER_JOB = 8

Tally = dict[str, Counter]
# Seconds from each power cut to the next step.
RESUMED_AFTER: list[float] = []


def prepare(cluster: Any) -> None:
    cluster.restore()
    for host in cluster.nodes:
        cluster.run(host, "mount", "-o", "remount,size=8m", "/dev/shm")


def await_training(place: Any) -> None:
    running = place.dir / "running"
    running.unlink(missing_ok=True)
    wait_until(running.exists, "training")


def inject(place: Any, fault: str, rank: int, chance: random.Random) -> str:
    """Waits until the job trains, then a random while. Gives the host that it hits."""
    await_training(place)
    time.sleep(chance.uniform(0, 0.4))
    host, pid = (place.dir / f"rank-{rank}").read_text().split()
    cluster = place.cluster
    if fault in SIGNALS:
        cluster.run(host, "kill", f"-{fault}", pid)
    elif fault == "power cut":
        cluster.power_off(host)
    elif fault == "partition":
        cluster.plug(host, False)
    elif fault == "launcher killed":
        cluster.run(host, "kill", "-9", cluster.run(host, "ps", "-o", "ppid=", "-p", pid).strip())
    else:
        place.write("request", fault).rename(place.dir / f"fault-{rank}")
    return str(host)


def weights(place: Any) -> list[str]:
    return [path.read_text() for path in sorted(place.dir.glob("weights-?"))]


def start(place: Any, node_timeout: str | None = None) -> Any:
    flags = ["--hosts=n[1-3]", "--spares=1", "--nproc-per-node=2", "--max-restarts=99"]
    flags += ["--hang-timeout=2s", "--preload=torch"]
    return place.start(*flags, PROGRAM, 600, on="login", env={"RANKRUN_LEASE": node_timeout})


def undisturbed(cluster: Any) -> list[str]:
    with workplace(cluster) as place:
        place.write("finish", "")
        start(place).wait()
        return weights(place)


def rankrun_job(
    cluster: Any,
    faults: list[str],
    chance: random.Random,
    tally: Tally,
    right: list[str],
    node_timeout: str | None,
) -> None:
    prepare(cluster)
    with workplace(cluster) as place:
        job = start(place, node_timeout)

        def has_ended() -> bool:
            return job.popen.poll() is not None

        for number, fault in enumerate(faults):
            rank = chance.randrange(4)
            host = inject(place, fault, rank, chance)
            injected = time.monotonic()
            ended = wait_until(lambda n=number: place.events("attempt_ended")[n:], "its end")
            cause = ended[0]["cause"] or {}
            wanted = (KINDS[fault], None if fault in NODE_FAULTS else rank, host)
            is_right = (cause.get("kind"), cause.get("rank"), cause.get("host")) == wanted
            tally[fault].update(trials=1, right=is_right)
            verdict = "right" if is_right else cause
            print(f"{time.strftime('%T')} {fault} on rank {rank}: {verdict}", file=sys.stderr)
            wait_until(
                lambda n=number: place.events("attempt_started")[n + 1 :] or has_ended(),
                "a restart",
            )
            assert not has_ended(), f"the job gave up after {fault}:\n{job.err[-3000:]}"
            if fault == "power cut":
                await_training(place)
                RESUMED_AFTER.append(time.monotonic() - injected)
        place.write("finish", "")
        code = job.wait(None).code
        # An agent that is cut off has killed its ranks. It exits once it learns of the end.
        ranks = [it for it in place.processes() if it.environ().get("RANK")]
        for host in cluster.pids.keys() - {"switch"}:
            cluster.plug(host, True)
        with contextlib.suppress(AssertionError):
            place.await_no_survivor()
        orphans, is_equal = len(ranks) + len(place.processes()), weights(place) == right
        tally["jobs"].update(trials=1, equal=is_equal and code == 0, orphans=orphans)
        tally["jobs"].update(false_successes=code == 0 and not is_equal)
        for fault in faults:
            tally[fault].update(equal=is_equal and code == 0)


def shuffled(names: dict[str, str], chance: random.Random) -> Iterator[str]:
    while True:
        yield from chance.sample(list(names), len(names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--node-timeout", help="in the place of the default")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    ours: Tally = defaultdict(Counter)
    of_ranks, of_nodes = shuffled(RANK_FAULTS, chance), shuffled(NODE_FAULTS, chance)
    with cluster_of(3, ssh=True) as cluster:
        right = undisturbed(cluster)
        for _ in range(0, options.trials, PER_JOB):
            faults = [*itertools.islice(of_ranks, PER_JOB - 1), next(of_nodes)]
            rankrun_job(
                cluster, chance.sample(faults, PER_JOB), chance, ours, right, options.node_timeout
            )

    jobs = ours.pop("jobs", Counter())
    ours["all"] = sum(ours.values(), Counter())
    rows = [
        [fault, KINDS.get(fault, "")]
        + [f"{ours[fault][key]:d}/{ours[fault]['trials']}" for key in ("right", "equal")]
        for fault in [*KINDS, "all"]
    ]
    table(["Fault", "Kind", "Right rank and kind", "Recovered"], rows)
    print(
        f"rankrun's {jobs['trials']} jobs: {jobs['equal']} with equal weights, "
        f"{jobs['orphans']} orphans, {jobs['false_successes']} false successes"
    )
    print(f"From a power cut to the next step, on the spare: {figure(RESUMED_AFTER, 's')}")
    is_sound = jobs["equal"] == jobs["trials"] and not jobs["orphans"]
    return int(not is_sound or ours["all"]["right"] < 0.98 * ours["all"]["trials"])


if __name__ == "__main__":
    sys.exit(main())
