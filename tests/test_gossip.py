"""The decentralized schemes against their rules, and their topologies."""

import functools
import itertools
import math
import random

import numpy
import pytest
import torch
from torch.optim import SGD

import gradcomp
from examples.custom_method import Int8
from gradcomp import DCD, DPSGD, QSGD, Choco, DeepSqueeze, Dense, ScaledSign, TopK, Topology
from gradcomp.transports import Lone, run_in_threads
from gradcomp.transports.base import Finished
from tests.scenarios.models import assert_close
from tests.scenarios.schemes import Bowl, flat, path, run
from tests.scenarios.world import World, assert_same, noise
from tests.test_fuzz import damage

RANKS, STEPS, RATE, SHAPES = 5, 9, 0.1, [(200,)]
TOPOLOGIES = {"ring": "ring", "path": path(RANKS)}
sgd = functools.partial(SGD, lr=RATE)


def scaled_sign(values):
    return values.sign() * values.abs().mean(1, keepdim=True)


def trained(kind, topology, **options):
    def work(transport):
        model = Bowl(SHAPES)
        optimizer = kind(sgd(model.parameters()), topology=topology, transport=transport, **options)
        return flat(run(model, optimizer, transport.rank, range(STEPS)))

    return torch.stack(run_in_threads(RANKS, work))


def by_the_rule(step_all):
    """`step_all` takes all ranks' weights and their steps, as rows."""
    model = Bowl(SHAPES)
    x = flat(model).repeat(RANKS, 1)
    for step in range(STEPS):
        bends, centres = (
            torch.stack([flat(model.shape_for(rank, step)[i]) for rank in range(RANKS)])
            for i in (0, 1)
        )
        x = step_all(x, RATE * bends.double() * (x - centres))
    return x


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_with_no_loss_all_are_dpsgd(name):
    mixing, topology = Topology(TOPOLOGIES[name], RANKS).matrix, TOPOLOGIES[name]
    step_then_mix = by_the_rule(lambda x, step: mixing @ (x - step))
    mix_then_step = by_the_rule(lambda x, step: mixing @ x - step)
    assert_close(trained(DPSGD, topology), step_then_mix)
    assert_close(trained(DPSGD, topology, overlap=True), mix_then_step)
    assert_close(trained(DCD, topology, compression=Dense()), mix_then_step)
    for kind in (DeepSqueeze, Choco):
        assert_close(trained(kind, topology, compression=Dense(), gamma=1), step_then_mix)
        assert_close(trained(kind, topology, compression=TopK(warmup_steps=99)), step_then_mix)


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_deepsqueeze_follows_its_rule(name):
    mixing, residual = Topology(TOPOLOGIES[name], RANKS).matrix, 0

    def step_all(x, step):
        nonlocal residual
        sent = scaled_sign(x - step + residual)
        residual = x - step + residual - sent
        return x - step + 0.3 * (mixing @ sent - sent)

    method = ScaledSign(min_numel=0)
    actual = trained(DeepSqueeze, TOPOLOGIES[name], compression=method, gamma=0.3)
    assert_close(actual, by_the_rule(step_all))
    assert method.stats().residual_norm == pytest.approx(residual.norm().item())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", TOPOLOGIES)
def test_choco_follows_its_rule(name, overlap):
    mixing, public = Topology(TOPOLOGIES[name], RANKS).matrix, flat(Bowl(SHAPES)).repeat(RANKS, 1)

    def step_all(x, step):
        nonlocal public
        y = x - step + overlap * 0.3 * (mixing @ public - public)
        public = public + scaled_sign(y - public)
        return y + (not overlap) * 0.3 * (mixing @ public - public)

    options = {"compression": ScaledSign(min_numel=0), "gamma": 0.3, "overlap": overlap}
    assert_close(trained(Choco, TOPOLOGIES[name], **options), by_the_rule(step_all))


@pytest.mark.parametrize("codec", [QSGD, functools.partial(QSGD, 6, elias=True), gradcomp.BF16])
def test_a_replica_made_from_dcds_messages_equals_its_owner_bit_for_bit(codec):
    def work(transport):
        model = Bowl(SHAPES, torch.float32)
        optimizer = DCD(sgd(model.parameters()), codec(min_numel=0), "ring", transport)
        partner, replica = transport.rank ^ 1, flat(model)
        for step in range(STEPS):
            run(model, optimizer, transport.rank, [step])
            (trade,) = optimizer._flying[1]
            (heard,) = trade.flight.complete()
            replica += flat(heard.values.tensors)
            owners = World(transport).gather_tensor(flat(model))
            assert_same(replica, owners[partner])
        (held,) = optimizer.state_dict()["gradcomp"]["streams"][1]["local"].values()
        apart = held["neighbours' replicas less own"]
        torch.testing.assert_close(apart, (replica - flat(model)) / 2)
        assert apart.abs().mean() > 0.01

    run_in_threads(2, work)


