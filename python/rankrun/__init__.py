"""Tells rankrun that training advances, and starts and watches jobs.

For `heartbeat` alone, this file needs nothing else, so it may be copied.
"""

import contextlib
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._runs import Cause, Error, Run, Status, find, run, submit

__all__ = ["Cause", "Error", "Run", "Status", "find", "heartbeat", "run", "submit"]

_next_beat = 0.0


def heartbeat() -> None:
    """Call it once a step, on any rank. It is cheap, and does nothing outside rankrun."""
    global _next_beat
    now = time.monotonic()
    if now >= _next_beat:
        _next_beat = now + 0.05
        with contextlib.suppress(KeyError, OSError):
            os.utime(os.environ["RANKRUN_HEARTBEAT"])


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """A rank that only beats never pays for importing the rest."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _runs

        return getattr(_runs, name)
