"""hvd.DistributedOptimizer as a way in, and the scenarios that only it has."""

import functools
import os
from unittest import mock

import horovod.torch as hvd
import pytest
import torch

import gradcomp
from tests.scenarios.models import (
    Net,
    Words,
    assert_close,
    check,
    momentum_sgd,
    own,
    sparse,
    train,
    weights,
)
from tests.scenarios.registry import BEFORE_THE_STEP, EVERYWHERE, Registry
from tests.scenarios.training import TrainingWorld, sparse_adam_gets_sparse_gradients
from tests.scenarios.world import LOSSLESS, assert_same, local_state, lossless, through_a_file

OWN = Registry()
REGISTRIES = [EVERYWHERE, BEFORE_THE_STEP, OWN]
scenario = OWN.scenario


class HorovodWorld(TrainingWorld):
    def wrap(self, model, method, make=momentum_sgd, **options):
        options.setdefault("named_parameters", model.named_parameters())
        return hvd.DistributedOptimizer(make(model.parameters()), compression=method, **options)

    def stepping_after_synchronize(self):
        return pytest.warns(UserWarning, match="skip_synchronize")

    def load_from_rank_0(self, model, optimizer, saved):
        if self.rank == 0:
            super().load_from_rank_0(model, optimizer, saved)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)


