"""Fits a line with DDP over gloo, and saves every 10 steps. Nothing in it is specific to rankrun."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

# If DDP imports this later, it keeps the process group alive, and Gloo can abort at exit.
import torch.distributed.nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("checkpoints"))
parser.add_argument("--resume", type=Path)
parser.add_argument("--fail-at", type=int, default=0, help="rank 1 fails at this step")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model, done = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
if options.resume:
    saved = torch.load(options.resume)
    model.load_state_dict(saved["model"])
    done = saved["step"]

for step in range(done + 1, 51):
    if (step, dist.get_rank()) == (options.fail_at, 1):
        raise ValueError(f"bad sample in batch {step}")
    inputs = torch.randn(32, 4)
    loss = (model(inputs)[:, 0] - inputs.sum(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0 and dist.get_rank() == 0:
        options.out.mkdir(exist_ok=True)
        torch.save({"model": model.state_dict(), "step": step}, options.out / f"step-{step}.pt")
        print(f"step {step}/50 loss {loss.item():.3f}")
del model  # It holds on to the process group.
dist.destroy_process_group()
