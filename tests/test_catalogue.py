"""The laws of the unbiased, entropy-coded and spectral methods."""

import pytest
import torch

import gradcomp
from gradcomp import QSGD, Atomo, Dynamic8Bit, GradiVeQ, ThreeLC, UnbiasedSparse
from gradcomp.transports import run_in_threads
from tests.scenarios.world import assert_same, averaged, local_state, noise, payload_of_a_step

OVERHEAD = 1 + 8 + 4  # the census, a message's length and its checksum


def heavy_tailed(shape, *seed):
    values, spread = noise([shape] * 2, *seed)
    return values * spread.exp()


def least_variance(magnitudes, budget):
    """Of any unbiased sample, with the limit found by bisection."""
    low, high = 0, float(magnitudes.sum())
    for _ in range(60):
        limit = (low + high) / 2
        chances = (magnitudes / limit).clamp(max=1)
        low, high = (limit, high) if chances.sum() > budget else (low, limit)
    return (magnitudes.square() * (1 / chances - 1)).sum()


def assert_unbiased(method, gradient, variance, draws):
    errors = torch.stack([averaged(gradient, method) for _ in range(draws)]) - gradient
    assert 0.95 < errors.square().sum() / draws / variance < 1.05
    assert errors.mean(0).square().sum() < 3 * variance / draws  # its expectation, thrice


def test_unbiased_sparse_has_no_bias_and_the_least_variance():
    gradient, method = heavy_tailed((3000,)), UnbiasedSparse(0.1, min_numel=0)
    assert averaged(gradient, method).count_nonzero() == 300
    assert_unbiased(method, gradient, least_variance(gradient.abs(), 300), draws=400)


def test_unbiased_sparse_sends_few_entries_exactly_and_most_of_many_as_signs():
    gradient = heavy_tailed((50_000,))
    few = gradient * (torch.arange(50_000) % 11 == 0)
    torch.testing.assert_close(averaged(few, UnbiasedSparse()), few, rtol=2e-7, atol=0)
    assert 8 * payload_of_a_step(UnbiasedSparse(0.01), [gradient]) < 500 * 12


def test_dynamic_8_bit_takes_the_nearest_of_dettmers_values():
    decades = (10.0 ** (i - 6) * (0.1 + 0.9 * (torch.arange(2**i) + 0.5) / 2**i) for i in range(7))
    book = torch.cat([torch.zeros(1), *decades]).double()
    assert len(book) == 128 and book[-1] == pytest.approx(0.99296875)
    magnitudes = torch.cat([torch.logspace(-8, 0, 20_000).double(), book])
    gradient = 3 * magnitudes * noise([magnitudes.shape])[0].sign()
    nearest = book[(magnitudes.unsqueeze(1) - book).abs().argmin(1)]
    for dtype, slips in ((torch.float64, 0), (torch.float32, 2)):  # which lie between two values
        result = averaged(gradient.to(dtype), Dynamic8Bit()).double()
        assert (~result.isclose(3 * nearest * gradient.sign(), rtol=1e-5, atol=0)).sum() <= slips
        assert (result - gradient).abs().max() <= 3 * 0.00704
    assert payload_of_a_step(Dynamic8Bit(), [torch.ones(10_000)]) == 10_000 + 4 + 1


@pytest.mark.parametrize("sparsity", [1, 1.75])
def test_3lc_rounds_to_the_nearest_and_keeps_the_error(sparsity):
    method, waiting = ThreeLC(sparsity), 0
    for step in range(5):
        (gradient,) = noise([(9001,)], step)
        waiting = waiting + gradient
        scale = sparsity * waiting.abs().max()
        result = averaged(gradient, method)
        torch.testing.assert_close(result, (waiting / scale).round() * scale)
        waiting = local_state(method, "residual")["0"]
        assert waiting.abs().max() <= scale / 2


def test_3lc_takes_a_byte_for_70_zeros_and_never_over_one_for_5_elements():
    assert payload_of_a_step(ThreeLC(), [torch.zeros(280_000)]) == 4000 + 4 + OVERHEAD
    assert payload_of_a_step(ThreeLC(), [torch.ones(280_000)]) == 56_000 + 4 + OVERHEAD


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_elias_coding_changes_the_bytes_and_not_the_result(size, bits):
    def work(transport):
        gradient = heavy_tailed((30, 1001), transport.rank) ** 3
        plain, coded = QSGD(bits), QSGD(bits, elias=True)
        assert_same(averaged(gradient, coded, transport), averaged(gradient, plain, transport))
        assert coded.stats().payload_bytes < 0.3 * plain.stats().payload_bytes

    run_in_threads(size, work)


