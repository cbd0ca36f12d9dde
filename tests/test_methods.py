"""Each method's own laws, and its arguments."""

import math

import pytest
import torch

from benchmarks.shapes import resnet50
from gradcomp import DGC, TopK, average_
from gradcomp.transports import run_in_threads
from tests.scenarios.world import (
    METHODS,
    assert_same,
    averaged,
    local_state,
    noise,
    payload_of_a_step,
)

NOW = {"warmup_steps": 0, "min_numel": 0}


@pytest.mark.parametrize("masking", [True, False])
def test_dgc_follows_the_paper(masking):
    method = DGC(0.01, momentum=0.9, masking=masking, **NOW)
    momentum, waiting = torch.zeros(2, 3000)
    for step in range(12):
        (gradient,) = noise([(3000,)], step)
        momentum = 0.9 * momentum + gradient
        waiting = waiting + momentum
        chosen = torch.zeros(3000, dtype=torch.bool).index_fill(0, waiting.abs().topk(30)[1], True)
        assert_same(averaged(gradient, method), waiting * chosen)
        waiting[chosen] = 0
        if masking:
            momentum[chosen] = 0
        assert_same(local_state(method)["0"], {"residual": waiting, "momentum": momentum})


def test_dgc_with_no_optimizer_has_no_momentum_unless_given_it():
    dgc, topk = DGC(0.01, **NOW), TopK(0.01, **NOW)
    for step in range(4):
        (gradient,) = noise([(3000,)], step)
        assert_same(averaged(gradient, dgc), averaged(gradient, topk))
    assert not local_state(dgc, "momentum")


def test_given_momentum_reaches_small_tensors_too():
    method = DGC(momentum=0.5, warmup_steps=0)
    assert [averaged(torch.ones(1), method).item() for _ in range(3)] == [1, 1.5, 1.75]


def test_dgc_ramps_through_the_papers_densities():
    method = DGC(warmup_steps=8)
    sent = [averaged(*noise([(100_000,)], step), method).count_nonzero() for step in range(10)]
    assert sent == [25119, 25119, 6310, 6310, 1585, 1585, 399, 399, 100, 100]


def test_a_stage_of_the_ramp_that_would_cost_more_goes_dense_and_keeps_its_momentum():
    def work(transport):
        method = DGC(momentum=0.5, warmup_steps=8)
        return [averaged(torch.ones(10_000), method, transport).mean().item() for _ in range(2)]

    assert run_in_threads(8, work) == [[1, 1.5]] * 8


def test_warm_up_is_dense_for_top_k():
    method = TopK(warmup_steps=2)
    sent = [averaged(torch.ones(10_000), method).count_nonzero() for _ in range(3)]
    assert sent == [10_000, 10_000, 100]


def test_dgc_clips_the_whole_local_gradient():
    def work(transport):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        method = DGC(1.0, clip_norm=0.5, warmup_steps=0, min_numel=2, scaler=scaler)
        size = 8.0 if transport.rank else 0.8  # norms of 5, and of 0.5, which is under the limit
        tensors = [torch.tensor([3 * size, 0]), torch.tensor([4 * size])]
        average_(tensors, method, transport)
        return torch.cat(tensors) / 8

    limit = 0.5 * math.sqrt(4)
    expected = torch.tensor([0.6, 0, 0.8]) * (3 * limit + 0.5) / 4
    torch.testing.assert_close(run_in_threads(4, work), [expected] * 4)


def test_clipping_does_not_hide_an_overflow():
    gradient = torch.tensor([1.0, float("inf")])
    assert not averaged(gradient, DGC(0.5, clip_norm=1.0, **NOW)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("size", "density"), [(2, 0.1), (2, 0.5), (4, 0.125), (8, 0.96875)])
def test_the_mean_holds_every_ranks_choice(size, density, dtype):
    """The densest of these travel by allreduce, which must give the same result."""

    def gradient(rank):
        return (torch.arange(1.0, 81).roll(10 * rank) * 8).to(dtype)

    def work(transport):
        method = TopK(density, **NOW)
        result = averaged(gradient(transport.rank), method, transport)
        assert method.stats().payload_bytes <= result.nbytes + 1
        return result

    kept = [gradient(rank) * (gradient(rank) > 640 * (1 - density)) for rank in range(size)]
    assert_same(run_in_threads(size, work), [sum(kept) / size] * size)


@pytest.mark.parametrize(
    ("numel", "density", "entries", "index_words"),
    [(3, 0.001, 1, 2), (100, 0.07, 7, 2), (1001, 0.001, 2, 2), (32_768, 2**-10, 32, 12)],
)
def test_an_entry_costs_a_word_and_a_compact_index(numel, density, entries, index_words):
    for dtype in (torch.float16, torch.float32, torch.float64):
        gradient = torch.ones(numel, dtype=dtype)
        sent = payload_of_a_step(TopK(density, **NOW), [gradient])
        assert sent == 4 * (entries + index_words) + 1
        assert gradient.count_nonzero() == entries


def test_dgcs_defaults_send_270_times_fewer_bytes_of_resnet_50():
    tensors = [torch.zeros(shape) for shape in resnet50()]
    assert (len(tensors), sum(map(torch.numel, tensors))) == (161, 25_557_032)
    assert sum(t.nbytes for t in tensors) >= 270 * payload_of_a_step(DGC(warmup_steps=0), tensors)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"density": 0}, ValueError),
        ({"density": 10}, ValueError),
        ({"density": float("nan")}, ValueError),
        ({"density": "1%"}, TypeError),
        ({"momentum": 1}, ValueError),
        ({"momentum": True}, TypeError),
        ({"masking": "no"}, TypeError),
        ({"clip_norm": 0}, ValueError),
    ],
)
def test_a_wrong_argument_of_dgc_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        DGC(**arguments)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    "arguments",
    [{"warmup_steps": -1}, {"min_numel": 0.5}, {"scaler": True}, {"bucket_bytes": 0}, {"typo": 1}],
)
def test_a_wrong_common_argument_is_named(name, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        METHODS[name](**arguments)


def test_a_wrong_keyword_is_named_with_its_method():
    with pytest.raises(TypeError, match=r"TopK has no argument 'ratio'; .* density, values, warm"):
        TopK(ratio=0.1)
