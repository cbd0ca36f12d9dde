"""`python -m gradcomp install-horovod`."""

import os
from pathlib import Path

import torch

from gradcomp.cli import CommandError, machine
from gradcomp.cli.build import advice, build_wheel
from gradcomp.cli.probe import installed_horovod
from gradcomp.cli.progress import run_pip
from gradcomp.cli.recipe import VERSION, Recipe


def install_horovod(cuda: bool, rebuild: bool) -> None:
    mpi = machine.find_mpi()
    nccl = machine.find_nccl() if cuda else machine.Absent("--no-cuda")
    recipe = Recipe(
        mpi if isinstance(mpi, machine.Mpi) else None,
        nccl if isinstance(nccl, machine.Nccl) else None,
    )
    if not rebuild and (horovod := installed_horovod()):
        shortfall = horovod.shortfall(recipe.features)
        if shortfall is None:
            print(f"Horovod {VERSION} is already installed, with {', '.join(horovod.features)}.")
            return
        print(f"The installed Horovod {horovod.version} {shortfall}.")

    machine.require_pip()
    print(f"Horovod {VERSION} for torch {torch.__version__}, with {', '.join(recipe.features)}")
    for name, found in (("MPI", mpi), ("NCCL", nccl)):
        if isinstance(found, machine.Absent):
            print(f"  without {name}: {found.reason}")

    folder = cache_folder() / recipe.key()
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "install.log"
    wheel = None if rebuild else next(folder.glob("*.whl"), None)
    if wheel is None:
        print(f"Building takes a few minutes, once. The log is {log}")
        log.unlink(missing_ok=True)
        wheel = build_wheel(recipe, folder, log)
    else:
        print(f"Using the wheel in {folder}")

    # Every build has the same version, so pip must be forced; that must not extend to the
    # dependencies. Horovod does not declare numpy, which horovod.torch imports.
    run_pip("Installing Horovod", log, "install", "--force-reinstall", "--no-deps", wheel)
    run_pip("Installing its dependencies", log, "install", f"horovod=={VERSION}", "numpy")

    horovod = installed_horovod()
    if shortfall := horovod.shortfall(recipe.features) if horovod else "cannot be found":
        raise CommandError(
            f"the Horovod just installed {shortfall}\n"
            f"The log is {log}, and --rebuild replaces the cached wheel.{advice(recipe)}"
        )
    print(f"Installed Horovod {VERSION} with {', '.join(recipe.features)}.")


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "gradcomp", "horovod").absolute()
