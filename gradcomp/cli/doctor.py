"""`python -m gradcomp doctor`."""

import importlib.metadata
import platform
from pathlib import Path

import torch

import gradcomp
from gradcomp.cli import machine
from gradcomp.cli.probe import Horovod, installed_horovod
from gradcomp.ops import backend, cuda


def doctor() -> None:
    horovod, mpi, nccl = installed_horovod(), machine.find_mpi(), machine.find_nccl()
    rows = {
        "gradcomp": f"{_version()} in {Path(gradcomp.__file__).parent}",
        "torch": f"{torch.__version__} on Python {platform.python_version()}",
        "CPU kernels": _cpu_kernels(),
        "GPU kernels": _gpu_kernels(),
        "Horovod": _horovod(horovod),
        "MPI": _library(mpi),
        "NCCL": _library(nccl),
    }
    for name, text in rows.items():
        print(f"{name:<13}{text}")

    # Counts MPI as wanted even where it is absent, since the commands below bring it.
    wanted = ("Gloo", "MPI", "NCCL") if isinstance(nccl, machine.Nccl) else ("Gloo", "MPI")
    if horovod is None or horovod.shortfall(wanted):
        print("\nTo get the rest:")
        if isinstance(mpi, machine.Absent):
            print(
                "  sudo apt-get install libopenmpi-dev openmpi-bin  # optional: Gloo needs no MPI"
            )
        print("  python -m gradcomp install-horovod")


def _version() -> str:
    try:
        return importlib.metadata.version("gradcomp")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _cpu_kernels() -> str:
    try:
        chosen = backend.cpu_backend()
    except ValueError as error:
        return str(error)
    threads = "OpenMP threads" if backend.THREADED else "one thread (built without OpenMP)"
    return f"{chosen}, {threads}; available: {', '.join(backend.CPU_BACKENDS)}"


def _gpu_kernels() -> str:
    if not torch.cuda.is_available():
        built = (
            "built" if cuda.module() else "not built: there was no nvcc, or GRADCOMP_CUDA was OFF"
        )
        return f"{built}; torch sees no GPU"
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := cuda.obstacle(device):
        return f"none, so GPU tensors take slower plain torch: {reason}"
    return f"CUDA, on {torch.cuda.get_device_name(device)}"


def _horovod(horovod: Horovod | None) -> str:
    if horovod is None:
        return "not installed"
    if horovod.fault:
        return f"unusable: {horovod.version} {horovod.fault}"
    controllers = ", ".join(name for name in horovod.features if name != "NCCL")
    nccl = "with" if "NCCL" in horovod.features else "without"
    return f"{horovod.version}; controllers: {controllers}; {nccl} NCCL"


def _library(found: machine.Mpi | machine.Nccl | machine.Absent) -> str:
    if isinstance(found, machine.Absent):
        return f"not available: {found.reason}"
    if isinstance(found, machine.Nccl):
        return f"{found.version}, with CUDA {found.cuda_version} in {found.cuda_home}"
    return found.version
