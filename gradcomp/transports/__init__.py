"""Asynchronous collectives, on whatever connects the ranks."""

from gradcomp.transports.base import Handle, Transport
from gradcomp.transports.detect import running
from gradcomp.transports.horovod import Horovod
from gradcomp.transports.local import Lone, run_in_threads
from gradcomp.transports.mpi import MPI
from gradcomp.transports.torch_distributed import TorchDistributed

__all__ = [
    "MPI",
    "Handle",
    "Horovod",
    "Lone",
    "TorchDistributed",
    "Transport",
    "run_in_threads",
    "running",
]
