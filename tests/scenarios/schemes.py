"""What every delayed or decentralized scheme owes its user, on any transport."""

import copy
import functools
import time

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import gradcomp
from gradcomp import DCD, DPSGD, QSGD, Choco, DeepSqueeze, DelayedAveraging
from tests.scenarios.models import assert_close, momentum_sgd, weights
from tests.scenarios.registry import Registry
from tests.scenarios.world import assert_same, noise, through_a_file

ON_ANY_TRANSPORT = Registry()
scenario = ON_ANY_TRANSPORT.scenario

SMALL = {"min_numel": 50, "bucket_bytes": 3000}


def path(size):
    """A topology with unequal weights and degrees, in which not all ranks are neighbours."""
    matrix = torch.zeros(size, size, dtype=torch.float64)
    for rank in range(size - 1):
        matrix[rank, rank + 1] = matrix[rank + 1, rank] = 0.4 if rank % 2 else 0.25
    return matrix + (1 - matrix.sum(1)).diag()


def _scheme(kind, make=None, **settings):
    def wrap(optimizer, transport, **options):
        given = {"compression": make(**SMALL)} if make else {}
        given |= {} if kind is DelayedAveraging else {"topology": path(transport.size)}
        return kind(optimizer, transport=transport, **given | settings | options)

    return wrap


SCHEMES = {
    "delayed": _scheme(DelayedAveraging, delay=5, period=2),
    "delayed TopK": _scheme(DelayedAveraging, gradcomp.TopK, delay=3, period=1),
    "delayed PowerSGD": _scheme(DelayedAveraging, gradcomp.PowerSGD, delay=4, period=3),
    "DPSGD": _scheme(DPSGD),
    "DPSGD, overlap": _scheme(DPSGD, overlap=True),
    "DCD": _scheme(DCD, functools.partial(QSGD, 8)),
    "DeepSqueeze": _scheme(DeepSqueeze, functools.partial(QSGD, 2)),
    "Choco": _scheme(Choco, gradcomp.ScaledSign),
    "Choco, overlap, 3LC": _scheme(Choco, gradcomp.ThreeLC, overlap=True),
}


class Bowl(nn.ParameterList):
    """Each rank's loss is a quadratic with a minimum and curvatures of its own."""

    __call__ = nn.Module.__call__

    def __init__(self, shapes=((20, 30), (7,), (4, 5, 3, 3), (400,)), dtype=torch.float64):
        super().__init__(noise(shapes, "start", dtype=dtype))

    def forward(self, rank, step=0):
        pairs = zip(self, *self.shape_for(rank, step))
        return sum((bend * (p - centre).square()).sum() for p, bend, centre in pairs) / 2

    def shape_for(self, rank, step=0):
        shapes = [p.shape for p in self]
        bends = [0.5 + each.sigmoid() for each in noise(shapes, "bend", rank)]
        return bends, noise(shapes, "centre", rank, step)


def run(model, optimizer, rank, steps, schedule=None):
    for step in steps:
        optimizer.zero_grad()
        model(rank, step).backward()
        optimizer.step()
        if schedule:
            schedule.step()
    return weights(model)


def wrapped(world, name, model=None, make=momentum_sgd, **options):
    model = Bowl() if model is None else model
    return model, SCHEMES[name](make(model.parameters()), world.transport, **options)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def mean_over_ranks(world, tensors):
    return world.gather_tensor(flat(tensors)).mean(0)


@scenario("delayed", "DPSGD")
def degenerate_settings_give_synchronous_training(world, name):
    def scheduled(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1, 0, 0.1, 2][step % 4])

    alone = Bowl()
    optimizer = momentum_sgd(alone.parameters())

    def mean_loss(_, step):
        return sum(alone(rank, step) for rank in range(world.size)) / world.size

    mean_loss.parameters = alone.parameters
    expected = run(mean_loss, optimizer, 0, range(7), scheduled(optimizer))
    options = {"delay": 0, "period": 1} if name == "delayed" else {"topology": "complete"}
    model, optimizer = wrapped(world, name, **options)
    assert_close(run(model, optimizer, world.rank, range(7), scheduled(optimizer)), expected)


@scenario(*(name for name in SCHEMES if name not in ("delayed TopK", "delayed PowerSGD", "DCD")))
def the_mean_model_moves_by_the_mean_gradient(world, name):
    model, optimizer = wrapped(world, name, make=functools.partial(SGD, lr=0.1))
    expected = flat(model)
    for step in range(8):
        run(model, optimizer, world.rank, [step])
        expected -= 0.1 * mean_over_ranks(world, [p.grad for p in model])
        assert_close(mean_over_ranks(world, model), expected)
    optimizer.drain(model)
    assert_close(flat(model), expected)
    world.assert_agreed(model)


