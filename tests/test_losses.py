"""Nothing that a job has made is lost: its output, its last uploads, its outcome and its code."""

import contextlib
import gzip
import http.server
import json
import signal
import ssl
import subprocess
import threading

import pytest

from harness import BINARY, wait_until
from jobs import step_log


def test_past_a_gibibyte_logs_are_compressed_and_read_as_one(rankrun):
    lines, env = 1_100_000, {"RANKRUN_RUNS": None, "HOME": rankrun.dir}
    rankrun.write(
        "t.py",
        f"""
        import os, sys, time
        for line in range({lines}):
            sys.stdout.write(f"{{line:0999}}\\n")
        sys.stdout.flush()
        while not os.path.exists("go"):
            time.sleep(0.02)
        raise KeyError("last")
        """,
    )
    job = rankrun.start("t.py", env=env, stdout=subprocess.DEVNULL)
    runs = rankrun.dir / ".local/state/rankrun/runs"
    parts = wait_until(lambda: (found := list(runs.glob("*/logs/*/*.gz")))[3:] and found, "parts")
    rankrun.write("go", "")
    assert "dropped" not in job.wait(1).err
    start, end = map(int, parts[0].name.split(".")[2].split("-"))
    assert len(gzip.decompress(parts[0].read_bytes())) == end - start > 20 * parts[0].stat().st_size
    count = (
        f"{BINARY} logs --rank 0 | awk 'length == 999 && $0 + 0 == n {{ n++ }} END {{ print n }}'"
    )
    assert rankrun.spawn("sh", "-c", count, env=env).wait().out == f"{lines}\n"
    assert "KeyError" in rankrun("why", env=env).out
    rankrun.spawn("rm", "-r", runs).wait()


@pytest.mark.parametrize("hosts", [[], ["--hosts=n1"]])
def test_a_steps_log_has_no_limit(rankrun, cluster, hosts):
    rankrun.write("job.yaml", "command: ['true']\nhooks: {before: seq -f %099.0f 300000}")
    assert "is under steps/" in rankrun("run", "job.yaml", *hosts, on="login").err
    assert list(map(int, step_log(rankrun, "hooks.before").split())) == list(range(1, 300_001))


WORK = {
    "computing": "end = time.time() + 3\nwhile time.time() < end: pass",
    "writing": "for _ in range(6): print('.', flush=True); time.sleep(0.5)",
    "uploading": (
        "server = socket.create_server(('127.0.0.1', 0))\n"
        "peer = socket.create_connection(server.getsockname())\n"
        "peer.send(b'part'); time.sleep(4); peer.send(b'part')"
    ),
}


def leave(rankrun, work):
    rankrun.write("left.py", f"import socket, time\n{work}\nopen('finished', 'w')")
    return ["--no-python", "sh", "-c", "setsid python left.py &"]


@pytest.mark.parametrize(
    ("work", "launcher"), [*((work, "torch") for work in WORK), ("writing", "mpi")]
)
def test_what_successful_ranks_leave_at_work_may_finish(rankrun, work, launcher):
    rankrun(f"--launcher={launcher}", *leave(rankrun, WORK[work]))
    assert (rankrun.dir / "finished").exists() and "killed" not in rankrun.summary


@pytest.mark.parametrize(
    ("work", "limit", "was_busy"), [("time.sleep(999)", "1h", False), ("while 1: pass", "1s", True)]
)
def test_the_summary_names_what_was_killed(rankrun, work, limit, was_busy):
    done = rankrun(f"--set=stop.linger={limit}", *leave(rankrun, work))
    (killed,) = rankrun.summary["killed"]
    assert (killed["command"], killed["was_busy"]) == ("python left.py", was_busy)
    assert "left:  python left.py" in done.err
    rankrun.await_no_survivor()


def test_a_signal_ends_the_wait_for_what_was_left(rankrun):
    job = rankrun.start(*leave(rankrun, "while 1: pass")).await_text("stop.linger")
    job.signal(signal.SIGTERM)
    job.wait(143)
    rankrun.await_no_survivor()


def test_a_file_for_all_nodes_has_one_writer(rankrun, cluster):
    """Each host has a folder of its own at this path, which shows who wrote."""
    folder = cluster.local / rankrun.mark
    flags = ["--hosts=n1,n2", "--nproc-per-node=2", "--no-python", "seq", "5000"]
    rankrun(f"--set=logs.path={folder}/all.log", *flags, on="login")
    rankrun(f"--set=logs.path={folder}/{{host}}.log", *flags, on="login")
    assert sorted(map(int, cluster.run("login", "cat", folder / "all.log").split())) == sorted(
        [*range(1, 5001)] * 4
    )
    assert cluster.run("n2", "ls", folder) == "n2.log\n"


def test_the_outcome_is_synced_to_the_disk(rankrun):
    trace = ["strace", "-fy", "-e", "trace=fsync,fdatasync", "-o", "trace"]
    rankrun.spawn(*trace, BINARY, "--no-python", "true").wait()
    synced = (rankrun.dir / "trace").read_text()
    for name in ("/summary.json.partial", "/events.jsonl", ""):
        assert f"<{rankrun.run_dir}{name}>" in synced


