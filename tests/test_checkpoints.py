"""Each attempt resumes from the newest complete checkpoint."""

import pytest

import kills
from harness import wait_until
from jobs import job, seen

# The files of a checkpoint, with `DONE` last.
SAVE = (
    "mkdir -p out/checkpoint-$1 && echo $2 > out/checkpoint-$1/data && touch out/checkpoint-$1/DONE"
)
MARKED = "checkpoints: {dir: out, match: checkpoint-*, complete: {file: DONE}%s}\n"
RESUME = 'args: {--resume: "{checkpoint}"}\n'


def save(rankrun, number, content="good", done=True):
    rankrun.write(f"out/checkpoint-{number}/data", content)
    if done:
        rankrun.write(f"out/checkpoint-{number}/DONE", "")


def resumed(rankrun):
    return [event.get("checkpoint", {}).get("name") for event in rankrun.events("attempt_started")]


@pytest.mark.parametrize("trainer", kills.TRAINERS)
def test_kills_in_the_saves_of_a_real_trainer(rankrun, trainer):
    killed, _, resumes = kills.campaign(rankrun, trainer, kills=3, steps=24)
    assert killed >= 2 and resumes >= 2


def test_the_argument_is_left_out_until_there_is_a_checkpoint(rankrun):
    path = job(rankrun, MARKED % "" + RESUME)
    done = rankrun("run", path, env={"RANKRUN_CHECKPOINT": "inherited"})
    assert seen(rankrun)["args"] == [] and "RANKRUN_CHECKPOINT" not in seen(rankrun)["env"]
    assert "holds no complete checkpoint" in done.err
    for number in (100, 9):
        save(rankrun, number)
    save(rankrun, 200, done=False)
    newest = f"{rankrun.dir}/out/checkpoint-100"
    assert rankrun.json("plan", path)["ranks"][0]["argv"][-2:] == ["--resume", newest]
    done = rankrun("run", path, "--preload=auto")
    assert seen(rankrun)["args"] == ["--resume", newest]
    assert seen(rankrun)["env"]["RANKRUN_CHECKPOINT"] == newest
    assert "checkpoint-200 is incomplete: it lacks DONE" in done.err
    assert rankrun.summary["recovery"]["resumed_from"] == "checkpoint-100"
    assert (rankrun.dir / "out/checkpoint-200/data").exists()


def test_a_command_decides_and_one_that_cannot_run_fails_the_job(rankrun):
    save(rankrun, 1)
    save(rankrun, 2, "bad")
    text = "checkpoints: {dir: out, complete: {run: '%s good \"$RANKRUN_CHECKPOINT/data\"'}}"
    rankrun("run", job(rankrun, text % "grep"))
    assert resumed(rankrun) == ["checkpoint-1"]
    failed = rankrun("run", job(rankrun, text % "grpe"), code=125)
    assert "cannot examine the checkpoints" in failed.err and "grpe" in failed.err


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("{match: a}", "checkpoints needs dir"),
        ("{dir: out, match: '../*'}", "a relative path"),
        ("{dir: out, match: '[a'}", "unclosed"),
        ("{dir: out, complete: DONE}", "write auto"),
        ("{dir: out, complete: {file: a, run: b}}", "write auto"),
        ("{dir: out, complete: {run: 'ls {checkpoint}'}}", "RANKRUN_CHECKPOINT"),
        ("{dir: out, signal: KILL}", "no program can save"),
    ],
)
def test_mistakes_are_refused(rankrun, text, error):
    assert error in rankrun("run", job(rankrun, f"checkpoints: {text}"), code=2).err


LOADS = """
    import os
    def load(path):
        assert open(path + "/data").read() == "good", "it is corrupt"
    load(os.environ["RANKRUN_CHECKPOINT"])
"""


@pytest.mark.parametrize("quarantine", [False, True])
def test_two_failures_to_load_fall_back(rankrun, quarantine):
    for number, content in enumerate(["good", "bad", "bad"]):
        save(rankrun, number, content)
    rankrun.write("t.py", LOADS)
    text = (
        MARKED % f", quarantine: {quarantine}"
        + "command: [python, t.py]\nrestart: {max: 9, backoff: 0s}"
    )
    assert "falling back" in rankrun("run", job(rankrun, text)).err
    assert resumed(rankrun) == [f"checkpoint-{number}" for number in (2, 2, 1, 1, 0)]
    assert (rankrun.dir / "out/checkpoint-2").exists() != quarantine
    assert len(list(rankrun.dir.glob("out/**/data"))) == 3


def test_a_job_does_not_start_afresh_over_a_checkpoint_that_it_cannot_load(rankrun):
    save(rankrun, 1, "bad")
    rankrun.write("t.py", LOADS)
    text = MARKED % ", quarantine: true" + "command: [python, t.py]\nrestart: {max: 9}"
    assert "no checkpoint is left" in rankrun("run", job(rankrun, text), code=1).err
    assert resumed(rankrun) == ["checkpoint-1"] * 2 and (rankrun.dir / "out/checkpoint-1").exists()


@pytest.mark.parametrize(
    "program",
    [
        "print('step 7'); load()",
        "import os; os.kill(os.getpid(), 9)",
        "print('step 7'); raise OSError('load')",
    ],
)
def test_other_failures_keep_the_checkpoint(rankrun, program):
    save(rankrun, 1)
    save(rankrun, 2)
    rankrun.write("t.py", program)
    rankrun(
        "run",
        job(rankrun, MARKED % "" + "command: [python, t.py]\nrestart: {max: 3, backoff: 0s}"),
        code=None,
    )
    assert set(resumed(rankrun)) == {"checkpoint-2"}


