"""Whole methods on the emulator, and proof that it can tell a broken kernel. `run` runs these."""

import faulthandler
import multiprocessing
import os
import re
from itertools import pairwise

import pytest

from gradcomp import PowerSGD, ScaledSign, Threshold, TopK, average_
from gradcomp.transports import Lone, run_in_threads
from tests.devices import emulated
from tests.launch import ROOT
from tests.scenarios import promises
from tests.scenarios.world import METHODS, World, assert_same, noise

# The lines before two barriers that results cannot miss here. One guards against blocks that run at
# the same time. Without the other, top-k starts from a lower bound than it could.
UNSEEN = ("__threadfence();", "counts[bin] = 0;")
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((ROOT / "csrc/cuda").iterdir())
    for number, (before, line) in enumerate(pairwise(path.read_text().splitlines()), 2)
    if re.search(r"__sync(threads|warp)\(\)", line) and not before.endswith(UNSEEN)
]


@pytest.mark.parametrize("name", METHODS)
def test_replicas_agree(name):
    with emulated():
        run_in_threads(3, lambda transport: promises.replicas_agree(World(transport), name))


def use_every_barrier():
    """On one rank, since torch cannot start several threads at once in a forked process."""
    methods = TopK(0.2, warmup_steps=0), Threshold(3), ScaledSign(), PowerSGD(5, warmup_steps=0)
    results = noise([(300, 230)] * len(methods))
    with emulated():
        for method, gradient in zip(methods, results):
            average_(gradient, method, Lone())
    return results


def passes_without(barrier, expected):
    """In another process, since a race may end in a stray access or an endless loop."""

    def check():
        os.environ["GRADCOMP_SKIP_BARRIER"] = barrier
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        assert_same(use_every_barrier(), expected)

    process = multiprocessing.get_context("fork").Process(target=check)
    process.start()
    process.join(timeout=60)
    process.kill()
    return process.exitcode == 0


@pytest.fixture(scope="module")
def expected():
    results = use_every_barrier()
    assert passes_without("", results)
    return results


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removing_a_barrier_fails(barrier, expected):
    assert not passes_without(barrier, expected)
