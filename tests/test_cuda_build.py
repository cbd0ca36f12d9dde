"""What can be shown of the CUDA build, and of `make gpu-check`, on a machine with no GPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from gradcomp.ops import cuda
from tests.launch import ROOT

KNOWN = "sm_75\nsm_80\nsm_86\nsm_89\nsm_90\nsm_100\nsm_110\nsm_103\nsm_120\nsm_121\n"


def run(*command, **variables):
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=800
    )


def architectures(asked, folder):
    script = folder / "ask.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        f"include([[{ROOT}/cmake/architectures.cmake]])\n"
        f'cuda_architectures(chosen "$ENV{{ASKED}}" "{KNOWN}")\n'
        'message(STATUS "${chosen}")\n'
    )
    result = run("cmake", "-P", script, ASKED=asked)
    return result.stdout.strip("- \n").replace("-real", "").replace("-virtual", "+"), result.stderr


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("", "75;80;90;100;110;120;120+"),
        ("9.0", "90"),
        ("8.0;9.0+PTX", "80;90;90+"),
        (" '7.5 8.6, 9.0a 10.0+ptx'\r\n", "75;86;90;100;100+"),
        ("Ampere;Hopper;90", "80;90"),
    ],
)
def test_architectures_follow_torch_cuda_arch_list(asked, expected, tmp_path):
    assert architectures(asked, tmp_path) == (expected, "")


def test_an_architecture_that_nvcc_lacks_is_named(tmp_path):
    chosen, warning = architectures("6.1 9.0", tmp_path)
    assert chosen == "90" and "has 6.1" in warning
    assert "nothing that this nvcc knows" in architectures("Pascal", tmp_path)[1]


@pytest.mark.skipif(
    not (shutil.which("nvcc") or os.environ.get("GRADCOMP_CUDA") == "ON"), reason="needs nvcc"
)
def test_the_cuda_module_is_built_and_imports_with_no_device():
    assert cuda.module() is not None
    program = "from gradcomp.ops import cuda; print(cuda.module().obstacle())"
    result = run(sys.executable, "-c", program, CUDA_VISIBLE_DEVICES="")
    assert re.search("driver|device", result.stdout), result.stderr


def test_gpu_check_fails_with_no_gpu():
    result = run("make", "gpu-check", f"PYTHON={sys.executable}", CUDA_VISIBLE_DEVICES="")
    assert result.returncode != 0 and "needs a GPU" in result.stderr


def test_gpu_check_passes_its_rehearsal(tmp_path):
    result = run(sys.executable, "tests/gpu_check.py", "--rehearse", "--folder", tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, report
    assert re.search("SHA-256 of csrc/: [0-9a-f]{16}", report)
    for part in ("racecheck", "## promises", "| select, 0.1% |", "| TernGrad | torch.compile |"):
        assert part in report


def test_gpu_check_carries_on_past_a_failure(tmp_path):
    command = "tests/gpu_check.py", "--rehearse", "--folder", tmp_path, "--only", "parity"
    assert run(sys.executable, *command, CXX="false").returncode != 0
    report = (tmp_path / "report.md").read_text()
    assert re.search("FAILED .* configure", report) and "## parity" in report
