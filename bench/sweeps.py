"""Submits 1,000 trials to Slurm with `MaxArraySize=101`, beside one `sbatch` for each. It needs root."""

import time
from collections import defaultdict
from typing import Any

from measure import cluster_of, figure, ratio, table, wait_until, workplace

TRIALS, ROUNDS = 1000, 3
SWEEP = "SEED=" + ",".join(map(str, range(TRIALS)))
LOOP = f"for seed in $(seq {TRIALS}); do sbatch --hold --wrap 'python train.py'; done"
seconds: dict[str, list[float]] = defaultdict(list)


def timed(name: str, place: Any, *argv: str) -> None:
    began = time.monotonic()
    place.spawn(*argv, on="login").wait()
    seconds[name].append(time.monotonic() - began)


with cluster_of(2, slurm=True) as cluster:
    for _ in range(ROUNDS):
        with workplace(cluster) as place:
            place.write("train.py", "")
            place.write("job.yaml", 'command: [python, train.py, --seed, "${SEED}"]')
            timed("submit", place, "rankrun", "submit", "job.yaml", "--hold", "--sweep", SWEEP)
            timed("status", place, "rankrun", "status")
            timed("stop", place, "rankrun", "stop", "job")
            timed("sbatch", place, "sh", "-c", LOOP)
            cluster.run("login", "scancel", "--me")
            wait_until(lambda: not cluster.run("login", "squeue", "-h"), "an empty queue")
table(
    [f"{TRIALS} trials", "rankrun", "One sbatch for each", "Ratio"],
    [
        [
            "Submit",
            figure(seconds["submit"], "s"),
            figure(seconds["sbatch"], "s"),
            ratio(seconds["sbatch"], seconds["submit"]),
        ],
        *([f"`{name}`", figure(seconds[name], "s"), "-", "-"] for name in ("status", "stop")),
    ],
)
