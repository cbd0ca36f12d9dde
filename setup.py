"""Builds the extension through CMakeLists.txt. The rest of the package is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        build = Path(self.build_temp).resolve()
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
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / target.name, target)


setup(ext_modules=[Extension("gradcomp._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