def connect():
    size = int(os.environ.get("HOROVOD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
    HorovodWorld.outer_ranks = hvd.ProcessSet([0, size - 1])
    hvd.init(process_sets=[HorovodWorld.outer_ranks] if size > 2 else [])
    return HorovodWorld


OPTIONS = {
    "unnamed": {"named_parameters": None},
    "groups": {"groups": 3},
    "predivide": {"gradient_predivide_factor": 4.0},
    "sum": {"op": hvd.Sum, "total": 1},
    "sum in groups": {"op": hvd.Sum, "total": 1, "groups": 2},
}


@scenario(*OPTIONS)
def horovod_options_with_unused_parameters(world, option):
    def loss_of(model, rank, step):
        return model(rank, step, heads=[(rank + step) % 3])

    for name in LOSSLESS:
        check(world, lossless(name, bucket_bytes=2000), loss_of, **OPTIONS[option])


@scenario()
def groups_given_as_lists(world):
    model = Net()
    groups = [list(model.heads.parameters()), list(model.trunk[2].parameters())]
    check(world, lossless("DGC"), model=model, groups=groups)


@scenario()
def a_process_set_trains_apart_from_the_rest(world):
    members = [0, world.size - 1]
    process_set = hvd.global_process_set if world.size == 2 else world.outer_ranks
    model = Net()
    if process_set.included():
        pair = HorovodWorld(gradcomp.transports.Horovod(process_set))
        assert (pair.rank, pair.size) == (members.index(world.rank), 2)
        check(pair, lossless("DGC"), process_set=process_set)
    else:
        alone = Net()
        optimizer = world.wrap(model, gradcomp.DGC(), process_set=process_set)
        expected = train(alone, momentum_sgd(alone.parameters()), own(world))
        assert_same(train(model, optimizer, own(world)), expected)
        with pytest.raises(ValueError, match="is not in"):
            gradcomp.transports.Horovod(process_set)


@scenario()
def broadcast_optimizer_state_leaves_residuals_alone(world):
    def run(broadcast):
        model, method = Net(), sparse("DGC")
        optimizer = world.wrap(model, method, functools.partial(momentum_sgd, weight_decay=0))
        for step in range(4):
            if broadcast:
                hvd.broadcast_optimizer_state(optimizer, root_rank=0)
            train(model, optimizer, own(world), [step])
        assert method.stats().steps == 4
        return weights(model), local_state(method)

    assert_same(run(broadcast=True), run(broadcast=False))


@scenario()
def momentum_buffers_that_arrive_by_broadcast_are_used(world):
    model = Net()
    optimizer = world.wrap(model, sparse("DGC"), functools.partial(momentum_sgd, weight_decay=0))
    train(model, optimizer, own(world))
    for state in optimizer.state.values() if world.rank == 0 else ():
        state["momentum_buffer"] += 1
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    world.assert_agreed(train(model, optimizer, own(world)))


@scenario()
def misuse_of_horovod_is_named(world):
    with pytest.raises(TypeError, match=r"gradcomp\.average_"):
        hvd.allreduce(torch.ones(3), compression=gradcomp.DGC())
    model = Net()
    with pytest.raises(TypeError, match="takes an instance"):
        train(model, world.wrap(model, gradcomp.DGC), own(world))
    model = Net()
    optimizer = world.wrap(model, gradcomp.DGC(), op=hvd.Adasum)
    with pytest.raises(ValueError, match="Adasum"):
        train(model, optimizer, own(world))
    model = Net()
    optimizer = world.wrap(model, gradcomp.DGC())
    with mock.patch("horovod.__version__", "0.99.0"), pytest.raises(RuntimeError, match=r"0\.99"):
        train(model, optimizer, own(world))


@scenario()
def horovods_own_guards_still_hold(world):
    model = Net()
    optimizer = world.wrap(model, sparse("DGC"))
    train(model, optimizer, own(world), range(2))
    optimizer.zero_grad()
    model(world.rank).backward()
    with pytest.raises(AssertionError, match="zero_grad"):
        optimizer.zero_grad()
    with pytest.raises(AssertionError, match="more than backward_passes_per_step"):
        model(world.rank).backward()
    optimizer.synchronize()


@scenario()
def another_optimizer_is_left_to_horovod(world):
    check(world, lossless("DGC"))
    check(world, hvd.Compression.none)


@scenario()
def buckets_leave_during_backward_and_horovod_sends_no_tensor(world):
    model, method = Net(), sparse("DGC")
    optimizer = world.wrap(model, method)
    train(model, optimizer, own(world), [0])
    seen = []
    model.trunk[0].weight.register_hook(lambda _: seen.append(method.stats().collectives))
    before = method.stats().collectives
    with mock.patch("horovod.torch.optimizer.allreduce_async_", side_effect=AssertionError):
        train(model, optimizer, own(world), [1])
    assert before < seen[0] < method.stats().collectives


@scenario()
def a_sum_is_the_mean_times_the_ranks(world):
    def result(name, op):
        model = Net()
        optimizer = world.wrap(model, sparse(name), op=op)
        model(world.rank).backward()
        optimizer.synchronize()
        return [p.grad * (1 if op == hvd.Sum else world.size) for p in model.parameters()]

    for name in world.methods:
        assert_close(result(name, hvd.Sum), result(name, hvd.Average))


def one_rank_trains_as_if_alone(world, name):
    model, alone, method = Net(), Net(), sparse(name)
    expected = train(alone, momentum_sgd(alone.parameters()), own(world))
    assert_same(train(model, world.wrap(model, method), own(world)), expected)
    method.load_state_dict(through_a_file(method.state_dict()))
    assert method.stats().payload_bytes == 0


@scenario()
def unnamed_parameters_match_no_rule(world):
    method = gradcomp.PerLayer({"trunk.*.weight": gradcomp.DGC()})
    with pytest.raises(ValueError, match=r"'trunk\.\*\.weight' matches none .* 'allreduce\.noname"):
        check(world, method, named_parameters=None)


@OWN.every_method
def sparse_as_dense_makes_no_difference(world, name):
    make = functools.partial(momentum_sgd, weight_decay=0)
    check(world, lossless(name), model=Words(is_sparse=True), make=make, sparse_as_dense=True)


@scenario()
def sparse_as_dense_hands_gradcomp_a_table(world):
    sparse_adam_gets_sparse_gradients(world, sparse_as_dense=True)


@scenario()
def a_scheme_refuses_a_model_that_horovod_averages(world):
    plain = momentum_sgd(Net().parameters())
    distributed = hvd.DistributedOptimizer(plain)
    with pytest.raises(TypeError, match="distributed already"):
        gradcomp.DelayedAveraging(distributed)
    with pytest.raises(TypeError, match="DistributedOptimizer averages these"):
        gradcomp.DPSGD(plain)
    with pytest.raises(TypeError, match="expected a torch optimizer"):
        hvd.DistributedOptimizer(gradcomp.DPSGD(momentum_sgd(Net().parameters())))
