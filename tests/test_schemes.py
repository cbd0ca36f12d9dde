"""What the schemes share, with ranks in threads. The launched suites have real transports."""

import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD

import gradcomp
from gradcomp.transports import Lone, run_in_threads
from tests.scenarios.models import assert_close, momentum_sgd, weights
from tests.scenarios.schemes import (
    ON_ANY_TRANSPORT,
    SCHEMES,
    Bowl,
    Normed,
    flat,
    mean_over_ranks,
    run,
    wrapped,
)
from tests.scenarios.world import World, assert_same, noise, through_a_file

KINDS = ["delayed", "delayed TopK", "DPSGD, overlap", "DCD", "DeepSqueeze", "Choco"]
each_kind = pytest.mark.parametrize("name", KINDS)


def on_ranks(size, work):
    return run_in_threads(size, lambda transport: work(World(transport)))


@pytest.mark.parametrize("label", ON_ANY_TRANSPORT.plain)
def test_scenario(label):
    on_ranks(4, ON_ANY_TRANSPORT.plain[label])


@pytest.mark.parametrize("name", SCHEMES)
def test_ranks_with_unlike_data_converge_to_the_common_minimum(name):
    def work(world):
        model = Bowl([(12, 10), (5,)])
        shapes = [model.shape_for(rank) for rank in range(world.size)]
        bends, centres = (torch.stack([flat(each[i]) for each in shapes]) for i in (0, 1))
        best = (bends * centres).sum(0) / bends.sum(0)
        options = {} if name.startswith("delayed") else {"topology": "ring"}
        options |= {"compression": gradcomp.TopK(0.25, min_numel=50)} if "TopK" in name else {}
        _, optimizer = wrapped(world, name, model, functools.partial(SGD, lr=0.05), **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250)
        for _ in range(250):
            for p, bend, centre in zip(model, *shapes[world.rank]):
                p.grad = bend * (p.detach() - centre)
            optimizer.step()
            schedule.step()
        optimizer.drain(model)
        # Averaging only at the end would give the mean of the centres.
        return (flat(model) - best).square().sum() / (centres.mean(0) - best).square().sum()

    assert on_ranks(4, work)[0] < 0.25


class Awkward(nn.Module):
    def __init__(self, rank):
        super().__init__()
        shapes = [(), (0,), (0, 5), (9, 8), (6, 5, 3, 3), (30, 4), (70,), (70,), (70,), (70,)]
        values = noise(shapes)
        values[3] = values[3].t()
        values[4] = values[4].contiguous(memory_format=torch.channels_last) if rank else values[4]
        self.odd = nn.ParameterList(values[:5])
        self.table = nn.Embedding.from_pretrained(values[5], freeze=False, sparse=True)
        self.frozen, self.unused, self.only_on_last = map(nn.Parameter, values[6:9])
        self.frozen.requires_grad_(False)
        self.only_on_last.requires_grad_(rank == 2)
        types = torch.float16, torch.bfloat16, torch.float64
        self.typed = nn.ParameterList(values[9].to(dtype) for dtype in types)

    def forward(self, rank, step):
        used = [*self.odd, *self.typed, self.only_on_last, self.table(torch.tensor([rank, step]))]
        return sum((each.float() - rank - 3).square().sum() for each in used)


@each_kind
def test_any_model_trains(name):
    def work(world):
        model, optimizer = wrapped(
            world, name, Awkward(world.rank), functools.partial(SGD, lr=0.05)
        )
        before = copy.deepcopy(model)
        run(model, optimizer, world.rank, range(6))
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        run(model, optimizer, world.rank, range(6, 12))
        optimizer.drain(model)
        world.assert_agreed(model.parameters())
        for (key, old), new in zip(before.named_parameters(), model.parameters()):
            assert new.dtype == old.dtype and new.isfinite().all()
            if key in ("frozen", "unused"):
                assert_same(new, old)
            elif old.numel():
                assert new.sum() > old.sum(), key

    on_ranks(3, work)


