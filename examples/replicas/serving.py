"""A server, a router and a benchmark: `serve PORT`, `route PORT URL...` and `measure URL COUNT`."""

import collections
import contextlib
import itertools
import os
import socket
import sys
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

mode, first, *rest = sys.argv[1:]
servers = itertools.cycle(rest)


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=30) as answer:
        return answer.read().decode()


def work() -> str:
    if mode == "serve":
        return f"{socket.gethostname()} GPU {os.environ['CUDA_VISIBLE_DEVICES']}"
    for server in itertools.islice(servers, len(rest)):
        # A replica may be restarting.
        with contextlib.suppress(OSError):
            return get(server)
    raise ConnectionError("no server answers")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        text = "ok" if self.path == "/health" else work()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_request(self, *_: object) -> None:
        pass


if mode == "measure":
    began, count = time.monotonic(), int(rest[0])
    for server, answers in sorted(collections.Counter(get(first) for _ in range(count)).items()):
        print(f"{server} gave {answers} answers")
    print(f"{count / (time.monotonic() - began):.0f} requests a second")
else:
    ThreadingHTTPServer(("", int(first)), Handler).serve_forever()
