"""Trains until it is ended. Rank 0 appends each step's number and time to the file `steps`."""

import itertools
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def raise_on_request(rank: int) -> None:
    if os.path.exists(f"raise-{rank}"):
        os.remove(f"raise-{rank}")
        with open("faulted", "w") as file:
            file.write(str(time.time()))
        raise RuntimeError("injected")


def train(model: torch.nn.Module, loss_of: Callable[[torch.nn.Module], torch.Tensor]) -> None:
    os.environ.setdefault("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", ""))
    os.environ.setdefault("WORLD_SIZE", os.environ.get("OMPI_COMM_WORLD_SIZE", ""))
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with open(f"pid-{rank}", "w") as file:
        file.write(str(os.getpid()))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with open("steps", "a", buffering=1) as report:
        for step in itertools.count():
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            if rank == 0:
                report.write(f"{step} {time.time()}\n")
                print("step", step) if step == 0 else None
            raise_on_request(rank)
            if os.path.exists(f"fault-{rank}"):
                os.remove(f"fault-{rank}")
                with open("faulted", "w") as file:
                    file.write(str(time.time()))
                # NCCL's watchdog aborts the process after it has printed a fault of the GPU.
                os.write(2, b"what():  CUDA error: uncorrectable ECC error encountered\n")
                os.abort()
