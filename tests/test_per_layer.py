"""Rules that choose a method for each tensor."""

import re

import pytest
import torch

from gradcomp import DGC, QSGD, PerLayer, PowerSGD, SignSGD, TopK, average_
from gradcomp.transports import run_in_threads
from tests.scenarios.world import assert_same, noise, through_a_file

SHAPES = {"embed.weight": (300, 40), "fc[0].weight": (100, 100), "fc[0].bias": (100,), "gain": ()}


def step(method, *seed, transport=None, only=SHAPES):
    tensors = {name: noise([SHAPES[name]], name, *seed)[0] for name in only}
    average_(tensors, method, transport)
    return tensors


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.weight", {"embed.weight", "fc[0].weight"}),
        ("fc[0].bias", {"fc[0].bias"}),
        (re.compile(r"\[\d\]"), {"fc[0].weight", "fc[0].bias"}),
        (range(2, 10_001), {"fc[0].weight", "fc[0].bias"}),
        ((None, 40), {"embed.weight"}),
        (torch.Size([100]), {"fc[0].bias"}),
        ((), {"gain"}),
        (lambda name, shape: len(shape) < 2, {"fc[0].bias", "gain"}),
    ],
)
def test_each_kind_of_pattern_chooses_its_tensors(pattern, expected):
    results = step(PerLayer([(pattern, SignSGD())]))
    assert {name for name, result in results.items() if (result.abs() == 1).all()} == expected


def test_each_tensor_gets_what_its_method_alone_would_give_and_resumes():
    def methods():
        return {
            "embed.weight": DGC(0.01, momentum=0.9, clip_norm=1.0, warmup_steps=2),
            "fc[0].weight": PowerSGD(2, warmup_steps=0),
            "fc[0].bias": QSGD(min_numel=0),
        }

    def work(transport):
        mixed, alone = PerLayer(methods(), default=TopK()), {**methods(), "gain": TopK()}
        for number in range(4):
            results = step(mixed, transport.rank, number, transport=transport)
            for name, method in alone.items():
                expected = step(method, transport.rank, number, transport=transport, only=[name])
                assert_same(results[name], expected[name])
            saved, mixed = through_a_file(mixed.state_dict()), PerLayer(methods(), default=TopK())
            mixed.load_state_dict(saved)

    run_in_threads(5, work)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (
            {"bias": TopK()},
            r"rule 'bias' matches none of the 4 tensors, which begin 'embed\.weight'",
        ),
        ({"*": TopK(), "gain": QSGD()}, "rule 'gain' matches only tensors that earlier rules take"),
        ({"fc*": PerLayer({"gain": TopK()})}, "rule 'gain' matches none of the 2 tensors"),
    ],
)
def test_a_rule_that_chooses_nothing_is_an_error(rules, cause):
    with pytest.raises(ValueError, match=cause):
        step(PerLayer(rules))


def test_ranks_whose_rules_differ_all_raise():
    def work(transport):
        rank = transport.rank
        with pytest.raises(ValueError, match=r"rules is .*bits=4.* but .*bits=5"):
            step(PerLayer({"gain": QSGD(4 + rank)}), transport=transport)
        with pytest.raises(ValueError, match=r"the rule for 'fc\[0\]\.bias' is 0 on rank 0, but 1"):
            step(PerLayer({lambda _, shape: len(shape) > rank: TopK()}), transport=transport)

    run_in_threads(2, work)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((TopK(),), "rules must be"),
        (([TopK()],), r"\(pattern, method\)"),
        (({8192: TopK()},), "range of sizes"),
        (({torch.nn.Linear: TopK()},), "pattern must be"),
        (({(-1, 3): TopK()},), r"such as \(None, 768\)"),
        (({"*": TopK},), "takes methods"),
        (({}, "dense"), "takes methods"),
        (({"*": TopK(scaler=False)},), "give scaler= to PerLayer"),
    ],
)
def test_a_wrong_rule_is_named_where_it_is_given(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        PerLayer(*arguments)
