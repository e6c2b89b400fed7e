"""`rankrun slow` on real DDP across hosts, with injected stragglers and without. It needs root.

The argument is the number of windows with a fault, and of clean ones.
"""

import contextlib
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from measure import PROGRAMS, cluster_of, table, wait_until, workplace
from warm_start import steps

WINDOWS = int(sys.argv[1]) if sys.argv[1:] else 100
# The hosts, the program's arguments, and the faults that each set-up can show.
SETUPS = [
    (2, ["6000", "0"], ["loader", "gc", "neighbour", "neighbour"]),
    (4, ["256", "0.04"], ["loader", "gc", "link", "link"]),
]
FUNCTIONS = {"loader": "load_batch ", "gc": "keep_statistics "}
draw, counts = random.Random(1), Counter[tuple[str, str]]()
costs: dict[str, list[float]] = {}


@contextlib.contextmanager
def injected(place: Any, kind: str, rank: int) -> Iterator[None]:
    host = f"n{rank + 1}"
    place.write("fault", f"{kind} {rank}")
    spin = ["taskset", "-c", rank, "python", "-c", "while True: pass"]
    neighbour = place.spawn(*spin, on=host) if kind == "neighbour" else None
    devices = ["eth0", "eth1"] * (kind == "link")
    for device in devices:
        place.cluster.run(
            host,
            "tc",
            "qdisc",
            "add",
            "dev",
            device,
            "root",
            "tbf",
            "rate",
            "150mbit",
            "burst",
            "16k",
            "latency",
            "1s",
        )
    yield
    for device in devices:
        place.cluster.run(host, "tc", "qdisc", "del", "dev", device, "root")
    if neighbour:
        neighbour.signal(9)
    place.write("fault", "")


def window(place: Any) -> tuple[list[Any], float]:
    """What `slow` found, and the steps a second meanwhile."""
    time.sleep(0.3)
    began, before = time.time(), len(steps(place))
    found = place.json("slow", on="login")["stragglers"]
    return found, (len(steps(place)) - before) / (time.time() - began)


def is_behind(place: Any, rank: int, since: float) -> bool:
    """Whether the ranks' own timers show that this one has worked longer, by 6% of the time or more."""

    def work(path: Any) -> float:
        lines = [line.split() for line in path.read_text().split("\n")[:-1]]
        return sum(float(seconds) for when, seconds in lines if float(when) >= since)

    own = place.dir / f"work-{rank}"
    others = statistics.median(work(path) for path in place.dir.glob("work-?") if path != own)
    return work(own) - others >= 0.06 * (time.time() - since)


def start(place: Any, hosts: int, arguments: list[str]) -> None:
    flags = [f"--hosts=n[1-{hosts}]", "--hang-timeout=1h"]
    place.start(
        *flags, PROGRAMS / "straggling.py", *arguments, on="login", env={"OMP_NUM_THREADS": 1}
    )
    wait_until(lambda: len(steps(place)) > 20, "training")


def campaign(place: Any, hosts: int, kinds: list[str]) -> None:
    rates = []
    for _ in range(WINDOWS // 2):
        began = time.time()
        found, rate = window(place)
        rates.append(rate)
        is_confirmed = bool(found) and all(is_behind(place, each["rank"], began) for each in found)
        counts["clean", "confirmed"] += is_confirmed
        counts.update([("clean", "windows"), *[("clean", "wrong")] * bool(found)])
        print("clean", hosts, round(rate, 1), is_confirmed, found, file=sys.stderr)
    for kind in itertools.islice(itertools.cycle(kinds), WINDOWS // 2):
        rank = draw.randrange(hosts)
        with injected(place, kind, rank):
            found, rate = window(place)
        is_right = [straggler["host"] for straggler in found] == [f"n{rank + 1}"]
        names_function = is_right and (found[0]["where"] or "").startswith(FUNCTIONS.get(kind, "?"))
        counts.update(
            [
                (kind, "windows"),
                (kind, "right" if is_right else "wrong" if found else "missed"),
                *[(kind, "function")] * names_function,
            ]
        )
        costs.setdefault(kind, []).append(1 - rate / statistics.median(rates))
        print(
            kind, rank, f"{costs[kind][-1]:.2f}", [each["what"] for each in found], file=sys.stderr
        )


def overhead(place: Any) -> float:
    """The loss of throughput while a window is open. The windows alternate with pauses of the same length."""
    place.write("no-saves", "")
    spans: dict[bool, list[float]] = {True: [], False: []}
    for is_watched in [True, False] * max(2, WINDOWS // 6):
        before = len(steps(place))
        place("slow", on="login") if is_watched else time.sleep(5)
        spans[is_watched] += [b[1] - a[1] for a, b in itertools.pairwise(steps(place)[before:])]
    return 1 - statistics.median(spans[False]) / statistics.median(spans[True])


with cluster_of(4, ssh=True) as cluster:
    for hosts, arguments, kinds in SETUPS:
        with workplace(cluster) as place:
            start(place, hosts, arguments)
            campaign(place, hosts, kinds)
            if hosts == 2:
                print(f"Throughput lost while a window is open: {overhead(place):.1%}\n")
            place("stop", "--now", on="login")
table(
    [
        "Fault",
        "Windows",
        "Measured cost",
        "Right rank or host",
        "Right function",
        "Missed",
        "Wrong or false alarm",
    ],
    [
        [
            kind,
            counts[kind, "windows"],
            f"{statistics.median(costs[kind]):.0%} ({min(costs[kind]):.0%} to {max(costs[kind]):.0%})"
            if kind in costs
            else "-",
            counts[kind, "right"],
            counts[kind, "function"] if kind in FUNCTIONS else "-",
            counts[kind, "missed"],
            counts[kind, "wrong"],
        ]
        for kind in [*costs, "clean"]
    ],
)
print(f"Alarms in clean windows that the ranks' own timers confirm: {counts['clean', 'confirmed']}")
