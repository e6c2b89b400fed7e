"""Imports modules into the preloading process, one at a time, and checks each."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
from typing import Any, Callable, Iterator

import rankrun_hazards as hazards
import rankrun_imports
from rankrun_imports import Unit, package_of

PR_SET_PDEATHSIG = 1
LONGEST_TRIAL_SECONDS = 120


@contextlib.contextmanager
def finding_gpus_through_nvml() -> Iterator[None]:
    """Keeps `torch.cuda.is_available()` from initialising CUDA, unless the user has chosen.

    The variable only reads as if it were set. So the ranks get it only if an import does set it.
    """
    kind: Any = type(os.environ)
    get = kind.get

    def get_with_default(environ: Any, key: str, default: Any = None) -> Any:
        return get(environ, key, "1" if key == "PYTORCH_NVML_BASED_CUDA_CHECK" else default)

    kind.get = get_with_default
    try:
        yield
    finally:
        kind.get = get


@contextlib.contextmanager
def searching(path: list[str], first_path: list[str]) -> Iterator[None]:
    """Has an import see `sys.path` as the program will have edited it by then."""
    before = list(sys.path)
    if path != first_path:
        sys.path[:] = path + [entry for entry in before if entry not in path]
    try:
        yield
    finally:
        if path != first_path:
            sys.path[:] = before + [entry for entry in sys.path if entry not in before + path]


def load(unit: str) -> None:
    name, _, taken = unit.partition(":")
    module = importlib.import_module(name)
    if taken and not hasattr(module, taken):
        importlib.import_module(f"{name}.{taken}")


def stamps(paths: list[str]) -> dict[str, int | None]:
    def stamp(path: str) -> int | None:
        try:
            return os.stat(path).st_mtime_ns
        except OSError:
            return None

    return {path: stamp(path) for path in paths}


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Imports make many objects and little garbage. What they ask of the collector holds afterwards."""
    real = gc.enable, gc.disable, gc.isenabled
    is_enabled, is_paused = gc.isenabled(), True

    def switch(enables: bool) -> None:
        nonlocal is_enabled
        is_enabled = enables
        if not is_paused:
            real[not enables]()

    gc.disable()
    vars(gc).update(
        enable=lambda: switch(True),
        disable=lambda: switch(False),
        isenabled=lambda: is_enabled if is_paused else real[2](),
    )
    try:
        yield
    finally:
        gc.enable, gc.disable, gc.isenabled = real
        # The collector would write to every object, and so copy its page into each rank.
        gc.freeze()
        is_paused = False
        switch(is_enabled)


