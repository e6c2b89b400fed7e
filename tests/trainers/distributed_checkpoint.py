"""DDP with PyTorch's distributed checkpoint."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import common

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(common.network())
optimizer = torch.optim.Adam(model.parameters())


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


loaded = state(0)
if common.args.resume:
    dcp.load(loaded, checkpoint_id=common.args.resume)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
for step in range(loaded["step"] + 1, common.args.steps + 1):
    optimizer.zero_grad()
    model(common.batch(step)).square().mean().backward()
    optimizer.step()
    print("step", step)
    if step % 2 == 0:
        with common.saving(step):
            dcp.save(state(step), checkpoint_id=f"out/step-{step}")
common.report(model)
torch.distributed.destroy_process_group()