@pytest.mark.parametrize("shape", [(12, 50), (50, 12)])
def test_atomo_has_no_bias_and_the_least_variance(shape):
    (gradient,) = noise([shape])
    gradient += 3 * torch.outer(*noise([shape[:1], shape[1:]], 1))
    variance = least_variance(torch.linalg.svdvals(gradient), 3)
    assert_unbiased(Atomo(3, min_numel=0), gradient, variance, draws=600)


@pytest.mark.parametrize("rank", [2, 3, 9])
def test_atomo_is_exact_at_the_matrixs_own_rank(rank):
    def work(transport):
        gradient = torch.mm(*noise([(90, 2), (2, 200)], transport.rank))
        return gradient, averaged(gradient, Atomo(rank), transport)

    given, results = zip(*run_in_threads(2, work))
    torch.testing.assert_close(results[0], sum(given) / 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["Atomo", "QDiff", "EstK"])
def test_a_method_that_cannot_be_sharded_is_exact_where_gathering_would_cost_more(name):
    options = {"Atomo": {"rank": 20}, "QDiff": {"bits": 3}, "EstK": {"density": 0.3}}[name]
    options |= {} if name == "Atomo" else {"momentum": 0.9}

    def work(transport):
        method, gradient = getattr(gradcomp, name)(**options), torch.eye(100).bfloat16()
        assert_same(averaged(gradient, method, transport), gradient)
        assert method.stats().payload_bytes == gradient.nbytes + 1

    run_in_threads(12, work)


def convolution(*seed):
    """Its slices are made of three fixed ones, which 4-bit QSGD rounds without loss."""
    fixed = torch.zeros(3, 32, 32, 3)
    for i in range(3):
        fixed[i, :, :, i] = noise([(32, 32)], i)[0].sign()
    weights = noise([(3, 3)], *seed)[0].sign()
    return torch.einsum("hi,ifdw->fdhw", weights, fixed).contiguous()


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_gradiveq_projects_the_mean_onto_what_it_has_sampled(form):
    def work(transport):
        method = GradiVeQ(12, 3, tolerance=1e-6, warmup_steps=0)

        def step(gradient):
            before = method.stats().payload_bytes
            result = averaged(gradient.contiguous(memory_format=form), method, transport)
            return result, method.stats().payload_bytes - before

        for _ in range(2):
            for number in range(12):
                step(convolution(number))
            result, _ = step(convolution("new", transport.rank))
            torch.testing.assert_close(result, (convolution("new", 0) + convolution("new", 1)) / 2)
            (outside,) = noise([result.shape])
            result, sent = step(outside)
            assert sent <= 4 * 3 * 4 + 1 and result.norm() < 0.1 * outside.norm()
            torch.testing.assert_close(step(result)[0], result)

    run_in_threads(2, work)


@pytest.mark.parametrize("cause", ["zeros", "a restart", "other settings"])
def test_gradiveq_sends_a_tensor_with_no_basis_whole(cause):
    method, (gradient,) = GradiVeQ(4, 4, warmup_steps=0), noise([(32, 32, 3, 3)])
    for step in range(4):
        averaged(gradient * (cause != "zeros"), method)
        if (cause, step) == ("a restart", 1):
            (saved,) = gradcomp.checkpoint.parse("GradiVeQ", method.state_dict())
            saved.local.clear()
            method.load_state_dict(gradcomp.checkpoint.dump("GradiVeQ", [saved]))
    if cause == "other settings":
        for _ in range(2):
            averaged(gradient, method)
        saved, method = method.state_dict(), GradiVeQ(5, 9, warmup_steps=0)
        method.load_state_dict(saved)
    for _ in range(4):
        assert_same(averaged(gradient, method), gradient)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ThreeLC", {"sparsity": 2}),
        ("QSGD", {"elias": 1}),
        ("UnbiasedSparse", {"density": 0}),
        ("Atomo", {"rank": 0}),
        ("GradiVeQ", {"sampling_steps": 1}),
        ("GradiVeQ", {"tolerance": 1}),
        ("QDiff", {"bits": 4}),
        ("EstK", {"momentum": 1}),
        ("TopK", {"values": "fp16"}),
        ("TopK", {"values": gradcomp.SignSGD()}),
        ("DGC", {"values": gradcomp.TopK()}),
        ("DGC", {"values": QSGD(elias=True)}),
        ("EstK", {"values": QSGD(2)}),
    ],
)
def test_a_wrong_argument_is_named(name, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        getattr(gradcomp, name)(**arguments)
