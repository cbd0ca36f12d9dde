"""The timeline against cases worked by hand, and estimates against the real exchanges."""

import pytest
import torch

import gradcomp
from gradcomp.planning.estimate import Estimator, Facts
from gradcomp.planning.ladder import RUNGS
from gradcomp.planning.link import Link
from gradcomp.planning.rehearsal import rehearse
from gradcomp.planning.speeds import _SAMPLE, _sample, assumed_speeds
from gradcomp.planning.timeline import Pace, Transfer, Work, step_seconds, wire_bytes
from gradcomp.segments import Slot
from gradcomp.transports import run_in_threads
from tests.scenarios.world import noise

MEGABYTE_A_SECOND = Link(8e6, latency=0)
SHAPES = {"a": (600, 400), "b": (64, 32, 5, 5), "c": (900, 300)}


def approx(seconds):
    return pytest.approx(seconds, abs=5e-3)  # which leaves room for the census and the hooks


def bucket(name, codec, *megabytes):
    return Work([name], codec, [Transfer(each * 1e6, laps=2) for each in megabytes])


def test_what_leaves_last_is_not_hidden():
    pace = Pace(step=3, backward=2)
    assert step_seconds([bucket("a", 0.5, 4)], MEGABYTE_A_SECOND, 2, pace) == approx(7.5)


@pytest.mark.parametrize(("megabytes", "expected"), [(1, 3.5), (2, 3.5), (5, 6.5)])
def test_backward_hides_traffic_but_not_the_codec(megabytes, expected):
    works = [bucket("a", 0.5, megabytes)]
    seconds = step_seconds(works, MEGABYTE_A_SECOND, 2, Pace(3, 2, {"a": 0}))
    assert seconds == approx(expected)


def test_buckets_share_the_link():
    works, pace = [bucket("a", 0, 3), bucket("b", 0, 3)], Pace(2, 2, {"a": 0, "b": 1})
    assert step_seconds(works, MEGABYTE_A_SECOND, 2, pace) == approx(6)


def test_a_second_round_waits_for_the_first_and_latency_grows_with_the_ring():
    link = Link(8e6, latency=0.1)
    assert step_seconds([bucket("a", 0, 1, 1)], link, 5, Pace()) == approx(2 * (1 + 0.8))


def test_traffic_that_takes_the_core_is_not_hidden():
    link = Link(8e6, 0, taken_by_byte=1e-6)
    assert step_seconds([bucket("a", 0, 1)], link, 2, Pace(3, 2, {"a": 0})) == approx(4)


@pytest.mark.parametrize("ranks", [2, 3, 8, 100])
@pytest.mark.parametrize("rung", RUNGS)
def test_an_estimate_has_the_rounds_of_the_real_exchange(rung, ranks):
    gradients = dict(zip(SHAPES, noise(SHAPES.values())))
    slots = [Slot.of(*each) for each in gradients.items()]
    facts = Facts(ranks, "SGD", MEGABYTE_A_SECOND, Pace(), assumed_speeds([rung], slots[0].device))
    (estimated,) = Estimator(slots, facts).works([rung] * 3, 1 << 30)
    (real,) = rehearse(RUNGS[rung].method(), gradients, ranks).works
    assert [each.laps for each in estimated.transfers] == [each.laps for each in real.transfers]
    assert wire_bytes([estimated]) == pytest.approx(wire_bytes([real]), rel=0.1)


@pytest.mark.parametrize("make", [gradcomp.Dense, gradcomp.QSGD, gradcomp.PowerSGD, gradcomp.TopK])
def test_a_rehearsal_counts_what_real_ranks_do(make):
    gradients = dict(zip(SHAPES, noise(SHAPES.values())))

    def work(transport):
        method, totals = make(), []
        for _ in range(2):
            gradcomp.average_({k: v.clone() for k, v in gradients.items()}, method, transport)
            totals.append(method.stats())
        return totals

    first, second = run_in_threads(5, work)[0]
    rehearsed, census = rehearse(make(), gradients, 5), 1
    assert wire_bytes(rehearsed.works) == second.wire_bytes - first.wire_bytes - 4 * census
    assert rehearsed.payload_bytes == second.payload_bytes - first.payload_bytes - census
    assert rehearsed.state_bytes == second.state_bytes


@pytest.mark.parametrize("shapes", [[(50_000, 40_000)], [(2**30,)], [(1024, 1024)] * 5000])
def test_codecs_are_timed_on_a_bounded_sample(shapes):
    slots = [Slot.of(str(i), torch.empty(shape, device="meta")) for i, shape in enumerate(shapes)]
    sampled = sum(slot.numel for slot in _sample(slots, slots[0]))
    assert _SAMPLE["cpu"] // 3 <= sampled <= _SAMPLE["cpu"]
