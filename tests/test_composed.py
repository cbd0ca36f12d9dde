"""DoubleSqueeze, EntireModel, and sparse methods whose values are quantized."""

import pytest
import torch
from torch.optim import SGD

import gradcomp
from benchmarks.shapes import resnet50
from examples.custom_method import Int8
from gradcomp import DGC, FP16, QSGD, DoubleSqueeze, EntireModel, ScaledSign, TopK, average_
from gradcomp.segments import Slot
from gradcomp.transports import run_in_threads
from tests.scenarios.models import Dots
from tests.scenarios.world import (
    assert_same,
    averaged,
    build,
    local_state,
    noise,
    payload_of_a_step,
    shard_residuals,
    through_a_file,
    without_momentum,
)

CODECS = "TopK UnbiasedSparse TernGrad QSGD ScaledSign OneBit ThreeLC Dynamic8Bit FP16 Atomo Int8"
SHAPES = [(40, 300), (7,), (9001,)]


@pytest.mark.parametrize("name", [*CODECS.split(), "DGC", "Threshold", "RandomK", "PowerSGD"])
def test_double_squeeze_has_applied_all_but_its_two_residuals(name):
    steps = 60

    def gradient(rank, step):
        return noise([(100, 120)], rank, step)[0] + noise([(100, 120)])[0] / 4

    def work(transport):
        method = DoubleSqueeze(build(name, **without_momentum(name)))
        applied = sum(
            averaged(gradient(transport.rank, t), method, transport) for t in range(steps)
        )
        own = local_state(method, "residual")["0"]
        return applied, own, shard_residuals(method, "0", own, transport.rank, 3)

    applied, own, owned = zip(*run_in_threads(3, work))
    given = sum(gradient(rank, step) for rank in range(3) for step in range(steps)) / 3
    torch.testing.assert_close(applied[0] + sum(own) / 3 + sum(owned), given, rtol=0, atol=2e-4)
    assert sum(owned).any() == (name not in ("RandomK", "PowerSGD"))
    # A codec that could lose more than it was given would make them grow without bound.
    assert (applied[0] - given).norm() < given.norm()


