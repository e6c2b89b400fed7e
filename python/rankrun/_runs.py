"""Starts and watches jobs through the rankrun binary and its JSON."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence, Union

Job = Union[str, "os.PathLike[str]", Mapping[str, Any]]


class Error(RuntimeError):
    """rankrun has refused a command. A job that fails is no error; see `Run.wait`."""


@dataclass(frozen=True)
class Cause:
    kind: str
    what: str
    rank: int | None
    host: str | None
    evidence: list[str]
    advice: str
    role: str | None = None


@dataclass(frozen=True)
class Status:
    state: str
    exit_code: int | None
    job_id: str | None
    run_dir: Path | None
    step: int | None
    loss: float | None
    cause: Cause | None
    json: dict[str, Any] = field(repr=False)
    """All that `rankrun status --json` prints."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("succeeded", "failed", "stopped", "lost")


def _binary() -> str:
    """The one of this wheel goes first, since its environment may not be active."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    found = shutil.which("rankrun", path=path)
    if not found:
        raise Error("the rankrun binary is neither beside this Python nor on PATH")
    return found


def _call(*words: str, any_status: bool = False) -> str:
    done = subprocess.run(
        [_binary(), *words], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if done.returncode and not (any_status and done.stdout):
        raise Error(done.stderr.decode(errors="replace").strip())
    return done.stdout.decode(errors="replace")


def _warn(said: str) -> None:
    for warning in said.split("rankrun: ")[1:]:
        if warning.startswith("warning: "):
            warnings.warn(warning[len("warning: ") :].strip(), stacklevel=3)


class Run:
    """A run or a sweep. It goes on when this object, or Python, has gone."""

    def __init__(self, id: str, launcher: subprocess.Popen[bytes] | None = None) -> None:
        self.id, self._launcher = id, launcher

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def status(self) -> Status:
        facts = json.loads(_call("status", "--json", "--", self.id))
        cause, progress = facts.get("cause"), facts.get("progress") or {}
        loss = progress.get("loss")
        return Status(
            state=facts["state"],
            exit_code=facts["exit_code"],
            job_id=facts.get("job_id"),
            run_dir=Path(facts["run_dir"]) if "run_dir" in facts else None,
            step=progress.get("step"),
            loss=None if loss is None else float(loss),
            cause=cause and Cause(**{name: cause.get(name) for name in Cause.__annotations__}),
            json=facts,
        )

    @property
    def cause(self) -> Cause | None:
        """Why it failed or was stopped. Each run of a sweep has its own."""
        return self.status().cause

    @property
    def runs(self) -> list[Run]:
        """The runs of a sweep, or else this one."""
        return [Run(each["id"]) for each in self.status().json.get("runs", [{"id": self.id}])]

    def wait(self, timeout: float | None = None) -> Status:
        """Waits for its end, whether it succeeds or not. The timeout is in seconds."""
        limit = [] if timeout is None else [f"--timeout={timeout:f}"]
        said = _call("wait", "--json", *limit, "--", self.id, any_status=True)
        if not json.loads(said)["ended"]:
            raise TimeoutError(f"{self.id} has not ended within {timeout} s")
        if self._launcher:
            self._launcher.wait()
        return self.status()

    def logs(
        self, rank: int | None = None, tail: int | None = None, role: str | None = None
    ) -> str:
        """The last attempt's output so far. With one rank, its lines have no prefix."""
        facts = self.status().json
        if all(each.get("attempt", 0) is None for each in facts.get("roles", [facts])):
            return ""
        options = {"rank": rank, "tail": tail, "role": role}
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        return _call("logs", *flags, "--", self.id)

    def stop(self, now: bool = False) -> None:
        """Stops or cancels it, unless it has ended. `now` kills the ranks at once."""
        try:
            _call("stop", *["--now"] * now, "--", self.id)
        except Error:
            if not self.status().has_ended:
                raise


def _as_text(value: object) -> str:
    """A job file spells switches in lower case."""
    return json.dumps(value) if isinstance(value, bool) else str(value)


@contextlib.contextmanager
def _words(
    job: Job, settings: Mapping[str, object] | None, flags: Sequence[str], after: Sequence[Run]
) -> Iterator[tuple[list[str], Path]]:
    """Gives the command's arguments, and a directory that lasts as long as its job file."""
    if isinstance(flags, str):
        raise TypeError("flags is a list of words, such as ['--time', '2:00:00']")
    with tempfile.TemporaryDirectory(prefix="rankrun-") as name:
        folder = Path(name)
        if isinstance(job, Mapping):
            # These two would be relative to the temporary file.
            paths = {key: job[key] for key in ("workdir", "extends") if key in job}
            paths = {key: path for key, path in paths.items() if str(path)[:1] not in "$~"}
            keys = {**job, **{key: os.path.abspath(path) for key, path in paths.items()}}
            job = folder / "job.yaml"
            job.write_text(json.dumps(keys, default=os.fspath, ensure_ascii=False), "utf-8")
        assignments = [f"{key}={_as_text(value)}" for key, value in (settings or {}).items()]
        earlier = [f"--after={each.id}" for each in after]
        yield [os.fspath(job), *assignments, *earlier, *flags], folder


def submit(
    job: Job,
    settings: Mapping[str, object] | None = None,
    *,
    after: Sequence[Run] = (),
    flags: Sequence[str] = (),
) -> Run:
    """Hands a job file, or a dict of its keys, to the scheduler, as `rankrun submit` does."""
    with _words(job, settings, flags, after) as (words, _):
        argv = [_binary(), "submit", "--json", *words]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise Error(said)
    _warn(said)
    return Run(json.loads(done.stdout)["id"])


def run(
    job: Job,
    settings: Mapping[str, object] | None = None,
    *,
    after: Sequence[Run] = (),
    flags: Sequence[str] = (),
) -> Run:
    """Starts a job as `rankrun run` does, and returns once it has begun. Its output is in `logs`."""
    with _words(job, settings, flags, after) as (words, folder), tempfile.TemporaryFile() as said:
        id_file = folder / "id"
        launcher = subprocess.Popen(
            [_binary(), "run", f"--id-file={id_file}", "--set=logs.console=none", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=said,
            start_new_session=True,
        )
        try:
            started = _await_start(launcher, id_file)
        except BaseException:
            launcher.terminate()
            raise
        # The launcher shares this file's position, so it is read without moving that.
        text = os.pread(said.fileno(), 1 << 20, 0).decode(errors="replace").strip()
    if not started:
        raise Error(text)
    _warn(text)
    return started


def _await_start(launcher: subprocess.Popen[bytes], id_file: Path) -> Run | None:
    pause = 0.01
    while True:
        has_ended = launcher.poll() is not None
        with contextlib.suppress(FileNotFoundError, Error):
            started = Run(id_file.read_text().strip(), launcher)
            if started.id and started.status().json["id"]:
                return started
        if has_ended:
            return None
        time.sleep(pause)
        pause = min(pause * 1.5, 1)


def find(name: str | os.PathLike[str]) -> Run:
    """The run or sweep of this directory, id, job id or name."""
    facts = json.loads(_call("status", "--json", "--", os.fspath(name)))
    try:
        _call("status", "--json", "--", facts["id"])
    except Error:
        # A run that is not in the user's list is known only by its directory.
        return Run(os.path.abspath(name))
    return Run(facts["id"])
