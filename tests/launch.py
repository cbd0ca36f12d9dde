"""Starts real ranks, with a timeout."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# A network of its own, with only a loopback.
ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
# What comes before the number of ranks.
LAUNCHERS = {
    "horovod-gloo": [BIN / "horovodrun", "--gloo", "-np"],
    "horovod-mpi": [BIN / "horovodrun", "--mpi", "-np"],
    "mpirun": [*MPIRUN, "-np"],
    "torchrun": [BIN / "torchrun", "--no-python", "--standalone", "--nproc-per-node"],
}


def launch(launcher, ranks, *arguments, prefix=(), **options):
    """Runs Python with `arguments` on each rank."""
    return run([*prefix, *LAUNCHERS[launcher], ranks, sys.executable, *arguments], **options)


def elastic_launcher(folder, hosts):
    """Its hosts are those in the file `folder / "hosts"`."""
    (folder / "hosts").write_text(hosts)
    script = folder / "discover"
    script.write_text(f"#!/bin/sh\ncat '{folder}/hosts'\n")
    script.chmod(0o755)
    limits = ["--min-np", 2, "--max-np", 3, "--network-interface", "lo"]
    return [*ISOLATED, BIN / "horovodrun", *limits, "--host-discovery-script", script]


def run(command, timeout=600, cwd=ROOT):
    """Returns the exit status and all output."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        # A rank that spins while it waits takes the core that the other rank needs.
        env=os.environ | {"OMPI_MCA_mpi_yield_when_idle": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # a launcher passes that on to its ranks
            try:
                output = process.communicate(timeout=40)[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output = process.communicate()[0]
            output += f"\nkilled after {timeout} s"
    return process.returncode, output
