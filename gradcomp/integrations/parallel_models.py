"""Finds out whether something else exchanges a model's gradients."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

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
        raise TypeError("this optimizer is distributed already; give compression= to that one")
    parameters = parameters_of(inner)
    check_not_sharded(parameters)
    if ddp_models_with(parameters):
        gc.collect()  # one that is garbage by now does not count
        if ddp_models_with(parameters):
            raise TypeError(
                "DistributedDataParallel averages these parameters already; "
                "call gradcomp.register_ddp_hook(model, optimizer, compression) instead"
            )


def ddp_models_with(parameters: set[Tensor]) -> list[DistributedDataParallel]:
    """A parameter does not know its DDP model, but each model refers to its class."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    classes: Any = (DistributedDataParallel, *DistributedDataParallel.__subclasses__())
    models = (each for each in gc.get_referrers(*classes) if issubclass(type(each), classes))
    return [model for model in models if not parameters.isdisjoint(model.parameters())]
