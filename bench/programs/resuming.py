"""DDP that saves atomically and resumes by itself, so that it needs nothing from its launcher.

Rank 0 appends each step and its time to `steps`. A file named `KIND-RANK` causes a fault of that kind.
"""

import datetime
import itertools
import os
import signal
import time

import torch
import torch.distributed as dist

import steps

SAVE_EVERY = 100


def is_asked(kind: str) -> bool:
    asked = os.path.exists(f"{kind}-{rank}")
    if asked:
        os.remove(f"{kind}-{rank}")
    return asked


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
rank = dist.get_rank()
network = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer, done = torch.optim.Adam(model.parameters()), 0
if os.path.exists("ckpt.pt"):
    weights, moments, done = torch.load("ckpt.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
with open("steps", "a", buffering=1) as report:
    for step in itertools.count(done + 1):
        optimizer.zero_grad()
        model(torch.randn(256, 512)).square().mean().backward()
        optimizer.step()
        if rank == 0:
            report.write(f"{step} {time.time()}\n")
        if rank == 0 and step % SAVE_EVERY == 0:
            torch.save([model.state_dict(), optimizer.state_dict(), step], "ckpt.tmp")
            if is_asked("save"):
                os.kill(os.getpid(), signal.SIGKILL)
            os.rename("ckpt.tmp", "ckpt.pt")
        steps.raise_on_request(rank)
        if is_asked("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if is_asked("hang"):
            time.sleep(3600)