@each_kind
def test_parameters_may_be_added_unfrozen_and_cast(name):
    def work(world):
        model = Bowl()
        model[0].requires_grad_(False)
        model[3].data += world.rank
        optimizer = SCHEMES[name](momentum_sgd(list(model)[:3]), world.transport)
        run(model, optimizer, world.rank, range(3))
        model[0].requires_grad_(True)
        run(model, optimizer, world.rank, range(3, 6))
        optimizer.add_param_group({"params": [model[3]], "lr": 0})
        run(model, optimizer, world.rank, range(6, 9))
        optimizer.drain(model)
        assert_same(model[3], Bowl()[3])
        assert (model[0] != Bowl()[0]).any()
        optimizer.state.clear()
        run(model.float(), optimizer, world.rank, range(3))
        optimizer.drain(model)
        world.assert_agreed(model)
        run(model, optimizer, world.rank, [0])
        with pytest.raises(RuntimeError, match=r"call drain\(\) before it"):
            run(model.double(), optimizer, world.rank, [0])

    on_ranks(3, work)


@each_kind
@pytest.mark.parametrize(("size", "loaders"), [(3, [0]), (3, [0, 1, 2]), (2, [0, 1])])
def test_rank_0s_checkpoint_resumes_from_its_weights(name, size, loaders):
    def save(world):
        model, optimizer = wrapped(world, name, make=functools.partial(SGD, lr=0.05))
        run(model, optimizer, world.rank, range(7))
        return through_a_file([model.state_dict(), optimizer.state_dict()])

    def resume(world):
        model, optimizer = wrapped(world, name, make=functools.partial(SGD, lr=0.05))
        if world.rank in loaders:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        for _ in range(9):
            optimizer.step()  # with no gradients
        assert optimizer.state_dict()["gradcomp"]["streams"][0]["steps"] == 16
        assert_close(model.state_dict(), saved[0])

    saved = on_ranks(3, save)[0]
    on_ranks(size, resume)


@pytest.mark.parametrize(
    ("name", "options"),
    [("delayed", {"delay": 1, "period": 3}), ("Choco", {"topology": "ring"}), ("DPSGD", {})],
)
def test_a_run_may_resume_with_other_settings(name, options):
    def work(world):
        first = "DPSGD, overlap" if name == "DPSGD" else name
        model, optimizer = wrapped(world, first)
        run(model, optimizer, world.rank, range(7))
        mean, saved = mean_over_ranks(world, model), optimizer.state_dict()
        _, optimizer = wrapped(world, name, again := Bowl(), **options)
        again.load_state_dict(model.state_dict())
        optimizer.load_state_dict(saved)
        for _ in range(120):
            optimizer.step()
        assert_close(mean_over_ranks(world, again), mean)
        assert (flat(again) - mean).abs().median() <= 0.01 * (flat(model) - mean).abs().median()

    on_ranks(3, work)


def test_a_wrong_checkpoint_raises_and_changes_nothing():
    world = World(Lone())
    model, optimizer = wrapped(world, "delayed")
    run(model, optimizer, 0, range(3))
    before = copy.deepcopy(optimizer.state_dict())
    damaged = copy.deepcopy(before)
    damaged["gradcomp"]["streams"][1]["local"]["param_groups.0.0"]["anchor"][0, 0] += 1
    for state, cause in [
        (damaged, "checksum"),
        (wrapped(world, "Choco")[1].state_dict(), "saved by 'Choco with ScaledSign'"),
        (wrapped(world, "delayed", Bowl([(3,)] * 4))[1].state_dict(), r"has shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(state)
    assert optimizer.state_dict()["gradcomp"]["checksum"] == before["gradcomp"]["checksum"]
    assert_same(optimizer.state_dict()["state"], before["state"])


def test_checkpoints_pass_between_a_scheme_and_a_plain_optimizer():
    model, optimizer = wrapped(World(Lone()), "delayed")
    run(model, optimizer, 0, range(3))
    plain = momentum_sgd(Bowl().parameters())
    plain.load_state_dict(optimizer.state_dict())
    _, other = wrapped(World(Lone()), "Choco")
    other.load_state_dict(plain.state_dict())
    assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])


