"""Hugging Face's Trainer. Dropout makes the weights depend on each rank's saved generator."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import common


class KilledTrainer(Trainer):
    def _save_checkpoint(self, *args, **options):
        with common.saving(self.state.global_step):
            super()._save_checkpoint(*args, **options)


model = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_positions=8, n_embd=64, n_layer=1, n_head=2))
tokens = torch.randint(512, (4096, 8))
settings = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=common.args.steps,
    save_steps=2,
    logging_steps=1,
    per_device_train_batch_size=2,
    report_to=[],
)
data = [{"input_ids": row, "labels": row} for row in tokens]
KilledTrainer(model, settings, train_dataset=data).train(common.args.resume)
common.report(model)
