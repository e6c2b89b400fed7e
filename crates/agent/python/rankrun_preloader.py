"""Imports modules once, and forks ranks that find them loaded.

It runs from sitecustomize, in an interpreter that was started with the ranks' own command line. A
forked rank simply returns, and Python goes on to run the program as it always does.

The agent and this process exchange lines of JSON. An import cannot be undone, so after one that
is unsafe this process says why and exits, and the agent starts another without that module.
"""

from __future__ import annotations

import array
import atexit
import ctypes
import gc
import importlib
import itertools
import json
import os
import signal
import socket
import sys
import tempfile
from typing import Any

from rankrun_exit import has_died_of_exception
from rankrun_hazards import LIBC, is_for_reading
from rankrun_imports import Unit, is_standard, package_of
from rankrun_learning import Memory, Recorder
from rankrun_loader import PR_SET_PDEATHSIG, Loader

PR_SET_NAME, PR_GET_NAME = 15, 16
SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}
MEMORY_MODES = {"prefer": 1, "strict": 2}


def send(peer: socket.socket, **message: object) -> None:
    peer.sendall(json.dumps(message).encode() + b"\n")


def receive(peer: socket.socket) -> tuple[Any, list[int]]:
    """One message with its descriptors. The process ends when the agent hangs up."""
    line, descriptors = b"", array.array("i")
    while not line.endswith(b"\n"):
        data, extras, _, _ = peer.recvmsg(1 << 16, socket.CMSG_SPACE(1024))
        if not data:
            os._exit(0)
        line += data
        for _, _, packed in extras:
            descriptors.frombytes(packed)
    return json.loads(line), list(descriptors)


def text(octets: str) -> str:
    """The agent sends bytes, one character for each, since they need not be UTF-8."""
    return os.fsdecode(octets.encode("latin-1"))


def reopen(descriptor: int) -> None:
    """Gives this process an offset of its own in a file."""
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, os.get_inheritable(descriptor))
    os.close(own)