class Loader:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order = order
        self.read: set[str] = set()
        self.loaded: list[Unit] = []
        self.opened: dict[int, str] = {}
        self.files_before = hazards.open_files()
        # An install changes its folder, and an edit its file.
        self.packages = stamps([path for path in sys.path if path.endswith("-packages")])
        self.sources: dict[str, int | None] = {}
        target = order["target"]
        folder = os.getcwd() if target[0] in ("-m", "-c") else os.path.realpath(target[0])
        # Python does this only after sitecustomize.
        self.first = [folder if os.path.isdir(folder) else os.path.dirname(folder)]
        self.first *= not getattr(sys.flags, "safe_path", False)
        self.first_path = self.first + sys.path
        self.program = self.read_program()
        if self.program.hidden_change:
            self.sources = stamps([os.path.join(folder, ".env") for folder in ["", *self.first]])

    def read_program(self) -> rankrun_imports.Program:
        before, sys.path[:] = list(sys.path), self.first_path
        try:
            importlib.invalidate_caches()
            return rankrun_imports.program(self.order["target"])
        finally:
            sys.path[:] = before

    def is_fresh(self) -> bool:
        known = {**self.packages, **self.sources}
        return stamps(list(known)) == known

    def is_left_out(self, name: str) -> bool:
        starts = tuple(other + end for other in self.order["left_out"] for end in ".:")
        return (name + ".").startswith(starts)

    def planned(self) -> tuple[list[Unit], list[str]]:
        """What the job names and the source shows, and the packages that come too late for that."""
        program, is_auto = self.program, "auto" in self.order["modules"]
        named = [name for name in self.order["modules"] if name != "auto"]
        late = [
            name
            for name in named
            if package_of(name) not in program.paths
            and (program.hidden_change or package_of(name) in program.after_barrier)
        ]
        wanted = [name for name in named if name not in late] + list(program.imports) * is_auto
        # A library would import these later, when the program has changed what they read.
        lazy = {} if program.hidden_change else rankrun_imports.LAZY
        names = dict.fromkeys(each for name in wanted for each in [name, *lazy.get(name, [])])

        def unit(name: str) -> Unit:
            is_lazy = any(name in names for names in rankrun_imports.LAZY.values())
            is_early = not is_lazy and package_of(name) in program.paths
            changed = program.imports.get(name, [] if is_early else list(program.set_before))
            path = program.paths.get(package_of(name), program.last_path)
            return Unit(name, is_named=name in named, changed=changed, path=path)

        units = [unit(name) for name in names if not self.is_left_out(name)]
        return units, list(dict.fromkeys(late + program.after_barrier * is_auto))

    @contextlib.contextmanager
    def importing(self) -> Iterator[Callable[[Unit], str | None]]:
        """Gives a function that imports one unit, and says why that was unsafe if it was."""
        sys.path[:0] = self.first
        first_path, seeds = list(sys.path), hazards.SeedWatch()

        def import_one(unit: Unit) -> str | None:
            is_plain = unit.path in (None, self.first_path)
            with searching(first_path if is_plain else unit.path or [], first_path):
                objection, failure = self.attempt(unit)
            self.opened = dict(hazards.open_files() - self.files_before)
            return objection or seeds.objection() or hazards.hazard(self.opened) or failure

        with without_collection():
            yield import_one
        seeds.stop()
        for entry in self.first:
            sys.path.remove(entry)
        paths = [vars(module).get("__file__") for module in hazards.loaded_modules()]
        own = [path for path in paths if isinstance(path, str) and rankrun_imports.is_own(path)]
        self.sources = {**stamps(own), **self.sources}

    def attempt(self, unit: Unit) -> tuple[str | None, str | None]:
        """Gives an objection to the import, and its failure."""
        read: set[str] = set()
        asked: list[object] = []
        failure = None
        native = [name for name in unit.changed if name.startswith(tuple(self.order["native"]))]
        native_before = native and hazards.native_modules()
        states = hazards.generator_states() if unit.after_seed else {}
        try:
            with hazards.watching_variables(read), finding_gpus_through_nvml():
                with hazards.watching_process_group(asked):
                    load(unit.name)
                self.loaded.append(unit)
        except BaseException as error:
            # A lazy part that this version lacks is no fault.
            if unit.is_named or unit.is_learned or not isinstance(error, ModuleNotFoundError):
                failure = f"importing it failed with {error!r:.200}"
        self.read |= read
        if unit.is_learned and native and hazards.native_modules() != native_before:
            read.update(native)
        if states and not states.items() <= hazards.generator_states().items():
            return "it draws random numbers after the program has set a seed", failure
        if asked and unit.after_group:
            return "it asks for the process group, which each rank makes for itself", failure
        return self.objection(read.intersection(unit.changed)), failure

    def objection(self, read_too_early: set[str]) -> str | None:
        if read_too_early:
            return f"the program sets {min(read_too_early)} before importing it; set that outside"
        if varying := sorted(self.read.intersection(self.order["varying"])):
            return f"it reads {varying[0]}, which differs between ranks or attempts"
        for variable, later in self.program.set_before.items():
            matters = variable in self.read or variable.startswith(tuple(self.order["native"]))
            if matters and not later.isdisjoint(sys.modules):
                return f"the program sets {variable} before importing it; set that outside"
        if self.order["target"][0] == "-m" and self.order["target"][1] in sys.modules:
            is_package = hasattr(sys.modules[self.order["target"][1]], "__path__")
            return None if is_package else "it imports the module that is to be run"
        return None

    def try_in_fork(self, units: list[Unit]) -> tuple[int, str | None]:
        """How many of `units` are safe, and why the next is not. This process imports none."""
        reader, writer = os.pipe()
        child = os.fork()
        if not child:
            try:
                os.close(reader)
                self.be_trial(units, writer)
            finally:
                os._exit(0)
        os.close(writer)
        said = b""
        with open(reader, "rb", buffering=0) as verdicts:
            while not said.endswith(b'"\n') and said.count(b"\n") < len(units):
                is_ready = select.select([verdicts], [], [], LONGEST_TRIAL_SECONDS)[0]
                more = verdicts.read(4096) if is_ready else b""
                said += more or b'"importing it crashed or did not end"\n'
        # The group holds whatever an import has started.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        whys = [json.loads(line) for line in said.splitlines()]
        return whys.count(None), whys[-1]

    def be_trial(self, units: list[Unit], verdicts: int) -> None:
        def tell(why: str | None) -> None:
            os.write(verdicts, json.dumps(why).encode() + b"\n")
            if why:
                os._exit(0)

        os.setpgid(0, 0)
        hazards.LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        # A CUDA context would take memory from the ranks that are running.
        if cuda := sys.modules.get("torch.cuda"):
            vars(cuda)["_lazy_init"] = lambda: tell("it initialises CUDA")
        self.files_before = hazards.open_files()
        with self.importing() as import_one:
            for unit in units:
                tell(import_one(unit))
