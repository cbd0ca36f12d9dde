"""Q-diff and Est-K, against plain statements of their rules."""

import dataclasses

import pytest
import torch
from torch.optim import SGD

import gradcomp
from gradcomp import DGC, EstK, QDiff, checkpoint
from gradcomp.transports import run_in_threads
from tests.scenarios.models import Dots
from tests.scenarios.world import averaged, local_state, noise

LLOYD_MAX = {1: [0.7979], 2: [0.4528, 1.5104], 3: [0.2451, 0.756, 1.3439, 2.1519]}


@pytest.mark.parametrize("bits", LLOYD_MAX)
def test_qdiff_equals_plain_quantization_of_each_ranks_momentum(bits):
    def gradient(rank, step):
        return noise([(9001,)], rank, step, dtype=torch.float64)[0]

    def work(transport):
        method = QDiff(bits, momentum=0.9)
        results = [averaged(gradient(transport.rank, t), method, transport) for t in range(15)]
        copies = local_state(method, "last payloads")["0"]
        assert copies.nbytes <= 3 * (9001 * bits / 8 + 24)
        return results

    levels = torch.tensor([LLOYD_MAX[bits]], dtype=torch.float64)
    levels, momenta = torch.cat([levels, -levels]).flatten(), 0
    for step, result in enumerate(run_in_threads(3, work)[0]):
        momenta = 0.9 * momenta + torch.stack([gradient(rank, step) for rank in range(3)])
        deviations = momenta.square().mean(1, keepdim=True).sqrt()
        nearest = levels[((momenta / deviations).unsqueeze(2) - levels).abs().argmin(2)]
        torch.testing.assert_close(result, (nearest * deviations).mean(0))


def test_qdiff_stops_moving_a_row_soon_after_its_last_gradient():
    method = QDiff(momentum=0.9)
    for step in range(50):
        (gradient,) = noise([(200, 64)], step)
        gradient[0] *= step == 0
        moved = averaged(gradient, method).any(1)
        assert moved[1:].all() and (moved[0] == (step < 10) or 10 <= step < 35)


def test_estk_does_not_take_an_old_entry_for_a_new_one():
    method, gradient = EstK(0.01, momentum=0.9), torch.zeros(9000)
    averaged(gradient, method)
    (saved,) = checkpoint.parse("EstK", method.state_dict())
    saved.local["0"]["age"].fill_(17_408)
    method.load_state_dict(checkpoint.dump("EstK", [dataclasses.replace(saved, steps=2**15)]))
    averaged(gradient, method)
    assert local_state(method, "age")["0"].max() == 2**14


def bits_and_error(method, steps, measured):
    """For white noise, over the last steps."""
    errors = []
    for step in range(steps):
        if step == steps - measured:
            before = method.stats()
        averaged(*noise([(10_000,)], step), method)
        if step >= steps - measured and step % 10 == 0:
            errors.append(method.stats().residual_norm ** 2)
    sent = method.stats().payload_bytes - before.payload_bytes
    return 8 * sent / measured / 10_000, sum(errors) / len(errors)


@pytest.mark.parametrize("bits", [1, 2])
def test_qdiff_sends_under_half_the_bits_at_momentum_099(bits):
    assert bits_and_error(QDiff(bits, momentum=0.99), 400, 100)[0] < 0.4 * bits


def test_estk_has_less_error_than_top_k_with_30_percent_fewer_bits():
    bits, error = bits_and_error(EstK(0.01, momentum=0.99), 900, 300)
    plain = DGC(0.0165, momentum=0.99, masking=False, warmup_steps=0)
    their_bits, their_error = bits_and_error(plain, 900, 300)
    assert bits < 0.7 * their_bits and error < their_error


@pytest.mark.parametrize("nesterov", [False, True])
def test_estk_equals_the_rule_with_a_mirror_for_every_rank(nesterov):
    betas = [0.9 - 0.01 * (step % 5) for step in range(40)]

    def gradient(rank, step):
        return noise([(500,)], rank, step, dtype=torch.float64)[0]

    def work(transport):
        model = Dots([torch.zeros(500, dtype=torch.float64)])
        inner = SGD(model.parameters(), lr=1, momentum=0.9, nesterov=nesterov)
        method = EstK(0.1, min_numel=0)
        optimizer = gradcomp.DistributedOptimizer(inner, compression=method, transport=transport)
        for step, beta in enumerate(betas):
            optimizer.param_groups[0]["momentum"] = beta
            optimizer.zero_grad()
            model([gradient(transport.rank, step)]).backward()
            optimizer.step()
        return model[0].detach(), method.stats().state_bytes

    momenta, residuals, predicted, ages, applied, wanted = torch.zeros(6, 3, 500).double()
    for step, beta in enumerate(betas):
        gradients = torch.stack([gradient(rank, step) for rank in range(3)])
        momenta, predicted, ages = beta * momenta + gradients, beta * predicted, ages + 1
        update, carried = (gradients + beta * momenta, beta) if nesterov else (momenta, 1)
        residuals = residuals + update - carried * predicted
        chosen = residuals.abs() >= residuals.abs().topk(50).values[:, -1:]
        sent = (residuals * chosen).float().double()
        applied, wanted = applied + carried * predicted + sent, wanted + update
        predicted = predicted + sent / ages.log2().round().exp2() / carried
        residuals, ages = residuals - sent, ages * ~chosen

    (weights, state_bytes), *_ = run_in_threads(3, work)
    torch.testing.assert_close(-weights, applied.mean(0))
    torch.testing.assert_close(-weights + residuals.mean(0), wanted.mean(0))
    assert state_bytes == run_in_threads(2, work)[0][1]


def test_estk_at_full_density_is_momentum_sgd():
    method, momentum = EstK(1, momentum=0.9), 0
    for step in range(4):
        (gradient,) = noise([(9000,)], step)
        momentum = 0.9 * momentum + gradient
        torch.testing.assert_close(averaged(gradient, method), momentum)


@pytest.mark.parametrize("make", [QDiff, EstK])
def test_momentum_is_needed_and_reaches_the_warm_up_and_small_tensors(make):
    with pytest.raises(ValueError, match=f"{make.__name__} has no momentum"):
        averaged(torch.ones(9000), make())
    for numel, warmup_steps in ((1, 0), (9000, 3)):
        method = make(momentum=0.5, warmup_steps=warmup_steps)
        assert [averaged(torch.ones(numel), method)[0] for _ in range(3)] == [1, 1.5, 1.75]
