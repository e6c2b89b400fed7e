"""rankrun's code in a Python rank: stacks, dumps, profiles, breakpoints, preloading and a quick exit.

rankrun puts this file's folder on PYTHONPATH. The file takes it off again, so that the program
sees its own environment, and then runs the sitecustomize that it has hidden.
"""

import _thread
import os
import sys
import time

import rankrun_debugger
import rankrun_exit
import rankrun_profiler

FOLDER = os.path.dirname(__file__)


def leave_the_path() -> None:
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != FOLDER]
    if any(rest):
        os.environ["PYTHONPATH"] = ":".join(rest)
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    sys.path_importer_cache.pop(FOLDER, None)


def run_the_hidden_one() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except Exception as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", None) != "sitecustomize":
            print(f"Error in sitecustomize: {error!r}", file=sys.stderr)


def backends_in_use() -> "set[str]":
    """A backend's own name may not be the one that the program gave: "nccl" is "nccl2"."""
    groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
    return {group._get_backend(device).name() for group in groups for device in group._device_types}


def flight_recorder_dumps() -> "list[bytes]":
    """Older releases have one recorder for NCCL and one for Gloo, and newer ones one for each backend."""
    c10d, dumps = sys.modules.get("torch._C._distributed_c10d"), []
    # With the collectives, without their stacks, and not only the active ones.
    options = (True, False, False)
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        if hasattr(c10d, name):
            dumps.append(getattr(c10d, name)(*options))
    if c10d and hasattr(c10d, "FlightRecorderHook"):
        try:
            for backend in backends_in_use() - {"gloo"}:
                dumps.append(c10d._dump_fr_trace(*options, backend))
        except Exception:
            # The program is just making or destroying a group, or these private names have changed.
            pass
    return dumps


def write_dumps(prefix: str) -> None:
    for number, dump in enumerate(flight_recorder_dumps()):
        with open(f"{prefix}._dump_{number}_trace", "wb") as file:
            file.write(dump)
    open(f"{prefix}.dumped", "wb").close()


def write_profile(requests: int, main_thread: int, seconds: float, path: str) -> bytes:
    """A further request calls it off, and is given back."""
    since, later = time.time_ns(), []

    def is_called_off() -> bool:
        try:
            later.append(os.read(requests, 256))
        except BlockingIOError:
            return False
        return True

    os.set_blocking(requests, False)
    try:
        lines = rankrun_profiler.sample(main_thread, seconds, is_called_off)
    finally:
        os.set_blocking(requests, True)
    if lines:
        uses_gpu = rankrun_profiler.uses_gpu()
        is_timed = uses_gpu and os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
        share = (
            rankrun_profiler.collectives_share(flight_recorder_dumps(), since) if is_timed else None
        )
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.write("\n".join([f"{int(uses_gpu)} {share}", *lines, "end"]))
    return b"".join(later)


def answer_requests(requests: int, prefix: str, main_thread: int) -> None:
    """A request is a line: `?` for the dumps, or the seconds and the number of a profile."""
    try:
        pending = b""
        while pending := pending or os.read(requests, 256):
            request, _, pending = pending.partition(b"\n")
            if request == b"?":
                write_dumps(prefix)
            elif not pending:
                seconds, number = request.split()
                path = f"{prefix}.profile-{int(number)}"
                pending = write_profile(requests, main_thread, float(seconds), path)
    except Exception:
        # The program has closed our descriptor, or the run's folder is gone.
        return


def torch_release() -> "tuple[int, ...]":
    """Reads it without importing PyTorch. It is empty where there is none, or it cannot be read."""
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("torch")
    if spec is None or spec.origin is None:
        return ()
    try:
        with open(f"{os.path.dirname(spec.origin)}/version.py") as file:
            version = file.read().partition("__version__ = ")[2]
        return tuple(map(int, version[1:].split(".")[:2]))
    except (OSError, ValueError):
        return ()


def enable_flight_recorder() -> None:
    """It is on by default from PyTorch 2.11. From 2.8, the variable's old name gives a warning."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old in os.environ or new in os.environ:
        return
    release = torch_release()
    if release and release < (2, 11):
        os.putenv(old if release < (2, 8) else new, "2000")


def answer_to(folder: str, number: int) -> None:
    """The signal gives a stack even while native code holds the GIL."""
    import faulthandler

    signals = __import__("_signal")
    prefix = f"{folder}/{os.getpid()}"
    if not any(name.endswith("_TEMP_FILE") and name.startswith("TORCH_") for name in os.environ):
        # All jobs on a host share the default. Only native code needs to see this.
        for name in ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
            os.putenv(name, f"{prefix}._dump_timeout")
    enable_flight_recorder()
    os.mkfifo(f"{prefix}.ask")
    requests = os.open(f"{prefix}.ask", os.O_RDWR)
    # The thread must not take a signal that the program has blocked in order to wait for it.
    mask = signals.pthread_sigmask(signals.SIG_BLOCK, range(1, 32))
    _thread.start_new_thread(answer_requests, (requests, prefix, _thread.get_ident()))
    signals.pthread_sigmask(signals.SIG_SETMASK, mask)
    stacks = os.open(f"{prefix}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(number, stacks, all_threads=True)


def main() -> None:
    control = os.environ.pop("RANKRUN_PRELOADER", None)
    is_rank = control is None
    try:
        rankrun_exit.install()
        if control:
            import rankrun_preloader
        for name in ("rankrun_debugger", "rankrun_exit", "rankrun_profiler"):
            del sys.modules[name]
        leave_the_path()
        run_the_hidden_one()
        if control:
            del sys.modules["rankrun_preloader"]
            rankrun_preloader.serve(int(control))
            is_rank = True
    finally:
        # Python would go on to run the program, which only a forked rank may do.
        if not is_rank:
            os._exit(1)
    number, _, folder = os.environ.pop("RANKRUN_STACKS", "").partition(":")
    if folder:
        rankrun_debugger.install(folder)
        try:
            answer_to(folder, int(number))
        except OSError:
            return


main()
