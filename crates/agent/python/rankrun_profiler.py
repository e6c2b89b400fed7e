"""Samples the main thread's stack for a few seconds, from a thread of the rank's own.

It imports only what every interpreter has built in, so that the program finds its own modules.
"""

import gc
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

PARTS, DEEPEST, MOST_STACKS = 10, 96, 2000
MOST_SAMPLES, SHORTEST_INTERVAL = 500, 0.01


class CollectorClock:
    def __init__(self) -> None:
        self.seconds = self.began = 0.0

    def __call__(self, phase: str, _: object) -> None:
        now = time.monotonic()
        if phase == "stop" and self.began:
            self.seconds += now - self.began
        self.began = now


def stack_of(thread: int) -> "tuple[tuple[str, int, str], ...]":
    # Before Python 3.12, a collection inside `_current_frames` can deadlock.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        frame, frames = sys._current_frames().get(thread), []
        while frame:
            code = frame.f_code
            if code.co_filename != __file__:
                frames.append((code.co_name, frame.f_lineno or 0, code.co_filename))
            frame = frame.f_back
        return tuple(frames[:DEEPEST])
    finally:
        if was_enabled:
            gc.enable()


def uses_gpu() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def collectives_share(dumps: "list[bytes]", since_ns: int) -> "float | None":
    """NCCL's kernels have durations only under TORCH_NCCL_ENABLE_TIMING."""
    loads = sys.modules["pickle"].loads
    entries = {
        (entry.get("pg_id"), entry.get("record_id")): entry
        for dump in dumps
        for entry in loads(dump).get("entries", [])
        if entry.get("duration_ms") is not None and entry["time_created_ns"] >= since_ns
    }.values()
    if not entries:
        return None
    # The recorder may have kept only the end of the window.
    span = time.time_ns() - min(entry["time_created_ns"] for entry in entries)
    return min(1.0, float(sum(entry["duration_ms"] for entry in entries) * 1e6 / max(span, 1)))


def sample(thread: int, seconds: float, is_called_off: "Callable[[], bool]") -> "list[str] | None":
    """Gives a line for each stack in each part of the window, and first the collector's share."""
    found: dict[tuple[object, ...], float] = {}
    clock, state = CollectorClock(), os.open(f"/proc/self/task/{os.getpid()}/stat", os.O_RDONLY)
    began = last = time.monotonic()
    gc.callbacks.append(clock)
    try:
        while last - began < seconds:
            # An uneven interval cannot keep in step with the program.
            time.sleep(max(SHORTEST_INTERVAL, seconds / MOST_SAMPLES) * (0.5 + last * 1e6 % 1))
            stack, now = stack_of(thread), time.monotonic()
            is_asleep = os.pread(state, 256, 0).rpartition(b") ")[2][:1] == b"S"
            # A sample stands for all the time since the last, since native code may have held the GIL.
            while last < now and len(found) < MOST_STACKS * PARTS:
                part = int((last - began) / seconds * PARTS + 1e-6)
                until = min(now, began + (part + 1) * seconds / PARTS)
                key = (part, int(is_asleep), stack)
                found[key], last = found.get(key, 0.0) + until - last, until
            last = now
            if is_called_off():
                return None
    finally:
        os.close(state)
        gc.callbacks.remove(clock)
    lines = [f"{clock.seconds / (last - began)}"]
    for (number, asleep, frames), took in found.items():
        assert isinstance(frames, tuple)
        shown = ";".join(f"{name} ({file}:{line})" for name, line, file in reversed(frames))
        lines.append(f"{number} {asleep} {took} {shown}")
    return lines