def test_double_squeeze_leaves_its_inner_method_as_it_was():
    inner = gradcomp.TernGrad()
    averaged(torch.ones(9000), DoubleSqueeze(inner))
    assert repr(inner) == repr(gradcomp.TernGrad()) and not inner.error_feedback


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DoubleSqueeze(gradcomp.SignSGD()), "use ScaledSign"),
        (lambda: DoubleSqueeze(gradcomp.QDiff()), "QDiff cannot keep a residual"),
        (lambda: DoubleSqueeze(TopK(exchange="allgather")), "leave exchange= out"),
        (lambda: DoubleSqueeze(TopK), "takes methods"),
        (lambda: EntireModel(gradcomp.PowerSGD()), "needs each tensor's shape"),
        (lambda: EntireModel(DoubleSqueeze(gradcomp.Atomo())), "needs each tensor's shape"),
        (lambda: EntireModel(gradcomp.RandomK(), both_ways=True), "both_ways needs a codec"),
        (lambda: EntireModel(TopK(), both_ways="yes"), "both_ways"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("name", ["DGC", "ScaledSign", "ThreeLC", "QDiff", "EstK", "Signum"])
def test_entire_model_equals_the_inner_method_on_one_vector(name, size):
    def work(transport):
        whole, plain = EntireModel(build(name), bucket_bytes=100), build(name)
        for step in range(5):
            if step == 3:
                saved, whole = whole.state_dict(), EntireModel(build(name))
                whole.load_state_dict(through_a_file(saved))
            tensors = noise(SHAPES, transport.rank, step)
            vector = {"2": torch.cat([tensor.flatten() for tensor in tensors[::-1]])}
            average_(tensors, whole, transport)
            average_(vector, plain, transport)
            assert_same([torch.cat([each.flatten() for each in tensors[::-1]])], [*vector.values()])

    run_in_threads(size, work)


def test_entire_model_top_k_loses_no_more_than_layer_wise():
    def error(method):
        tensors = [each * scale for each, scale in zip(noise([(9000,)] * 3), (1, 2, 3))]
        average_(tensors, method)
        assert sum(map(torch.count_nonzero, tensors)) == 270
        return method.stats().residual_norm

    assert error(EntireModel(TopK())) < error(TopK())


@pytest.mark.parametrize("make", [TopK, ScaledSign, gradcomp.TernGrad])
def test_both_ways_compresses_the_mean_again_alike_on_all_ranks(make):
    def work(transport):
        method, applied, given = EntireModel(make(), both_ways=True), 0, 0
        for step in range(4):
            tensors = noise([(5000,), (5000,)], transport.rank, step)
            given += torch.cat(tensors)
            average_(tensors, method, transport)
            applied += (result := torch.cat(tensors))
            assert result.count_nonzero() == 100 if make is TopK else len(result.unique()) <= 3
        held = [torch.cat([sum(local_state(method)[k].values()) for k in "01"])] if kept else []
        return applied, given, *held

    kept = make.error_feedback
    applied, given, *held = zip(*run_in_threads(3, work))
    assert_same(applied, applied[:1] * 3)
    if kept:
        torch.testing.assert_close(applied[0] + sum(held[0]) / 3, sum(given) / 3)


def wrapped(model, method, transport=None, **settings):
    return gradcomp.DistributedOptimizer(
        SGD(model.parameters(), lr=1, **settings),
        compression=method,
        transport=transport,
        named_parameters=model.named_parameters(),
    )


def take_step(model, optimizer, gradients):
    optimizer.zero_grad()
    model(gradients).backward()
    optimizer.step()


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
def test_entire_model_sends_all_of_parameters_that_are_unfrozen_or_sometimes_unused(exchange):
    def work(transport):
        model, given = Dots(torch.zeros(5000) for _ in range(2)), torch.zeros(2, 5000)
        model[1].requires_grad_(False)
        optimizer = wrapped(model, EntireModel(TopK(0.1, exchange=exchange)), transport)
        for step in range(8):
            model[1].requires_grad_(step >= 3)
            used = noise([(5000,)] * (1 + (step in (3, 5, 6))), transport.rank, step)
            given[: len(used)] += torch.stack(used)
            take_step(model, optimizer, used)
        for _ in range(40):
            take_step(model, optimizer, torch.zeros(2, 5000))
        return torch.stack(list(model)).detach() + given

    torch.testing.assert_close(sum(run_in_threads(3, work)) / 3, torch.zeros(2, 5000))


@pytest.mark.parametrize("name", ["DGC", "ThreeLC", "QDiff", "EstK"])
def test_an_unused_parameter_does_not_starve_the_entire_model(name):
    model = Dots(torch.zeros(9000) for _ in range(2))
    optimizer = wrapped(model, EntireModel(build(name)), momentum=0.9)
    for step in range(10):
        small, large = noise([(9000,)] * 2, step)
        take_step(model, optimizer, [small, 1000 * large] if step < 9 else [small])
    assert model[0].grad.any() and model[0].grad.abs().max() < 100


def test_entire_model_takes_its_dampening_from_the_parameters_in_use():
    model, plain = (Dots(torch.zeros(9000) for _ in range(2)) for _ in range(2))
    method = EntireModel(DGC(1.0, masking=False, warmup_steps=0))
    optimizer = wrapped(model, method, momentum=0.9, dampening=0.1)
    alone = SGD(plain.parameters(), lr=1, momentum=0.9, dampening=0.1)
    for step in range(3):
        take_step(model, optimizer, noise([(9000,)], step))
        take_step(plain, alone, noise([(9000,)], step))
    torch.testing.assert_close(list(model), list(plain))


def test_double_squeeze_goes_dense_where_the_pieces_factors_would_be_larger():
    def work(transport):
        (gradient,) = noise([(10, 4096)])
        assert payload_of_a_step(DoubleSqueeze(gradcomp.Atomo()), [gradient], transport) == 163_841

    run_in_threads(5, work)


def test_entire_model_names_two_momenta_and_a_model_that_is_too_large():
    model = Dots(torch.zeros(5000) for _ in range(2))
    groups = [{"params": [p], "momentum": beta} for p, beta in zip(model, (0.9, 0.5))]
    optimizer = gradcomp.DistributedOptimizer(SGD(groups, lr=1), compression=EntireModel(DGC()))
    model(noise([(5000,)] * 2)).backward()
    with pytest.raises(ValueError, match="one momentum"):
        optimizer.step()
    with pytest.raises(ValueError, match="at most"):
        EntireModel(TopK()).survey([Slot.of(i, torch.empty(2**30, device="meta")) for i in "ab"])


def test_entire_model_can_be_one_rule_and_run_between_nodes():
    def work(transport):
        whole = gradcomp.Hierarchical(EntireModel(TopK()), ranks_per_node=2)
        method = gradcomp.PerLayer({"[01]": whole}, bucket_bytes=100)
        tensors = [each * scale for each, scale in zip(noise([(9000,)] * 3), (1, 99, 1))]
        average_(tensors, method, transport)
        return [int(tensor.count_nonzero()) for tensor in tensors]

    assert run_in_threads(4, work) == [[0, 180, 9000]] * 4


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize("values", [FP16, QSGD, ScaledSign, gradcomp.Dynamic8Bit, Int8])
def test_what_quantized_values_lose_stays_in_the_residual(values, exchange):
    def work(transport):
        method, (gradient,) = (
            TopK(0.1, values(), exchange=exchange),
            noise([(9000,)], transport.rank),
        )
        result = averaged(gradient, method, transport)
        own = local_state(method, "residual")["0"]
        assert 0 < result.count_nonzero() <= 2 * 901
        owned = shard_residuals(method, "0", own, transport.rank, 2)
        return (result + own - gradient) / 2 + owned

    torch.testing.assert_close(sum(run_in_threads(2, work)), torch.zeros(9000))


def test_dgc_with_16_bit_values_sends_less_of_resnet_50_than_the_paper():
    tensors = [torch.zeros(shape) for shape in resnet50()]

    assert payload_of_a_step(DGC(values=FP16(), warmup_steps=0), tensors) < 330_000


def test_ranks_whose_values_differ_all_raise():
    def work(transport):
        with pytest.raises(ValueError, match=r"values is 'QSGD\(bits=4.* but 'QSGD\(bits=5"):
            averaged(torch.ones(9000), TopK(values=QSGD(4 + transport.rank)), transport)

    run_in_threads(2, work)
