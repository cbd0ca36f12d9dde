"""Which transport `transport=None` means."""

import os
import sys

import torch.distributed

from gradcomp.transports.base import Transport
from gradcomp.transports.horovod import Horovod
from gradcomp.transports.local import Lone

_WORLD_SIZE_VARIABLES = (
    "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def running() -> Transport:
    """Horovod if it is initialised, and a world of one if nothing suggests other ranks."""
    hvd = sys.modules.get("horovod.torch")
    horovod = hvd is not None and hasattr(hvd, "is_initialized") and hvd.is_initialized()
    distributed = (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )
    if horovod and distributed:
        raise RuntimeError("both Horovod and torch.distributed are running; pass transport=")
    if horovod:
        return Horovod()
    if distributed:
        raise RuntimeError("gradcomp has no transport for torch.distributed; use Horovod")
    for variable in _WORLD_SIZE_VARIABLES:
        size = os.environ.get(variable, "").strip()
        if size.isdigit() and int(size) > 1:
            raise RuntimeError(
                f"a launcher started several ranks ({variable}={size}), but Horovod is not "
                "running; call hvd.init() first, or pass transport=gradcomp.transports.Lone() "
                "to work alone"
            )
    return Lone()
