"""Goodput of real training with checkpoints under one seeded schedule of faults, beside two peers.

Goodput is the share of the time in which the job took a step for the first time, so that it does not
depend on how fast the machine happens to be.
"""

import itertools
import random
import sys
import time

from measure import BINARY, PROGRAMS, table, workplace
from warm_start import OWN_STORE, steps

SECONDS, SEED = 180, int(sys.argv[1]) if sys.argv[1:] else 1
FAULTS = ["kill", "kill", "raise", "raise", "raise", "hang", "save"]
FLAGS = ["--standalone", "--nproc-per-node=2", "--max-restarts=100", PROGRAMS / "resuming.py"]
LAUNCHERS = {
    "rankrun --preload auto": ([str(BINARY), "--preload=auto"], {}),
    "rankrun": ([str(BINARY)], {}),
    "torchrun": (["torchrun"], OWN_STORE),
    "ft_launcher": (["ft_launcher", "--ignore-missing-fault-tol-cfg"], OWN_STORE),
}


def schedule() -> list[tuple[float, str]]:
    """One fault in each equal part of the run, after a first part without any."""
    draw, part = random.Random(SEED), SECONDS / (len(FAULTS) + 1)
    return [
        (
            (number + draw.random() / 2) * part,
            f"{kind}-{0 if kind == 'save' else draw.randrange(2)}",
        )
        for number, kind in enumerate(draw.sample(FAULTS, len(FAULTS)), 1)
    ]


def measure(name: str) -> list[object]:
    argv, env = LAUNCHERS[name]
    with workplace() as place:
        began = time.time()
        job = place.spawn(*argv, *FLAGS, env=env)
        for at, file in [*schedule(), (SECONDS, "end")]:
            time.sleep(max(0.0, began + at - time.time()))
            place.write(file, "")
        assert job.popen.poll() is None, job.err[-3000:]
        taken = steps(place)
        assert not [*place.dir.glob("*-[01]")], "a fault did not happen"
    furthest, useful, repeated = 0, 0.0, 0
    for (before, since), (step, until) in itertools.pairwise(taken):
        repeated += step <= furthest
        # The gap before a resumed attempt's first step is the restart.
        if step > furthest and step == before + 1 and until - since < 1:
            useful += until - since
        furthest = max(furthest, step)
    return [name, furthest, repeated, f"{useful / SECONDS:.0%}"]


table(
    [f"{len(FAULTS)} faults in {SECONDS} s", "Step reached", "Steps repeated", "Goodput"],
    map(measure, LAUNCHERS),
)
