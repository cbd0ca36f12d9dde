"""The two commands. Stand-ins replace the slow parts; `make test` itself does a real build."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradcomp.cli import CommandError, build, doctor, install, machine, probe, progress
from gradcomp.cli.main import main
from gradcomp.cli.probe import Horovod
from gradcomp.cli.recipe import VERSION, Recipe
from gradcomp.ops import backend

MPI = machine.Mpi("Open MPI v4.1.4", Path("/mpi/bin/mpicxx"))
NCCL = machine.Nccl("2.30.7", Path("/nccl"), "13.0", Path("/cuda"))
ABSENT = machine.Absent("none here")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def world(monkeypatch):
    """A machine on which a wheel is a list of features, and installing it makes them so."""
    world = SimpleNamespace(mpi=ABSENT, nccl=ABSENT, horovod=None, builds=0, fault=None)

    def build_wheel(recipe, folder, log):
        world.builds += 1
        write(folder / "horovod.whl", " ".join(recipe.features))
        return folder / "horovod.whl"

    def run_pip(title, log, *arguments):
        if isinstance(wheel := arguments[-1], Path):
            world.horovod = Horovod(VERSION, tuple(wheel.read_text().split()), world.fault)

    monkeypatch.setattr(machine, "find_mpi", lambda: world.mpi)
    monkeypatch.setattr(machine, "find_nccl", lambda: world.nccl)
    monkeypatch.setattr(install, "build_wheel", build_wheel)
    monkeypatch.setattr(install, "run_pip", run_pip)
    for module in (install, doctor):
        monkeypatch.setattr(module, "installed_horovod", lambda: world.horovod)
    return world


@pytest.fixture
def fake_pip(tmp_path, monkeypatch):
    """Call it with the program that `python -m pip` should run."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fake"))
    write(tmp_path / "fake/pip/__init__.py")
    return lambda program: write(tmp_path / "fake/pip/__main__.py", program)


def test_doctor_on_this_machine():
    result = subprocess.run(
        [sys.executable, "-m", "gradcomp", "doctor"], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert f"torch        {torch.__version__}" in result.stdout
    assert f"CPU kernels  {backend.cpu_backend()}," in result.stdout
    assert f"Horovod      {VERSION}; controllers: Gloo, MPI;" in result.stdout
    assert "MPI          not available" not in result.stdout


@pytest.mark.parametrize(
    ("horovod", "mpi", "says", "commands"),
    [
        (None, ABSENT, "not installed", ["apt-get", "install-horovod"]),
        (Horovod(VERSION, ("Gloo",)), MPI, "controllers: Gloo; without", ["install-horovod"]),
        (Horovod(VERSION, fault="crashes"), MPI, "unusable: 0.28.1 crashes", ["install-horovod"]),
        (Horovod(VERSION, ("Gloo", "MPI", "NCCL")), MPI, "Gloo, MPI; with NCCL", []),
    ],
)
def test_doctor_gives_the_commands_for_what_is_missing(world, capsys, horovod, mpi, says, commands):
    world.horovod, world.mpi = horovod, mpi
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert says in output
    assert [name for name in ("apt-get", "install-horovod") if name in output] == commands


def test_doctor_reports_a_wrong_backend(world, capsys, monkeypatch):
    monkeypatch.setenv("GRADCOMP_CPU", "avx9")
    assert main(["doctor"]) == 0
    assert "GRADCOMP_CPU is 'avx9'" in capsys.readouterr().out


def test_install_builds_once_and_then_uses_the_cache(world, capsys):
    assert main(["install-horovod"]) == 0
    assert "without MPI: none here" in capsys.readouterr().out
    assert main(["install-horovod"]) == 0
    assert "already installed" in capsys.readouterr().out
    world.horovod = None
    assert main(["install-horovod"]) == 0
    assert (world.builds, world.horovod.features) == (1, ("Gloo",))
    assert main(["install-horovod", "--rebuild"]) == 0
    assert world.builds == 2


def test_install_rebuilds_when_mpi_appears(world, capsys):
    main(["install-horovod"])
    world.mpi = MPI
    assert main(["install-horovod"]) == 0
    assert "lacks MPI" in capsys.readouterr().out
    assert (world.builds, world.horovod.features) == (2, ("Gloo", "MPI"))


def test_install_rebuilds_when_torch_changes(world, monkeypatch):
    main(["install-horovod"])
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    world.horovod = Horovod(VERSION, ("Gloo",), "was built for another torch")
    assert main(["install-horovod"]) == 0
    assert (world.builds, world.horovod.fault) == (2, None)


def test_install_keeps_a_build_that_has_more_than_is_wanted(world):
    world.horovod = Horovod(VERSION, ("Gloo", "MPI", "NCCL"))
    assert main(["install-horovod"]) == 0
    assert world.builds == 0


def test_install_fails_if_the_result_does_not_import(world, capsys):
    world.nccl, world.fault = NCCL, "fails to import: undefined symbol"
    assert main(["install-horovod"]) == 1
    error = capsys.readouterr().err
    assert "undefined symbol" in error and "--no-cuda" in error
    world.fault = None
    assert main(["install-horovod", "--no-cuda"]) == 0
    assert world.horovod.features == ("Gloo",)


def test_install_names_missing_tools(world, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(install, "build_wheel", build.build_wheel)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert main(["install-horovod"]) == 1
    assert "needs a C++ compiler and make" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "pip", None)
    assert main(["install-horovod"]) == 1
    assert "ensurepip" in capsys.readouterr().err


def test_cache_key_follows_what_the_wheel_depends_on(monkeypatch):
    other_mpi = machine.Mpi("MPICH Version: 4.0.2", MPI.compiler)
    recipes = [Recipe(mpi, nccl) for mpi in (None, MPI, other_mpi) for nccl in (None, NCCL)]
    keys = [recipe.key() for recipe in recipes]
    assert keys[0] == Recipe(None, None).key()
    for owner, name, value in [
        (torch.version, "git_version", "0" * 40),
        (sysconfig, "get_config_var", lambda name: "cpython-399"),
        (sysconfig, "get_platform", lambda: "linux-riscv64"),
        (machine, "compiler_version", lambda: "c++ 99"),
    ]:
        monkeypatch.setattr(owner, name, value)
        keys.append(recipes[0].key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("nccl", [None, NCCL])
def test_only_cmake_files_are_edited(nccl):
    names = [name for name, _, _ in Recipe(MPI, nccl).edits]
    assert names and all(name.endswith(("CMakeLists.txt", ".cmake")) for name in names)


def test_a_source_release_with_another_hash_is_refused(tmp_path):
    write(tmp_path / f"links/horovod-{VERSION}.tar.gz", "not the release")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "links")}
    with pytest.raises(CommandError, match="DO NOT MATCH THE HASHES"):
        build._fetch_source(tmp_path, tmp_path / "log", os.environ | offline)


