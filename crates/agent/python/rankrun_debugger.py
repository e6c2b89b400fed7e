"""Makes breakpoint() wait for `rankrun attach`.

Until a breakpoint is reached, it imports only what every interpreter has built in.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from types import FrameType
    from typing import Any


class Console:
    """The debugger's input and output: the attached user, or else the rank's own stdin and stdout."""

    encoding = "utf-8"

    def __init__(self, folder: str) -> None:
        self.folder = os.open(folder, os.O_RDONLY)
        self.agent: socket.socket | None = None
        self.user: socket.socket | None = None
        self.has_stdin, self.typed, self.shown = True, b"", ""

    def path(self, name: str) -> str:
        # A socket's path may have only 107 bytes.
        return f"/proc/self/fd/{self.folder}/{name}"

    def pause(self, frame: "FrameType") -> None:
        import fcntl
        import socket

        if self.agent:
            return
        # A rank's threads and workers take turns.
        fcntl.flock(self.folder, fcntl.LOCK_EX)
        if os.path.lexists(self.path("debugger")):
            os.remove(self.path("debugger"))
        self.listener, self.agent = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        self.listener.bind(self.path("debugger"))
        self.listener.listen()
        self.agent.connect(self.path("breakpoints"))
        file = os.path.basename(frame.f_code.co_filename)
        self.agent.sendall(os.fsencode(f"{frame.f_code.co_name} ({file}:{frame.f_lineno})\n"))
        self.timeout = float(self.agent.recv(64))

    def resume(self, keeps_user: bool) -> None:
        import fcntl

        if self.agent:
            os.remove(self.path("debugger"))
            self.listener.close()
            self.agent.close()
            fcntl.flock(self.folder, fcntl.LOCK_UN)
        self.agent, self.shown = None, ""
        if not keeps_user:
            self.detach()

    def detach(self) -> None:
        if self.user:
            self.user.close()
            self.user, self.typed = None, b""

    def write(self, text: str) -> None:
        # Whoever attaches next sees where the rank is, and its prompt.
        self.shown = (self.shown + text)[-65536:]
        if self.user:
            self.send(text)
        elif os.isatty(0) or self.typed:
            os.write(1, text.encode(errors="replace"))

    def send(self, text: str) -> None:
        import socket

        try:
            if self.user:
                self.user.sendall(text.encode(errors="replace"), socket.MSG_NOSIGNAL)
        except OSError:
            self.detach()

    def flush(self) -> None:
        """Nothing is held back."""

    def isatty(self) -> bool:
        return False

    def receive(self) -> bool:
        """Waits for more input. It is false once nobody has come in time."""
        import selectors

        if self.user:
            try:
                typed = self.user.recv(4096)
            except OSError:
                typed = b""
            self.typed += typed
            if not typed:
                self.detach()
            return True
        with selectors.PollSelector() as sources:
            sources.register(self.listener, selectors.EVENT_READ)
            if self.has_stdin:
                sources.register(0, selectors.EVENT_READ)
            ready = [key.fd for key, _ in sources.select(min(self.timeout, 2e6))]
        if self.listener.fileno() in ready:
            self.user, self.typed = self.listener.accept()[0], b""
            self.send(self.shown)
        elif ready:
            try:
                typed = os.read(0, 4096)
            except OSError:
                typed = b""
            if typed and not os.isatty(0) and not self.typed:
                os.write(1, self.shown.encode(errors="replace"))
            self.has_stdin, self.typed = bool(typed), self.typed + typed
        return bool(ready)

    def readline(self) -> str:
        while b"\n" not in self.typed:
            if not self.receive():
                print("rankrun: nobody attached within restart.breakpoint_timeout", file=sys.stderr)
                return ""
        line, _, self.typed = self.typed.partition(b"\n")
        self.shown = ""
        return line.decode(errors="replace") + "\n"


def new_debugger(folder: str) -> "Any":
    import pdb

    console: Any = Console(folder)

    class Debugger(pdb.Pdb):
        def interaction(self, frame: "FrameType | None", traceback: "Any") -> None:
            console.pause(frame or sys._getframe(1))
            super().interaction(frame, traceback)

        def set_continue(self) -> None:
            super().set_continue()
            console.resume(keeps_user=bool(self.breaks))

        def set_quit(self) -> None:
            super().set_quit()
            console.resume(keeps_user=False)

    return Debugger(stdin=console, stdout=console, nosigint=True)


def install(folder: str) -> None:
    debuggers: dict[tuple[int, int], Any] = {}

    def wait_for_user(*arguments: "Any", **options: "Any") -> None:
        if os.environ.get("PYTHONBREAKPOINT") or not os.path.exists(f"{folder}/breakpoints"):
            sys.__breakpointhook__(*arguments, **options)
            return
        thread = (os.getpid(), _thread.get_ident())
        if thread not in debuggers:
            debuggers[thread] = new_debugger(folder)
        debuggers[thread].set_trace(sys._getframe(1))

    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = wait_for_user
