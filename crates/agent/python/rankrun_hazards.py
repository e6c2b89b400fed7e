"""Notices what an import does that a forked rank must not inherit, or that depends on the rank."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import pickle
import random
import stat
import sys
from typing import Any, Iterator

# jemalloc starts its thread again in a child.
FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
LIBC = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def watching_variables(read: set[str]) -> Iterator[None]:
    """Notes variables that are read by name. PyTorch copies them all, which is no such read."""
    kind: Any = type(os.environ)
    get, iterate, listed = kind.__getitem__, kind.__iter__, {}

    def watched_iterate(environ: Any) -> Iterator[str]:
        for name in iterate(environ):
            listed[id(name)] = name
            yield name

    def watched_get(environ: Any, name: str) -> Any:
        if id(name) not in listed and isinstance(name, (str, bytes)):
            read.add(os.fsdecode(name))
        return get(environ, name)

    kind.__getitem__, kind.__iter__ = watched_get, watched_iterate
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = get, iterate


@contextlib.contextmanager
def watching_process_group(calls: list[object]) -> Iterator[None]:
    """Notes whether an import asks if there is a process group. Here the answer is always no."""
    distributed: Any = sys.modules.get("torch.distributed")
    is_initialized = getattr(distributed, "is_initialized", None)
    if is_initialized is None:
        yield
        return

    def watched() -> Any:
        calls.append(None)
        return is_initialized()

    distributed.is_initialized = watched
    try:
        yield
    finally:
        distributed.is_initialized = is_initialized


def generator_states() -> dict[str, bytes]:
    """Of the global random generators that exist so far."""
    states = {"random": pickle.dumps(random.getstate())}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy.get_state())
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = bytes(generator.get_state().tolist())
    return states


def native_modules() -> int:
    files = (vars(module).get("__file__") for module in loaded_modules())
    return sum(isinstance(file, str) and file.endswith(".so") for file in files)


def loaded_modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]


class SeedWatch:
    """Notices an import that seeds a global generator. Merely drawing from one is harmless."""

    def __init__(self) -> None:
        self.seed, self.has_seeded_random = random.seed, False
        self.torch_seed = self.current_torch_seed()
        random.seed = self.note_seed  # type: ignore[assignment]
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        random.seed = self.seed
        sys.meta_path.remove(self)

    def note_seed(self, *args: Any, **options: Any) -> None:
        self.has_seeded_random = True
        self.seed(*args, **options)

    def current_torch_seed(self) -> int | None:
        generator = getattr(sys.modules.get("torch._C"), "default_generator", None)
        return generator.initial_seed() if generator else None

    def find_spec(self, *_: Any, **__: Any) -> None:
        """PyTorch imports much after it has made its generator, so this sees the first seed."""
        if self.torch_seed is None:
            self.torch_seed = self.current_torch_seed()

    def objection(self) -> str | None:
        # Seeding makes NumPy's generator forget the entropy that it began with.
        state = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        has_seeded_numpy = getattr(getattr(state, "_bit_generator", None), "_seed_seq", 0) is None
        has_seeded_torch = self.current_torch_seed() != self.torch_seed
        if self.has_seeded_random or has_seeded_numpy or has_seeded_torch:
            return "it seeds a random generator, which each rank must do for itself"
        return None


def open_files() -> set[tuple[int, str]]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return found


def is_for_reading(descriptor: int) -> bool:
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    return is_file and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def can_be_inherited(descriptor: int) -> bool:
    mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    is_log = stat.S_ISREG(mode) and flags & os.O_APPEND and flags & os.O_ACCMODE == os.O_WRONLY
    return is_for_reading(descriptor) or stat.S_ISCHR(mode) or stat.S_ISDIR(mode) or bool(is_log)


def cuda_is_initialised() -> bool:
    """Asks the driver: `torch.cuda.is_available()` initialises it without PyTorch showing that."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def other_threads() -> list[str]:
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
            names.append(file.read().strip())
    return [name for name in names if name not in FORK_SAFE_THREADS]


def threads_survive_a_fork() -> bool:
    """A library that is ready for forks, as OpenBLAS is, ends its threads before one."""
    if other_threads():
        os.waitpid(os.fork() or os._exit(0), 0)
    # A thread that has been joined may be listed a moment longer.
    return all(other_threads() and not LIBC.usleep(10_000) for _ in range(20))


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def hazard(opened: dict[int, str]) -> str | None:
    if cuda_is_initialised() or "/dev/kfd" in opened.values():
        return "it initialises the GPU driver, which no fork survives"
    if threads_survive_a_fork():
        return "it starts a thread that a fork would lose"
    if has_children():
        return "it starts a process that the ranks would share"
    if any(name.startswith("socket:") for name in opened.values()):
        return "it opens a socket that the ranks would share"
    for descriptor, name in opened.items():
        if not can_be_inherited(descriptor):
            return f"it keeps {name} open, which the ranks would share"
    return None
