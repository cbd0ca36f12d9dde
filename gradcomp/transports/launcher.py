"""What the environment says of how this process was started."""

import contextlib
import os
import socket
from pathlib import Path

_WORLD_SIZE_VARIABLES = (
    "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def launched_ranks() -> str | None:
    """The evidence that there are several ranks, such as "WORLD_SIZE=8", or None."""
    for variable in _WORLD_SIZE_VARIABLES:
        size = os.environ.get(variable, "").strip()
        if size.isdigit() and int(size) > 1:
            return f"{variable}={size}"
    return None


def is_elastic_horovod() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def node_name() -> str:
    """The same for processes that reach each other with no network device between them."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')} {socket.gethostname()}"
    return socket.gethostname()