@pytest.mark.parametrize("is_shared", [True, False])
def test_pytorchs_timeout_dumps_are_kept(rankrun, cluster, is_shared):
    rankrun.write(
        "t.py",
        """
        import ctypes, os
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        with open(getenv(b"TORCH_FR_DUMP_TEMP_FILE").decode() + os.environ["RANK"], "wb") as dump:
            dump.write(bytes(range(256)) * 20_000)
        """,
    )
    rankrun.write("job.yaml", "command: [python, t.py]")
    run = (rankrun.dir if is_shared else cluster.local) / rankrun.mark
    rankrun("run", "job.yaml", "--hosts=n1,n2", f"--run-dir={run}", on="login")
    rankrun.spawn("cp", "-r", run / "dumps", "kept", on="login").wait()
    for rank in (0, 1):
        dump = rankrun.dir / f"kept/attempt-0/nccl_trace_rank_{rank}"
        assert dump.read_bytes() == bytes(range(256)) * 20_000


@contextlib.contextmanager
def webhook(answers, certificate=None):
    """Answers each request with the next status and headers. Gives its address and the paths."""
    answers, paths = iter(answers), []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            paths.append(self.path)
            status, headers = next(answers)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}/a", paths
        server.shutdown()


@pytest.mark.parametrize(
    ("answers", "asked", "warning"),
    [
        ([(302, {"Location": "/login"})], ["/a"], "302, a redirect"),
        ([(308, {"Location": "/b"}), (200, {})], ["/a", "/b"], None),
        ([(429, {"Retry-After": "1"})] * 2 + [(204, {})], ["/a"] * 3, None),
        ([(503, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"})], ["/a"], "asks for a wait"),
        ([(500, {})] * 2, ["/a"] * 2, "500"),
    ],
)
def test_a_webhook_counts_as_told_only_if_it_says_so(rankrun, answers, asked, warning):
    with webhook(answers) as (url, paths):
        said = rankrun("--no-python", "true", env={"RANKRUN_WEBHOOK": url}).err
    assert paths == asked
    assert warning in said if warning else "warning" not in said


def test_a_webhook_may_have_a_certificate_of_the_sites_own(rankrun):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site"
    more = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    rankrun.spawn("sh", "-c", f"{make} {more} -keyout - >site.pem").wait()
    with webhook([(200, {})], rankrun.dir / "site.pem") as (url, paths):
        rankrun.env["RANKRUN_WEBHOOK"] = url
        assert "peer certificate" in rankrun("--no-python", "true").err
        assert (
            "warning" not in rankrun("--no-python", "true", env={"SSL_CERT_FILE": "site.pem"}).err
        )
    assert paths == ["/a"]


@pytest.mark.parametrize(
    ("command", "code"),
    [("submit --follow job.yaml", 3), ("run job.yaml", 3), ("doctor job.yaml", 125)],
)
def test_a_closed_pipe_changes_no_exit_status(rankrun, cluster, command, code):
    checks = "checks: {run: 'false'}" * command.startswith("doctor")
    rankrun.write("job.yaml", f"command: [sh, -c, 'seq 200000; exit 3']\n{checks}")
    rankrun.spawn(
        "bash", "-o", "pipefail", "-c", f"rankrun {command} 2>&1 | true", on="login"
    ).wait(code)


def test_a_command_that_only_prints_ends_quietly(rankrun):
    rankrun("--no-python", "seq", "200000")
    rankrun.write("t.py", "")
    for command in ("logs", "plan t.py", "--help", "list --json"):
        assert (
            rankrun.spawn("bash", "-o", "pipefail", "-c", f"rankrun {command} | true").wait().err
            == ""
        )


def test_the_code_that_each_attempt_ran_is_recorded(rankrun, cluster):
    rankrun.write("t.sh", "echo old\n")
    rankrun.write("job.yaml", "command: [sh, t.sh]")
    git = "git init -q && git add t.sh && git -c user.name=a -c user.email=a@b commit -qm a"
    commit = rankrun.spawn("sh", "-c", f"{git} && git rev-parse HEAD").wait().out.strip()
    for text, warnings in [("echo old\n", 0), ("echo new\n", 1)]:
        job = rankrun.json("submit", "job.yaml", "--hold", on="login")["job_id"]
        rankrun.write("t.sh", text)
        cluster.run("login", "scontrol", "release", job)
        with open(rankrun.await_job(job)["StdErr"]) as output:
            assert output.read().count(f"at submission it was commit {commit[:10]}") == warnings
        (code,) = rankrun.events("code_recorded")
        assert (code["commit"], bool(code["diff"])) == (commit, bool(warnings))
    assert "+echo new" in (rankrun.run_dir / "code/attempt-0.diff").read_text()


def test_prune_spares_a_jobs_files_in_folders_that_rankrun_uses_too(rankrun):
    rankrun("--verbose", "--no-python", "true")
    run = rankrun.run_dir
    own = {rankrun.write(run / name / "mine.log", "") for name in ("code", "debug", "dumps")}
    rankrun("prune", "--older-than=0s")
    assert {path for path in run.rglob("*") if path.is_file()} == own
