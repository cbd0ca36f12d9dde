"""gradcomp.DistributedOptimizer on MPI as a way in, and the scenarios that only it has."""

import copy
import functools
import importlib
import time
from unittest import mock

import pytest
import torch

import gradcomp
from tests.scenarios.collectives import collectives_carry_any_lengths
from tests.scenarios.models import (
    Net,
    assert_close,
    check,
    momentum_sgd,
    own,
    sparse,
    train,
    weights,
)
from tests.scenarios.registry import BEFORE_THE_STEP, EVERYWHERE, Registry
from tests.scenarios.training import TrainingWorld
from tests.scenarios.world import assert_same, lossless

OWN = Registry()
REGISTRIES = [EVERYWHERE, BEFORE_THE_STEP, OWN]
scenario = OWN.scenario


class OptimizerWorld(TrainingWorld):
    def wrap(self, model, method, make=momentum_sgd, **options):
        options.setdefault("named_parameters", model.named_parameters())
        optimizer = make(model.parameters())
        return gradcomp.DistributedOptimizer(optimizer, method, self.transport, **options)


def connect():
    importlib.import_module("mpi4py.MPI")
    return OptimizerWorld


@scenario()
def collectives_finish_while_no_rank_attends_to_them(world):
    payload = torch.ones(1 << 22, dtype=torch.uint8)
    share = [len(payload) // 8] * world.size
    handles = [
        world.transport.allreduce(payload.float(), "a"),
        world.transport.allgather(payload, [len(payload)] * world.size, "b"),
        world.transport.alltoall(payload[: sum(share)], share, share, "c"),
    ]
    while not all(handle.finished for handle in handles):  # which calls nothing
        time.sleep(0.01)
    assert (handles[0].wait() == world.size).all()


@scenario()
def long_messages_are_cut(world):
    with mock.patch("gradcomp.transports.mpi_channel.LONGEST_MESSAGE", 37):
        collectives_carry_any_lengths(world)


@scenario()
def a_communicator_trains_apart_from_the_rest(world):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD.Split(MPI.UNDEFINED if world.rank == 0 else 0)
    if world.rank == 0:
        with pytest.raises(ValueError, match="not in this communicator"):
            gradcomp.transports.MPI(comm)
    else:
        check(OptimizerWorld(gradcomp.transports.MPI(comm)), lossless("DGC"))
    with pytest.raises(TypeError, match="intracommunicator"):
        gradcomp.transports.MPI(3)


@scenario()
def the_programs_own_messages_are_left_alone(world):
    from mpi4py import MPI

    waiting = MPI.COMM_WORLD.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    check(world, lossless("DGC"))
    MPI.COMM_WORLD.send("mine", (world.rank + 1) % world.size)
    assert waiting.wait() == "mine"


@scenario()
def ranks_start_from_the_weights_of_rank_0(world):
    model = Net()
    with torch.no_grad():
        model.trunk[0].weight += world.rank
    world.wrap(model, gradcomp.DGC())
    assert_same(weights(model), weights(Net()))


@scenario(1, 3)
def buckets_leave_during_the_last_backward(world, passes):
    model, method, seen = Net(), sparse("DGC"), []
    optimizer = world.wrap(model, method, backward_passes_per_step=passes)
    model.trunk[0].weight.register_hook(lambda _: seen.append(method.stats().collectives))
    for step in range(2):
        before = method.stats().collectives
        for batch in range(passes):
            model(world.rank, step, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [count > before for count in seen[passes:]] == [False] * (passes - 1) + [True]


@OWN.every_method
def any_number_of_passes_gives_the_same_bits(world, name):
    def run(announced):
        model = Net()
        optimizer = world.wrap(model, sparse(name), backward_passes_per_step=announced)
        for step, passes in enumerate([1, 1, 3, 2, 1, 2]):
            for batch in range(passes):
                model(world.rank, step, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    assert_same(run(1), run(3))


@scenario()
def the_wrapped_optimizer_and_its_schedule_may_stay_in_use(world):
    def run(use_inner):
        model = Net()
        inner = momentum_sgd(model.parameters())
        schedule = use_inner and torch.optim.lr_scheduler.StepLR(inner, 2)
        outer = world.wrap(model, sparse("DGC"), lambda _: inner)
        schedule = schedule or torch.optim.lr_scheduler.StepLR(outer, 2)
        for step in range(5):
            train(model, inner if use_inner else outer, own(world), [step])
            schedule.step()
        return weights(model)

    assert_same(run(use_inner=True), run(use_inner=False))


@scenario()
def a_second_optimizer_may_follow_the_first(world):
    def run(model, wrap, loss_at):
        method = lossless("TopK")
        for make in (momentum_sgd, torch.optim.AdamW):
            train(model, wrap(model, method, make), loss_at)
        assert len(method.state_dict()["streams"]) <= 1
        return weights(model)

    def mean_loss(model, step):
        return sum(model(rank, step) for rank in range(world.size)) / world.size

    expected = run(Net(), lambda model, _, make: make(model.parameters()), mean_loss)
    assert_close(run(Net(), world.wrap, own(world)), expected)


@scenario()
def assigning_state_reaches_the_wrapped_optimizer(world):
    optimizer = world.wrap(Net(), gradcomp.DGC())
    optimizer.state = fresh = {}
    assert optimizer.optimizer.state is fresh


@scenario()
def misuse_of_the_optimizer_is_named(world):
    model = Net()
    wrap = functools.partial(world.wrap, model, gradcomp.DGC())
    with pytest.raises(TypeError, match="compression must be a method"):
        world.wrap(model, gradcomp.DGC)
    with pytest.raises(TypeError, match="expected a torch optimizer"):
        wrap(lambda _: model)
    with pytest.raises(TypeError, match="takes pairs"):
        wrap(named_parameters=model.parameters())
    with pytest.raises(ValueError, match="10 tensors named 'w'"):
        wrap(named_parameters=[("w", parameter) for parameter in model.parameters()])
    with pytest.raises(ValueError, match="backward_passes_per_step"):
        wrap(backward_passes_per_step=0)
    optimizer = wrap()
    for again in (optimizer, optimizer.optimizer):
        with pytest.raises(TypeError, match="distributed already"):
            wrap(lambda _, again=again: again)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
