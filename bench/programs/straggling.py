"""DDP whose faults are switched by the file `fault`, which holds a kind and a rank.

Arguments: the batch size, and the seconds for which a step leaves the CPU, as if to a GPU.
Rank 0 saves a checkpoint every 3 s, and appends each step's number and time to `steps`.
Each rank appends to `work-RANK` when it had its gradients, and how long that took since the step began.
"""

import gc
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

BATCH, OFF_CPU = int(sys.argv[1]), float(sys.argv[2])


def fault() -> str:
    try:
        with open("fault") as file:
            kind, target = file.read().split()
    except (OSError, ValueError):
        return ""
    return kind if int(target) == rank else ""


def load_batch() -> torch.Tensor:
    if fault() == "loader":
        time.sleep(0.012)
    return torch.randn(BATCH, 256)


def keep_statistics(step: int) -> None:
    if fault() == "gc" and step % 12 == 0:
        gc.collect()


def store(path: str) -> None:
    torch.save([model.state_dict(), ballast], path)


dist.init_process_group("gloo")
rank = dist.get_rank()
if dist.get_world_size() <= len(os.sched_getaffinity(0)):
    os.sched_setaffinity(0, [rank])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
ballast, saved = torch.zeros(1 << 25 if rank == 0 else 0), time.time()
began = 0.0
with open("steps", "a", buffering=1) as report, open(f"work-{rank}", "a", buffering=1) as work:
    model.module.weight.register_hook(lambda _: print(time.time(), time.time() - began, file=work))
    for step in itertools.count():
        began = time.time()
        optimizer.zero_grad()
        loss = model(load_batch()).square().mean()
        time.sleep(OFF_CPU)
        loss.backward()
        optimizer.step()
        keep_statistics(step)
        if rank == 0:
            report.write(f"{step} {time.time()}\n")
        if rank == 0 and time.time() - saved > 3 and not os.path.exists("no-saves"):
            store("checkpoint.pt")
            saved = time.time()
