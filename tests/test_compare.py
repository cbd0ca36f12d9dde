"""`python -m gradcomp compare`."""

import inspect
import json
import sys

import pytest

import gradcomp
from gradcomp.cli.main import main
from tests.launch import launch

MODELS = """
import dataclasses, os, torch
from torch import nn

Box = dataclasses.make_dataclass("Box", ["logits"])

def bare():
    return nn.Sequential(nn.Linear(200, 300), nn.ReLU(), nn.Linear(300, 10))

def whole():
    model = bare()
    return model, torch.randn(8, 200), torch.optim.AdamW(model.parameters())

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.unused = nn.Embedding(500, 64, sparse=True), nn.Linear(100, 100)
    def forward(self, *, tokens):
        return {"loss": None, "logits": [self.rows(tokens)], "count": 3}

def odd():
    return Odd(), {"tokens": torch.arange(9)}

class Boxed(nn.LazyLinear):
    cls_to_become = None
    def forward(self, inputs):
        return Box(super().forward(inputs))

def lazy():
    return Boxed(100)

def only_on_rank_0():
    return number() if os.environ["OMPI_COMM_WORLD_RANK"] == "1" else whole()

def frozen():
    return bare().requires_grad_(False)

def number():
    return 3
"""
GRADIENT_BYTES = 4 * (200 * 300 + 300 + 300 * 10 + 10)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    (tmp_path / "some_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*arguments):
        try:
            status = main(["compare", "--device", "cpu", *arguments])
        except SystemExit as refusal:
            status = refusal.code
        out, err = capsys.readouterr()
        if status:
            return err
        return out, json.loads((tmp_path / "gradcomp-compare.json").read_text())

    return run


def test_every_method_has_a_row(compare, tmp_path):
    text, result = compare("some_models:whole", "--bandwidth", "100 kbps", "--latency", "20us")
    found = {row["method"]: row for row in result["methods"]}
    exported = {
        name
        for name, kind in vars(gradcomp).items()
        if inspect.isclass(kind) and issubclass(kind, gradcomp.Method)
    }
    without_a_row = {"Method", "Codec", "PerLayer", "Hierarchical"}
    assert {name.split("(")[0] for name in found} == exported - without_a_row
    assert all(f"\n{name} " in text for name in found)

    dense = found["Dense"]
    assert dense["payload_bytes"] == GRADIENT_BYTES
    assert dense["wire_bytes"] == pytest.approx(2 * GRADIENT_BYTES * 7 / 8, abs=1)
    assert dense["step_seconds"] > result["compute_seconds"] + 8 * dense["wire_bytes"] / 1e5
    assert found["TopK"]["state_bytes"] == 2 * 4 * 200 * 300
    assert found["DGC"]["state_bytes"] == 2 * found["TopK"]["state_bytes"]
    assert result["link"] == {
        "bits_per_second": 1e5,
        "latency_seconds": pytest.approx(20e-6),
        "measured": False,
    }
    assert result["auto"]["0.weight"] in ("OneBit", "PowerSGD(4)")
    assert [each["ranks"] for each in result["projections"]] == [64, 1024]
    assert "8 ranks (a projection)" in text and "DelayedAveraging" not in text
    assert (tmp_path / "gradcomp-compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "was_run"),
    [
        (["some_models:bare"], False),
        (["some_models.py:bare", "--input", "(4, 200)"], True),
        (["some_models:odd"], True),
        (["some_models:lazy", "--input", "4x200"], True),
    ],
)
def test_other_factories(compare, arguments, was_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    options = ["--bandwidth=1G", "--world-size=1,024", "--methods", "topk,dgc"]
    text, result = compare(*arguments, *options)
    assert {row["method"] for row in result["methods"]} == {"Auto", "Dense", "FP16", "TopK", "DGC"}
    assert bool(result["compute_seconds"]) == was_run == ("was not run" not in text)
    assert "pip install matplotlib" in text
    assert "DelayedAveraging" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("some_models", "module:factory"),
        ("no_models:bare", "No module named 'no_models'"),
        ("some_models:other", "no attribute 'other'"),
        ("absent.py:bare", "absent.py"),
        ("some_models:number", "it gave int"),
        ("some_models:lazy", "need --input"),
        ("torch.nn:Linear", "called with no arguments"),
        ("some_models:odd --optimizer AdamW", "does not support sparse"),
        ("some_models:bare --json .", "is a folder"),
        ("some_models:frozen", "no trainable parameters"),
        ("some_models:bare --bandwidth 100", "give its unit"),
        ("some_models:bare --latency 20", "with its unit"),
        ("some_models:bare --ranks 5000", "from 2 to 1024"),
        ("some_models:bare --input 3xx4", "a shape such as"),
        ("some_models:bare --input 3x4", "could not run on its input"),
        ("some_models:bare --methods zip", "no method 'zip'"),
        ("some_models:bare --plot out.txt", "must end in"),
    ],
)
def test_a_mistake_is_named(compare, arguments, cause):
    assert cause in compare("--bandwidth", "1Gbit", *arguments.split())


def test_under_a_launcher_it_measures_the_link(tmp_path):
    (tmp_path / "some_models.py").write_text(MODELS)
    command = ["-m", "gradcomp", "compare", "some_models:whole", "--device=cpu", "--methods"]
    status, output = launch("mpirun", 2, *command, cwd=tmp_path, timeout=120)
    assert status == 0, output
    result = json.loads((tmp_path / "gradcomp-compare.json").read_text())
    assert (result["ranks"], result["is_projection"], result["link"]["measured"]) == (
        2,
        False,
        True,
    )
    assert output.count("Wrote") == 1


def test_a_mistake_on_one_rank_ends_all(tmp_path):
    (tmp_path / "some_models.py").write_text(MODELS)
    command = ["-m", "gradcomp", "compare", "some_models:only_on_rank_0", "--device=cpu"]
    status, output = launch("mpirun", 2, *command, cwd=tmp_path, timeout=120)
    assert status and "error: on rank 1," in output and "killed after" not in output, output


def test_alone_it_needs_a_bandwidth(compare):
    assert "give --bandwidth" in compare("some_models:bare")
