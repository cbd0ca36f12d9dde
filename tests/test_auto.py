"""What Auto chooses, and how it keeps to that. tests/test_promises.py has it as any method."""

import copy
import dataclasses
import threading
import time

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, RMSprop

import gradcomp
from benchmarks import shapes
from gradcomp import Auto, average_
from gradcomp.engine.meter import Meter
from gradcomp.planning.estimate import Facts
from gradcomp.planning.ladder import LADDERS
from gradcomp.planning.link import Link, measure_link
from gradcomp.planning.speeds import assumed_speeds
from gradcomp.planning.stopwatch import Stopwatch, assumed_pace
from gradcomp.segments import Slot
from gradcomp.transports import Transport, run_in_threads
from tests.scenarios.world import assert_same, local_state, noise, through_a_file

CPU = torch.device("cpu")
SHAPES = {"wide": (300, 400), "bias": (300,), "square": (256, 256)}


class Clock(threading.local):
    """Each rank's own time, which passes only on a `Slow` link and a little at every reading."""

    now = 0.0

    def read(self):
        self.now += 1e-4
        return self.now


CLOCK = Clock()


@pytest.fixture(autouse=True)
def no_real_time(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", CLOCK.read)
    monkeypatch.setattr(time, "thread_time", CLOCK.read)


class Slow(Transport):
    """Each allreduce takes as long as in a ring of two."""

    def __init__(self, inner, bits_a_second, latency=0.0):
        self.inner, self.rate, self.latency = inner, bits_a_second, latency

    rank = property(lambda self: self.inner.rank)
    size = property(lambda self: self.inner.size)

    def allreduce(self, payload, tag):
        CLOCK.now += 8 * payload.nbytes / self.rate + 2 * self.latency
        return self.inner.allreduce(payload, tag)

    def allgather(self, *arguments):
        return self.inner.allgather(*arguments)

    def alltoall(self, *arguments):
        return self.inner.alltoall(*arguments)


def step(method, transport, number, named=SHAPES):
    gradients = dict(zip(named, noise(named.values(), transport.rank, number)))
    average_(gradients, method, transport)
    return gradients


def rungs(method):
    (decision,) = method.decisions()
    return {name: layer.rung for name, layer in decision.layers.items()}


def decided(bandwidth, family="SGD", ranks=8, backward=0.2, model=shapes.resnet50):
    slots = [Slot(str(i), torch.Size(shape), torch.float32, CPU) for i, shape in enumerate(model())]
    pace, speeds = assumed_pace(slots, backward, True), assumed_speeds(LADDERS[family], CPU)
    return Auto().plan(slots, Facts(ranks, family, Link(bandwidth, 1e-5), pace, speeds), {}, True)


def test_a_slower_link_gets_stronger_compression():
    decisions = [decided(bandwidth) for bandwidth in (1e12, 5e9, 1e8)]
    assert [each.rungs()[0] for each in decisions[:2]] == ["Dense", "FP16"]
    assert decisions[2].rungs()[0] in ("PowerSGD(4)", "TopK(0.01)")
    assert decisions[0].wire_bytes > decisions[1].wire_bytes > 10 * decisions[2].wire_bytes


def test_a_long_backward_hides_dense_gradients():
    assert decided(1e9, backward=60).rungs() == ["Dense"]


@pytest.mark.parametrize("ranks", [2, 64, 1024])
@pytest.mark.parametrize("family", ["SGD", "Adam", "an untested optimizer"])
@pytest.mark.parametrize("bandwidth", [1e8, 1e9, 1e10])
def test_a_plan_is_about_as_fast_as_every_single_method(bandwidth, family, ranks):
    decision = decided(bandwidth, family, ranks, model=shapes.gpt2)
    slack = 1.05 if decision.rungs() == ["Dense"] else 1.02
    assert decision.seconds <= slack * min(decision.others.values())
    assert set(decision.rungs()) <= set(LADDERS[family])


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (lambda p: SGD(p, 0.1, 0.9), "SGD"),
        (lambda p: SGD(p, 0.1), "SGD"),
        (lambda p: SGD(p, 0.1, 0.99), "an untested optimizer"),
        (AdamW, "Adam"),
        (RMSprop, "an untested optimizer"),
    ],
)
def test_it_measures_a_slow_link_and_all_ranks_agree(make, family):
    start = nn.Sequential(nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 5))

    def work(transport):
        model, method = copy.deepcopy(start), Auto()
        optimizer = gradcomp.DistributedOptimizer(
            make(model.parameters()),
            method,
            Slow(transport, 4e7),
            named_parameters=model.named_parameters(),
        )
        for number in range(6):
            assert bool(method.decisions()) == (number > 3)
            optimizer.zero_grad()
            model(*noise([(4, 300)], transport.rank, number)).square().mean().backward()
            optimizer.step()
        assert method.stats().steps == 6
        return list(model.parameters()), method.decisions()

    (ours, (decision,)), (theirs, other) = run_in_threads(2, work)
    assert_same(ours, theirs)
    assert [decision] == other
    assert decision.facts.family == family
    assert decision.facts.link.bandwidth == pytest.approx(4e7, rel=0.01)
    assert decision.facts.pace.ready["2.weight"] < decision.facts.pace.ready["0.weight"]
    assert decision.layers["0.weight"].rung in LADDERS[family][1:]
    assert decision.layers["0.bias"].rung == "Dense"


