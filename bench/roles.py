"""Jobs with roles over ssh: how soon they react, and whom they blame. It needs root.

With the argument `ray`, it starts Ray 50 times instead, as two jobs at once on the same three hosts.
"""

import random
import sys
import time
from collections import Counter
from typing import Any

from measure import ROOT, cluster_of, figure, table, wait_until, workplace

from casts import ROUTED, SERVER, TRAINER, RoleJob  # isort: skip

ROUNDS, TRIALS, RAY_PAIRS = 20, 100, 25
FAULTS = {
    "SIGKILL": "os.kill(os.getpid(), 9)",
    "SIGSEGV": "os.kill(os.getpid(), 11)",
    "exception": "raise KeyError",
    "exit code": "os._exit(3)",
    "exception, then a slow exit": "import atexit; atexit.register(time.sleep, 1); raise KeyError",
}
OF_SERVICES = {"exit 0": "os._exit(0)", "SIGSTOP": "os.kill(os.getpid(), 19)"}
RANKS = {"server": 2, "router": 1, "trainer": 2}
draw, counts = random.Random(1), Counter[tuple[str, str]]()


def note_survivors(place: Any) -> None:
    try:
        place.await_no_survivor()
    except AssertionError:
        counts["all", "left"] += 1


def start_delay(place: Any) -> float:
    job = RoleJob(place, "ssh")
    job.write(SERVER, "\ntrainer: {needs: [server], command: [date, +%s.%N]}")
    gate = place.write("wait.server", "")
    job.start("trainer.nodes=2")
    job.seen("server")
    # By then the probe has its longest pause.
    time.sleep(5 + draw.random())
    gate.unlink()
    started = [float(line.split()[1]) for line in job.launcher.wait().out.splitlines()[1:]]
    return (max(started) - float((place.dir / "listens.server").read_text())) * 1000


def exit_delay(place: Any) -> float:
    job = RoleJob(place, "ssh")
    job.write(SERVER, TRAINER)
    place.write("wait.server", "")
    job.start("trainer.nodes=2")
    job.seen("server")
    job.do("server", "Path('died').write_text(str(time.time())); raise MemoryError")
    job.launcher.popen.wait()
    return (time.time() - float((place.dir / "died").read_text())) * 1000


def start_chain(place: Any, *sets: str) -> tuple[Any, dict[tuple[str, int], Any]]:
    job = RoleJob(place, "ssh")
    job.write(SERVER, ROUTED, top="stop: {grace: 1s}")
    sizes = [f"{name}.procs_per_node={count}" for name, count in RANKS.items()]
    job.start(*sizes, "trainer.env.TIMEOUT=2", *sets)
    ranks = [(name, rank) for name, count in RANKS.items() for rank in range(count)]
    return job, {rank: job.seen(*rank) for rank in ranks}


def others_are_untouched(place: Any) -> bool:
    job, before = start_chain(place, "trainer.restart.max=1")
    job.do("trainer", FAULTS["SIGKILL"], draw.randrange(2))
    job.seen("trainer", other_than=before["trainer", 0])
    is_same = all(
        job.seen(*rank) == facts for rank, facts in before.items() if rank[0] != "trainer"
    )
    is_same &= set(job.order("stopping")) <= {"trainer"}
    job.finish()
    return is_same


def inject(place: Any) -> None:
    name = draw.choice(list(RANKS))
    kind, text = draw.choice(list((FAULTS | OF_SERVICES if name != "trainer" else FAULTS).items()))
    # Only a service's first rank answers requests, so no other would be missed.
    rank = 0 if kind == "SIGSTOP" else draw.randrange(RANKS[name])
    job, _ = start_chain(place)
    time.sleep(draw.random() / 4)
    job.do(name, text, rank)
    job.launcher.wait(None)
    is_right = (place.cause.get("role"), place.cause["rank"]) == (name, rank)
    counts.update(
        [(kind, "trials"), ("all", "trials"), *[(kind, "right"), ("all", "right")] * is_right]
    )
    if not is_right:
        print(name, rank, kind, place.cause, file=sys.stderr)


def ray_pair(place: Any) -> None:
    job = ROOT / "examples/ray/job.yaml"
    words = ["run", job, "--hosts=n[1-3]", "--set=forward_env=PATH"]
    for launcher in [place.start(*words, on="login") for _ in range(2)]:
        wait_until(lambda: launcher.popen.poll() is not None, "Ray")  # noqa: B023
        is_up = launcher.popen.returncode == 0 and "tasks ran on n1 n2 n3" in launcher.out
        counts["ray", "up"] += is_up
        if not is_up:
            print(launcher.out[-2000:], launcher.err[-3000:], file=sys.stderr)


with cluster_of(3, ssh=True) as cluster:

    def repeat(times: int, trial: Any) -> list[Any]:
        results = []
        for _ in range(times):
            with workplace(cluster) as place:
                results.append(trial(place))
                note_survivors(place)
        return results

    if sys.argv[1:] == ["ray"]:
        repeat(RAY_PAIRS, ray_pair)
        print(f"Ray came up and ran its tasks {counts['ray', 'up']} times of {2 * RAY_PAIRS}.")
    else:
        rows = [
            [
                "A server listens, to its dependant's last rank",
                figure(repeat(ROUNDS, start_delay), "ms"),
            ],
            [
                "A server dies while loading, to the launcher's exit",
                figure(repeat(ROUNDS, exit_delay), "ms"),
            ],
            [
                "Restarts that left the other roles untouched",
                f"{sum(repeat(ROUNDS, others_are_untouched))} of {ROUNDS}",
            ],
        ]
        table(["", "Result"], rows)
        repeat(TRIALS, inject)
        kinds = [*FAULTS, *OF_SERVICES, "all"]
        table(
            ["Fault", "Right role and rank"],
            [[kind, f"{counts[kind, 'right']}/{counts[kind, 'trials']}"] for kind in kinds],
        )
    print(f"Jobs that left a process behind: {counts['all', 'left']}")
