"""The laws of the methods that round, and of random-k."""

import math

import pytest
import torch

import gradcomp
from gradcomp import BF16, FP16, QSGD, OneBit, RandomK, ScaledSign, SignSGD, Signum, TernGrad
from gradcomp.transports import run_in_threads
from tests.scenarios.world import assert_same, averaged, local_state, noise, payload_of_a_step

ALL = {"min_numel": 0}
TRIALS = 1500


def trials(method, gradient, transport=None):
    return torch.stack([averaged(gradient, method, transport) for _ in range(TRIALS)]).double()


def assert_unbiased(results, expected):
    """Each element's mean is within its noise, and so is their spread as a whole."""
    scores = (results.mean(0) - expected) / (results.std(0) / TRIALS**0.5 + 1e-6)
    scores = scores[results.std(0) > 0.2 * results.std(0).median()]  # rare events are not normal
    assert scores.abs().max() < 5 and abs(scores.mean()) < 4 / len(scores) ** 0.5
    assert 0.85 < scores.std() < 1.15
    assert (results.mean(0) - expected).abs().max() < 5 * results.std(0).max() / TRIALS**0.5


@pytest.mark.parametrize("bits", range(2, 9))
def test_qsgd_is_unbiased_and_rounds_to_the_next_levels(bits):
    (gradient,) = noise([(2, 512)])
    gradient[1] *= 3
    results = trials(QSGD(bits, **ALL), gradient)
    assert_unbiased(results, gradient)
    step = gradient.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    torch.testing.assert_close(results / step, (results / step).round(), rtol=0, atol=1e-4)
    assert ((results - gradient).abs() < step * 1.0001).all()


@pytest.mark.parametrize("clip", [2.5, 1.0, None])
def test_terngrad_is_unbiased_after_clipping_with_the_papers_variance(clip):
    (gradient,) = noise([(1000,)])
    limit = clip * gradient.square().mean().sqrt() if clip else gradient.abs().max()
    clipped, results = gradient.clamp(-limit, limit), trials(TernGrad(clip, **ALL), gradient)
    torch.testing.assert_close(results.unique().float(), torch.tensor([-1, 0, 1]) * limit)
    assert_unbiased(results, clipped)
    variance = (clipped.abs() * (limit - clipped.abs())).sum()
    assert results.var(0).sum().item() == pytest.approx(variance.item(), rel=0.01)


@pytest.mark.parametrize("size", [1, 4, 8])
def test_terngrad_keeps_an_embeddings_few_rows(size):
    gradients = torch.zeros(size, 3000, 64)
    for rank, rows in enumerate(noise([(16, 64)] * size)):
        gradients[rank, 100 * rank : 100 * rank + 16] = rows.sign() * (rows.abs().clamp(max=1) + 1)
        gradients[rank, -1] = 1  # a row that all ranks use
    result = run_in_threads(size, lambda t: averaged(gradients[t.rank], TernGrad(), t))[0]
    mean = gradients.mean(0)
    for rows in (slice(-1), -1):
        gain = (result[rows] * mean[rows]).sum() / mean[rows].square().sum()
        assert gain == pytest.approx(1, abs=0.25)


def test_terngrad_keeps_a_constant_tensor():
    assert_same(averaged(torch.ones(9000), TernGrad()), torch.ones(9000))


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
def test_ranks_draw_independently_and_two_stages_stay_unbiased(exchange):
    (gradient,) = noise([(512,)])
    alone = trials(QSGD(3, **ALL), gradient).var(0).sum()
    results = run_in_threads(3, lambda t: trials(QSGD(3, exchange=exchange, **ALL), gradient, t))[0]
    assert_unbiased(results, gradient)
    if exchange == "allgather":
        assert results.var(0).sum().item() == pytest.approx(alone.item() / 3, rel=0.03)


@pytest.mark.parametrize("kind", [QSGD, TernGrad, RandomK])
def test_draws_follow_the_seed_and_differ_between_tensors(kind):
    def results(seed):
        tensors = [*noise([(9000,)]), *noise([(9000,)])]
        gradcomp.average_(tensors, kind(seed=seed))
        return tensors

    assert_same(results(1), results(1))
    assert not torch.equal(*results(1)) and not torch.equal(results(1)[0], results(2)[0])


