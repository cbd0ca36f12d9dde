"""torchrun --nproc-per-node 2 examples/with_transformers.py"""

import task
import torch
import transformers

import gradcomp

model = task.Model()
arguments = transformers.TrainingArguments(
    "build/with_transformers",
    num_train_epochs=task.EPOCHS,
    per_device_train_batch_size=task.BATCH,
    learning_rate=3e-3,
    use_cpu=not torch.cuda.is_available(),
)
examples = [{"images": image, "labels": label} for image, label in task.TRAINING]
trainer = transformers.Trainer(model, arguments, train_dataset=examples)
method = gradcomp.register_trainer(trainer, compression=gradcomp.OneBit())
trainer.train()

if trainer.is_world_process_zero():
    task.report(model, method)
