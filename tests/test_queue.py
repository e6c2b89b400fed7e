"""A run exists from its submission, and each command acts on the run that was meant."""

import json

import pytest

from harness import both_slurms, wait_until
from jobs import count_calls, job, seen

WAITS = "command: [sh, -c, 'echo step 3 loss 0.5; until [ -e go ]; do sleep 0.05; done; exit ${CODE:-0}']"


def submit(rankrun, *words):
    return rankrun.json("submit", *words, on="login")


def status(rankrun, *words):
    return rankrun.json("status", *words, on="login")


@both_slurms
def test_a_pending_run_is_known_and_can_be_followed(rankrun, cluster):
    job(rankrun, f"name: train\nvars: {{LR: 1, WD: 2}}\n{WAITS}")
    told = submit(rankrun, "job.yaml", "--begin=now+1hour", "LR=0.5", "CODE=7")
    for name in (told["job_id"], told["id"], told["run_dir"], "train", told["id"][-9:]):
        shown = status(rankrun, name)
        assert (shown["id"], shown["state"], shown["exit_code"]) == (told["id"], "pending", None)
    assert shown["queue"]["reason"] == "BeginTime" and shown["queue"]["expected_start"]
    assert "pending (BeginTime), expected to start" in rankrun("status", on="login").out
    assert rankrun.json("top", on="login")["state"] == "pending"
    assert "pending (BeginTime)" in rankrun("why", on="login").out
    rankrun("wait", "--timeout=0.2", on="login", code=124)
    rankrun("prune", "--keep=0", "--everywhere", on="login")

    logs, wait = (rankrun.start(*words, on="login") for words in (["logs", "-f"], ["wait"]))
    logs.await_text("pending (BeginTime)")
    cluster.run("login", "scontrol", "update", f"job={told['job_id']}", "starttime=now")
    logs.await_text("step 3")
    rankrun.write("go", "")
    logs.wait()
    assert f"job {told['job_id']}): failed" in wait.wait(7).out
    (row,) = rankrun.json("list", on="login")["runs"]
    assert (row["job_id"], row["loss"], row["exit_code"]) == (told["job_id"], 0.5, 7)
    assert row["settings"] == {"CODE": "7", "LR": "0.5"} and row["seconds"] > 0
    assert "CODE=7 LR=0.5" in rankrun("list", on="login").out


def test_stop_never_guesses_between_runs(rankrun, cluster):
    job(rankrun, WAITS)
    running = submit(rankrun, "job.yaml", "--set=name=old")
    wait_until(lambda: rankrun.events("rank_started"), "the rank")
    pending = submit(rankrun, "job.yaml", "--set=name=new", "--hold")
    for command in ("stop", "restart"):
        said = rankrun(command, on="login", code=2).err
        assert running["id"] in said and pending["id"] in said and "nothing was done" in said
    said = rankrun("stop", "new", on="login").out
    assert f"new (run {pending['id']}, job {pending['job_id']}) was pending" in said
    assert rankrun.await_job(pending["job_id"])["JobState"] == "CANCELLED"
    assert [status(rankrun, name)["state"] for name in ("new", "old")] == ["stopped", "running"]
    rankrun("wait", "new", on="login", code=143)
    assert rankrun("logs", "-f", "new", on="login", code=2).err.endswith("says why\n")
    assert f"job {running['job_id']}) is restarting" in rankrun("restart", on="login").out
    assert f"job {running['job_id']}) has stopped" in rankrun("stop", on="login").out
    assert "no run is pending or running" in rankrun("stop", on="login", code=2).err


@both_slurms
def test_jobs_that_never_started_have_an_outcome_and_one_call_finds_all(rankrun, cluster):
    job(rankrun, "")
    cancelled, *held = (submit(rankrun, "job.yaml", "--hold") for _ in range(4))
    refused = submit(rankrun, "job.yaml", "--set=slurm.nodes=1", "--nnodes=2")
    cluster.run("login", "scancel", cancelled["job_id"])
    rankrun.await_job(refused["job_id"])
    calls = count_calls(rankrun, "squeue", "scontrol", "sacct")
    rows = {row["id"]: row for row in rankrun.json("list", on="login")["runs"]}
    assert len(calls()) == 1
    assert (rows[cancelled["id"]]["state"], rows[cancelled["id"]]["exit_code"]) == ("stopped", 143)
    assert (rows[refused["id"]]["state"], rows[refused["id"]]["exit_code"]) == ("failed", 2)
    assert [rows[each["id"]]["queue"]["reason"] for each in held] == ["JobHeldUser"] * 3
    assert "the allocation has 1" in rankrun("why", refused["job_id"], on="login").out
    assert status(rankrun, cancelled["job_id"])["cause"]["kind"] == "cancelled" and not calls()
    assert len(rankrun.json("list", "--state=pending,failed", on="login")["runs"]) == 4


def test_a_job_that_slurm_has_forgotten_or_that_is_another_clusters(rankrun, cluster):
    job(rankrun, "")
    told = submit(rankrun, "job.yaml", "--hold", "--run-dir=mine")
    assert told["job_id"] in rankrun("submit", "job.yaml", "--run-dir=mine", on="login", code=2).err
    path = rankrun.dir / "mine/submission.json"
    record = json.loads(path.read_text())
    elsewhere = record["job"] | {"cluster": "other", "asked_from": "far"}
    path.write_text(json.dumps(record | {"job": elsewhere}))
    assert "does not answer" in status(rankrun, "mine")["queue"]["reason"]
    rankrun("stop", "mine", on="login", code=125)
    assert rankrun.slurm_job(told["job_id"])["JobState"] == "PENDING"
    path.write_text(json.dumps(record | {"job": record["job"] | {"id": "999999"}}))
    assert status(rankrun, "mine")["state"] == "stopped"
    rankrun("run", "job.yaml", "--run-dir=mine", on="login")
    assert status(rankrun, "mine")["state"] == "succeeded"


