"""Hugging Face's Trainer, with its imports inside a function as in TRL's scripts. It reports as `steps.py` does."""

import time
from typing import Any


def main() -> None:
    import torch
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    import steps

    class Report(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.is_world_process_zero:
                with open("steps", "a") as report:
                    report.write(f"{state.global_step - 1} {time.time()}\n")
            steps.raise_on_request(args.process_index)

    settings = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", max_steps=10**6, save_strategy="no", report_to=[]
    )
    config = AutoConfig.for_model(
        "gpt2", vocab_size=512, n_positions=8, n_embd=64, n_layer=2, n_head=2
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (256, 8))]
    Trainer(
        AutoModelForCausalLM.from_config(config), settings, train_dataset=data, callbacks=[Report()]
    ).train()


if __name__ == "__main__":
    main()
