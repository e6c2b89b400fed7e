"""Sweeps, here and as job arrays."""

import itertools
import re
import signal

import pytest

from harness import both_slurms, wait_until
from jobs import count_calls, job

TRIAL = """
    #!/bin/sh
    echo "$1 $2 $PWD" >>"$LOG/began"
    echo + >>"$LOG/at-once"
    for step in 1 2 3; do echo "step $step loss $((12 / step + $2))"; done
    [ ! -e "$LOG/hold" ] || until [ -e "$LOG/go" ]; do sleep 0.05; done
    echo - >>"$LOG/at-once"
    [ ! -e "$LOG/fail-$1-$2" ] || exit 5
"""
GRID = ["job.yaml", "--sweep", "LR=1e-4,3e-4", "--sweep", "SEED=1,2"]


@pytest.fixture
def began(rankrun):
    """Writes the job. Gives a function that takes the trials that have begun so far."""
    rankrun.write("code/trial.sh", TRIAL)
    text = (
        'name: tune\nworkdir: code\nvars: {LR: 1, WD: 0}\ncommand: [./trial.sh, "${LR}", "${SEED}"]'
    )
    job(rankrun, f"{text}\nenv: {{LOG: {rankrun.dir}}}\n")

    def take():
        path = rankrun.dir / "began"
        lines = path.read_text().splitlines() if path.exists() else []
        path.write_text("")
        return [line.split() for line in lines]

    return take


def test_run_goes_through_the_grid_and_repeats_only_what_failed(rankrun, began):
    failure = rankrun.write("fail-3e-4-1", "")
    assert "3 succeeded" in rankrun("run", *GRID, code=5).err
    assert [trial[:2] for trial in began()] == [
        [lr, seed] for lr in ("1e-4", "3e-4") for seed in "12"
    ]
    sweep = rankrun.json("status")
    assert (sweep["state"], sweep["counts"]) == ("failed", {"failed": 1, "succeeded": 3})
    assert "LR=3e-4 SEED=1" in rankrun("status", "tune").out
    rankrun("wait", sweep["id"], code=5)
    assert "is a sweep" in rankrun("logs", sweep["id"], code=2).err

    failure.unlink()
    assert "leaving out 3 of 4" in rankrun("run", *GRID, "--set=restart.max=1").err
    assert [trial[:2] for trial in began()] == [["3e-4", "1"]]
    assert rankrun.json("status")["counts"] == {"succeeded": 4}
    for words in (["WD=1"], ["--rerun"]):
        rankrun("run", *GRID, *words)
        assert len(began()) == 4
    rankrun("prune", "--keep=0")
    assert not list(rankrun.runs.iterdir())


def test_compare_and_the_report_set_runs_side_by_side(rankrun, began):
    rankrun("run", "job.yaml", "--sweep", "SEED=2,1", "--sweep", "NOTE=<b>,a b")
    header, *rows = rankrun("compare", "--best").out.splitlines()
    assert header.split() == ["RUN", "NOTE", "SEED", "STATE", "CAUSE", "TOOK", "STEP", "LOSS"]
    assert [row.split()[-1] for row in rows] == ["5", "5", "6", "6"]
    first, second, *_ = (run["id"] for run in rankrun.json("compare")["runs"])
    assert [run["settings"] for run in rankrun.json("compare", first, second)["runs"]] == [
        {"NOTE": "<b>"},
        {"NOTE": "a b"},
    ]
    for words, curves in (([], 4), ([first, second], 2)):
        page = rankrun("report", *words, "-o-").out
        assert page.count("<polyline") == curves and "<b>" not in page and "&lt;b&gt;" in page


def test_the_file_names_the_sweep_and_plan_shows_it(rankrun, began):
    with (rankrun.dir / "job.yaml").open("a") as file:
        file.write("sweep: {LR: [1e-4, 'a,b'], SEED: [1, 2, 3]}\n")
    assert "A sweep of 6 runs" in rankrun("plan", "job.yaml").out
    runs = rankrun.json("plan", "job.yaml", "SEED=7")["runs"]
    assert [run["plan"]["ranks"][0]["argv"][1:] for run in runs] == [["1e-4", "7"], ["a,b", "7"]]
    assert len(rankrun.json("plan", "job.yaml", "--sweep=SEED=1,2")["runs"]) == 4
    assert not rankrun.runs.exists()


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--sweep=X"], "LR=1e-4,3e-4"),
        (["--sweep=X=1,1"], "twice"),
        (["LR=1"], "both swept and set"),
        (["--run-dir=one"], "would be recorded in"),
        (["--set=checkpoints=out/${LR}"], "would share the checkpoints"),
        ([f"--sweep={name}={','.join(map(str, range(99)))}" for name in "XYZ"], "10000 runs"),
    ],
)
def test_a_sweep_that_cannot_be_meant_is_refused(rankrun, began, words, why):
    assert why in rankrun("run", *GRID, *words, code=2).err
    assert not began()


