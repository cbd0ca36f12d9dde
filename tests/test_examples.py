import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch import LAUNCHERS, ROOT, elastic_launcher, run

DIGITS = ROOT / "examples" / "digits.py"
# A block that begins with an import is a whole program.
PROGRAMS = [
    pytest.param(program, id=page.name)
    for page in sorted((ROOT / "docs").glob("*.md"))
    for program in re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL)
]
UNITS = {"%": 1, "B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def read_table(output):
    """Each row's figures for Dense and DGC, in bytes or per cent."""
    figure = r" +([\d.]+) ?(%|[kMG]?B)"
    rows = re.findall(rf"<stdout>:(.+?){figure}{figure}$", output, re.MULTILINE)
    return {name: (float(a) * UNITS[u], float(b) * UNITS[v]) for name, a, u, b, v in rows}


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_in_the_docs_pass_their_own_assertions(program):
    assert "assert " in program
    exec(program, {})


def test_the_custom_method_runs_and_is_the_one_in_the_docs():
    script = ROOT / "examples" / "custom_method.py"
    output = subprocess.check_output([sys.executable, script], text=True, timeout=200)
    error, ratio = map(float, re.search(r"error ([\d.]+), with ([\d.]+) times", output).groups())
    assert error < 0.05 and ratio == 4
    (definition,) = re.findall(r"class Int8.*?\n\n\n", script.read_text(), re.DOTALL)
    assert definition.strip() in (ROOT / "docs" / "custom-methods.md").read_text()


def test_digits_learns_as_well_with_far_fewer_bytes():
    horovodrun = Path(sys.executable).with_name("horovodrun")
    result = subprocess.run(
        [horovodrun, "-np", "2", "--gloo", sys.executable, DIGITS, "--steps", "260"],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 ranks, 260 steps" in result.stdout
    assert re.search(r"DGC: 100%.*260/260", result.stderr)

    table = read_table(result.stdout)
    dense, dgc = table["Test accuracy"]
    assert dense > 95 and dgc > dense - 1.5
    for kind in ("Payload", "On the wire"):
        dense, dgc = table[f"{kind}, whole run"]
        assert 0 < dgc < dense / 4
        dense, dgc = table[f"{kind} a step, after the ramp"]
        assert 0 < dgc < dense / 100


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/with_*.py")), ids=lambda p: p.stem)
def test_each_way_in_learns_with_fewer_bytes(script, tmp_path):
    launcher = {
        "with_mpi": [*LAUNCHERS["mpirun"], 2],
        "with_lightning": [],
        "with_elastic_horovod": [*elastic_launcher(tmp_path, "localhost:2\n"), "-np", 2],
    }.get(script.stem, [*LAUNCHERS["torchrun"], 2])
    status, output = run([*launcher, sys.executable, script], timeout=200, cwd=tmp_path)
    assert status == 0, output
    accuracy, ratio = re.search(r"accuracy ([\d.]+)%, with (\d+) times", output).groups()
    assert float(accuracy) > 85 and int(ratio) > 8
