"""Makes a Horovod wheel from a recipe, leaving the user's environment as it is."""

import os
import tarfile
import tempfile
from pathlib import Path

from gradcomp.cli import CommandError, machine
from gradcomp.cli.progress import run_pip
from gradcomp.cli.recipe import BUILD_TOOLS, SOURCE_SHA256, VERSION, Recipe

_MAX_JOBS = 8  # a file that includes torch takes over 1 GB to compile


def build_wheel(recipe: Recipe, folder: Path, log: Path) -> Path:
    """The wheel appears in `folder` whole or not at all."""
    machine.require_build_tools()
    with tempfile.TemporaryDirectory(prefix="gradcomp-") as temporary:
        work = Path(temporary)
        # pip's build isolation would hide the torch to build against, so tools go on PYTHONPATH.
        tools = work / "tools"
        run_pip(
            "Fetching build tools", log, "install", "--no-user", "--target", tools, *BUILD_TOOLS
        )
        environment = _environment(recipe, tools)
        source = _fetch_source(work, log, environment)
        recipe.edit(source)

        with tempfile.TemporaryDirectory(dir=folder) as staging:
            try:
                run_pip(
                    "Compiling Horovod",
                    log,
                    *("wheel", "--verbose", "--no-deps", "--no-build-isolation", "--use-pep517"),
                    *("--wheel-dir", staging, source),
                    environment=environment,
                )
            except CommandError as error:
                raise CommandError(f"{error}{advice(recipe)}") from None
            (wheel,) = Path(staging).glob("*.whl")
            return wheel.replace(folder / wheel.name)


def advice(recipe: Recipe) -> str:
    """The end of the message for a build that failed."""
    if recipe.nccl is None:
        return ""
    return (
        f"\nThis build was with CUDA {recipe.nccl.cuda_version} and NCCL {recipe.nccl.version}. "
        "For one without them, for CPU tensors only, run:\n"
        "  python -m gradcomp install-horovod --no-cuda"
    )


def _environment(recipe: Recipe, tools: Path) -> dict[str, str]:
    # Horovod's own switches would change the wheel without changing its key in the cache.
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("HOROVOD_")}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        **inherited,
        **recipe.variables(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), os.environ.get("PYTHONPATH")])),
        "HOROVOD_CMAKE": str(tools / "cmake/data/bin/cmake"),
        "MAKEFLAGS": f"-j{min(cores or 1, _MAX_JOBS)}",
    }


def _fetch_source(work: Path, log: Path, environment: dict[str, str]) -> Path:
    """pip checks the hash before it runs anything from the archive."""
    requirement = work / "source.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    run_pip(
        f"Fetching Horovod {VERSION}",
        log,
        *("download", "--no-deps", "--no-binary", "horovod", "--no-build-isolation"),
        *("--use-pep517", "--require-hashes", "--requirement", requirement, "--dest", work),
        environment=environment,
    )
    with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.10.12
        archive.extractall(work)
    return work / f"horovod-{VERSION}"
