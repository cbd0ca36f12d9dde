"""Builds the extensions through CMakeLists.txt. The rest of the package is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Extension("gradcomp._native", sources=[])
CUDA = Extension("gradcomp._cuda", sources=[], optional=True)  # where there is an nvcc


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        build = Path(self.build_temp).resolve()
        targets = [Path(self.get_ext_fullpath(ext.name)).resolve() for ext in self.extensions]
        # An earlier build's CUDA module must not outlive a build that has none.
        cuda = Path(self.get_ext_filename(CUDA.name))
        for stale in (cuda, self.build_lib / cuda, build / cuda.name):
            stale.unlink(missing_ok=True)
        subprocess.check_call(
            [
                "cmake",
                # pip's build environments are temporary, so paths in an earlier cache are gone.
                "--fresh",
                "-GNinja",
                f"-S{Path(__file__).resolve().parent}",
                f"-B{build}",
                "-DCMAKE_BUILD_TYPE=Release",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                f"-DGRADCOMP_WERROR={os.environ.get('GRADCOMP_WERROR', 'OFF')}",
            ]
        )
        subprocess.check_call(["cmake", "--build", str(build)])
        for target in targets:
            if (build / target.name).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(build / target.name, target)


setup(ext_modules=[NATIVE, CUDA], cmdclass={"build_ext": CMakeBuild})