def test_a_requeued_run_is_pending_and_is_waited_for(rankrun, cluster):
    job(rankrun, "command: [sh, -c, '[ -n \"$SLURM_RESTART_COUNT\" ] || exec sleep 999']")
    job_id = submit(rankrun, "job.yaml")["job_id"]
    wait = rankrun.start("wait", job_id, on="login")
    wait_until(lambda: rankrun.events("rank_started"), "the rank")
    cluster.run("login", "scontrol", "requeuehold", job_id)
    wait_until(lambda: status(rankrun)["state"] == "pending", "the requeue")
    cluster.run("login", "scontrol", "release", job_id)
    assert "succeeded" in wait.wait().out


def test_after_chains_jobs(rankrun, cluster):
    job(rankrun, WAITS)
    good, bad = (submit(rankrun, "job.yaml", f"CODE={code}") for code in (0, 3))
    later = [submit(rankrun, "job.yaml", "--after", each["job_id"]) for each in (good, bad)]
    wait_until(lambda: status(rankrun, later[0]["id"])["queue"]["reason"] == "Dependency", "it")
    rankrun.write("go", "")
    rankrun("wait", good["id"], later[0]["id"], on="login")
    assert "Dependency" in rankrun("wait", later[1]["id"], on="login", code=143).out
    rankrun("wait", good["id"], bad["id"], on="login", code=3)
    for command in ("submit", "run"):
        said = rankrun(command, "job.yaml", "--after", bad["id"], on="login", code=2).err
        assert "has not succeeded" in said
    rankrun("run", later[0]["id"], "--after", good["id"], on="login")


@pytest.mark.parametrize("lead", [[], ["torchrun", "--rdzv_endpoint=gone:29500"]])
def test_submit_takes_a_torchrun_command_line(rankrun, cluster, lead):
    job(rankrun, "")
    flags = ["--nnodes", "2", "--time", "10", "--nproc_per_node=2", "--exclusive"]
    told = submit(rankrun, *lead, *flags, "report.py", "--time", "A=1")
    rankrun("wait", on="login")
    assert rankrun.slurm_job(told["job_id"])["TimeLimit"] == "00:10:00"
    assert (seen(rankrun, 3)["args"], seen(rankrun, 3)["host"]) == (["--time", "A=1"], "n2")


def test_a_recorded_run_takes_a_changed_setting(rankrun, cluster):
    text = """
        # WANDB_API_KEY: an-old-secret
        vars: {LR: 1, N: 1, OUT: "out-${LR}"}
        env: {HF_TOKEN: hf_0123456789}
        nodes: ${N}
        args: {--lr: "${LR}", --out: "${OUT}", --home: "${WHERE}", --batch: "${{ 8 * N }}"}
        when: [{if: "${N} > 1", args: {--many: true}}]
    """
    job(rankrun, text)
    rankrun("run", "job.yaml", "--max-restarts=4", "--", "last", env={"WHERE": "then"}, on="login")
    first = rankrun.run_dir
    (rankrun.dir / "job.yaml").unlink()
    rankrun.env |= {"HF_TOKEN": "hf_0123456789", "WHERE": "now"}
    submit(rankrun, first.name, "LR=0.5", "N=2")
    rankrun("wait", on="login")
    given = seen(rankrun, 1)
    assert " ".join(given["args"]) == "--lr 0.5 --out out-0.5 --home then --batch 16 --many last"
    assert given["env"].items() >= {"LR": "0.5", "HF_TOKEN": "hf_0123456789"}.items()
    assert given["env"]["TORCHELASTIC_MAX_RESTARTS"] == "4"
    rankrun("run", "job", "N=1", on="login")
    assert " ".join(seen(rankrun)["args"]) == "--lr 0.5 --out out-0.5 --home then --batch 8 last"
    kept = "".join(path.read_text() for path in rankrun.runs.glob("*/*.json"))
    assert "an-old-secret" not in kept and "hf_0123" not in kept


def test_a_changed_setting_is_refused_where_a_flag_has_overridden_it(rankrun):
    job(rankrun, "vars: {N: 1}\nprocs_per_node: ${N}")
    rankrun("run", "job.yaml", "--nproc-per-node=3")
    assert "procs_per_node" in rankrun("run", rankrun.run_dir, "N=2", code=2).err


def test_a_job_id_is_never_a_part_of_a_run_id(rankrun):
    rankrun("--no-python", "true")
    assert "no run has the job id" in rankrun("status", rankrun.run_dir.name[:4], code=2).err


def test_list_filters(rankrun):
    rankrun("--no-python", "true")
    rankrun("--no-python", "false", code=1)

    def names(*flags):
        return [run["name"] for run in rankrun.json("list", *flags)["runs"]]

    assert names("--name=tr*") == names("--state=succeeded") == ["true"]
    assert names("--since=1h") == names("--since=2020-01-31") == ["false", "true"]
    assert names("--before=1h") == names("--since=2999-01-01T12:00") == []
    assert "2026-01-31" in rankrun("list", "--since=yesterday", code=2).err


@pytest.mark.parametrize("words", [["cancel"], ["kill", "29"], ["trian.py"], ["--tee=3", "ls"]])
def test_a_word_that_is_no_command_and_no_file_starts_nothing(rankrun, words):
    rankrun(*words, code=2)
    assert not rankrun.runs.exists()


@pytest.mark.parametrize("name", ["attach", "check", "compare", "exec", "wait"])
def test_new_commands_yield_to_a_script(rankrun, name):
    rankrun.write(name, "print('the script')")
    assert rankrun(name).out == "the script\n"