class Preloader:
    def __init__(self, agent: socket.socket) -> None:
        self.agent, self.order = agent, receive(agent)[0]
        self.name = ctypes.create_string_buffer(16)
        LIBC.prctl(PR_GET_NAME, self.name)
        LIBC.prctl(PR_SET_NAME, b"rankrun-preload")
        # What imports print is printed again by each rank.
        self.printed = [tempfile.TemporaryFile(dir=self.order["scratch"]) for _ in (1, 2)]  # noqa: SIM115
        for number, file in enumerate(self.printed, 1):
            os.dup2(file.fileno(), number)
        self.loader = Loader(self.order)
        self.late: list[str] = []
        # What the source hides may differ from run to run, as a `.env` file does.
        if self.loader.program.hidden_change:
            self.order["cache"] = None
        learns = "auto" in self.order["modules"]
        folders = list(filter(os.path.isdir, self.loader.packages))
        self.memory = Memory(self.order, folders, self.loader.program.sources) if learns else None

    def load(self, units: list[Unit]) -> None:
        with self.loader.importing() as import_one:
            for unit in units:
                send(self.agent, importing=unit.name)
                if why := import_one(unit):
                    send(self.agent, unsafe=why)
                    os._exit(0)

    def load_learned(self, memory: Memory) -> None:
        """A unit that has not been tried is tried in a fork, since an import cannot be undone."""
        program = self.loader.program

        def is_due(unit: Unit) -> bool:
            parts = unit.name.split(".")
            names = [".".join(parts[: length + 1]) for length in range(len(parts))]
            is_unsafe = any(map(memory.verdicts.get, names)) or self.loader.is_left_out(unit.name)
            is_hidden = program.hidden_change and parts[0] not in program.paths
            return not (is_unsafe or is_hidden) and unit.name not in sys.modules

        def with_source(unit: Unit) -> Unit:
            changed = sorted({*unit.changed, *program.set_before})
            return unit._replace(
                changed=changed, after_seed=unit.after_seed or bool(program.barrier)
            )

        known = len(memory.verdicts)
        while units := [with_source(unit) for unit in memory.units.values() if is_due(unit)]:
            safe = list(itertools.takewhile(lambda unit: unit.name in memory.verdicts, units))
            if not safe:
                count, why = self.loader.try_in_fork(units)
                safe = units[:count]
                memory.verdicts.update((unit.name, None) for unit in safe)
                memory.verdicts.update((unit.name, why) for unit in units[count : count + 1])
            self.load(safe)
            # Some modules replace or remove themselves.
            memory.verdicts.update(
                (unit.name, "it does not stay loaded") for unit in safe if is_due(unit)
            )
        if len(memory.verdicts) > known:
            memory.save()

    def is_fresh(self) -> bool:
        """An edit of the program matters only if it changes what is imported, or what comes before."""
        before = self.loader.program
        if not self.loader.is_fresh():
            return False
        if before.is_current():
            return True
        after = self.loader.program = self.loader.read_program()
        if self.memory:
            self.memory.change_version(after.sources)
        is_chosen_at_run_time = any(unit.by_program for unit in self.loader.loaded)
        return after.plan() == before.plan() and not is_chosen_at_run_time

    def unfreeze(self) -> None:
        """Libraries expect their objects to be collected at exit. A quick exit needs only their files."""
        if self.loader.opened or not has_died_of_exception():
            gc.unfreeze()

    def report(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        packages = dict.fromkeys(package_of(unit.name) for unit in self.loader.loaded)
        files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in packages}
        verdicts = self.memory.verdicts if self.memory else {}
        learned = self.memory.units.values() if self.memory else ()
        warnings = [
            f"{unit.name} is not preloaded: {verdicts[unit.name]}"
            for unit in learned
            if unit.by_program and verdicts.get(unit.name)
        ]
        if late := [name for name in self.late if name not in sys.modules]:
            why = f"the program {self.loader.program.barrier} first"
            warnings.append(f"each rank imports {', '.join(late)} itself, since {why}")
        named = [package_of(name) for name in self.order["modules"]]
        ready = {
            "modules": [name for name in packages if name in named or not is_standard(files[name])],
            "read": sorted(self.loader.read),
            "warnings": warnings,
            "learns": self.memory is not None,
        }
        send(self.agent, ready=ready)

    def serve(self) -> None:
        """Returns only in a rank."""
        units, self.late = self.loader.planned()
        self.load(units)
        if self.memory:
            self.memory.recall()
            self.load_learned(self.memory)
        atexit.register(self.unfreeze)
        # A scheduler may signal every process of the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.report()
        while True:
            request, seats = receive(self.agent)
            if request == "fork" and (seat := self.fork(seats)) is not None:
                self.become_rank(socket.socket(fileno=seat))
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                return
            if request == "check":
                send(self.agent, fresh=self.is_fresh())
            elif request in ("learn", "remember") and self.memory:
                self.memory.read_log()
                if request == "learn":
                    self.load_learned(self.memory)
                self.report()

    def fork(self, seats: list[int]) -> int | None:
        """Forks twice, so that the ranks become the agent's children. Gives a rank its seat."""
        if between := os.fork():
            for seat in seats:
                os.close(seat)
            os.waitpid(between, 0)
            send(self.agent, fresh=True)
            return None
        for seat in seats:
            if os.fork():
                continue
            for other in set(seats) - {seat}:
                os.close(other)
            return seat
        os._exit(0)

    def become_rank(self, seat: socket.socket) -> None:
        self.agent.close()
        os.setsid()
        seat.sendall(b"%d\n" % os.getpid())
        LIBC.prctl(PR_SET_NAME, b"rankrun-standby")
        reseed()
        for descriptor in filter(is_for_reading, self.loader.opened):
            reopen(descriptor)
        rank, streams = receive(seat)
        # What others signalled while it stood by was meant for an earlier attempt.
        for number in signal.sigpending():
            if signal.sigwaitinfo([number]).si_pid == os.getppid():
                os.kill(os.getpid(), number)
        LIBC.prctl(PR_SET_NAME, self.name)
        importlib.invalidate_caches()
        LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for number, (stream, printed) in enumerate(zip(streams, self.printed), 1):
            os.dup2(stream, number)
            os.close(stream)
            with printed, open(number, "wb", closefd=False) as out:
                out.write(os.pread(printed.fileno(), 1 << 20, 0))
        stdout: Any = sys.__stdout__
        if not stdout.write_through:
            stdout.reconfigure(line_buffering=os.isatty(1))
        for name, value in rank["env"]:
            if value is None:
                os.environ.pop(text(name), None)
            else:
                os.environ[text(name)] = text(value)
        arguments = [text(word) for word in rank["arguments"]]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[len(sys.orig_argv) + 1 - len(sys.argv) :] = arguments
        sys.argv[1:] = arguments
        if rank["cpus"]:
            bind(rank["cpus"], rank["numa"], MEMORY_MODES.get(rank["memory"]))
        seat.close()
        if self.memory and rank["records"]:
            Recorder(self.order["log"], self.loader.first_path)


def reseed() -> None:
    """Python's own `random` does this by itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def bind(cpus: list[int], numa: int, mode: int | None) -> None:
    """After the fork, since an OpenMP runtime resets the affinity in its fork handler."""
    os.sched_setaffinity(0, cpus)
    if mode:
        nodes = (ctypes.c_ulong * 16)()
        nodes[numa // 64] = 1 << numa % 64
        failed = LIBC.syscall(SET_MEMPOLICY[os.uname().machine], mode, nodes, ctypes.c_ulong(1025))
        if failed and mode == MEMORY_MODES["strict"]:
            print(
                f"rankrun: cannot run on NUMA node {numa}: {os.strerror(ctypes.get_errno())}",
                file=sys.stderr,
            )
            os._exit(126)


def serve(descriptor: int) -> None:
    for name in ("hazards", "imports", "learning", "loader"):
        del sys.modules[f"rankrun_{name}"]
    os.set_inheritable(descriptor, False)
    Preloader(socket.socket(fileno=descriptor)).serve()
