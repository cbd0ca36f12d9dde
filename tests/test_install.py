"""The package as a user gets it: an sdist, its wheel, and a job outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradcomp.ops import backend

ROOT = Path(__file__).parent.parent
# What a compiler comes with. Neither cmake, ninja nor make is among them.
BESIDE_THE_COMPILER = ("as", "ld", "ar", "ranlib", "uname")

JOB = """
import json, sys
import horovod.torch as hvd
import torch
import gradcomp
from gradcomp.ops import backend

hvd.init()
torch.set_num_threads(1)
torch.manual_seed(0)
model, teacher = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128).requires_grad_(False)
method = gradcomp.DGC(density=0.05, warmup_steps=0)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression=method)
torch.manual_seed(1 + hvd.rank())
losses = []
for _ in range(60):
    inputs = torch.randn(64, 128)
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), teacher(inputs))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

report = {
    "files": [m.__file__ for name, m in sys.modules.items() if name.split(".")[0] == "gradcomp"],
    "backends": backend.CPU_BACKENDS,
    "losses": losses,
    "ratio": method.stats().ratio,
    "weights": model.weight.tolist(),
}
with open(f"rank{hvd.rank()}.json", "w") as file:
    json.dump(report, file)
"""


def run(*command, cwd, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with gradcomp alone installed in it. torch and Horovod come from this Python."""
    work = tmp_path_factory.mktemp("install").resolve()
    # From a copy, so that nothing built in the checkout can stand in for a missing file.
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (work / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, work / "source" / name)
    (work / "bin").mkdir()
    for tool in BESIDE_THE_COMPILER:
        (work / "bin" / tool).symlink_to(shutil.which(tool))
    # Unoptimised, it builds in a third of the time.
    (work / "bin/c++").write_text(f'#!/bin/sh\nexec {shutil.which("c++")} "$@" -O0\n')
    (work / "bin/c++").chmod(0o755)

    # With no options, `build` makes the sdist and then builds the wheel from it.
    build = sys.executable, "-m", "build", "--outdir", "dist", "source"
    run(*build, cwd=work, PATH=work / "bin", GRADCOMP_CUDA="", TORCH_CUDA_ARCH_LIST="9.0")
    (wheel,) = (work / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel, cwd=work)
    return work / "site"


def test_wheel_holds_the_whole_package_and_nothing_else(site):
    def sources(package):
        kinds = (".py", ".pyi", ".typed")
        return {path.relative_to(package) for path in package.rglob("*") if path.suffix in kinds}

    assert sources(site / "gradcomp") == sources(site.parent / "source" / "gradcomp")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["gradcomp"]


def test_installed_copy_trains_on_two_ranks(site, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    horovodrun = Path(sys.executable).with_name("horovodrun")
    run(horovodrun, "-np", "2", "--gloo", sys.executable, "job.py", cwd=tmp_path, PYTHONPATH=site)

    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert reports[0]["losses"] != reports[1]["losses"]
    assert reports[0]["weights"] == reports[1]["weights"]
    for report in reports:
        # Every module, since an editable install would supply any that the wheel lacks.
        assert all(Path(file).is_relative_to(site) for file in report["files"])
        assert any(Path(file).name.startswith("_native.") for file in report["files"])
        assert tuple(report["backends"]) == backend.CPU_BACKENDS
        assert report["losses"][-1] < report["losses"][0] / 4
        assert report["ratio"] > 8


def test_installed_copy_has_the_commands(site, tmp_path):
    output = run(sys.executable, "-m", "gradcomp", "doctor", cwd=tmp_path, PYTHONPATH=site)
    assert f"in {site / 'gradcomp'}" in output


def test_commands_work_in_the_clone_that_was_installed(site):
    clone = site.parent / "source"
    assert not list((clone / "gradcomp").glob("_native*.so"))
    program = "import gradcomp; print(gradcomp.__file__, gradcomp._native.__file__)"
    sources, kernels = run(sys.executable, "-c", program, cwd=clone, PYTHONPATH=site).split()
    assert Path(sources).is_relative_to(clone) and Path(kernels).is_relative_to(site)
