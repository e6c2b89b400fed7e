"""What the trainers share: their arguments, kills in the middle of a save, and their report."""

import argparse
import contextlib
import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import torch

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
WIDTH = 384

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--steps", type=int)
parser.add_argument("--kills", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(0)
if args.resume and RANK == 0:
    files = [str(path.relative_to(args.resume)) for path in Path(args.resume).rglob("*")]
    with open("resumed", "a") as log:
        print(json.dumps([Path(args.resume).name, files]), file=log)


def network():
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    return torch.nn.Sequential(*layers)


def batch(step):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(2 * step + RANK))


@contextlib.contextmanager
def saving(step):
    """In half of the saves the kernel's timer kills one rank, at any point of the save."""
    draw, measured = random.Random(f"{ATTEMPT}/{step}"), Path(f"save-seconds-{RANK}")
    if args.kills > ATTEMPT and draw.randrange(4) == RANK and measured.exists():
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + draw.random() * float(measured.read_text()))
    began = time.monotonic()
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    measured.with_suffix(".new").write_text(str(time.monotonic() - began))
    measured.with_suffix(".new").rename(measured)


def report(model):
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    Path(f"weights-{RANK}").write_text(hashlib.sha256(weights).hexdigest())
