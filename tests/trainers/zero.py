"""DeepSpeed with ZeRO stage 2, in which each rank saves its part of the optimiser."""

import os

import deepspeed
import torch

import common

# Its shared-memory collectives would be compiled on first use.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = common.network()
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 500_000,
        "allgather_bucket_size": 500_000,
    },
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
)
if common.args.resume:
    engine.load_checkpoint(*os.path.split(common.args.resume))
for step in range(engine.global_steps + 1, common.args.steps + 1):
    engine.backward(engine(common.batch(step)).square().mean())
    engine.step()
    print("step", step)
    if step % 2 == 0:
        with common.saving(step):
            engine.save_checkpoint("out")
common.report(model)