def test_the_model_is_found_for_its_buffers():
    def work(world):
        model = Normed()
        wrapper = nn.Sequential(model) if world.rank else None
        _, optimizer = wrapped(world, "DPSGD", model)
        run(model, optimizer, world.rank, range(2))
        mean = mean_over_ranks(world, [model.norm.running_mean])
        with optimizer.averaged_parameters():
            torch.testing.assert_close(model.norm.running_mean, mean)
        optimizer.drain()
        torch.testing.assert_close(model.norm.running_mean, mean)
        return wrapper

    on_ranks(2, work)


@pytest.mark.parametrize("make", [momentum_sgd, functools.partial(LBFGS, max_iter=2)])
def test_a_closure_that_overflows_leaves_its_step_out(make):
    def train(model, optimizer, factors):
        for factor in factors:

            def closure(factor=factor):
                optimizer.zero_grad()
                (loss := factor * model(0)).backward()
                return loss

            assert optimizer.step(closure).isfinite() == (factor == 1)
        return weights(model)

    expected = train(alone := Bowl(), make(alone.parameters()), [1, 1])
    actual = train(*wrapped(World(Lone()), "delayed", make=make), [1, torch.nan, 1])
    assert_close(actual, expected)


def test_a_compiled_step_gives_the_same():
    expected = run(*wrapped(World(Lone()), "DCD"), 0, range(3))
    model, optimizer = wrapped(World(Lone()), "DCD")
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for number in range(3):
        optimizer.zero_grad()
        model(0, number).backward()
        step()
    assert_same(weights(model), expected)


def test_ranks_that_stepped_unequally_raise_when_they_meet():
    def work(world):
        model, optimizer = wrapped(world, "delayed", period=5)
        run(model, optimizer, world.rank, range(2 + world.rank))
        with pytest.raises(RuntimeError, match=r"calls of step\(\): \[2, 3\]"):
            optimizer.drain(model)

    on_ranks(2, work)


def test_an_optimizer_is_wrapped_once_and_stepped_from_outside():
    inner = momentum_sgd(Bowl().parameters())
    optimizer = gradcomp.DPSGD(inner)
    with pytest.raises(RuntimeError, match="step the DPSGD, not the optimizer inside"):
        inner.step()
    averaging = gradcomp.DistributedOptimizer(momentum_sgd(Bowl().parameters()), gradcomp.Dense())
    for again in (inner, optimizer, averaging):
        with pytest.raises(TypeError, match="distributed already"):
            gradcomp.DelayedAveraging(again)
    with pytest.raises(TypeError, match="distributed already"):
        gradcomp.DistributedOptimizer(optimizer, gradcomp.Dense())


@each_kind
def test_stats_count_what_is_sent_and_memory_stays_put(name):
    def work(world):
        model = Bowl()
        sent, link = [], world.transport.private()
        names = {"named_parameters": model.named_parameters()}
        with mock.patch.object(world.transport, "private", lambda: link):
            _, optimizer = wrapped(world, name, model, **names)
        rng = torch.get_rng_state()
        run(model, optimizer, world.rank, range(10))
        optimizer.state_dict()
        run(model, optimizer, world.rank, range(2))
        first = optimizer.state_dict() and optimizer.stats()
        for kind in ("allreduce", "allgather", "neighbours"):
            real = getattr(link, kind)

            def spy(payload, *rest, real=real):
                sent.append(payload.nbytes)
                return real(payload, *rest)

            setattr(link, kind, spy)
        run(model, optimizer, world.rank, range(10))
        second = optimizer.state_dict() and optimizer.stats()
        assert second.wire_bytes - first.wire_bytes == sum(sent) > 0  # with one peer
        assert (second.steps, second.state_bytes) == (22, first.state_bytes)
        assert second.dense_wire_bytes == 22 * flat(model).nbytes
        assert list(second.layers) == ["0", "1", "2", "3"] and "22 steps" in str(second)
        assert optimizer.compression.stats().payload_bytes == second.payload_bytes
        assert torch.equal(rng, torch.get_rng_state())

    on_ranks(2, work)


