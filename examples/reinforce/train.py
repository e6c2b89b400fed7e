"""REINFORCE with DDP on a server's samples: `train.py MODEL URL STEPS WEIGHTS`.

The reward is for long words. Only biases and norms are trained, which keeps each update small.
"""

import json
import os
import sys
import urllib.request
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

name, server, steps, weights = sys.argv[1:]
device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group()
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
trained = {key: value for key, value in model.to(device).named_parameters() if value.dim() == 1}
for key, value in model.named_parameters():
    value.requires_grad = key in trained
policy = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(trained.values(), lr=1e-3)
prompt = tokenizer("The best thing about it is")["input_ids"]


def post(path: str, value: object) -> Any:
    with urllib.request.urlopen(server + path, json.dumps(value).encode(), 300) as answer:
        return json.load(answer)


for step in range(1, int(steps) + 1):
    samples = torch.tensor(post("/generate", [prompt] * 4), device=device)
    added = samples[:, len(prompt) :]
    rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(added)])
    logits = policy(samples).logits[:, len(prompt) - 1 : -1]
    chances = logits.log_softmax(-1).gather(-1, added[..., None]).mean((1, 2))
    loss = -((rewards - rewards.mean()).to(device) * chances).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save({key: value.detach().cpu() for key, value in trained.items()}, weights)
        post("/weights", weights)
        print(f"step {step}/{steps} loss {loss.item():.4f} reward {rewards.mean():.1f}")
    dist.barrier()
dist.destroy_process_group()