@pytest.mark.parametrize("name", ["ring", "torus", "exponential", "complete"])
def test_disagreement_shrinks_by_the_spectral_gap(name):
    def work(transport):
        model = Bowl(SHAPES)
        optimizer = DPSGD(sgd(model.parameters()), name, transport)
        model[0].data = noise(SHAPES, transport.rank, dtype=torch.float64)[0]
        spreads = []
        for _ in range(12):
            spreads.append(World(transport).gather_tensor(flat(model)).var(0).sum().sqrt().item())
            optimizer.step()
        return spreads, 1 - optimizer.topology.spectral_gap

    spreads, factor = run_in_threads(12, work)[0]
    assert all(new <= factor * old + 1e-12 for old, new in itertools.pairwise(spreads))
    assert spreads[-1] >= 0.95 * factor * spreads[-2] - 1e-12


CODECS = {
    "QSGD, 2 bits": functools.partial(QSGD, 2),
    "TopK": functools.partial(TopK, 0.1, gradcomp.FP16()),
    "DGC": functools.partial(gradcomp.DGC, 0.1, warmup_steps=1),
    "PerLayer": lambda **options: gradcomp.PerLayer({(None,): TopK(0.2, **options)}),
    "Int8": Int8,
}
for name in ("RandomK", "UnbiasedSparse", "TernGrad", "OneBit", "ThreeLC", "FP16", "Atomo"):
    CODECS[name] = getattr(gradcomp, name)


@pytest.mark.parametrize("name", CODECS)
def test_chocos_default_gamma_brings_ranks_together(name):
    def work(transport):
        model = Bowl([(24, 20), (100,)], torch.float32)
        optimizer = Choco(sgd(model.parameters()), CODECS[name](min_numel=0), transport=transport)
        run(model, optimizer, transport.rank, range(3))
        optimizer.zero_grad()
        before = World(transport).gather_tensor(flat(model))
        for _ in range(round(8 / optimizer.gamma)):
            optimizer.step()
        after = World(transport).gather_tensor(flat(model))
        torch.testing.assert_close(after.mean(0), before.mean(0))
        assert after.var(0).sum() < 0.05 * before.var(0).sum()

    run_in_threads(4, work)


def test_a_small_gamma_still_brings_16_bit_weights_together():
    def work(transport):
        model = Bowl(SHAPES, torch.bfloat16)
        optimizer = Choco(sgd(model.parameters()), Dense(), "ring", 0.02, transport)
        model[0].data += 0.05 * transport.rank
        for _ in range(200):
            optimizer.step()
        return flat(model).float()

    first, second = run_in_threads(2, work)
    assert (first - second).abs().mean() < 0.005


def test_random_draws_do_not_part_weights_that_are_equal():
    def work(transport):
        model, method = Bowl(SHAPES), gradcomp.RandomK(min_numel=0)
        optimizer = DeepSqueeze(sgd(model.parameters()), method, transport=transport)
        for _ in range(10):
            optimizer.step()
        assert_same(flat(model), flat(Bowl(SHAPES)))

    run_in_threads(3, work)


def test_chocos_default_gamma_is_near_the_papers():
    def gamma(method):
        return Choco(sgd(Bowl().parameters()), method).gamma

    assert 0.45 <= gamma(ScaledSign()) <= 0.5 and 0.035 <= gamma(TopK(0.01)) <= 0.045
    assert gamma(Dense()) == 1


def test_the_rings_traffic_is_flat_up_to_64_ranks():
    def work(transport):
        optimizer = DPSGD(sgd(Bowl(SHAPES).parameters()), transport=transport)
        optimizer.step()
        before = optimizer.stats().wire_bytes
        optimizer.step()
        return optimizer.stats().wire_bytes - before

    for size in (3, 8, 64):
        assert set(run_in_threads(size, work)) == {2 * 8 * 200}


