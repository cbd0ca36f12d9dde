"""Joins the other ranks, if a launcher started any."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from gradcomp.cli import CommandError
from gradcomp.transports import MPI, Horovod, Lone, TorchDistributed, Transport
from gradcomp.transports.launcher import launched_ranks

_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "HOROVOD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def own_device(choice: torch.device | None) -> torch.device:
    """By default a GPU if there is one, and of several the one with this rank's local number."""
    device = choice or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise CommandError("torch sees no GPU here; use --device cpu")
        local = next(filter(None, map(os.environ.get, _LOCAL_RANK_VARIABLES)), "0")
        if device.index is None:
            device = torch.device("cuda", int(local) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Transport]:
    """On the transport that goes with the launcher."""
    launched = launched_ranks() or ""
    if launched.startswith("WORLD_SIZE"):
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield TorchDistributed()
        finally:
            dist.destroy_process_group()
        return
    try:
        transport: Transport = Lone()
        if launched.startswith("HOROVOD"):
            import horovod.torch as hvd

            hvd.init()
            transport = Horovod()
        elif launched:
            transport = MPI()
    except (ImportError, RuntimeError) as error:
        raise CommandError(str(error)) from error
    yield transport
