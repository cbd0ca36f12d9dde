"""What `stats()` counts, and how it prints."""

import json
import math

import pytest
import torch

from gradcomp import TopK, average_
from gradcomp.transports import run_in_threads


def test_totals_and_layers():
    def work(transport):
        method = TopK()
        for _ in range(3):
            before = method.stats()
            average_({"weight": torch.ones(10_000), "bias": torch.ones(10)}, method, transport)
        return before, method.stats()

    before, stats = run_in_threads(4, work)[0]
    weight, bias = stats.layers["weight"], stats.layers["bias"]
    assert (stats.steps, stats.skipped_steps, stats.gradient_bytes) == (3, 0, 3 * 40_040)
    assert (weight.payload_bytes, bias.payload_bytes, stats.payload_bytes) == (3 * 508, 120, 1647)
    assert (weight.ratio, bias.ratio, stats.ratio) == (40_000 / 508, 1, 3 * 40_040 / 1647)
    assert stats.wire_bytes - before.wire_bytes == 3 * 509 + 60
    assert stats.dense_wire_bytes == 3 * 60_060
    assert weight.residual_norm == pytest.approx(math.sqrt(9700 * 9 + 100 * 4 + 100))
    assert (stats.residual_norm, bias.residual_norm) == (weight.residual_norm, 0)
    assert stats.state_bytes == 80_000
    assert stats.codec_seconds > 0 and stats.wait_seconds > 0


def test_an_unused_method_has_stats():
    stats = TopK().stats()
    assert (stats.steps, stats.payload_bytes, stats.ratio) == (0, 0, 1)
    assert "0 steps" in str(stats)


def test_they_flatten_to_numbers():
    method = TopK()
    average_({"w": torch.ones(10_000)}, method)
    flat = json.loads(json.dumps(method.stats().as_dict(layers=True)))
    assert (flat["steps"], flat["layers/w/ratio"]) == (1, 40_000 / 508)
    assert method.stats().as_dict().keys() == {key for key in flat if "/" not in key}


def test_a_layers_name_stays_text():
    method = TopK()
    average_({"a\nb\x1b[2J": torch.ones(1), "{0} %s": torch.ones(1)}, method)
    lines = str(method.stats()).splitlines()
    assert lines[1].startswith(r"'a\nb\x1b[2J'") and lines[2].startswith("{0} %s")
    assert len({len(line) for line in lines[:4]}) == 1