@pytest.mark.parametrize(("size", "density"), [(700, 0.3), (1000, 0.011), (600, 0.9)])
def test_random_k_sends_exactly_k_with_equal_chances(size, density):
    chosen = trials(RandomK(density, **ALL), torch.ones(size)) != 0
    keep = round(size * density)
    assert (chosen.sum(1) == keep).all()
    spread = math.sqrt(density * (1 - density) / TRIALS)
    assert (chosen.double().mean(0) - density).abs().max() < 4.5 * spread


def test_scaled_sign_follows_the_paper():
    method, residual = ScaledSign(), 0
    for step in range(4):
        (gradient,) = noise([(90, 101)], step)
        waiting = gradient + residual
        expected = waiting.abs().double().mean().float() * waiting.sign()
        assert_same(averaged(gradient, method), expected)
        assert_same(local_state(method, "residual")["0"], residual := waiting - expected)


@pytest.mark.parametrize(("shape", "groups"), [((20, 5, 9), 20), ((900,), 1), ((300, 3), 1)])
def test_one_bit_keeps_each_rows_sum_with_an_error_at_right_angles(shape, groups):
    (gradient,) = noise([shape], dtype=torch.float64)
    result = averaged(gradient, OneBit(**ALL)).view(groups, -1)
    gradient = gradient.view(groups, -1)
    assert torch.equal(result.sign(), gradient.sign())
    assert all(len(row.unique()) == 2 for row in result)
    torch.testing.assert_close(result.sum(1), gradient.sum(1))
    assert (result * (gradient - result)).sum(1).abs().max() < 1e-10


@pytest.mark.parametrize("kind", [OneBit, ScaledSign, SignSGD])
@pytest.mark.parametrize("shape", [(3000, 4), (3000, 16), (3000, 33), (2, 20_000), (3, 20_000)])
def test_unused_rows_stay_zero_on_every_exchange(kind, shape):
    def work(transport):
        (gradient,) = noise([shape], transport.rank)
        gradient[::3] = 0
        return averaged(gradient, kind(), transport)

    for size in (1, 5):
        result = run_in_threads(size, work)[0]
        assert not result[::3].any() and result[1::3].all()


def test_threshold_sends_one_quantum_and_subtracts_it():
    method, gradient = gradcomp.Threshold(1.0, **ALL), torch.tensor([0.5, 1, 2.5, -1.25, 0])
    sent = [averaged(gradient, method).tolist() for _ in range(3)]
    assert sent == [[0, 0, 1, -1, 0], [0, 1, 1, -1, 0], [1, 1, 1, -1, 0]]
    assert local_state(method, "residual")["0"].tolist() == [0.5, 1, 4.5, -0.75, 0]


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize("senders", [0, 1, 3])
def test_threshold_copes_with_nothing_to_send(exchange, senders):
    def work(transport):
        method = gradcomp.Threshold(3.0, exchange=exchange)
        gradient = torch.full((9000,), 4.0 * (transport.rank < senders))
        return sum(averaged(gradient, method, transport) for _ in range(7)).unique().tolist()

    # A shard's owner holds back up to one quantum, since it too sends only what passes tau.
    expected = 7 * senders if exchange == "allgather" else {0: 0, 1: 6, 3: 18}[senders]
    assert run_in_threads(3, work) == [[expected]] * 3


@pytest.mark.parametrize(("size", "exchange"), [(3, None), (4, None), (5, None), (8, "allgather")])
def test_sign_sgd_is_the_majority_whatever_each_ranks_scale(size, exchange):
    gradients = noise([(50, 101)] * size)

    def work(transport):
        scaled = gradients[transport.rank] * 100.0**transport.rank
        return averaged(scaled, SignSGD(exchange=exchange), transport)

    assert_same(run_in_threads(size, work)[0], torch.stack(gradients).sign().sum(0).sign())


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_zeros_and_ties_in_a_vote_do_not_drift(size):
    def work(transport):
        method = SignSGD()
        gradient = torch.tensor([1.0, 0, (-1) ** transport.rank * (size % 2 == 0)])
        return sum(averaged(gradient, method, transport) for _ in range(4)).tolist()

    assert run_in_threads(size, work)[0] == [4, 0, 0]


