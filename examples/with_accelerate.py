"""torchrun --nproc-per-node 2 examples/with_accelerate.py"""

import accelerate
import task
import torch

import gradcomp

accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
model, method = task.Model(), gradcomp.PowerSGD()
loader = torch.utils.data.DataLoader(task.TRAINING, task.BATCH, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, task.sgd(model), loader)
gradcomp.register_trainer(accelerator, compression=method)

for _ in range(task.EPOCHS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(*batch)["loss"])
        optimizer.step()

if accelerator.is_main_process:
    task.report(accelerator.unwrap_model(model), method)
accelerator.end_training()
