"""Learns what a program really imports: one rank writes a log, and the preloader remembers it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from types import FrameType
from typing import Any

from rankrun_imports import Unit, is_installed, is_own, is_standard, package_of, source_of


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def importer_of(frame: FrameType | None) -> str | None:
    """The file that asks for an import. `None` if it is part of an installed module's own import."""
    importer = None
    while frame:
        file = frame.f_code.co_filename
        is_main = frame.f_globals.get("__name__") == "__main__"
        if frame.f_code.co_name == "<module>" and not is_main and not is_own(file):
            return None
        if importer is None and not file.startswith("<frozen") and "/importlib/" not in file:
            importer = "__main__" if is_main else file
        frame = frame.f_back
    return importer


class Recorder:
    """A finder that finds nothing. It writes each line at once, since the rank may be killed."""

    def __init__(self, log: str, path: list[str]) -> None:
        self.log, self.path = log, path
        self.pid, self.folder, self.variables = os.getpid(), os.getcwd(), dict(os.environ)
        self.seeds = self.current_seeds()
        sys.meta_path.insert(0, self)

    def current_seeds(self) -> tuple[Any, bool]:
        generator = getattr(sys.modules.get("torch._C"), "default_generator", None)
        state = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        return generator and generator.initial_seed(), getattr(
            getattr(state, "_bit_generator", None), "_seed_seq", 0
        ) is None

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        # Learning must never fail the program.
        with contextlib.suppress(Exception):
            frame = sys._getframe(2)
            # Libraries also search for modules that they do not import.
            is_import = frame.f_code.co_name == "_find_and_load_unlocked"
            if (
                is_import
                and os.getpid() == self.pid
                and (importer := importer_of(frame))
                and os.getcwd() == self.folder
            ):
                self.write(name, importer)

    def write(self, name: str, importer: str) -> None:
        now = dict(os.environ)
        world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
        unit = Unit(
            name,
            changed=sorted({key for key, _ in now.items() ^ self.variables.items()}),
            path=None if sys.path[: len(self.path)] == self.path else list(sys.path),
            is_learned=True,
            by_program=importer == "__main__" or is_own(importer),
            after_seed=self.current_seeds() != self.seeds,
            after_group=getattr(world, "default_pg", None) is not None,
        )
        with open(self.log, "a") as log:
            log.write(json.dumps(unit._asdict()) + "\n")


class Memory:
    """What ranks have imported, in this run and in earlier ones, and whether each was safe to preload."""

    def __init__(self, order: dict[str, Any], folders: list[str], sources: object) -> None:
        # The names in a folder of packages hold their versions.
        installed = [sorted(set(os.listdir(folder)) - {"__pycache__"}) for folder in folders]
        self.order, self.packages = order, digest(installed)
        self.version = digest([order["arguments"], sources])
        self.units: dict[str, Unit] = {}
        # By name: an objection, or `None` for a unit that has been tried and is safe.
        self.verdicts: dict[str, str | None] = {}
        self.offset = 0
        key = digest(
            [
                sys.executable,
                os.getcwd(),
                order["target"],
                sys.argv[1:2] * (order["target"][0] == "-c"),
            ]
        )
        self.file = order["cache"] and os.path.join(order["cache"], f"{key}.json")
        self.skip_log()

    def recall(self) -> None:
        """Call it once the planned modules are loaded."""
        try:
            with open(self.file or "") as file:
                kept = json.load(file)
            units = [Unit(**unit) for unit in kept["units"] if kept["packages"] == self.packages]
            verdicts, is_same = dict(kept["verdicts"]), kept["version"] == self.version
        except (OSError, ValueError, KeyError, TypeError):
            return
        # After an edit, or with other arguments, the program may no longer want a package at all.
        for unit in units:
            if is_same or (not unit.by_program and package_of(unit.name) in sys.modules):
                self.units[unit.name] = unit
        self.verdicts = {name: why for name, why in verdicts.items() if name in self.units}

    def change_version(self, sources: object) -> None:
        self.version = digest([self.order["arguments"], sources])
        self.units = {name: unit for name, unit in self.units.items() if name in sys.modules}
        self.skip_log()

    def skip_log(self) -> None:
        with contextlib.suppress(OSError):
            self.offset = os.path.getsize(self.order["log"])

    def read_log(self) -> None:
        count = len(self.units)
        with contextlib.suppress(OSError, ValueError), open(self.order["log"], "rb") as log:
            log.seek(self.offset)
            for line in log.read().split(b"\n")[:-1]:
                self.offset += len(line) + 1
                unit = Unit(**json.loads(line))
                origin = source_of(package_of(unit.name), unit.path)
                if origin and (is_installed(origin) or is_standard(origin)):
                    by_program = unit.by_program and is_installed(origin)
                    self.units.setdefault(unit.name, unit._replace(by_program=by_program))
        if len(self.units) > count:
            self.save()

    def save(self) -> None:
        """Other nodes may share the file, so it is replaced whole. Without it, starts are only slower."""
        if not self.file:
            return
        units = [unit._asdict() for unit in self.units.values()]
        kept = {
            "packages": self.packages,
            "version": self.version,
            "units": units,
            "verdicts": self.verdicts,
        }
        partial = f"{self.file}.{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self.file), mode=0o700, exist_ok=True)
            with open(partial, "w") as file:
                json.dump(kept, file)
            os.replace(partial, self.file)