@pytest.mark.parametrize("way", ["stop", "term", "detach"])
def test_stopping_a_local_sweep_starts_no_further_run(rankrun, began, way):
    rankrun.write("hold", "")
    sweep = rankrun.start("run", *GRID, *["--detach"] * (way == "detach"))
    wait_until((rankrun.dir / "at-once").exists, "the first run")
    assert rankrun.json("status")["counts"] == {"pending": 3, "running": 1}
    assert "rankrun stop sweep-" in rankrun("stop", code=2).err
    if way == "term":
        sweep.signal(signal.SIGTERM)
    else:
        name = sweep.wait().out.strip() if way == "detach" else "tune"
        assert "3 pending runs cancelled, and 1 stopped" in rankrun("stop", name).out
    sweep.wait(0 if way == "detach" else 143)
    assert rankrun.json("status")["counts"] == {"stopped": 4} and len(began()) == 1
    rankrun.await_no_survivor()


@both_slurms
def test_a_submitted_sweep_is_an_array_with_one_snapshot(rankrun, cluster, began):
    failure = rankrun.write("fail-1e-4-2", "")
    words = [*GRID, "--set=snapshot=../copies", "--set=run_dir=../out/${LR}-${SEED}"]
    told = rankrun.json("submit", *words, on="login")
    (array,) = told["job_ids"]
    assert [run["job_id"] for run in told["runs"]] == [f"{array}_{task}" for task in range(4)]
    rankrun("wait", array, on="login", code=5)
    assert len({cwd for *_, cwd in began()}) == len(list(rankrun.dir.glob("copies/*"))) == 1
    assert rankrun.json("status", f"{array}_1", on="login")["exit_code"] == 5
    failure.unlink()
    assert "Submitted 1 run" in rankrun("submit", *words, "--follow", on="login").out
    assert [trial[:2] for trial in began()] == [["1e-4", "2"]]
    assert (rankrun.dir / "out/1e-4-2-2/summary.json").exists()


@pytest.mark.parametrize("more", [[], ["--set=run_dir=../out/{job_id}"]], ids=["array", "jobs"])
def test_the_limit_holds(rankrun, cluster, began, more):
    rankrun.write("hold", "")
    told = rankrun.json("submit", *GRID, "--sweep-limit=2", *more, on="login")
    assert len(told["job_ids"]) == (4 if more else 1)

    def is_at_the_limit():
        runs = rankrun.json("status", on="login")["runs"]
        reasons = [run.get("queue", {}).get("reason", "runs") for run in runs]
        held = [reason in ("JobArrayTaskLimit", "Dependency") for reason in reasons]
        return reasons.count("runs") == sum(held) == 2

    wait_until(is_at_the_limit, "two runs to wait for the other two")
    assert "Submitted 0 runs" in rankrun("submit", *GRID, *more, on="login").out
    rankrun.write("go", "")
    rankrun("wait", on="login")
    changes = [1 if sign == "+" else -1 for sign in (rankrun.dir / "at-once").read_text().split()]
    assert max(itertools.accumulate(changes)) <= 2 and len(began()) == 4


def test_a_thousand_trials_fit_small_arrays_and_stop_at_once(rankrun, cluster, began):
    assert re.search(r"MaxArraySize += 101", cluster.run("login", "scontrol", "show", "config"))
    rankrun.write("hold", "")
    calls = count_calls(rankrun, "sbatch", "squeue", "scancel")
    seeds = "SEED=" + ",".join(map(str, range(1000)))
    rankrun("submit", "job.yaml", "--sweep", seeds, "--sweep-limit=3", on="login")
    assert len(calls()) == 10
    wait_until(lambda: rankrun.json("status", on="login")["counts"].get("running") == 3, "three")
    assert {call.split()[0] for call in calls()} == {"squeue"}
    assert "997 pending runs cancelled, and 3 stopped" in rankrun("stop", "tune", on="login").out
    assert len(calls()) <= 3
    assert rankrun.json("status", on="login")["counts"] == {"stopped": 1000}
    wait_until(lambda: not cluster.run("login", "squeue", "-h"), "an empty queue")
