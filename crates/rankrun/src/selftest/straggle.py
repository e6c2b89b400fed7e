"""Trains with DDP while the last rank loads its data slowly, and has `rankrun slow` look at that.

Arguments: the backend, rankrun's binary and the run directory.
"""

import os
import subprocess
import sys
import time

import messages
import torch
import torch.distributed as dist

WIDTH = 256


def load_slowly() -> None:
    # On a busy machine, a shorter delay is lost among the ranks' waits for a CPU.
    time.sleep(0.25)


def main() -> None:
    backend, binary, run_dir = sys.argv[1:]
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    layer = torch.nn.Linear(WIDTH, WIDTH).to(device)
    model = torch.nn.parallel.DistributedDataParallel(
        layer, device_ids=[device.index] if backend == "nccl" else None
    )
    watcher, is_done = None, torch.zeros(1, device=device)
    while not is_done.item():
        if dist.get_rank() == dist.get_world_size() - 1:
            load_slowly()
        model(torch.randn(WIDTH, WIDTH, device=device)).square().mean().backward()
        if dist.get_rank() == 0:
            command = [binary, "slow", "--json", "--seconds=3", run_dir]
            watcher = watcher or subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            is_done.fill_(watcher.poll() is not None)
        dist.all_reduce(is_done)
    if watcher:
        messages.send("stragglers", report=watcher.communicate()[0])
    # See `train.py` for why no destructor may run.
    dist.barrier()
    os._exit(0)


main()
