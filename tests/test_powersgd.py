"""PowerSGD's laws."""

import pytest
import torch

from gradcomp import PowerSGD, average_
from gradcomp.transports import run_in_threads
from tests.scenarios.world import assert_same, averaged, local_state, noise, payload_of_a_step

NOW = {"warmup_steps": 0, "min_numel": 0}


def of_rank(rank, seed=0, dtype=torch.float32):
    left, right = noise([(60, rank), (rank, 90)], seed, dtype=dtype)
    return left @ right


def test_many_ranks_give_what_one_would_from_their_mean():
    def gradient(rank, step):
        return noise([(40, 3, 5, 5)], rank, step, dtype=torch.float64)[0]

    def work(transport):
        method = PowerSGD(3, **NOW)
        return [averaged(gradient(transport.rank, step), method, transport) for step in range(5)]

    alone = PowerSGD(3, **NOW)
    means = [sum(gradient(rank, step) for rank in range(3)) / 3 for step in range(5)]
    torch.testing.assert_close(run_in_threads(3, work)[0], [averaged(m, alone) for m in means])


@pytest.mark.parametrize("scale", [1e-35, 1e-20, 1, 1e20, 1e35])
@pytest.mark.parametrize("rank", [1, 2, 4])
def test_a_matrix_within_the_rank_comes_through_at_any_scale(rank, scale):
    for seed in range(3):
        method = PowerSGD(4, **NOW)
        for _ in range(3):  # later steps start from a factor of the gradient's own scale
            result = averaged(of_rank(rank, seed) * scale, method)
            torch.testing.assert_close(result / scale, of_rank(rank, seed), rtol=0, atol=2e-3)


def test_factors_recover_after_zero_and_rank_deficient_gradients():
    method = PowerSGD(4, **NOW)
    for gradient in (torch.zeros(60, 90), torch.ones(60, 90), of_rank(1), torch.zeros(60, 90)):
        torch.testing.assert_close(averaged(gradient, method), gradient, rtol=0, atol=1e-4)
    torch.testing.assert_close(averaged(of_rank(4), method), of_rank(4), rtol=0, atol=2e-3)


def test_the_warm_start_converges_to_the_truncated_svd():
    matrix = of_rank(2, dtype=torch.float64) + 0.3 * noise([(60, 90)], dtype=torch.float64)[0]
    method, residual = PowerSGD(2, **NOW), 0
    for _ in range(15):
        result = averaged(matrix - residual, method)  # which undoes the error feedback
        residual = local_state(method, "residual")["0"]
    u, s, v = torch.linalg.svd(matrix)
    torch.testing.assert_close(result, u[:, :2] * s[:2] @ v[:2])


def test_residuals_stay_small_when_ranks_always_differ():
    def work(transport):
        method, norms = PowerSGD(2, **NOW), []
        for step in range(400):
            own = noise([(10, 10)], transport.rank)[0] + noise([(10, 10)], transport.rank, step)[0]
            average_([own], method, transport)
            if step in (99, 399):
                norms.append(method.stats().residual_norm)
        return norms

    for early, late in run_in_threads(2, work):
        assert late < 2 * early


def test_a_bucket_takes_two_allreduces_of_the_factors_alone():
    shapes = [(100, 200), (64, 16, 3, 3), (1, 50, 300), (1000, 2), (9000,), (1, 9000)]
    method = PowerSGD(4, **NOW)
    factors, dense = 4 * (300 + 208 + 350), 2000 + 9000 + 9000
    assert payload_of_a_step(method, noise(shapes)) == 4 * (factors + dense) + 2
    before = method.stats().collectives
    average_(noise(shapes), method)
    assert method.stats().collectives - before == 4  # P, Q, the dense bucket and the census


def test_a_checkpoint_resumes_at_another_rank_with_its_residual():
    first, second = PowerSGD(1, **NOW), PowerSGD(3, **NOW)
    sent = averaged(of_rank(3), first)
    second.load_state_dict(first.state_dict())
    assert_same(local_state(second), local_state(first))
    sent += averaged(torch.zeros(60, 90), second)
    torch.testing.assert_close(sent, of_rank(3), rtol=0, atol=2e-3)
