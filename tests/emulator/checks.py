"""Whole methods on the emulator, and proof that it can tell a broken kernel. `run` runs these."""

import faulthandler
import multiprocessing
import os
import re
from itertools import pairwise

import pytest
import torch

import gradcomp
from gradcomp.transports import run_in_threads
from tests.devices import emulated
from tests.launch import ROOT
from tests.scenarios import promises
from tests.scenarios.world import METHODS, World, assert_same, build, noise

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
    def work(transport):
        results = []
        for method in (
            gradcomp.TopK(0.2, warmup_steps=0),
            gradcomp.Threshold(3),
            build("ScaledSign"),
            gradcomp.PowerSGD(5, warmup_steps=0),
        ):
            results.append(gradients := noise([(300, 230)], transport.rank))
            gradcomp.average_(gradients, method, transport)
        return results

    with emulated():
        return run_in_threads(2, work)


@pytest.fixture(scope="module")
def expected():
    return use_every_barrier()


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


def test_the_order_of_threads_does_not_show(expected):
    assert passes_without("", expected)
    assert all(torch.isfinite(result).all() for (result,) in expected[0])


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removing_a_barrier_fails(barrier, expected):
    assert not passes_without(barrier, expected)
