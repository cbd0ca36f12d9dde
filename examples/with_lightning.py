"""python examples/with_lightning.py, which starts two ranks itself."""

import lightning
import task
import torch

import gradcomp


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = task.Model()

    def training_step(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.model(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return task.sgd(self)


module, method = Digits(), gradcomp.PowerSGD()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, max_epochs=task.EPOCHS, default_root_dir="build/with_lightning"
)
gradcomp.register_trainer(trainer, compression=method)
trainer.fit(module, torch.utils.data.DataLoader(task.TRAINING, task.BATCH, shuffle=True))

if trainer.is_global_zero:
    task.report(module.model, method)