@each_kind
def test_a_scheme_that_is_let_go_is_freed(name):
    model, optimizer = wrapped(World(Lone()), name)
    run(model, optimizer, 0, range(4))
    optimizer.drain(model)
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("name", ["delayed", "DPSGD", "DPSGD, overlap", "DeepSqueeze", "Choco"])
def test_one_rank_trains_as_if_alone(name):
    expected = run(alone := Bowl(), momentum_sgd(alone.parameters()), 0, range(8))
    assert_close(run(*wrapped(World(Lone()), name), 0, range(8)), expected)


@pytest.mark.parametrize("name", ["delayed", "DCD", "Choco"])
@pytest.mark.parametrize("when", [4, 7])
@pytest.mark.parametrize("change", ["freeze", "unfreeze", "add"])
def test_resume_is_exact_after_the_parameters_change(name, change, when):
    """They change before the checkpoint's last steps, or between those and the checkpoint."""

    def made(world):
        model = Bowl()
        model[3].requires_grad_(change != "unfreeze")
        given = list(model)[: 3 if change == "add" else 4]
        return model, SCHEMES[name](momentum_sgd(given), world.transport)

    def make_change(model, optimizer):
        model.zero_grad()
        model[3].requires_grad_(change != "freeze")
        if change == "add":
            optimizer.add_param_group({"params": [model[3]]})

    def work(world):
        first, second = made(world), made(world)
        run(*first, world.rank, range(when))
        make_change(*first), make_change(*second)
        run(*first, world.rank, range(when, 7))
        for saving, loading in zip(first, second):
            loading.load_state_dict(through_a_file(saving.state_dict()))
        assert_same(*(run(*pair, world.rank, range(7, 14)) for pair in (first, second)))

    with mock.patch("gradcomp.schemes.consensus._outermost_holders", lambda _: []):  # which is slow
        on_ranks(2, work)


def test_a_checkpoint_that_rank_0_loaded_can_be_evaluated_at_once():
    def work(world):
        model, optimizer = wrapped(world, "DPSGD")
        if world.rank == 0:
            model[1].detach().fill_(10)
            optimizer.load_state_dict(optimizer.state_dict())
        with optimizer.averaged_parameters(model):
            assert (model[1] == 10).all()

    on_ranks(2, work)


@pytest.mark.parametrize("name", ["delayed", "DCD"])
def test_lightnings_stand_in_acts_on_the_scheme(name):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    def train(world, through):
        model, optimizer = wrapped(world, name)
        run(model, optimizer, world.rank, range(3))
        with through(optimizer).averaged_parameters(model):
            through(optimizer).state_dict()
        run(model, optimizer, world.rank, range(3, 6))
        through(optimizer).drain(model)
        return run(model, optimizer, world.rank, range(6, 14))

    on_ranks(2, lambda w: assert_same(train(w, LightningOptimizer), train(w, lambda each: each)))


def test_an_optimizer_that_steps_its_own_scaler_is_refused():
    optimizer = momentum_sgd(Bowl().parameters())
    optimizer.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(TypeError, match="make the DPSGD first"):
        gradcomp.DPSGD(optimizer)


def test_an_overflow_that_clipping_hides_still_leaves_the_step_out():
    model, optimizer = wrapped(World(Lone()), "delayed", Bowl(dtype=torch.float32))
    before, scaler = weights(model), torch.amp.GradScaler("cpu")
    scaler.scale(model(0) * 1e36).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1)
    scaler.step(optimizer)
    assert_same(weights(model), before)


def test_an_overflow_in_forward_does_not_spoil_the_mean_buffers():
    def work(world):
        model, optimizer = wrapped(world, "DPSGD", Normed())
        model.norm.running_mean[:] = torch.tensor([[1, 2, 3], [3, 4, torch.nan]][world.rank])
        optimizer.drain(model)
        assert model.norm.running_mean.tolist() == [2, 3, 3]

    on_ranks(2, work)