@pytest.mark.parametrize("period", [2, 4])
def test_zeros_do_not_drift_in_a_row_that_is_in_use_at_regular_steps(period):
    method, gradient = SignSGD(), torch.tensor([1.0, 0])
    steps = range(100 * period)
    used, unused = sum(averaged(gradient * (step % period == 0), method) for step in steps)
    assert used == 100 and abs(unused) < 30


def test_signum_votes_on_momentum_and_needs_some():
    method, plain, momentum = Signum(0.9), Signum(0), 0
    for step in range(5):
        (gradient,) = noise([(600,)], step)
        momentum = 0.9 * momentum + gradient
        assert_same(averaged(gradient, method), momentum.sign())
        assert_same(averaged(gradient, plain), gradient.sign())
    with pytest.raises(ValueError, match="no momentum for '0'"):
        averaged(gradient, Signum())


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1, 1e5, 3e38])
def test_fp16_has_11_bits_at_any_scale(scale, size):
    gradient = torch.logspace(-5, 0, 9000) * scale
    result = run_in_threads(size, lambda transport: averaged(gradient, FP16(), transport))[0]
    torch.testing.assert_close(result, gradient, rtol=2**-11 * 1.01, atol=0)


@pytest.mark.parametrize("kind", [FP16, BF16])
def test_16_bits_keep_the_tiny_beside_the_huge(kind):
    gradient = torch.logspace(-37, 38, 9000)[torch.randperm(9000)]
    gradient[0] = torch.finfo(torch.float32).max
    torch.testing.assert_close(averaged(gradient, kind()), gradient, rtol=2**-8, atol=0)


def test_bf16_is_torchs_rounding_and_16_bit_gradients_go_as_they_are():
    (gradient,) = noise([(9000,)])
    assert_same(averaged(gradient, BF16()), gradient.bfloat16().float())
    assert_same(averaged(gradient.half(), BF16()), gradient.half())
    assert_same(averaged(gradient.bfloat16(), FP16()), gradient.bfloat16())


def words(bits):
    return 4 * math.ceil(bits / 32)


@pytest.mark.parametrize(("rows", "row"), [(1, 1), (1, 513), (33, 37), (64, 1024)])
def test_sizes_are_exact(rows, row):
    count = rows * row
    tiles, signs = math.ceil(count / 512), words(count) + 8 + words(rows)
    for method, expected in [
        (TernGrad(**ALL), words(2 * count) + 4),
        *((QSGD(bits, **ALL), words(bits * count) + 4 * tiles) for bits in range(2, 9)),
        (SignSGD(), signs),
        (ScaledSign(**ALL), signs),
        (OneBit(**ALL), words(count) + 8 * rows if row >= 32 else signs),
        (FP16(**ALL), 64 * math.ceil((words(16 * count) + 4 * tiles) / 64)),
        (BF16(**ALL), 64 * math.ceil(count / 32)),
        (RandomK(0.1, **ALL), 4 * math.ceil(count / 10)),
    ]:
        assert payload_of_a_step(method, noise([(rows, row)])) == expected + 1, method  # the census


@pytest.mark.parametrize(("passing", "expected"), [(0, 4), (7, 20), (10_000, 2504)])
def test_threshold_lists_its_entries_and_takes_at_most_two_bits_an_element(passing, expected):
    gradient = (torch.arange(10_000) < passing) * -2.0
    assert payload_of_a_step(gradcomp.Threshold(1.0), [gradient]) == 8 + expected + 4 + 1


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((QSGD, {"bits": bits}) for bits in (1, 9, 4.0)),
        *((gradcomp.Threshold, {"tau": tau}) for tau in (0, -1, math.inf, math.nan, "1")),
        (TernGrad, {"clip": 0}),
        (TernGrad, {"exchange": "ring"}),
        (TernGrad, {"seed": 0.5}),
        (Signum, {"momentum": 1}),
        (RandomK, {"density": 0}),
        (gradcomp.PowerSGD, {"rank": 0}),
    ],
)
def test_a_wrong_argument_is_named(kind, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        kind(**arguments)
