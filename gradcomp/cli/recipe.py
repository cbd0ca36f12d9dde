"""The settings that make Horovod's 2023 release build today. None of its code changes."""

import hashlib
import os
import platform
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from gradcomp.cli import CommandError, machine

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# The last five are Horovod's setup_requires, which setuptools would otherwise fetch by itself.
BUILD_TOOLS = (
    *("cmake>=3.24,<5", "setuptools>=77,<85"),
    *("cffi", "cloudpickle", "packaging", "psutil", "pyyaml"),
)

Edit = tuple[str, str, str]  # a CMake file, text in it, and what replaces that text

_EDITS: list[Edit] = [
    # torch's headers need C++20. Gloo must match Horovod's core, or kDefaultTimeout is undefined.
    ("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
    ("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++17"),
    # Debug information slows the build and makes up most of the wheel.
    ("CMakeLists.txt", '"-O2" "-O3" CMAKE_CXX_FLAGS', '"-O2 -g" "-O3" CMAKE_CXX_FLAGS'),
    # Python 3.12 has no distutils.
    (
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
]
_EDITS_WITH_NCCL: list[Edit] = [
    ("horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 17"),
    # pip's NCCL has no libnccl.so link.
    ("cmake/Modules/FindNCCL.cmake", 'NCCL_LIBNAME "nccl"', 'NCCL_LIBNAME "libnccl.so.2"'),
]
# Horovod has no switch for this: it turns to the GPU whenever it finds a toolkit.
_EDITS_WITHOUT_NCCL: list[Edit] = [
    ("CMakeLists.txt", "enable_language(CUDA)", ""),
    ("cmake/Modules/FindPytorch.cmake", 'TOUPPER "${Pytorch_CUDA}"', 'TOUPPER "False"'),
    ("cmake/Modules/FindPytorch.cmake", 'TOUPPER "${Pytorch_ROCM}"', 'TOUPPER "False"'),
]


@dataclass(frozen=True)
class Recipe:
    mpi: machine.Mpi | None
    nccl: machine.Nccl | None

    @property
    def features(self) -> tuple[str, ...]:
        offered = {"Gloo": True, "MPI": self.mpi, "NCCL": self.nccl}
        return tuple(name for name in offered if offered[name])

    @property
    def edits(self) -> list[Edit]:
        return _EDITS + (_EDITS_WITH_NCCL if self.nccl else _EDITS_WITHOUT_NCCL)

    def edit(self, source: Path) -> None:
        for name, old, new in self.edits:
            text = (source / name).read_text(encoding="utf-8")
            if old not in text:
                raise CommandError(f"Horovod's {name} does not contain {old!r}")
            (source / name).write_text(text.replace(old, new), encoding="utf-8")

    def variables(self) -> dict[str, str]:
        """What the build's environment must hold."""
        variables = {
            "HOROVOD_WITH_PYTORCH": "1",
            "HOROVOD_WITHOUT_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            "HOROVOD_WITH_MPI" if self.mpi else "HOROVOD_WITHOUT_MPI": "1",
            "CMAKE_GENERATOR": "Unix Makefiles",
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # Gloo asks for one that CMake 4 refuses
            # From GCC 13, other standard headers no longer bring these in.
            "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} -include stdexcept -include string",
        }
        if self.nccl is None:
            return variables | {"HOROVOD_WITHOUT_NVTX": "1"}
        return variables | {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_HOME": str(self.nccl.home),
            "HOROVOD_CUDA_HOME": str(self.nccl.cuda_home),
            "CUDA_HOME": str(self.nccl.cuda_home),
        }

    def key(self) -> str:
        """Names the wheel: two recipes with one key can share a build."""
        facts = [
            (SOURCE_SHA256, self.edits, self.variables(), self.mpi, self.nccl),
            (str(torch.__version__), torch.version.git_version, torch.compiled_with_cxx11_abi()),
            (sysconfig.get_config_var("SOABI"), sysconfig.get_platform(), platform.libc_ver()),
            # Horovod uses AVX if the machine that builds it can, and clusters share home folders.
            (torch.backends.cpu.get_cpu_capability(), machine.compiler_version()),
        ]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
        return "-".join([f"torch{torch.__version__}", *self.features, digest]).lower()