def test_the_steps_that_it_times_are_exact():
    def work(transport):
        method, dense = Auto(optimizer="SGD"), gradcomp.Dense()
        for number in range(3):
            assert_same(step(method, transport, number), step(dense, transport, number))

    run_in_threads(3, work)


def test_latency_is_told_from_bandwidth():
    links = run_in_threads(2, lambda t: measure_link(Slow(t, 2e7, 0.01), CPU, Meter()))
    assert links[0] == links[1]
    assert links[0].latency == pytest.approx(0.01, rel=0.1)
    assert links[0].bandwidth == pytest.approx(2e7, rel=0.01)


def test_the_stopwatch_keeps_the_median_step(monkeypatch):
    watch, clock = Stopwatch(), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for stretch in (5, 1, 2):
        watch.start()
        for name in "ba":
            clock[0] += 2 * stretch
            watch.notice(name, torch.zeros(1))
        clock[0] += stretch
        watch.stop(CPU)
    assert dataclasses.astuple(watch.pace) == (10, 6, {"b": 0, "a": 4})


def test_with_a_bandwidth_nothing_is_measured_and_runs_repeat():
    def work(transport):
        method = Auto("10 Mbit/s", optimizer="adamw")
        results = step(method, transport, 0)
        assert method.stats().wire_bytes < method.stats().dense_wire_bytes / 10
        return results, method.explain(show=False)

    first, again = (run_in_threads(2, work)[0] for _ in range(2))
    assert_same(first[0], again[0])
    assert first[1] == again[1]


def test_with_no_optimizer_in_sight_it_stops_at_16_bits():
    def work(transport):
        step(method := Auto("1Mbit"), transport, 0)
        return method

    method = run_in_threads(2, work)[0]
    assert rungs(method) == {"wide": "FP16", "bias": "Dense", "square": "FP16"}
    assert 'Auto(optimizer="SGD")' in method.explain(show=False)


def measured(transport):
    method, slow = Auto(optimizer="SGD"), Slow(transport, 1e8)
    for number in range(5):
        step(method, slow, number)
    assert local_state(method, "residual")
    return method, slow


def test_a_checkpoint_carries_the_plan_to_another_link():
    def work(transport):
        first, slow = measured(transport)
        resumed = Auto(optimizer="SGD")
        resumed.load_state_dict(through_a_file(first.state_dict()))
        assert resumed.explain(show=False) == first.explain(show=False)
        for number in range(5, 10):
            assert_same(step(resumed, transport, number), step(first, slow, number))

        only_here = Auto(optimizer="SGD")
        if transport.rank == 1:
            only_here.load_state_dict(first.state_dict())
        step(only_here, transport, 10)
        assert only_here.decisions() == first.decisions()
        return first.state_dict()

    def among_three(transport):
        method = Auto(optimizer="SGD")
        method.load_state_dict(saved)
        for number in range(4):
            step(method, transport, number)
            assert len(method.decisions()) == (number == 3)
        assert method.decisions()[0].facts.ranks == 3

    saved = run_in_threads(2, work)[0]
    run_in_threads(3, among_three)


def test_new_tensors_get_a_method_and_the_others_keep_theirs():
    def work(transport):
        method, slow = measured(transport)
        before = rungs(method)
        step(method, slow, 5, {**SHAPES, "new": (500, 500)})
        after = rungs(method)
        assert after.pop("new") != "Dense"
        assert after == before

    run_in_threads(2, work)


def test_another_bandwidth_overrules_a_checkpoint():
    def work(transport):
        step(slow := Auto("1Mbit", optimizer="SGD"), transport, 0)
        fast = Auto("1Tbit", backward="1s", optimizer="SGD")
        fast.load_state_dict(slow.state_dict())
        step(fast, transport, 1)
        assert set(rungs(fast).values()) == {"Dense"} != set(rungs(slow).values())
        assert local_state(slow) and not local_state(fast)

    run_in_threads(2, work)