@scenario(*SCHEMES)
def resume_is_exact_with_exchanges_in_flight(world, name):
    make = functools.partial(AdamW, lr=0.05)
    expected = run(*wrapped(world, name, make=make), world.rank, range(14))
    model, optimizer = wrapped(world, name, make=make)
    run(model, optimizer, world.rank, range(7))
    for rank in range(min(2, world.size)):  # each saves while the others wait for it
        if world.rank == rank or rank == 1 < world.rank:
            saved = through_a_file([model.state_dict(), optimizer.state_dict()])
        world.gather("saved")
    assert_same(run(model, optimizer, world.rank, range(7, 14)), expected)
    for pair in (model, optimizer), wrapped(world, name, make=make):  # after a step, and before
        for each, state in zip(pair, copy.deepcopy(saved)):
            each.load_state_dict(state)
        assert_same(run(*pair, world.rank, range(7, 14)), expected)


@scenario(*SCHEMES)
def an_overflow_on_one_rank_costs_only_its_own_step(world, name):
    def train(overflows, scaler):
        model, optimizer = wrapped(world, name, Bowl(dtype=torch.float32))
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(model(world.rank, step)).backward()
            if world.rank == world.size - 1 and step in (0, 5):
                if not overflows:
                    optimizer.zero_grad()
                else:
                    model[0].grad[-1, -1] = torch.inf
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        optimizer.drain(model)
        world.assert_agreed(model)
        return weights(model), optimizer.stats().skipped_steps

    expected, _ = train(False, torch.amp.GradScaler("cpu", enabled=False))
    for enabled in (True, False):
        scaler = torch.amp.GradScaler("cpu", enabled=enabled)
        actual, skipped = train(True, scaler)
        assert_same(actual, expected)
        assert skipped == 2 * (world.rank == world.size - 1)
        assert not enabled or scaler.get_scale() == 2**16 / 2**skipped


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bowl, self.norm = Bowl(), nn.BatchNorm1d(3, affine=False)
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf, torch.finfo().min]))

    def forward(self, rank, step):
        for _ in range(rank + 1):
            self.norm(*noise([(5, 3)], rank, step))
        return self.bowl(rank, step)


@scenario("delayed", "DCD", "Choco, overlap, 3LC")
def averaged_parameters_lends_the_mean_model(world, name):
    undisturbed = run(*wrapped(world, name, Normed()), world.rank, range(10))
    model, optimizer = wrapped(world, name, Normed())
    run(model, optimizer, world.rank, range(5))
    own = copy.deepcopy(model.state_dict())
    means = [mean_over_ranks(world, each) for each in (model.bowl, [model.norm.running_var])]
    with optimizer.averaged_parameters(model):
        torch.testing.assert_close([flat(model.bowl), model.norm.running_var], means)
        assert_same(model.mask, own["mask"])
        assert model.norm.num_batches_tracked == 5
        world.assert_agreed(model.state_dict().values())
        with pytest.raises(RuntimeError, match="outside `with averaged_parameters"):
            optimizer.step()
    assert_same(model.state_dict(), own)
    assert_same(run(model, optimizer, world.rank, range(5, 10)), undisturbed)


@scenario("delayed TopK", "delayed PowerSGD", "Choco, overlap, 3LC")
def results_do_not_depend_on_timing(world, name):
    expected = run(*wrapped(world, name), world.rank, range(10))
    model, optimizer = wrapped(world, name)
    for step, pause in enumerate(noise([(10,)], world.rank)[0].abs().tolist()):
        time.sleep(0.004 * pause)
        run(model, optimizer, world.rank, [step])
        optimizer.stats()
    assert_same(weights(model), expected)


@scenario()
def delayed_steps_do_not_wait_for_a_rank_that_is_behind(world):
    model, optimizer = wrapped(world, "delayed PowerSGD", delay=6, period=2)
    run(model, optimizer, world.rank, [0])
    if world.rank == 0:  # the first mean is due at the eighth step
        run(model, optimizer, world.rank, range(1, 7))
    world.gather("rank 0 is ahead")
    run(model, optimizer, world.rank, range(7 if world.rank == 0 else 1, 9))
    optimizer.drain(model)
    world.assert_agreed(model)


@scenario()
def schemes_that_differ_raise_on_every_rank(world):
    last = world.rank == world.size - 1
    for name, options, cause in [
        ("delayed", {"delay": 3 + last}, "delay is 3 on rank 0, but 4"),
        ("DPSGD", {"topology": "ring" if last else path(world.size)}, "the topology is 'custom"),
        ("Choco", {"gamma": 0.2 if last else None}, r"gamma is \[0.47, 1.0\] on rank 0"),
        ("Choco" if last else "DPSGD", {}, "the scheme is 'DPSGD with Dense' on rank 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(*wrapped(world, name, **options), world.rank, [0])
