"""rankrun and torchrun with the same command line, program and faults. It needs root.

A trial is a job of gloo training on 2 hosts x 2 ranks with one fault. Both launchers get each trial in turn.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter, defaultdict
from typing import Any

from faults import (
    KINDS,
    NODE_FAULTS,
    PROGRAM,
    await_training,
    inject,
    prepare,
    undisturbed,
    weights,
)
from measure import cluster_of, table, wait_until, workplace

LAUNCHERS = ["rankrun", "torchrun"]
FLAGS = [
    "--nnodes=2",
    "--nproc-per-node=2",
    "--max-restarts=3",
    "--shutdown-timeout=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=n1",
    "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=3",
]
COLLECTIVE_TIMEOUT = 10
# From the fault to the job's end.
PATIENCE = 60
# torchrun cannot restart without it.
ENV = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def first_named(launcher: str, place: Any) -> int | None:
    """The rank that the launchers report first as failed."""
    if launcher == "rankrun":
        ended = place.events("attempt_ended")
        return (ended[0]["cause"] or {}).get("rank") if ended else None
    pattern = r"E\d+ (\S+) .* failed \(exitcode: \S+ local_rank: (\d)"
    named = [
        (at, 2 * node + int(local))
        for node in (0, 1)
        for at, local in re.findall(pattern, place.started[node].err)
    ]
    return min(named)[1] if named else None


def trial(
    cluster: Any, launcher: str, fault: str, seed: str, right: list[str]
) -> tuple[bool, bool]:
    """Whether the launcher named the rank, and whether the job ended with the right weights."""
    prepare(cluster)
    chance = random.Random(seed)
    with workplace(cluster) as place:

        def start(host: str) -> Any:
            return place.spawn(launcher, *FLAGS, PROGRAM, COLLECTIVE_TIMEOUT, on=host, env=ENV)

        jobs = [start("n1"), start("n2")]
        await_training(place)
        hosts = [(place.dir / f"rank-{rank}").read_text().split()[0] for rank in range(4)]
        # n1 serves the rendezvous, which torchrun cannot do without, so it is not taken away.
        rank = chance.choice(
            [rank for rank in range(4) if fault not in NODE_FAULTS or hosts[rank] == "n2"]
        )
        inject(place, fault, rank, chance)
        until = time.monotonic() + PATIENCE
        if fault in NODE_FAULTS:
            jobs[1] = start("n3")
        wait_until(lambda: not (place.dir / f"fault-{rank}").exists(), "the fault")
        place.write("finish", "")
        while time.monotonic() < until and any(job.popen.poll() is None for job in jobs):
            time.sleep(0.2)
        has_recovered = all(job.popen.poll() == 0 for job in jobs) and weights(place) == right
        if not has_recovered:
            print(*(job.err[-1500:] for job in jobs), sep="\n", file=sys.stderr)
        return first_named(launcher, place) == rank, has_recovered


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("faults", nargs="*", default=list(KINDS))
options = parser.parse_args()
tally: dict[tuple[str, str], Counter] = defaultdict(Counter)
with cluster_of(3, ssh=True) as cluster:
    right = undisturbed(cluster)
    for number in range(options.rounds):
        for fault in options.faults:
            for launcher in LAUNCHERS:
                is_named, has_recovered = trial(
                    cluster, launcher, fault, f"{number} {fault}", right
                )
                print(
                    time.strftime("%T"), launcher, fault, is_named, has_recovered, file=sys.stderr
                )
                for row in (fault, "All"):
                    tally[launcher, row].update(trials=1, recovered=has_recovered)
                    if fault not in NODE_FAULTS:
                        tally[launcher, row].update(of_ranks=1, named=is_named)


def scores(count: Counter) -> list[str]:
    named = f"{count['named']:d}/{count['of_ranks']}" if count["of_ranks"] else "-"
    return [named, f"{count['recovered']:d}/{count['trials']}"]


table(
    ["Fault", "rankrun: rank", "recovered", "torchrun: rank", "recovered"],
    [
        [fault, *scores(tally["rankrun", fault]), *scores(tally["torchrun", fault])]
        for fault in [*options.faults, "All"]
    ],
)
