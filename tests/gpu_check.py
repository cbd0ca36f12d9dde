"""All that needs a GPU, offline, in this Python: build, tests, sanitizers and benchmarks.

A step that fails does not stop the others. The report names the sources by their hash.
"""

import argparse
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pybind11
import torch

ROOT = Path(__file__).resolve().parent.parent
PARITY = [f"tests/test_{name}.py" for name in ("ops", "packed", "lossless", "lowrank")]
# Every kernel, in float32 and float64. The sanitizers are too slow for more.
SANITIZED = "(equal and (dtype0 or dtype1)) or index_lists or bitmap or sum_squares"
SANITIZED += " or orthonormalise or fuzzed"
TIME_LIMIT = 470  # seconds, for the whole run


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    output: str


class Check:
    """Works on a copy of the sources, so that no earlier build can stand in for them."""

    def __init__(self, work, device):
        self.tree, self.build, self.device = work / "tree", work / "build", device
        shutil.rmtree(self.tree, ignore_errors=True)
        built = shutil.ignore_patterns("*.so", "__pycache__")
        for folder in ("csrc", "cmake", "gradcomp", "tests", "benchmarks", "examples"):
            shutil.copytree(ROOT / folder, self.tree / folder, ignore=built)
        for file in ("CMakeLists.txt", "pyproject.toml"):
            shutil.copy2(ROOT / file, self.tree)
        self.environment = os.environ | {"GRADCOMP_TEST_DEVICE": device, "PYTHONUNBUFFERED": "1"}
        self.environment["GRADCOMP_CUDA"] = "ON" if device == "cuda" else "OFF"
        self.environment["CUDAFLAGS"] = "-lineinfo"  # for the sanitizers' findings
        if device == "cuda":
            self.environment["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(
                *torch.cuda.get_device_capability()
            )

        self.deadline = time.monotonic() + TIME_LIMIT

    def digest(self, folder):
        digest = hashlib.sha256()
        for path in sorted((self.tree / folder).rglob("*")):
            if path.is_file():
                digest.update(f"{path.relative_to(self.tree)}\0".encode() + path.read_bytes())
        return digest.hexdigest()[:16]

    def run(self, name, command, **variables):
        start = time.monotonic()
        limit = max(1, (self.deadline - start) * 0.75)  # a step that hangs leaves time for others
        try:
            with subprocess.Popen(
                list(map(str, command)),
                cwd=self.tree,
                env=self.environment | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            ) as process:
                try:
                    output = process.communicate(timeout=limit)[0]
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    output = f"{process.communicate()[0]}\nstopped after {limit:.0f} s"
            passed = process.returncode == 0
        except OSError as error:
            passed, output = False, str(error)
        result = Result(name, passed, time.monotonic() - start, output)
        print(summary(result), flush=True)
        return result

    def compile(self):
        kind = "Release" if self.device == "cuda" else "None"  # unoptimised builds sooner
        settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_BUILD_TYPE={kind}"]
        settings += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        yield self.run("configure", ["cmake", "--fresh", "-GNinja", f"-B{self.build}", *settings])
        yield self.run("build", ["cmake", "--build", self.build])
        for module in self.build.glob("*.so"):
            shutil.copy(module, self.tree / "gradcomp")

    def pytest(self, file, only="test"):
        if self.device == "cpu":
            only = f"({only}) and (dtype1 or index_lists or sum_squares or DGC or in_use)"
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", file, "-k", only]

    # Each step is a name, a command and variables.

    def tests(self):
        for file in PARITY:
            yield f"parity, {file}", self.pytest(file), {}
        yield "promises", self.pytest("tests/test_promises.py", "not -3]"), {}
        yield "streams, sizes and the CPU's results", self.pytest("tests/on_device.py"), {}

    def sanitizers(self):
        for tool in ("memcheck", "racecheck"):
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            sanitizer += ["--kernel-name", "kns=gradcomp"]
            if self.device == "cpu":
                sanitizer = []
            # With no sanitizer to run, a rehearsal would only repeat the parity tests.
            for file in PARITY if sanitizer else PARITY[-1:]:
                # Without torch's pool, each buffer has bounds of its own.
                command = [*sanitizer, *self.pytest(file, SANITIZED)]
                yield f"{tool}, {file}", command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def benchmarks(self):
        for module in ("benchmarks.gpu_kernels", "benchmarks.gpu_methods", "benchmarks.gpu_peers"):
            yield module, [sys.executable, "-m", module, "--device", self.device], {}

    def results(self, only):
        yield from self.compile()
        # Tests share the GPU. A benchmark has it alone.
        cores = os.cpu_count()
        for steps, at_once in (
            (self.tests(), cores),
            (self.sanitizers(), cores),
            (self.benchmarks(), 1),
        ):
            chosen = [step for step in steps if step[0].startswith(only)]
            with ThreadPoolExecutor(at_once) as pool:
                yield from pool.map(lambda step: self.run(step[0], step[1], **step[2]), chosen)


def summary(result):
    return f"{'passed' if result.passed else 'FAILED'}  {result.seconds:4.0f} s  {result.name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on CPU tensors, and briefly")
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of steps' names")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu-check")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} in this Python sees none")

    check = Check(arguments.folder.resolve(), "cpu" if arguments.rehearse else "cuda")
    machine = "a rehearsal with no GPU" if arguments.rehearse else torch.cuda.get_device_name()
    heading = [
        f"# gpu-check: {machine}, torch {torch.__version__}\n",
        f"SHA-256 of csrc/: {check.digest('csrc')}; of gradcomp/: {check.digest('gradcomp')}\n",
    ]
    report, results = arguments.folder / "report.md", []
    for result in check.results(tuple(arguments.only)):
        results.append(result)
        lines = [f"    {summary(each)}" for each in results]
        lines += [f"\n## {each.name}\n\n```\n{each.output.strip()}\n```" for each in results]
        report.write_text("\n".join(heading + lines) + "\n")
    print(f"The report is {report}")
    sys.exit(not all(result.passed for result in results))


if __name__ == "__main__":
    main()
