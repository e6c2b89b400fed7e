"""When a Slurm job is requeued, and which nodes it then does without."""

import shlex

import pytest

from harness import both_slurms, wait_until
from jobs import submit

SAVER = ["sh", "-c", "trap 'echo saved; exit' USR1; echo up; while :; do sleep 0.1; done"]


def job_file(rankrun, more, command=SAVER):
    return rankrun.write("job.yaml", f"command: {command}\nprocs_per_node: 1\n{more}")


def test_the_last_task_of_an_array_is_requeued_alone(rankrun, cluster):
    job_file(rankrun, "deadline: {limit: '${LIMIT}', margin: 2s, requeue: true, max_requeues: 1}")
    script = "LIMIT=1h; [ $SLURM_ARRAY_TASK_ID != 2 ] || LIMIT=4s\n"
    script += "exec rankrun run job.yaml LIMIT=$LIMIT --run-dir run$SLURM_ARRAY_TASK_ID"
    job = rankrun.sbatch(script, "--array=0-2")
    wait_until(lambda: rankrun.slurm_job(f"{job}_2")["Restarts"] == "1", "the requeue")
    assert [rankrun.slurm_job(f"{job}_{task}")["Restarts"] for task in (0, 1)] == ["0", "0"]


@pytest.mark.parametrize(
    ("cluster", "commands", "expected"),
    [
        ("24.11", "squeue", "saved"),
        ("24.11", "slow-scontrol", "saved"),
        ("24.11", "", "saved"),
        ("22.05", "squeue", "saved"),
        ("22.05", "", "may get no signal"),
    ],
    indirect=["cluster"],
)
def test_the_time_limit_is_learnt_in_any_way_there_is(rankrun, cluster, commands, expected):
    """The job's limit is a minute. Slurm 22.05 does not put it into the environment."""
    job_file(rankrun, "deadline: {margin: 45s}")
    script = "mkdir -p bin; ln -s /usr/bin/{sh,sleep} $(command -v rankrun) bin\n"
    if commands == "squeue":
        script += "ln -s /usr/bin/squeue bin; unset SLURM_JOB_END_TIME\n"
    elif commands:
        rankrun.write("bin/scontrol", '#!/bin/sh\nsleep 4; exec /usr/bin/scontrol "$@"')
        script += "unset SLURM_JOB_END_TIME\n"
    job = rankrun.sbatch(f"{script}PATH=$PWD/bin exec rankrun run job.yaml", "--time=1")
    wait_until(
        lambda: expected in rankrun.slurm_output(job).split("command:")[-1].split("\n", 1)[-1],
        expected,
    )


@pytest.mark.parametrize(
    "lack", ["bind: {nic: PHB}", "checks: {gpu_count: 9}", "checks: {run: ['false']}"]
)
@pytest.mark.parametrize("nodes", [1, 2])
def test_what_no_node_has_is_not_requeued(rankrun, cluster, lack, nodes):
    job_file(rankrun, f"nodes: {nodes}\ndeadline: {{requeue: true}}\n{lack}")
    job, _ = submit(rankrun, "job.yaml", state="FAILED")
    assert rankrun.cause["kind"] == "check_failed"
    assert (rankrun.slurm_job(job)["Restarts"], rankrun.slurm_job(job)["ExcNodeList"]) == (
        "0",
        "(null)",
    )


def await_exclusion(rankrun, job):
    wait_until(lambda: rankrun.slurm_job(job)["ExcNodeList"] != "(null)", "the exclusion")
    return rankrun.slurm_job(job)["ExcNodeList"]


@both_slurms
def test_every_node_that_fails_a_check_is_excluded(rankrun, cluster):
    check = shlex.quote("[ $(hostname) = n1 ]")
    job_file(rankrun, f"nodes: 3\ndeadline: {{requeue: true}}\nchecks: {{run: [{check}]}}")
    job = rankrun.json("submit", "job.yaml", on="login")["job_id"]
    assert await_exclusion(rankrun, job) in ("n[2-3]", "n2,n3")


def test_nodes_that_are_lost_together_are_all_excluded(rankrun, cluster):
    job_file(rankrun, "nodes: 3\ndeadline: {requeue: true}\nslurm: {no-kill: true}")
    job = rankrun.json("submit", "job.yaml", on="login", env={"RANKRUN_LEASE": "4"})["job_id"]
    wait_until(lambda: rankrun.log(1) and rankrun.log(2), "the ranks")
    cluster.power_off("n2")
    cluster.power_off("n3")
    assert await_exclusion(rankrun, job) in ("n[2-3]", "n2,n3")


def test_a_requeued_job_does_not_empty_what_it_has_written(rankrun, cluster):
    script = "ls out; touch out/saved; trap exit USR1; while :; do sleep 0.1; done"
    more = "dirs: {clean: [out]}\ndeadline: {limit: 4s, margin: 2s, requeue: true, max_requeues: 1}"
    job_file(rankrun, more, ["sh", "-c", script])
    rankrun.write("out/stale", "")
    rankrun.sbatch("exec rankrun run job.yaml")
    wait_until(lambda: len(rankrun.events("attempt_ended")) == 2, "the second attempt")
    assert (rankrun.log(0), rankrun.log(0, attempt=1)) == ("", "saved\n")
