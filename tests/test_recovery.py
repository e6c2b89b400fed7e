"""Restarts, spares, elastic jobs, deadlines, requeueing, and the owner's commands."""

import http.server
import json
import queue
import shlex
import sys
import threading

import pytest

from harness import BINARY, ROOT, wait_until
from programs import WAIT

# Runs until the file `go` exists.
UNTIL_GO = 'echo "up $(hostname) $RANK/$WORLD_SIZE"; until [ -e go ]; do sleep 0.05; done'
# Saves on USR1, and finishes once it has been resumed. This Slurm sends TERM to every process.
SAVER = """
    import os, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
    saved = "saved-" + os.environ["RANK"]
    if os.path.exists(saved):
        sys.exit(print("resumed", *sys.argv[1:]))
    print("training")
    signal.sigwait([signal.SIGUSR1])
    open(saved, "w").close()
"""


def seating(rankrun):
    return [
        [each["host"] for each in event["members"]] for event in rankrun.events("attempt_started")
    ]


def job_file(rankrun, code, more):
    rankrun.write("t.py", code)
    return rankrun.write("job.yaml", f"command: [python, t.py, '{{attempt}}']\n{more}")


def test_the_same_exception_twice_without_progress_stops(rankrun):
    code = "import sys; print('step', min(int(sys.argv[1]), 2) * 10); raise KeyError('x')"
    done = rankrun("run", job_file(rankrun, code, "restart: {max: 9}"), code=1)
    assert rankrun.summary["attempts"] == 4 and "same error came twice" in done.err


def test_arguments_for_restarts_and_back_off(rankrun):
    code = "import sys; print(*sys.argv[1:]); sys.exit(sys.argv[1] != '2')"
    more = "restart: {max: 2, backoff: 100ms, args: {--resume: latest}}"
    done = rankrun("run", job_file(rankrun, code, more))
    assert done.out == "0\n1 --resume latest\n2 --resume latest\n"
    assert "restart 2 of 2, in 100 ms" in done.err


def test_a_spare_replaces_a_node_that_reports_a_fault(rankrun, cluster):
    ecc = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered' >&2; exit 1"
    script = (
        f'[ "$(hostname)" != n1 ] || {{ {ecc}; }}; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 999'
    )
    rankrun("--hosts=n[1-3]", "--spares=1", "--no-python", "sh", "-c", script, on="login")
    assert seating(rankrun) == [["n1", "n2"], ["n3", "n2"]]


def test_a_submitted_job_outlives_a_node_that_loses_power(rankrun, cluster):
    text = f"nodes: 2\nrestart: {{spares: 1}}\ncommand: [sh, -c, {json.dumps(UNTIL_GO.replace('$', '$$'))}]"
    env = {"RANKRUN_LEASE": "4"}
    job = rankrun.json("submit", rankrun.write("job.yaml", text), on="login", env=env)["job_id"]
    wait_until(lambda: rankrun.log(1), "the first attempt")
    cluster.power_off("n2")
    wait_until(lambda: rankrun.log(1, attempt=1), "the second attempt")
    rankrun.write("go", "")
    wait_until((rankrun.run_dir / "summary.json").exists, "the end")
    assert seating(rankrun) == [["n1", "n2"], ["n1", "n3"]]
    assert rankrun.summary["state"] == "succeeded", job


def test_the_two_sides_of_a_partition_never_both_train(rankrun, cluster):
    # The lock is held for as long as any process of that rank lives.
    script = f"flock -n rank-$RANK sh -c {shlex.quote(UNTIL_GO)}"
    flags = ["--hosts=n[1-3]", "--spares=1", "--no-python"]
    job = rankrun.start(*flags, "sh", "-c", script, on="login", env={"RANKRUN_LEASE": "4"})
    job.await_text("up n2 1/2")
    cluster.plug("n2", False)
    job.await_text("up n3 1/2")
    rankrun.write("go", "")
    job.wait()
    # The node finds out that the job is over.
    cluster.plug("n2", True)
    rankrun.await_no_survivor()


