"""Damaged and mismatched checkpoints. Resuming is among the promises."""

import copy
import random

import pytest
import torch

from gradcomp import DGC, TopK, average_
from tests.scenarios.world import assert_same, local_state, noise, through_a_file


def stepped(shapes=((40,), (3, 5))):
    method = DGC(0.1, momentum=0.5, warmup_steps=0, min_numel=0)
    average_(noise(shapes), method)
    return method


def paths(item, path=()):
    """The path to everything inside nested containers."""
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield (*path, key)
            yield from paths(item[key], (*path, key))


def test_damage_anywhere_raises_and_leaves_state_as_it_was():
    method = stepped()
    saved, before = method.state_dict(), local_state(method)
    junk = [None, "text", -1, 1.5, [[]], {"?": 0}, torch.ones(2), torch.full((40,), torch.nan)]
    cut = object()
    for path in paths(saved):
        for value in [*junk, cut]:
            damaged = parent = copy.deepcopy(saved)
            for key in path[:-1]:
                parent = parent[key]
            if value is cut:
                del parent[path[-1]]
            else:
                parent[path[-1]] = value
            with pytest.raises(ValueError, match="checkpoint"):
                method.load_state_dict(damaged)
    assert_same(local_state(method), before)


def test_a_flipped_bit_is_noticed():
    chance = random.Random(0)
    for _ in range(20):
        saved = stepped().state_dict()
        bits = saved["streams"][0]["local"]["0"]["residual"].view(torch.uint8)
        bits[chance.randrange(len(bits))] ^= 1 << chance.randrange(8)
        with pytest.raises(ValueError, match="damaged"):
            stepped().load_state_dict(saved)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (torch.nn.Linear(1, 1).state_dict(), "not a gradcomp checkpoint"),
        ("checkpoint.pt", "not a gradcomp checkpoint"),
        ({"format": 99}, "format 99"),
        (TopK().state_dict(), "saved by 'TopK'"),
        (stepped([(40,), (5, 3)]).state_dict(), r"'1' has shape \(5, 3\)"),
        (stepped([(40,), (3, 5), (1,)]).state_dict(), "has '2'"),
    ],
)
def test_the_wrong_checkpoint_is_named(state, cause):
    with pytest.raises(ValueError, match=cause):
        stepped().load_state_dict(state)


def test_a_checkpoint_is_a_copy_both_ways():
    method = stepped()
    saved = method.state_dict()
    original = through_a_file(saved)
    method.load_state_dict(saved)
    for _ in range(3):
        average_(noise([(40,), (3, 5)]), method)
    assert_same(saved["streams"][0]["local"], original["streams"][0]["local"])


def test_a_checkpoint_moves_between_memory_formats():
    (gradient,) = noise([(4, 3, 2, 2)])
    method, resumed = TopK(0.1, min_numel=0), TopK(0.1, min_numel=0)
    average_([gradient.contiguous(memory_format=torch.channels_last)], method)
    resumed.load_state_dict(through_a_file(method.state_dict()))
    results = [gradient.contiguous(memory_format=torch.channels_last), gradient.clone()]
    average_(results[0], method)
    average_(results[1], resumed)
    assert_same(*results)


def test_a_copy_of_a_method_carries_on_from_its_state():
    method = stepped()
    twin = copy.deepcopy(method)
    results = [noise([(40,), (3, 5)], 1) for _ in range(2)]
    average_(results[0], method)
    average_(results[1], twin)
    assert_same(*results)
