"""Lightning with DDP. An epoch has two steps, and ends with a checkpoint."""

import lightning
import torch

import common


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def training_step(self, *_):
        print("step", self.global_step + 1)
        return self.network(common.batch(self.global_step)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class KilledCheckpoint(lightning.pytorch.callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        with common.saving(trainer.global_step):
            super()._save_checkpoint(trainer, filepath)


model = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=common.args.steps // 2,
    logger=False,
    enable_progress_bar=False,
    callbacks=[KilledCheckpoint("out", save_top_k=-1)],
)
trainer.fit(model, torch.utils.data.DataLoader(range(4)), ckpt_path=common.args.resume)
common.report(model)