@pytest.mark.parametrize("codec", [gradcomp.ThreeLC, TopK, ScaledSign])
def test_a_damaged_message_raises_or_decodes_within_bounds(codec):
    class Noisy(Lone):
        """Rank 0 of 2, whose peer is its echo."""

        size = 2

        def allgather(self, payload, sizes, tag):
            return Finished(payload.repeat(2))

        def alltoall(self, payload, sent, received, tag):
            return Finished(payload[: sum(received)])

        def neighbours(self, payload, peers, sizes, room, tag):
            return Finished(damage(payload, chance) if len(payload) > 8 else payload)

    chance, raised = random.Random(0), 0
    for _ in range(30):
        model, alone = Bowl(SHAPES), Bowl(SHAPES)
        optimizer = Choco(sgd(model.parameters()), codec(min_numel=0), transport=Noisy())
        try:
            run(model, optimizer, 0, [0])
        except RuntimeError as error:
            raised += "arrived damaged" in str(error) or pytest.fail(str(error))
            assert_same(flat(model), flat(run(alone, sgd(alone.parameters()), 0, [0])))
    assert raised > {gradcomp.ThreeLC: 20, TopK: 0, ScaledSign: -1}[codec]


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        (DCD, [TopK()], "TopK, which is biased"),
        (DCD, [ScaledSign()], "ScaledSign, which is biased"),
        (DCD, [gradcomp.RandomK()], "RandomK, which is biased"),
        (DCD, [gradcomp.PerLayer({"*": gradcomp.OneBit()})], "OneBit, which is biased"),
        (DCD, [QSGD(2)], "QSGD, which is too coarse"),
        (DCD, [gradcomp.TernGrad()], "TernGrad, which is too coarse"),
        (DPSGD, [QSGD()], "DPSGD takes no compression"),
        (Choco, [None], "compression must be a method"),
        (Choco, [gradcomp.SignSGD()], "a vote has no magnitude"),
        (Choco, [gradcomp.PowerSGD()], "averages over all ranks at once"),
        (Choco, [TopK(), "ring", 0], "gamma must be above 0"),
        (DeepSqueeze, [gradcomp.Threshold(1)], "a fixed quantum"),
        (DeepSqueeze, [QSGD(), "star"], "one of ring, torus"),
    ],
)
def test_a_bad_pairing_is_refused_with_the_reason(kind, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        kind(sgd(Bowl().parameters()), *arguments)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 7, 16, 30])
def test_named_topologies_pass_the_checks_for_a_users_own(size):
    for name in ("ring", " Torus", "exponential", "complete"):
        named = Topology(name, size)
        for form in (named.matrix.float(), named.matrix.numpy(), named.matrix.tolist(), named):
            assert Topology(form, size).spectral_gap == pytest.approx(named.spectral_gap, abs=1e-6)
    ring = 1 - (1 + 2 * math.cos(2 * math.pi / size)) / 3 if size > 2 else 1
    assert Topology("ring", size).spectral_gap == pytest.approx(ring)


def test_named_topologies_have_their_neighbours():
    assert list(Topology("torus", 12).neighbours(5)) == [1, 4, 6, 9]
    assert list(Topology("exponential", 16).neighbours(0)) == [1, 2, 4, 8, 12, 14, 15]
    assert Topology("ring", 2).neighbours(0) == {1: 0.5}
    assert repr(Topology("ring", 4)) == "Topology('ring', 4 ranks, spectral gap 0.667)"


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([[1.0]], r"2 by 2, not \(1, 1\)"),
        ([[1, 0], [1]], "a matrix of numbers"),
        (None, "a matrix of numbers"),
        ([[1.5, -0.5], [-0.5, 1.5]], r"0 or more; \[0\]\[1\] is -0.5"),
        ([[math.nan, 0.5], [0.5, 0.5]], r"\[0\]\[0\] is nan"),
        ([[math.inf, 0.5], [0.5, 0.5]], "row 0 sums to inf"),
        ([[0.5, 0.5], [0.3, 0.7]], r"symmetric, but \[0\]\[1\] is 0.5 and \[1\]\[0\] is 0.3"),
        ([[0.5, 0.49], [0.49, 0.5]], "row 0 sums to 0.99"),
        (numpy.eye(2), "no path leads from rank 0 to 1"),
        ([[0, 1], [1, 0]], "never agree"),
    ],
)
def test_a_wrong_matrix_is_refused(matrix, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Topology(matrix, 2)
