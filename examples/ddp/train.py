"""Trains a small classifier with DDP, saves on SIGTERM, and resumes from its last checkpoint.

It uses NCCL where every rank has a GPU, else gloo. Nothing in it is specific to rankrun.
"""

import argparse
import hashlib
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist

# If DDP imports this later, it keeps the process group alive, and Gloo can abort at exit.
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CLASSES = 3


def spirals(step: int, rank: int, size: int = 128) -> "tuple[torch.Tensor, torch.Tensor]":
    """Points on interleaved spirals. A step's batch is the same after a resume."""
    random = torch.Generator().manual_seed(step * 100_003 + rank)
    labels = torch.randint(CLASSES, (size,), generator=random)
    radius = torch.rand(size, generator=random)
    angle = labels * 2 * torch.pi / CLASSES + 5 * radius + 0.1 * torch.randn(size, generator=random)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def save(state: dict, path: Path) -> None:
    """A job that is killed while it saves still has the checkpoint before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def train(options: argparse.Namespace, device: torch.device) -> bool:
    """Whether it has reached the last step."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)

    done, latest = 0, options.checkpoints / "latest.pt"
    if latest.exists():
        state = torch.load(latest, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        if rank == 0:
            print(f"resumed from step {done}")

    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())

    for step in range(done + 1, options.steps + 1):
        points, labels = spirals(step, rank)
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # The signal reaches the ranks at different times, so they agree on the step at which to stop.
        stopping = torch.tensor(int(terminated.is_set()), device=device)
        dist.all_reduce(stopping)
        is_due = step in (1, options.steps) or step % options.save_every == 0
        if rank == 0 and (is_due or stopping):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({**state, "step": step}, latest)
            print(f"step {step} loss {loss.item():.4f}")
        if stopping:
            if rank == 0:
                print(f"saved step {step} on SIGTERM")
            return False

    if rank == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
        print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--save-every", type=int, default=20)
    options = parser.parse_args()

    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_finished = train(options, device)
    dist.destroy_process_group()
    if not is_finished:
        raise SystemExit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
