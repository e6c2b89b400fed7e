"""Start and restart with 2 ranks and one core for each, beside torchrun."""

import os
import shutil
import signal
import time
from collections import defaultdict
from typing import Any

from measure import BINARY, PROGRAMS, figure, ratio, table, wait_until, workplace
from warm_start import OWN_STORE, first_step

ROUNDS = int(os.environ.get("ROUNDS", 5))
# Training runs for this long before each fault.
SETTLE_SECONDS = 3
FLAGS = ["--standalone", "--nproc-per-node=2"]
LAUNCHERS: dict[str, tuple[list[Any], dict[str, str]]] = {
    "ours": ([BINARY, "--preload=auto", *FLAGS], {}),
    "theirs": (["torchrun", *FLAGS], OWN_STORE),
}
# What `tiny.py` has imported by its first step.
BARE = "import torch, torch.distributed, torch._dynamo, time; print(time.time())"
figures: dict[tuple[str, str], list[float]] = defaultdict(list)


def start(place: Any, who: str, *words: Any) -> float:
    """Each start has an empty cache, so nothing is known from earlier runs."""
    (argv, env), began = LAUNCHERS[who], time.time()
    place.spawn(*argv, *words, env={**env, "XDG_CACHE_HOME": place.dir / "cache"})
    seconds = first_step(place, 0) - began
    time.sleep(SETTLE_SECONDS)
    return seconds


def exception_to_step(place: Any, attempt: int) -> float:
    place.write("raise-1", "")
    return first_step(place, attempt) - float((place.dir / "faulted").read_text())


def one_round(who: str) -> None:
    with workplace() as place:
        figures["start", who].append(start(place, who, "--max-restarts=2", PROGRAMS / "tiny.py"))
        killed = time.time()
        os.kill(int((place.dir / "pid-1").read_text()), signal.SIGKILL)
        figures["kill", who].append(first_step(place, 1) - killed)
    for row, program in [("raise", "tiny.py"), ("trainer", "trainer.py")]:
        with workplace() as place:
            start(place, who, "--max-restarts=2", PROGRAMS / program)
            figures[row, who].append(exception_to_step(place, 1))


def edit_and_run_again() -> None:
    with workplace() as place:
        for name in ("tiny.py", "steps.py"):
            shutil.copy(PROGRAMS / name, place.dir)
        script = place.dir / "tiny.py"
        right = script.read_text()
        script.write_text(right.replace("Linear", "Liner"))
        place.spawn(*LAUNCHERS["ours"][0], "--hold=5m", script)
        wait_until(lambda: place.events("held"), "the failure")
        time.sleep(SETTLE_SECONDS)
        script.write_text(right)
        began = time.time()
        place("restart")
        figures["edit", "ours"].append(first_step(place, 0) - began)


def bare_interpreter() -> None:
    with workplace() as place:
        began = time.time()
        figures["bare", "theirs"].append(
            float(place.spawn("python", "-c", BARE).wait().out) - began
        )


for _ in range(ROUNDS):
    for who in LAUNCHERS:
        one_round(who)
    edit_and_run_again()
    bare_interpreter()
rows = [
    ("SIGKILL to the next step", "kill", "kill"),
    ("Uncaught exception to the next step", "raise", "raise"),
    ("The same for Trainer, with imports in a function", "trainer", "trainer"),
    ("Command to first step", "start", "start"),
    ("The same, against one interpreter that only imports", "start", "bare"),
    ("`rankrun restart` of a held job after an edit, against a new torchrun", "edit", "start"),
]
pairs = [(name, figures[ours, "ours"], figures[theirs, "theirs"]) for name, ours, theirs in rows]
table(
    ["2 ranks, one core for each", "rankrun --preload auto", "torchrun", "Ratio"],
    [
        [name, figure(ours, "s"), figure(theirs, "s"), ratio(theirs, ours)]
        for name, ours, theirs in pairs
    ],
)
