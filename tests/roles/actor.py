"""A role's program: `actor.py serve [URL]`, `actor.py call [URL...]` or `actor.py exit`.

It notes what it was given in `seen/`, and what happens to it in `order`. It does nothing while the
file `wait.ROLE` exists. Python text in `do.ROLE.RANK` is run once. A caller ends at the file `finish`.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

mode, urls = sys.argv[1], [word for word in sys.argv[2:] if word.startswith("http")]
name = os.environ["RANKRUN_ROLE"] + os.environ.get("SUFFIX", "")
rank = os.environ.get("RANK", "0")


def note(what):
    with open("order", "a") as order:
        order.write(f"{what} {name}\n")


def stop(*_):
    note("stopping")
    time.sleep(float(os.environ.get("TAKES", 0)))
    note("stopped")
    os._exit(0)


def obey():
    order = Path(f"do.{name}.{rank}")
    if order.exists():
        text = order.read_text()
        order.unlink()
        exec(text)


def call():
    for url in urls:
        urllib.request.urlopen(url, timeout=float(os.environ.get("TIMEOUT", 600))).read()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            if self.path != "/health":
                call()
            self.send_response(200)
        except OSError:
            self.send_response(502)
        self.end_headers()

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, stop)
facts = {"args": sys.argv[2:], "env": dict(os.environ), "host": socket.gethostname()}
os.makedirs("seen", exist_ok=True)
Path(f"seen/.{name}.{rank}").write_text(
    json.dumps(facts | {"pid": os.getpid(), "time": time.time()})
)
os.rename(f"seen/.{name}.{rank}", f"seen/{name}.{rank}")
note("started")
while os.path.exists(f"wait.{name}"):
    obey()
    time.sleep(0.01)
if mode == "serve" and rank == "0":
    server = ThreadingHTTPServer(("", int(os.environ["RANKRUN_PORT_HTTP"])), Handler)
    Path(f"listens.{name}").write_text(str(time.time()))
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"{name} is up")
while mode == "serve" or (mode == "call" and not os.path.exists("finish")):
    obey()
    if mode == "call":
        call()
    time.sleep(0.02)
