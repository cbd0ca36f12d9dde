"""DDP ranks that share one GPU end with the weights that they reach on the CPU.

torchrun ... -m tests.scenarios.ddp_on_device BACKEND
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradcomp
from tests.devices import TENSORS_ON
from tests.scenarios.models import Dots, momentum_sgd, train
from tests.scenarios.world import SHAPES, build, noise


def trained(name, device, group):
    model = Dots(torch.zeros(shape, device=device) for shape in SHAPES)
    ddp = DistributedDataParallel(model, process_group=group)
    optimizer = momentum_sgd(ddp.parameters())
    gradcomp.register_ddp_hook(ddp, optimizer, build(name))

    def loss_at(ddp, step):
        return ddp([each.to(device) for each in noise(SHAPES, dist.get_rank(), step)])

    return train(ddp, optimizer, loss_at)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    group = dist.new_group(backend=sys.argv[1])
    for name in ("Dense", "DGC", "PowerSGD", "OneBit-sharded", "Threshold", "Hierarchical"):
        actual, expected = trained(name, TENSORS_ON, group), trained(name, "cpu", None)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, check_device=False)
    dist.destroy_process_group()
