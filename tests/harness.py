"""Drives the real binary as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("RANKRUN_BINARY", ROOT / "target/release/rankrun"))
# What scripts/setup installs.
DEV = Path(os.environ.get("RANKRUN_DEV", Path.home() / ".cache/rankrun-dev"))
PYTHON_BIN = Path(sys.executable).parent
PATIENCE = int(os.environ.get("RANKRUN_TEST_PATIENCE", 180))

both_slurms = pytest.mark.parametrize("cluster", ["24.11", "22.05"], indirect=True)


def lacking(what):
    """Skips a test that this machine cannot run. In CI nothing may be skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def dev_tool(path):
    """A file that scripts/setup installs."""
    if not (DEV / path).exists():
        lacking(f"{path} from scripts/setup")
    return DEV / path


def shared_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        if os.environ.get("RANKRUN_TEST_WITHOUT_DATA"):
            pytest.skip(f"needs ../shared/data/{name}")
        lacking(f"../shared/data/{name}")
    return path


def wait_until(condition, what, timeout=PATIENCE):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def named(name, processes):
    """Those of one name. One that ends meanwhile is passed over."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() == name:
                found.append(process)
    return found


class Started:
    """A command that runs in the background, with its output in files."""

    def __init__(self, argv, name, entered, **options):
        self.files = [name.with_suffix(".out"), name.with_suffix(".err")]
        with self.files[0].open("wb") as out, self.files[1].open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.popen = subprocess.Popen(argv, start_new_session=True, **streams | options)
        self.entered = entered
        self.code = None

    @property
    def out(self):
        return self.files[0].read_text(errors="replace")

    @property
    def err(self):
        return self.files[1].read_text(errors="replace")

    @property
    def process(self):
        process = psutil.Process(self.popen.pid)
        return wait_until(process.children, "the command")[0] if self.entered else process

    def signal(self, number):
        self.process.send_signal(number)

    def await_text(self, text, count=1):
        def seen():
            ended = self.popen.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, f"it ended without {text!r}:\n{self.out}\n{self.err}"
            return found

        wait_until(seen, repr(text))
        return self

    def wait(self, code=0):
        """`code=None` takes any exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.code = self.popen.wait(PATIENCE)
        shown = f"exit status {self.code}\n{self.out[-3000:]}\n{self.err[-6000:]}"
        assert self.code is not None and code in (None, self.code), shown
        return self


class Rankrun:
    """One test's folder, runs and processes. `on=HOST` runs a command on the cluster."""

    def __init__(self, folder, cluster=None):
        self.dir, self.cluster = Path(folder), cluster
        self.runs, self.started = self.dir / "runs", []
        self.mark = uuid.uuid4().hex
        (self.dir / ".output").mkdir()
        kept = ("HF_", "SSL_", "REQUESTS_", "CURL_", "LANG", "HOME", "RANKRUN_DEV")
        self.env = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        self.env |= {
            "PATH": f"{BINARY.parent}:{PYTHON_BIN}:/usr/local/bin:/usr/bin:/bin",
            "RANKRUN_RUNS": str(self.runs),
            "TEST_MARK": self.mark,
        }

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755)
        return path

    def spawn(self, *argv, env=None, on=None, **options):
        """Starts any command. A variable whose value is None is left out."""
        merged = self.env | (env or {})
        merged = {name: str(value) for name, value in merged.items() if value is not None}
        cwd = options.pop("cwd", self.dir)
        words = [*(self.cluster.enter(on, cwd) if on else []), *map(str, argv)]
        name = self.dir / ".output" / str(len(self.started))
        self.started.append(Started(words, name, bool(on), env=merged, cwd=cwd, **options))
        return self.started[-1]

    def start(self, *args, **options):
        return self.spawn(BINARY, *args, **options)

    def __call__(self, *args, code=0, **options):
        return self.start(*args, **options).wait(code)

    def json(self, command, *args, **options):
        return json.loads(self(command, "--json", *args, **options).out)

    def sbatch(self, script, *options, **more):
        """Submits shell text and gives the job's id. Its output goes to `slurm_output(id)`."""
        path = self.write(f"batch-{len(self.started)}.sh", "#!/bin/bash\n" + script)
        submitted = self.spawn("sbatch", "--parsable", *options, path, on="login", **more)
        return submitted.wait().out.strip()

    def slurm_output(self, job):
        path = self.dir / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def slurm_job(self, job):
        words = self.cluster.run("login", "scontrol", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def await_job(self, job):
        """Gives what `scontrol show job` says once the job has ended."""
        going = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED"}
        wait_until(lambda: self.slurm_job(job)["JobState"] not in going, f"the end of job {job}")
        return self.slurm_job(job)

    @property
    def run_dir(self):
        """The latest run's."""

        def begun():
            firsts = (path.open().readline() for path in self.runs.glob("*/events.jsonl"))
            return [json.loads(line)["run"] for line in firsts if line.endswith("\n")]

        return Path(max(wait_until(begun, "a run"), key=lambda run: run["started"])["dir"])

    @property
    def summary(self):
        return json.loads((self.run_dir / "summary.json").read_text())

    @property
    def cause(self):
        return self.summary["cause"]

    def events(self, kind):
        lines = (self.run_dir / "events.jsonl").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def log(self, rank, stream="out", attempt=0):
        path = self.run_dir / f"logs/attempt-{attempt}/rank-{rank}.{stream}"
        return path.read_text(errors="replace") if path.exists() else ""

    def processes(self):
        """The live processes that this test has caused, on any host."""
        hosts = self.cluster.pids.keys() - {"switch"} if self.cluster else []
        on_hosts = {process for host in hosts for process in self.cluster.processes(host)}

        def is_ours(process):
            try:
                is_agent = process in on_hosts and process.name() == "rankrun"
                is_marked = process.environ().get("TEST_MARK") == self.mark
                return (is_agent or is_marked) and process.status() != psutil.STATUS_ZOMBIE
            except psutil.Error:
                return False

        return [process for process in psutil.process_iter() if is_ours(process)]

    def rank_process(self, rank):
        """The main process of a rank of the latest attempt."""

        def started():
            events = self.events("rank_started")
            return [e for e in events if (e["rank"], e["attempt"]) == (rank, events[-1]["attempt"])]

        event = wait_until(started, f"rank {rank}")[0]
        if not self.cluster or event["host"] not in self.cluster.hosts:
            return psutil.Process(event["pid"])
        for process in self.cluster.processes(event["host"]):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if status.split("NSpid:")[1].split("\n")[0].split()[-1] == str(event["pid"]):
                    return process
        raise AssertionError(f"rank {rank} is not running")

    def await_no_survivor(self):
        wait_until(lambda: not self.processes(), "the job's processes to end", timeout=60)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for started in self.started:
            started.popen.wait()
