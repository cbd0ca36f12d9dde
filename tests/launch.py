"""Starts real ranks, with a timeout."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def horovodrun(ranks, controller, module, *arguments, prefix=(), timeout=600):
    """Runs a module on each rank. Returns the exit status and all output."""
    launcher = Path(sys.executable).with_name("horovodrun")
    command = [launcher, "-np", ranks, f"--{controller}", sys.executable, "-m", module, *arguments]
    with subprocess.Popen(
        [*prefix, *map(str, command)],
        cwd=ROOT,
        # A rank that spins while it waits takes the core that the other rank needs.
        env=os.environ | {"OMPI_MCA_mpi_yield_when_idle": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + f"\nkilled after {timeout} s"
    return process.returncode, output
