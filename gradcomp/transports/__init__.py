"""Asynchronous collectives, on whatever connects the ranks."""

from gradcomp.transports.base import Handle, Transport
from gradcomp.transports.detect import running
from gradcomp.transports.horovod import Horovod
from gradcomp.transports.local import Lone, run_in_threads

__all__ = ["Handle", "Horovod", "Lone", "Transport", "run_in_threads", "running"]