@pytest.mark.parametrize("nccl", [None, NCCL])
def test_a_failed_build_explains_itself_and_caches_nothing(fake_pip, monkeypatch, tmp_path, nccl):
    fake_pip(
        "import sys\n"
        "if 'wheel' in sys.argv:\n"
        "    print('ops.cc:1: error: the cause', *range(100), sep='\\n')\n"
        "    sys.exit(1)\n"
    )
    monkeypatch.setattr(build, "_fetch_source", lambda work, *_: work)
    monkeypatch.setattr(Recipe, "edit", lambda *_: None)
    folder, log = tmp_path / "wheels", tmp_path / "log"
    folder.mkdir()
    with pytest.raises(CommandError) as caught:
        build.build_wheel(Recipe(None, nccl), folder, log)
    message = str(caught.value)
    assert "the cause" in message and "\n99\n" in message and str(log) in message
    assert "\n50\n" not in message and "\n50\n" in log.read_text()
    assert ("--no-cuda" in message) == (nccl is not None)
    assert not list(folder.iterdir())


def test_progress_is_a_bar_on_a_terminal_and_a_few_lines_elsewhere(
    fake_pip, tmp_path, capsys, monkeypatch
):
    fake_pip("for n in range(101): print(f'  [{n:3}%] Building')")
    progress.run_pip("Compiling", tmp_path / "log")
    assert capsys.readouterr().out.split() == ["Compiling", "25%", "50%", "75%", "100%"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    progress.run_pip("Compiling", tmp_path / "log")
    output = capsys.readouterr().out
    assert output.count("\n") == 1 and output.endswith(f"\rCompiling [{'#' * 30}] 100%\n")


@pytest.mark.parametrize(
    ("version", "built_for", "extension", "fault"),
    [
        ("0.27.0", torch.__version__, "", "is not 0.28.1"),
        (VERSION, None, "", "without PyTorch"),
        (VERSION, "1.13.0", "raise ImportError", "was built for torch 1.13.0"),
        (VERSION, torch.__version__, "raise OSError('no libmpi')", "import: OSError: no libmpi"),
        (VERSION, torch.__version__, "import signal; signal.raise_signal(15)", "(signal 15)"),
        (VERSION, torch.__version__, "import time; time.sleep(60)", "hangs"),
    ],
)
def test_probe_names_the_fault(tmp_path, monkeypatch, version, built_for, extension, fault):
    write(tmp_path / "horovod/__init__.py", f"__version__ = {version!r}; print('noise', end='')")
    write(tmp_path / "horovod/torch.py", extension)
    if built_for:
        write(tmp_path / "horovod/metadata.json", f'{{"pytorch": "{built_for}"}}')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if fault == "hangs":
        monkeypatch.setattr(probe, "_TIMEOUT_SECONDS", 0.5)
    assert fault in probe.installed_horovod().fault


def test_probe_finds_no_horovod(tmp_path, monkeypatch):
    write(tmp_path / "sitecustomize.py", "import sys; sys.modules['horovod'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert probe.installed_horovod() is None


def test_mpi_counts_only_if_it_compiles(tmp_path, monkeypatch):
    assert "MPI" in machine.find_mpi().version
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no mpicxx" in machine.find_mpi().reason
    write(tmp_path / "mpicxx", "#!/bin/sh\necho 'mpi.h: No such file' >&2; exit 1")
    assert "cannot compile" in machine.find_mpi().reason


def test_nccl_needs_a_cuda_torch_and_a_toolkit_to_match(tmp_path, monkeypatch):
    cuda, nccl = tmp_path / "cuda", tmp_path / "nccl"
    monkeypatch.setenv("CUDA_HOME", str(cuda))
    monkeypatch.setenv("NCCL_HOME", str(nccl))
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "without CUDA" in machine.find_nccl().reason
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "no CUDA toolkit" in machine.find_nccl().reason
    write(cuda / "include/cuda_runtime.h")
    write(cuda / "bin/nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'")
    assert "torch is for CUDA 12.8" in machine.find_nccl().reason
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "no nccl.h" in machine.find_nccl().reason
    defines = "#define NCCL_MAJOR 2\n#define NCCL_MINOR 30\n#define NCCL_PATCH 7\n"
    write(nccl / "include/nccl.h", defines)
    assert machine.find_nccl() == machine.Nccl("2.30.7", nccl, "13.0", cuda)
