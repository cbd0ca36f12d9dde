"""Asks the installed Horovod what it is. One built for another torch can crash its process."""

import json
import subprocess
import sys
from dataclasses import dataclass

import torch

from gradcomp.cli.recipe import VERSION

_TIMEOUT_SECONDS = 300
_MARK = "gradcomp probe:"

# It reports twice, so that the versions are known even if the extension then fails to load.
_PROGRAM = f"""
import importlib.util, json, pathlib

def report(**facts):
    print("\\n{_MARK}" + json.dumps(facts), flush=True)

spec = importlib.util.find_spec("horovod")
if spec is None or spec.origin is None:
    raise SystemExit
import horovod
metadata = pathlib.Path(spec.origin).with_name("metadata.json")
built_for = json.loads(metadata.read_text()).get("pytorch") if metadata.exists() else None
report(version=horovod.__version__, built_for=built_for)

import horovod.torch as hvd
built = dict(Gloo=hvd.gloo_built(), MPI=hvd.mpi_built(), NCCL=hvd.nccl_built())
report(features=[name for name in built if built[name]])
"""


@dataclass(frozen=True)
class Horovod:
    version: str
    features: tuple[str, ...] = ()  # of Gloo, MPI and NCCL
    fault: str | None = None  # why gradcomp cannot use it; completes "Horovod 0.28.1 ..."

    def shortfall(self, wanted: tuple[str, ...]) -> str | None:
        """Why this is not the build to keep, or None if it is."""
        lacking = [name for name in wanted if name not in self.features]
        return self.fault or (f"lacks {' and '.join(lacking)}" if lacking else None)


def installed_horovod() -> Horovod | None:
    try:
        result = subprocess.run(
            [sys.executable, "-c", _PROGRAM],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Horovod("(unknown version)", fault="hangs on import")
    facts = {}
    for line in result.stdout.splitlines():
        if line.startswith(_MARK):
            facts.update(json.loads(line.removeprefix(_MARK)))
    if not facts and result.returncode == 0:
        return None

    fault = None
    if facts.get("version", VERSION) != VERSION:
        fault = f"is not {VERSION}, the version that gradcomp knows"
    elif facts and facts["built_for"] is None:
        fault = "was built without PyTorch support"
    elif facts and facts["built_for"] != str(torch.__version__):
        fault = f"was built for torch {facts['built_for']}, and this is {torch.__version__}"
    elif result.returncode < 0:
        fault = f"crashes on import (signal {-result.returncode})"
    elif result.returncode > 0:
        fault = "fails to import: " + result.stderr.strip().rpartition("\n")[2]
    return Horovod(
        facts.get("version", "(unknown version)"), tuple(facts.get("features", ())), fault
    )
