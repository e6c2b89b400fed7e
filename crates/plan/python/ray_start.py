"""Runs `ray start` with the job's interpreter. A worker first waits for its head to listen."""

import socket
import sys
import time

from ray.scripts.scripts import main

del sys.argv[0]
while "--address" in sys.argv:
    host, _, port = sys.argv[sys.argv.index("--address") + 1].rpartition(":")
    try:
        socket.create_connection((host, int(port)), 5).close()
        break
    except OSError:
        time.sleep(0.1)
sys.exit(main())
