"""Which transport `transport=None` means."""

import sys

import torch.distributed as dist

from gradcomp.transports.base import Transport
from gradcomp.transports.horovod import Horovod
from gradcomp.transports.launcher import launched_ranks
from gradcomp.transports.local import Lone
from gradcomp.transports.mpi import MPI
from gradcomp.transports.torch_distributed import TorchDistributed


def running() -> Transport:
    """Whichever of Horovod, torch.distributed and MPI is running, or else a world of one."""
    found: dict[str, Transport] = {}
    hvd, mpi = sys.modules.get("horovod.torch"), sys.modules.get("mpi4py.MPI")
    if hvd is not None and hasattr(hvd, "is_initialized") and hvd.is_initialized():
        found["Horovod"] = Horovod()
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        found["torch.distributed"] = TorchDistributed()
    # An MPI of the same size is only what started the other.
    if (
        mpi is not None
        and mpi.Is_initialized()
        and not mpi.Is_finalized()
        and mpi.COMM_WORLD.size not in (1, *(other.size for other in found.values()))
    ):
        found["MPI"] = MPI()
    if len(found) > 1:
        raise RuntimeError(f"both {' and '.join(found)} are running; pass transport=")
    if not found and (launched := launched_ranks()):
        raise RuntimeError(
            f"a launcher started several ranks ({launched}), but nothing connects them; first call "
            "hvd.init() or torch.distributed.init_process_group(), or import mpi4py.MPI; "
            "or pass transport=gradcomp.transports.Lone() to work alone"
        )
    return next(iter(found.values()), Lone())


def chosen(transport: Transport | None) -> Transport:
    """What a `transport=` argument means."""
    if transport is None:
        return running()
    if not isinstance(transport, Transport):
        raise TypeError(f"transport must be one of gradcomp.transports, not {transport!r}")
    return transport