def test_an_elastic_job_grows_and_shrinks(rankrun, cluster):
    flags = ["--nnodes=1:3", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=n1"]
    flags += ["--rdzv-conf=last_call_timeout=0", "--no-python", "sh", "-c", UNTIL_GO]
    first = rankrun.start(*flags, on="n1").await_text("up n1 0/1")
    second = rankrun.start(*flags, on="n2").await_text("up n2 1/2")
    third = rankrun.start(*flags, on="n3").await_text("up n3 2/3")
    second.process.terminate()
    third.await_text("up n3 1/2")
    rankrun.write("go", "")
    assert [job.wait(None).code for job in (first, second, third)] == [0, 143, 0]


def test_a_deadline_asks_for_a_checkpoint_and_is_no_success(rankrun):
    more = "procs_per_node: 2\ndeadline: {limit: 20s, margin: 16s}"
    rankrun("run", job_file(rankrun, SAVER, more), code=124)
    assert (rankrun.summary["state"], rankrun.cause["kind"]) == ("stopped", "deadline")
    assert len(list(rankrun.dir.glob("saved-*"))) == 2


@pytest.mark.parametrize("kind", ["deadline", "preempted"])
def test_checkpoint_requeue_and_continue_the_same_run(rankrun, cluster, kind):
    more = "nodes: 2\nslurm: {time: 10, exclusive: true}\ndeadline: {margin: 5m, requeue: true}"
    job = rankrun.json("submit", job_file(rankrun, SAVER, more), on="login")["job_id"]
    wait_until(lambda: rankrun.log(0) and rankrun.log(1), "training")
    if kind == "deadline":
        cluster.run("login", "scontrol", "update", f"JobId={job}", "TimeLimit=4")
    else:
        rankrun.sbatch("true", "-N3", "--exclusive", "--partition=urgent")
    wait_until(lambda: len(rankrun.events("run_ended")) == 2, "both parts of the run")
    assert rankrun.await_job(job)["JobState"] == "COMPLETED"
    assert rankrun.events("run_ended")[0]["summary"]["cause"]["kind"] == kind
    assert rankrun.log(1, attempt=1) == "resumed 1\n" and rankrun.summary["attempts"] == 2
    assert len(rankrun.json("list")["runs"]) == 1


def test_a_requeued_job_leaves_out_the_node_found_bad(rankrun, cluster):
    code = (
        "import socket; assert socket.gethostname() != 'n2', 'uncorrectable ECC error encountered'"
    )
    text = job_file(rankrun, code, "nodes: 2\ndeadline: {requeue: true}")
    job = rankrun.json("submit", text, on="login")["job_id"]
    wait_until(lambda: len(rankrun.events("run_ended")) == 2, "both parts of the run")
    assert rankrun.await_job(job)["ExcNodeList"] == "n2"
    assert seating(rankrun) == [["n1", "n2"], ["n1", "n3"]]


def test_a_job_whose_coordinator_was_killed_can_be_requeued(rankrun, cluster):
    code = "import sys, time; print('up'); time.sleep(999 if sys.argv[1] == '0' else 0)"
    job = rankrun.json("submit", job_file(rankrun, code, "nodes: 2"), on="login")["job_id"]
    wait_until(lambda: rankrun.log(1), "training")
    own = [each for each in cluster.processes("n1") if each.cmdline()[1:2] == ["run"]]
    own[-1].kill()
    assert rankrun.await_job(job)["ExitCode"] == "125:0"
    rankrun.await_no_survivor()
    assert rankrun.cause["kind"] == "node_lost"
    cluster.run("login", "scontrol", "requeue", job)
    wait_until(lambda: rankrun.events("run_ended"), "the end of the run")
    assert rankrun.await_job(job)["JobState"] == "COMPLETED" and rankrun.summary["attempts"] == 2


def test_slurms_time_limit_is_named(rankrun, cluster):
    job = rankrun.sbatch(f"rankrun --nnodes all {shlex.join(WAIT)}", "-N2", "--time=10")
    wait_until(lambda: rankrun.slurm_output(job).count("ready") == 2, "the ranks")
    cluster.run("login", "scontrol", "update", f"JobId={job}", "EndTime=now+1")
    assert rankrun.await_job(job)["JobState"] == "TIMEOUT"
    rankrun.await_no_survivor()
    assert (rankrun.cause["kind"], rankrun.summary["exit_code"]) == ("deadline", 124)


def test_restart_and_stop(rankrun):
    job = rankrun.start(*WAIT).await_text("ready")
    rankrun("restart")
    job.await_text("ready", 2)
    assert "has stopped" in rankrun("stop", rankrun.run_dir).out
    job.wait(143)
    assert (rankrun.cause["kind"], rankrun.summary["attempts"]) == ("cancelled", 2)
    assert "no run is pending or running" in rankrun("stop", code=2).err
    assert "not running" in rankrun("stop", rankrun.run_dir, code=2).err


def test_only_the_owner_steers(rankrun, cluster):
    run = cluster.local / "run"
    job = rankrun.start("--run-dir", run, *WAIT, on="n1").await_text("ready")
    cluster.run("n1", "sh", "-c", f"cp {BINARY} /dev/shm; mkdir -m 777 {run}/requests")
    cluster.dir.chmod(0o711)
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    refused = rankrun.spawn(*nobody, "/dev/shm/rankrun", "stop", run, on="n1").wait(2)
    assert "only the owner" in refused.err
    cluster.run("n1", *nobody, "sh", "-c", f"echo '\"stop\"' >{run}/requests/forged.ask")
    wait_until(lambda: not cluster.run("n1", "ls", run / "requests"), "the request to be dropped")
    rankrun("restart", run, on="n1")
    job.await_text("ready", 2)


def test_the_webhook_hears_of_the_restart_and_the_failure(rankrun):
    heard = queue.Queue()

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hooks/sesame"
        more = f"restart: {{max: 1}}\nnotify: {{webhook: '{url}'}}"
        done = rankrun("run", job_file(rankrun, "raise KeyError('<!channel>')", more), code=1)
        server.shutdown()
    restart, end = heard.get_nowait(), heard.get_nowait()
    assert (restart["event"], end["event"], end["cause"]["kind"]) == (
        "restart",
        "failed",
        "exception",
    )
    assert "KeyError: '&lt;!channel&gt;'" in end["text"]
    kept = "".join(p.read_text(errors="replace") for p in rankrun.runs.rglob("*") if p.is_file())
    unheard = rankrun("--no-python", "true", env={"RANKRUN_WEBHOOK": url}).err
    assert "webhook request failed" in unheard and "sesame" not in kept + done.err + unheard


@pytest.mark.timeout(900)
def test_a_short_fault_campaign(rankrun, cluster):
    words = [sys.executable, ROOT / "bench/faults.py", "--trials=24"]
    campaign = rankrun.spawn(*words, env={"RANKRUN_BINARY": BINARY})
    # Each trial gets the harness's patience, which the whole would exhaust on a busy machine.
    for trials in range(1, 25):
        campaign.await_text(" on rank ", trials)
    assert "| all |  | 24/24 | 24/24 |" in campaign.wait().out
