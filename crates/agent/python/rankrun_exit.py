"""What a rank does after its non-daemon threads and `atexit` handlers, before its modules are torn down.

One that has died of an exception flushes and closes its files, and ends. The teardown takes about a
second with PyTorch, and the restart would wait for it. Any other rank waits for Gloo's workers.
"""

import atexit
import gc
import os
import sys
import time

GLOO_WAIT_SECONDS = 10


def has_died_of_exception() -> bool:
    """Whether the interpreter is certain to exit with 1."""
    traceback, hook = getattr(sys, "last_traceback", None), sys.excepthook
    if traceback is None or sys.flags.inspect or isinstance(sys.last_value, KeyboardInterrupt):
        return False
    # PyTorch's hook only adds a prefix. Any other may choose the exit code.
    while getattr(hook, "__name__", "") == "_distributed_excepthook":
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
        if "old_hook" not in cells:
            return False
        hook = cells["old_hook"].cell_contents
    # Debuggers and test runners also store an exception that they have caught.
    frame = traceback.tb_frame
    is_outermost = frame.f_back is None and frame.f_code.co_name in (
        "<module>",
        "_run_module_as_main",
    )
    return hook is sys.__excepthook__ and is_outermost


def call_on_each(objects: "list[object]", method: str) -> None:
    for each in objects:
        try:
            getattr(each, method)()
        except Exception:
            continue


def finish_files() -> None:
    """Objects with a `__del__` in Python, such as archives, may still have something to write."""
    objects = gc.get_objects()
    kinds, file_type = set(map(type, objects)), sys.modules["_io"]._IOBase
    file_kinds = {kind for kind in kinds if issubclass(kind, file_type)}
    finalised = {
        kind
        for kind in kinds - file_kinds
        if any(hasattr(vars(base).get("__del__"), "__code__") for base in kind.__mro__)
    }
    wanted = file_kinds | finalised
    found = [each for each in objects if type(each) in wanted]
    call_on_each([each for each in found if type(each) in finalised], "__del__")
    files = [each for each in found if type(each) in file_kinds]
    call_on_each([sys.stdout, sys.stderr], "flush")
    # Wrappers come before what they write to: text, then compressors, then buffers and raw files.
    order = {
        "TextIOWrapper": 0,
        "BufferedWriter": 2,
        "BufferedRandom": 2,
        "BytesIO": 3,
        "FileIO": 3,
    }
    files.sort(key=lambda file: order.get(type(file).__name__, 1))
    call_on_each(files, "flush")
    call_on_each(files, "close")


def gloo_worker_states() -> "list[bytes]":
    """Two equal readings, with no worker running, mean that none has woken in between."""
    states = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/status", "rb") as file:
                lines = file.readlines()
        except OSError:
            # The thread has ended.
            continue
        if b"Name:\tpt_gloo_runloop\n" in lines:
            states += [line for line in lines if line.startswith((b"State:", b"voluntary_ctxt"))]
    return states


def wait_for_gloo_workers() -> None:
    """A worker takes the GIL to free its last collective. During the teardown that aborts the process."""
    deadline, before = time.monotonic() + GLOO_WAIT_SECONDS, gloo_worker_states()
    while before and time.monotonic() < deadline:
        time.sleep(0.002)
        after = gloo_worker_states()
        if after == before and not any(b"(running)" in line for line in after):
            return
        before = after


class AfterHandlers:
    """`atexit` drops its handlers when all have run, also those that were registered before ours."""

    has_run = False

    def __call__(self) -> None:
        self.has_run = True

    def __del__(self) -> None:
        if not self.has_run:
            return
        # `finish_files` calls this object's `__del__` too.
        self.has_run = False
        # Large libraries load ctypes. Without one the teardown is quick.
        if "ctypes" in sys.modules and has_died_of_exception():
            finish_files()
            sys.modules["ctypes"].CDLL(None).fflush(None)
            os._exit(1)
        if "torch.distributed" in sys.modules:
            wait_for_gloo_workers()


def install() -> None:
    atexit.register(AfterHandlers())