def test_a_resumed_run_with_too_much_momentum_plans_afresh():
    def run(transport, momentum, saved=None):
        weight, method = torch.ones(300, 300, requires_grad=True), Auto("1Mbit")
        if saved:
            method.load_state_dict(saved)
        optimizer = gradcomp.DistributedOptimizer(SGD([weight], 0.1, momentum), method, transport)
        weight.sum().backward()
        optimizer.step()
        return method

    def work(transport):
        first = run(transport, 0.9)
        assert first.decisions()[0].rungs() != ["FP16"]
        assert run(transport, 0.99, first.state_dict()).decisions()[0].rungs() == ["FP16"]

    run_in_threads(2, work)


def test_a_name_that_comes_back_larger_is_planned_again():
    def work(transport):
        method = Auto("1Mbit")
        for number, (shape, rung) in enumerate([((4,), "Dense"), ((300, 300), "FP16")]):
            step(method, transport, number, {"a": shape})
            assert rungs(method) == {"a": rung}

    run_in_threads(2, work)


def test_the_order_of_backward_comes_from_a_rank_that_has_one():
    def work(transport):
        weight, method = torch.ones(300, 300, requires_grad=True), Auto()
        optimizer = gradcomp.DistributedOptimizer(SGD([weight], 0.1), method, transport)
        for _ in range(4):
            optimizer.zero_grad()
            if transport.rank == 1:
                weight.sum().backward()
            optimizer.step()
        assert method.decisions()[0].facts.pace.ready

    run_in_threads(2, work)


def test_explain_prints_the_plan_and_keeps_names_as_text(capsys):
    def work(transport):
        step(method := Auto("1Mbit", optimizer="SGD"), transport, 0, {"a\x1b[2J\n": (300, 300)})
        return method

    text = run_in_threads(2, work)[0].explain()
    assert capsys.readouterr().out == text + "\n"
    assert "2 ranks, 1 Mbit/s with a latency of 0.10 ms, as given" in text
    assert "'a\\x1b[2J\\n'" in text
    assert "anything milder would add" in text


def test_one_rank_goes_dense():
    method, (gradient,) = Auto(optimizer="SGD"), noise([(300, 300)])
    for _ in range(5):
        average_(result := gradient.clone(), method)
        assert_same(result, gradient)
    assert "only one rank" in method.explain(show=False)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Auto("fast"), "such as '1Gbit'"),
        (lambda: Auto(latency="20ms"), "go with bandwidth="),
        (lambda: Auto("1Gbit", latency="20"), "with its unit"),
        (lambda: Auto(optimizer="Lion"), '"SGD", "Adam" or None'),
        (lambda: gradcomp.Hierarchical(Auto()), "Hierarchical cannot hold it"),
        (lambda: gradcomp.PerLayer({"*": Auto()}), "PerLayer cannot hold it"),
        (
            lambda: gradcomp.DelayedAveraging(
                SGD(nn.Linear(2, 2).parameters()), compression=Auto()
            ),
            "cannot use this Auto",
        ),
    ],
)
def test_a_mistake_raises_where_it_is_made(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_ranks_with_different_bandwidths_all_raise():
    def work(transport):
        with pytest.raises(ValueError, match="ranks differ: bandwidth"):
            step(Auto("1Gbit" if transport.rank else None), transport, 0)

    run_in_threads(2, work)


def test_latency_is_probed_with_enough_elements_for_every_hop():
    class SkipsHops(Slow):
        """As Gloo's ring does, with under two elements for each rank."""

        def allreduce(self, payload, tag):
            enough = len(payload) >= 2 * self.size
            return (super() if enough else self.inner).allreduce(payload, tag)

    link, _ = run_in_threads(2, lambda t: measure_link(SkipsHops(t, 1e9, 0.005), CPU, Meter()))
    assert link.latency >= 0.005


def test_one_slow_probe_does_not_end_the_search_for_a_telling_size():
    class Stumbles(Slow):
        def allreduce(self, payload, tag):
            self.sizes.append(payload.nbytes)
            CLOCK.now += payload.nbytes == 64 << 10 and self.sizes.count(64 << 10) == 1
            return super().allreduce(payload, tag)

    def work(transport):
        link = Stumbles(transport, 1e9)
        link.sizes = []
        measure_link(link, CPU, Meter())
        return max(link.sizes)

    assert run_in_threads(2, work) == [4 << 20] * 2


def test_a_busy_machine_does_not_change_the_measured_link():
    class Busy(Slow):
        calls = 0

        def allreduce(self, payload, tag):
            self.calls += 1
            CLOCK.now += 0.05 * (self.calls % 3 != 0)
            return super().allreduce(payload, tag)

    link, _ = run_in_threads(2, lambda t: measure_link(Busy(t, 1e8, 0.002), CPU, Meter()))
    assert (link.bandwidth, link.latency) == pytest.approx((1e8, 0.002), rel=0.2)
