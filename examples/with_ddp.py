"""torchrun --nproc-per-node 2 examples/with_ddp.py"""

import task
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradcomp

dist.init_process_group("gloo")
model, method = DistributedDataParallel(task.Model()), gradcomp.PowerSGD()
optimizer = task.sgd(model)
gradcomp.register_ddp_hook(model, optimizer, compression=method)

for epoch in range(task.EPOCHS):
    for batch in task.batches(dist.get_rank(), dist.get_world_size(), epoch):
        optimizer.zero_grad()
        model(*batch)["loss"].backward()
        optimizer.step()

if dist.get_rank() == 0:
    task.report(model.module, method)
dist.destroy_process_group()
