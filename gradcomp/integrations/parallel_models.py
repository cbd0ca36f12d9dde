"""Finds out whether something else exchanges a model's gradients."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradcomp.integrations import heap
from gradcomp.integrations.parameters import parameters_of


def check_not_sharded(parameters: Iterable[Tensor]) -> None:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if any(isinstance(p, dtensor) or getattr(p, "_fsdp_flattened", False) for p in parameters):
        raise TypeError(
            "gradcomp cannot compress a model that FSDP or DTensor has sharded, since those "
            "exchange its gradients themselves; use DistributedDataParallel"
        )


def check_not_averaged(given: Any, inner: Optimizer) -> None:
    if hasattr(given, "skip_synchronize") or hasattr(inner, "_gradcomp"):
        raise TypeError("this optimizer is distributed already; make a plain one to wrap instead")
    check_model_is_plain(parameters_of(inner))


def check_model_is_plain(parameters: set[Tensor]) -> None:
    check_not_sharded(parameters)
    if ddp_models_with(parameters) or _horovod_optimizers_with(parameters):
        gc.collect()  # one that is garbage by now does not count
        if ddp_models_with(parameters):
            raise TypeError(
                "DistributedDataParallel averages these parameters already; leave it out, or "
                "call gradcomp.register_ddp_hook(model, optimizer, compression) instead"
            )
        if _horovod_optimizers_with(parameters):
            raise TypeError(
                "hvd.DistributedOptimizer averages these parameters already; leave it out, or "
                "give compression= to that instead"
            )


def ddp_models_with(parameters: set[Tensor]) -> list[DistributedDataParallel]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    models = heap.instances_of(DistributedDataParallel)
    return [model for model in models if not parameters.isdisjoint(model.parameters())]


def _horovod_optimizers_with(parameters: set[Tensor]) -> list[Optimizer]:
    if "horovod.torch" not in sys.modules:
        return []
    theirs = (each for each in heap.instances_of(Optimizer) if "_allreduce_delay" in vars(each))
    return [each for each in theirs if not parameters.isdisjoint(parameters_of(each))]