def test_files_and_layouts_as_their_libraries_write_them(rankrun):
    rankrun.write(
        "write.py",
        """
        import contextlib, os, numpy, orbax.checkpoint as ocp, safetensors.torch, torch
        state = {"a": torch.ones(1000), "b": torch.ones(1000)}
        for kind, write in [("pt", torch.save), ("safetensors", safetensors.torch.save_file)]:
            os.mkdir(kind)
            for number in (1, 2, 3):
                write(state, f"{kind}/{number}.{kind}")
            os.truncate(f"{kind}/2.{kind}", os.path.getsize(f"{kind}/2.{kind}") - 1)
            os.truncate(f"{kind}/3.{kind}", 0)
        # As an exception from a signal handler leaves it: a valid archive without the last tensor.
        class Interrupted:
            def __init__(self, archive): self.archive = archive
            def write_record(self, name, *rest):
                if name != "data/1": self.archive.write_record(name, *rest)
        with torch.serialization._open_zipfile_writer("pt/4.pt") as archive:
            torch.serialization._save(state, Interrupted(archive), __import__("pickle"), 2, False)
        with ocp.CheckpointManager(os.path.abspath("orbax")) as manager:
            for number in (1, 2):
                manager.save(number, args=ocp.args.StandardSave({"a": numpy.ones(3)}))
        os.rename("orbax/2", "orbax/2.orbax-checkpoint-tmp")
        """,
    )
    rankrun.spawn("python", "write.py").wait()
    for folder, name, torn in [
        ("pt", "1.pt", 3),
        ("safetensors", "1.safetensors", 2),
        ("orbax", "1", 1),
    ]:
        done = rankrun("run", job(rankrun, f"checkpoints: {{dir: {folder}, match: '*'}}"))
        assert resumed(rankrun) == [name] and done.err.count("warning") == torn


def test_a_copy_replaces_a_file_that_was_torn_while_it_was_overwritten(rankrun):
    rankrun.write(
        "t.py",
        """
        import os, time, zipfile
        if os.path.exists("out/ckpt.pt"):
            exit(print("loaded", zipfile.ZipFile("out/ckpt.pt").read("step").decode()))
        os.makedirs("out", exist_ok=True)
        with zipfile.ZipFile("out/ckpt.pt", "w") as archive:
            archive.writestr("step", "5")
        while not os.path.exists("out/.rankrun/copy"):
            time.sleep(0.01)
        os.truncate("out/ckpt.pt", 40)
        os.kill(os.getpid(), 9)
        """,
    )
    path = job(
        rankrun,
        "checkpoints: {dir: out, match: ckpt.pt, keep_copy: true}\ncommand: [python, t.py]\nrestart: {max: 1}",
    )
    done = rankrun("run", path)
    assert done.out == "loaded 5\n" and "the last complete copy takes its place" in done.err
    assert [file.stat().st_size for file in rankrun.dir.glob("out/.rankrun/*.aside")] == [40]


def test_the_summary_says_what_the_faults_cost(rankrun):
    rankrun.write(
        "t.sh",
        f"""
        save() {{ {SAVE}; }}
        first=$(( ${{RANKRUN_CHECKPOINT:+${{RANKRUN_CHECKPOINT##*-}}}} + 1 ))
        for step in $(seq $first 9); do
            sleep 0.03; echo "step $step loss 1.0"
            [ $step != 4 ] || {{ mkdir -p out/checkpoint-4; echo > out/checkpoint-4/early; sleep 0.1; save 4 good; }}
            [ $step$first != 71 ] || exit 3
        done
        exit 4
        """,
    )
    done = rankrun(
        "run", job(rankrun, MARKED % "" + "command: [bash, t.sh]\nrestart: {max: 1}"), code=4
    )
    recovery = rankrun.summary["recovery"]
    assert (recovery["resumed_from"], recovery["steps_repeated"]) == ("checkpoint-4", 3)
    assert 0 < recovery["goodput"] < 1 and recovery["save_seconds"] >= 0.09
    assert recovery["recommended_interval_seconds"] > 0
    assert "first: rank 0" in done.err and "exited with code 3 (exit_code)" in done.err
    assert "resumed from checkpoint-4, 3 steps repeated, goodput" in done.err


def test_all_nodes_get_one_choice_also_after_a_requeue(rankrun, cluster):
    rankrun.write(
        "t.sh",
        f"""
        save() {{ {SAVE}; }}
        echo "from ${{RANKRUN_CHECKPOINT##*/}}"
        [ -z "$RANKRUN_CHECKPOINT" ] || exit 0
        trap '[ $RANK != 0 ] || save 7 good' USR1
        while :; do sleep 0.05; done
        """,
    )
    text = (
        MARKED % ", signal: USR1"
        + "command: [bash, t.sh]\nnodes: 2\nprocs_per_node: 1\ndeadline: {limit: 60s, margin: 54s, requeue: true}"
    )
    job_id = rankrun.json("submit", job(rankrun, text), on="login")["job_id"]
    wait_until(lambda: len(rankrun.events("run_ended")) == 2, "both parts of the run")
    assert rankrun.await_job(job_id)["JobState"] == "COMPLETED"
    assert [rankrun.log(rank, attempt=1) for rank in (0, 1)] == ["from checkpoint-7\n"] * 2
