"""`DelayedAveraging` against its rule, written out for all ranks in one process."""

import functools
import threading

import pytest
import torch
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR

import gradcomp
from gradcomp.transports import Lone, run_in_threads
from gradcomp.transports.base import Finished
from tests.scenarios.models import assert_close, momentum_sgd, sparse, weights
from tests.scenarios.schemes import Bowl, flat, run
from tests.scenarios.world import METHODS, TEMPORAL, VOTING, World, noise

RANKS, STEPS = 3, 17
OPTIMIZERS = {
    "plain": functools.partial(SGD, lr=0.1),
    "momentum": momentum_sgd,
    "AdamW": functools.partial(AdamW, lr=0.05),
}
USABLE = [name for name in METHODS if name not in {"Auto", *TEMPORAL, *VOTING}]


def rate(step):
    return 1 if step < 8 else 0.1 * (step != 11)


def by_the_rule(make, delay, period):
    models = [Bowl() for _ in range(RANKS)]
    optimizers = [make(model.parameters()) for model in models]
    schedules = [LambdaLR(optimizer, rate) for optimizer in optimizers]
    unsent, queue = 0, {}
    for step in range(1, STEPS + 1):
        before = torch.stack(list(map(flat, models)))
        for rank, each in enumerate(zip(models, optimizers)):
            run(*each, rank, [step - 1], schedules[rank])
        after = torch.stack(list(map(flat, models)))
        unsent += before - after
        if step % period == 0:
            queue[step + delay], unsent = unsent, 0
        if step in queue:
            after += queue[step] - queue[step].mean(0)
        for model, values in zip(models, after):
            torch.nn.utils.vector_to_parameters(values, model.parameters())
    return list(map(weights, models))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("delay", "period"), [(0, 4), (1, 1), (5, 1), (6, 3), (2, 5), (7, 2)])
def test_it_follows_the_rule_under_a_schedule(kind, delay, period):
    def work(transport):
        model = Bowl()
        inner = OPTIMIZERS[kind](model.parameters())
        optimizer = gradcomp.DelayedAveraging(inner, delay, period, transport=transport)
        return run(model, optimizer, transport.rank, range(STEPS), LambdaLR(optimizer, rate))

    assert_close(run_in_threads(RANKS, work), by_the_rule(OPTIMIZERS[kind], delay, period))


@pytest.mark.parametrize("name", USABLE)
def test_any_method_gives_what_it_would_one_exchange_after_another(name):
    """With updates that do not depend on the weights, so that the delay changes none."""
    options = {"exchange": "sharded"} if name in ("TopK", "QSGD") else {}

    def work(transport):
        model, method = Bowl(), sparse(name, **options)
        inner = SGD(model.parameters(), lr=1)
        optimizer = gradcomp.DelayedAveraging(inner, 4, 1, sparse(name, **options), transport)
        for parameter in model:
            parameter.detach().zero_()
        expected = weights(model)
        for step in range(6 + 4):
            updates = noise([p.shape for p in model], transport.rank, step, dtype=torch.float64)
            for parameter, update in zip(model, updates):
                parameter.grad = -update
            optimizer.step()
            if step < 6:
                named = {f"param_groups.0.{i}": update for i, update in enumerate(updates)}
                gradcomp.average_(named, method, transport)
            expected = [total + update for total, update in zip(expected, updates)]
        return flat(model), flat(expected)

    for actual, expected in run_in_threads(RANKS, work):
        torch.testing.assert_close(actual, expected)


def test_several_exchanges_are_in_flight_at_once():
    issued, release = threading.Semaphore(0), threading.Event()

    class Late(Finished):
        def wait(self):
            assert release.wait(30)
            return self.result

    class Link(Lone):
        def allreduce(self, payload, tag):
            issued.release()
            return Late(payload)

    class Slow(Lone):
        def private(self):
            return Link()

    model = Bowl()
    optimizer = gradcomp.DelayedAveraging(momentum_sgd(model.parameters()), 8, 2, None, Slow())
    run(model, optimizer, 0, range(9))
    assert all(issued.acquire(timeout=30) for _ in range(4))
    release.set()
    optimizer.drain(model)


def test_a_method_that_wrongly_claims_to_pipeline_raises():
    class Twice(gradcomp.Dense):
        def exchange(self, context):
            yield from super().exchange(context)
            yield from super().exchange(context)

    optimizer = gradcomp.DelayedAveraging(momentum_sgd(Bowl().parameters()), 0, 1, Twice())
    with pytest.raises(RuntimeError, match="must mark rounds `followed`"):
        optimizer.step()


def test_an_error_in_the_background_is_raised_when_its_exchange_is_due():
    class Broken(gradcomp.Dense):
        def exchange(self, context):
            raise KeyError("a fault in the codec")

    model = Bowl()
    optimizer = gradcomp.DelayedAveraging(momentum_sgd(model.parameters()), 2, 1, Broken())
    run(model, optimizer, 0, range(2))
    with pytest.raises(KeyError, match="a fault in the codec"):
        run(model, optimizer, 0, [2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_replicas_do_not_drift_apart(dtype):
    def work(transport):
        model = Bowl([(300,)], dtype)
        optimizer = gradcomp.DelayedAveraging(SGD(model.parameters(), 0.05), 3, 1, None, transport)
        run(model, optimizer, transport.rank, range(200))
        optimizer.zero_grad()
        for _ in range(8):
            optimizer.step()
        return World(transport).gather_tensor(flat(model)).float()

    ranks = run_in_threads(RANKS, work)[0]
    assert (ranks - ranks[0]).abs().max() <= torch.finfo(dtype).eps * ranks.abs().max()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"delay": -1}, "delay must be at least 0"),
        ({"period": 0}, "period must be at least 1"),
        ({"period": 2.5}, "period must be a whole number"),
        ({"compression": gradcomp.TopK}, "compression must be a method"),
        ({"compression": gradcomp.Signum()}, "Signum: a vote has no magnitude"),
        ({"compression": gradcomp.PerLayer({"*": gradcomp.QDiff()})}, "QDiff: its momentum"),
        ({"compression": gradcomp.DGC(momentum=0.9)}, "DGC: its momentum"),
        ({"compression": gradcomp.DGC(clip_norm=1)}, "clip gradients before step"),
    ],
)
def test_a_wrong_argument_raises_where_it_is_given(arguments, cause):
    optimizer = momentum_sgd(Bowl().parameters())
    with pytest.raises((TypeError, ValueError), match=cause):
        gradcomp.DelayedAveraging(optimizer, **arguments)
    optimizer.step()  # and is left as it was
