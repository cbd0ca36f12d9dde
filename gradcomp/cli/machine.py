"""Finds what this machine offers to a Horovod build."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from gradcomp.cli import CommandError

# MPI allows this one call before MPI_Init, so the program needs no launcher and no network.
_MPI_PROGRAM = """
#include <mpi.h>
#include <cstdio>
int main() {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int length;
  MPI_Get_library_version(version, &length);
  std::puts(version);
}
"""


@dataclass(frozen=True)
class Mpi:
    version: str
    compiler: Path


@dataclass(frozen=True)
class Nccl:
    version: str
    home: Path
    cuda_version: str
    cuda_home: Path


@dataclass(frozen=True)
class Absent:
    reason: str


def compiler_version() -> str:
    """Empty if there is no C++ compiler."""
    return _output(*shlex.split(os.environ.get("CXX") or "c++"), "--version").partition("\n")[0]


def require_pip() -> None:
    if importlib.util.find_spec("pip") is None:
        raise CommandError(f"this Python has no pip; run: {sys.executable} -m ensurepip")


def require_build_tools() -> None:
    needs = [
        ("a C++ compiler", "g++", compiler_version()),
        ("make", "make", shutil.which("make")),
        (
            "Python's headers",
            "python3-dev",
            Path(sysconfig.get_path("include"), "Python.h").exists(),
        ),
    ]
    if missing := {name: package for name, package, found in needs if not found}:
        raise CommandError(
            f"building Horovod needs {' and '.join(missing)}; "
            f"on Debian or Ubuntu, run: sudo apt-get install {' '.join(missing.values())}"
        )


def find_mpi() -> Mpi | Absent:
    """Debian ships mpicxx apart from the headers, so only compiling with it proves anything."""
    compiler = shutil.which("mpicxx")
    if compiler is None:
        return Absent("no mpicxx on PATH")
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "version.cpp"), Path(folder, "version")
        source.write_text(_MPI_PROGRAM)
        _output(compiler, source, "-o", program)
        if not program.exists():
            return Absent(f"{compiler} cannot compile a program that includes mpi.h")
        version = " ".join(re.split("[,\n]", _output(program))[0].split())
    return Mpi(version or "unknown version", Path(compiler))


def find_nccl() -> Nccl | Absent:
    """NCCL counts only with a CUDA build of torch and a toolkit to compile against."""
    if torch.version.cuda is None:
        return Absent("this torch is built without CUDA")
    nvcc = shutil.which("nvcc")
    beside_nvcc = [Path(nvcc).resolve().parent.parent] if nvcc else []
    cuda = _home("CUDA_HOME", [*beside_nvcc, Path("/usr/local/cuda")], "cuda_runtime.h")
    release = cuda and re.search(r"release ([\d.]+)", _output(cuda / "bin/nvcc", "--version"))
    if cuda is None or not release:
        return Absent("no CUDA toolkit with nvcc; install one, or set CUDA_HOME")
    if release[1].split(".")[0] != torch.version.cuda.split(".")[0]:
        return Absent(f"torch is for CUDA {torch.version.cuda}, and {cuda} is CUDA {release[1]}")

    # pip's copy comes first: it is the one that torch has loaded by the time Horovod needs it.
    from_pip = [Path(folder, "nvidia/nccl") for folder in sys.path]
    home = _home("NCCL_HOME", [*from_pip, cuda, Path("/usr")], "nccl.h")
    if home is None:
        return Absent("no nccl.h; install NCCL, or set NCCL_HOME")
    header = (home / "include/nccl.h").read_text()
    version = ".".join(re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) +(\d+)", header))
    return Nccl(version, home, release[1], cuda)


def _home(variable: str, usual: list[Path], header: str) -> Path | None:
    """The first prefix that has the header. A variable that is set is the only place to look."""
    named = os.environ.get(variable)
    homes = [Path(named).absolute()] if named else usual
    return next((home for home in homes if (home / "include" / header).exists()), None)


def _output(*command: str | Path) -> str:
    """Empty if the command is missing or fails."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, timeout=120
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
