"""`register_ddp_hook` as a way in, and the scenarios that only it has."""

import contextlib
import copy
import functools
import gc
import os
import pickle
import signal
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import gradcomp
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
from tests.scenarios.on_mpi import OptimizerWorld
from tests.scenarios.registry import EVERYWHERE, Registry
from tests.scenarios.training import TrainingWorld
from tests.scenarios.world import assert_same, local_state, lossless, noise

OWN = Registry()
REGISTRIES = [EVERYWHERE, OWN]
scenario, every_method = OWN.scenario, OWN.every_method


class DdpWorld(TrainingWorld):
    def wrap(self, model, method, make=momentum_sgd, backward_passes_per_step=None, **options):
        """Calls of `model` go through DDP from now on. Backward is what synchronizes."""
        # DDP's own check of shapes would raise before ours.
        ddp = DDP(copy.copy(model), init_sync=False, **options)
        vars(model)["forward"] = ddp.__call__
        optimizer = make(model.parameters())
        gradcomp.register_ddp_hook(ddp, optimizer, method)
        optimizer.synchronize, optimizer.skip_synchronize = lambda: None, contextlib.nullcontext
        return optimizer


def connect():
    dist.init_process_group("gloo")
    return DdpWorld


def hooked(method, model=None, make=momentum_sgd, **options):
    ddp = DDP(model or Net(), **options)
    optimizer = make(ddp.parameters())
    gradcomp.register_ddp_hook(ddp, optimizer, method)
    return ddp, optimizer


def plainly(world, name="DGC", steps=range(5), dtype=torch.float64):
    return train(*hooked(sparse(name), Net(dtype)), own(world), steps)


OPTIONS = {
    "defaults": {},
    "unused": {"find_unused_parameters": True},
    "views": {"gradient_as_bucket_view": True},
    "static": {"static_graph": True},
    "tiny buckets": {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True},
}


@scenario(*OPTIONS)
def ddp_options_with_unused_parameters(world, option):
    def loss_of(model, rank, step):
        return model(rank, step, heads=[(rank + step) % 3])

    check(world, lossless("DGC", bucket_bytes=2000), loss_of, **OPTIONS[option])
    for name in ("DGC", "PowerSGD"):
        actual = train(*hooked(sparse(name), **OPTIONS[option]), own(world))
        assert_same(actual, plainly(world, name))


@scenario(*OPTIONS)
def compression_may_start_and_stop_in_mid_training(world, option):
    """By then DDP has rebuilt its buckets, and gradients may be views of them."""

    def run(compress):
        ddp = DDP(Net(), **OPTIONS[option])
        optimizer = momentum_sgd(ddp.parameters())
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
        train(ddp, optimizer, own(world), range(3))
        method = lossless("TopK")
        registration = compress and gradcomp.register_ddp_hook(ddp, optimizer, method)
        train(ddp, optimizer, own(world), range(3, 6))
        assert method.stats().steps == 3 * compress
        if compress:
            registration.remove()
        return train(ddp, optimizer, own(world), range(6, 8))

    assert_close(run(True), run(False))


@every_method
def accumulation_gives_the_same_bits_with_and_without_no_sync(world, name):
    def run(no_sync):
        method = sparse(name)
        ddp, optimizer = hooked(method)
        for step, passes in enumerate([1, 3, 1, 2]):
            for batch in range(passes):
                last = batch == passes - 1
                with ddp.no_sync() if no_sync and not last else contextlib.nullcontext():
                    ddp(
                        world.rank, step, batch, heads=[0, 1 + (batch or world.rank) % 2]
                    ).backward()
            optimizer.step()
            optimizer.zero_grad()
        exchanges = method.stats().gradient_bytes / sum(p.nbytes for p in ddp.parameters())
        assert (exchanges, method.stats().steps) == (4 if no_sync else 7, 4)
        return weights(ddp)

    (assert_close if name == "Dense" else assert_same)(run(False), run(True))


@scenario()
def accumulating_onto_a_clipped_result_is_refused(world):
    ddp, optimizer = hooked(sparse("TopK"))
    for batch in range(2):
        ddp(world.rank, batch).backward()
        nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="clip only before a step"):
        optimizer.step()


@scenario("two forwards first", "a penalty afterwards", "autograd.grad")
def several_backwards_count_as_their_sum(world, loop):
    def run(split):
        ddp, optimizer = hooked(sparse("DGC"))
        for step in range(4):
            optimizer.zero_grad()
            first = ddp(world.rank, step)
            second = ddp.module.trunk[0].weight.square().sum()
            if loop == "two forwards first":
                second = ddp(world.rank, step, "again")
            if split and loop == "autograd.grad":
                torch.autograd.grad(first, list(ddp.parameters()), retain_graph=True)
            for loss in [first, second] if split and loop != "autograd.grad" else [first + second]:
                loss.backward()
            world.assert_agreed([parameter.grad for parameter in ddp.parameters()])
            if split:
                torch.autograd.grad(ddp.module(0), list(ddp.parameters()))
            optimizer.step()
        return weights(ddp)

    assert_close(run(split=True), run(split=False))


@scenario()
def one_rank_may_use_the_module_alone(world):
    ddp, optimizer = hooked(sparse("DGC"))
    for step in range(5):
        if world.rank == 0:
            ddp.module("saliency").backward()
        train(ddp, optimizer, own(world), [step])
    assert_same(weights(ddp), plainly(world))


@scenario()
def gradients_that_are_cleared_before_the_step_never_happened(world):
    ddp, optimizer = hooked(sparse("DGC"))
    for step in range(5):
        train(ddp, optimizer, own(world), [step])
        optimizer.zero_grad()
        ddp(world.rank, "a spike").backward()
        optimizer.zero_grad()
        optimizer.step()
    assert_same(weights(ddp), plainly(world))


@scenario(False, True)
def checkpointed_layers_cost_one_exchange(world, reentrant):
    class Recomputed(Net):
        def loss(self, inputs, heads):
            def head(hidden):
                return sum((self.heads[i](hidden) - 1).square().mean() for i in heads)

            return checkpoint(head, self.trunk(inputs), use_reentrant=reentrant)

        def forward(self, *seed):
            return types.SimpleNamespace(loss=super().forward(*seed))  # DDP sees no tensor in it

    method = sparse("DGC")
    actual = train(*hooked(method, Recomputed()), lambda ddp, step: ddp(world.rank, step).loss)
    assert_close(actual, plainly(world))
    assert (method.stats().steps, method.stats().skipped_steps) == (5, 0)


@scenario()
def buckets_leave_during_backward_and_ddp_frees_its_own(world):
    ddp, method, seen = DDP(Net()), sparse("DGC"), []
    optimizer, reducer = momentum_sgd(ddp.parameters()), weakref.ref(ddp.reducer)
    gradcomp.register_ddp_hook(ddp, optimizer, method)
    assert reducer() is None
    train(ddp, optimizer, own(world), [0])
    ddp.module.trunk[0].weight.register_hook(lambda _: seen.append(method.stats().collectives))
    before = method.stats().collectives
    train(ddp, optimizer, own(world), [1])
    assert before < seen[0] < method.stats().collectives


def join(ddp, optimizer, world, passes=1, **options):
    with ddp.join(**options):
        for batch in range(passes * (2 + 2 * world.rank)):
            ddp(world.rank, batch).backward()
            if batch % passes == passes - 1:
                optimizer.step()
                optimizer.zero_grad()
    return weights(ddp)


@scenario(True, False)
def join_equals_that_of_plain_ddp(world, divide_by_all):
    for options in ({}, {"find_unused_parameters": True}):
        plain = DDP(Net(), **options)
        run = functools.partial(join, world=world, divide_by_initial_world_size=divide_by_all)
        expected = run(plain, momentum_sgd(plain.parameters()))
        assert_close(run(*hooked(lossless("DGC"), **options)), expected)


@every_method
def ranks_that_have_joined_keep_count_of_steps(world, name):
    for passes in (1, 2):
        method = sparse(name, warmup_steps=4)
        ddp, optimizer = hooked(method, make=functools.partial(SGD, lr=0.05))
        for epoch in (1, 2):
            world.assert_agreed(join(ddp, optimizer, world, passes))
            assert method.state_dict()["streams"][0]["steps"] == epoch * 2 * world.size
        world.assert_agreed(train(ddp, optimizer, own(world)))


@scenario("outside", "inside", "python_reducer", "compiled_autograd")
def a_compiled_model_trains(world, how):
    class Tensors(Net):
        forward = Net.loss

    def run(compiled):
        compile_if = functools.partial(torch.compile, backend="aot_eager", disable=not compiled)
        ddp = DDP(compile_if(Tensors())) if how == "inside" else compile_if(DDP(Tensors()))
        method, optimizer = sparse("DGC"), momentum_sgd(ddp.parameters())
        gradcomp.register_ddp_hook(ddp, optimizer, method)

        for number in range(4):
            optimizer.zero_grad()
            inputs = noise([(4, 12)], world.rank, number, dtype=torch.float64)
            loss = ddp(*inputs)
            with contextlib.ExitStack() as stack:
                if compiled and how == "compiled_autograd":
                    compiler = torch.compile(backend="eager")
                    stack.enter_context(torch._dynamo.compiled_autograd._enable(compiler))
                loss.backward()
            world.assert_agreed([parameter.grad for parameter in ddp.parameters()])
            optimizer.step()
        assert "trunk.0.weight" in local_state(method)
        return weights(ddp)

    expected, settings = run(compiled=False), {}
    if how in ("python_reducer", "compiled_autograd"):
        settings = {"optimize_ddp": "python_reducer"}
    torch.compiler.reset()
    with torch._dynamo.config.patch(settings):
        assert_close(run(compiled=True), expected)


@scenario()
def wrappers_of_the_optimizer_are_seen_through(world):
    class Wrapper:
        def __init__(self, parameters):
            self.base = momentum_sgd(parameters)
            self.param_groups, self.zero_grad = self.base.param_groups, self.base.zero_grad

        def step(self):
            self.base.step()

    class Subclass(SGD):
        def step(self, closure=None):
            return super().step(closure)

    assert_same(train(*hooked(sparse("DGC"), make=Wrapper), own(world)), plainly(world))
    # Both steps fire the hooks.
    make = functools.partial(Subclass, lr=0.05, weight_decay=0.0)
    expected = train(
        *hooked(sparse("DGC"), make=functools.partial(momentum_sgd, weight_decay=0)), own(world)
    )
    assert_close(train(*hooked(sparse("DGC", momentum=0.9), make=make), own(world)), expected)


@scenario()
def a_zero_redundancy_optimizer_steps_as_the_one_inside_it(world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    adam = functools.partial(torch.optim.AdamW, lr=0.01)
    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.01)
    expected = train(*hooked(sparse("TopK"), make=adam), own(world))
    assert_same(train(*hooked(sparse("TopK"), make=zero), own(world)), expected)


@scenario("adamw", "sgd")
def fused_optimizers_work_under_a_scaler(world, kind):
    def run(scaled):
        make = functools.partial(torch.optim.AdamW if kind == "adamw" else momentum_sgd, fused=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
        ddp, optimizer = hooked(sparse("DGC", scaler=scaler), Net(torch.float32), make)
        for step in [0, 1, "bad", 2, 3] if scaled else range(4):
            optimizer.zero_grad()
            factor = float("inf") if (step, world.rank) == ("bad", 1) else 1
            scaler.scale(factor * ddp(world.rank, step)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(ddp)

    assert_same(run(scaled=True), run(scaled=False))


@scenario("a list", "two calls", "only the first")
def several_optimizers_may_share_a_model(world, how):
    def run(compress):
        ddp, method = DDP(Net()), lossless("DGC")
        optimizers = [momentum_sgd(part.parameters()) for part in ddp.module.children()]
        calls = {"a list": [optimizers], "two calls": optimizers, "only the first": optimizers[:1]}
        for each in calls[how] if compress else ():
            gradcomp.register_ddp_hook(ddp, each, method)
        for step in range(4):
            ddp.zero_grad()
            ddp(world.rank, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return weights(ddp)

    assert_close(run(True), run(False))


@scenario()
def one_optimizer_may_step_two_models_in_any_order(world):
    def run(order):
        models, method = nn.ModuleList([DDP(Net()), DDP(Net())]), sparse("PowerSGD")
        optimizer = momentum_sgd(models.parameters())
        for ddp in models:
            gradcomp.register_ddp_hook(ddp, optimizer, method)
        return train(
            models, optimizer, lambda _, n: sum(models[i](world.rank, n, i) for i in order)
        )

    assert_same(run([1, 0] if world.rank else [0, 1]), run([0, 1]))


@scenario()
def a_new_optimizer_or_wrapper_takes_over(world):
    method = sparse("DGC")
    ddp, optimizer = hooked(method)
    train(ddp, optimizer, own(world), range(2))
    optimizer, before = momentum_sgd(ddp.parameters()), weights(ddp)
    with pytest.raises(RuntimeError, match="register_ddp_hook again"):
        train(ddp, optimizer, own(world))
    assert_same(weights(ddp), before)
    gradcomp.register_ddp_hook(ddp, optimizer, method)
    train(ddp, optimizer, own(world), range(3))
    assert [stream["steps"] for stream in method.state_dict()["streams"]] == [3]
    train(*hooked(method, ddp.module), own(world), range(4))
    assert [stream["steps"] for stream in method.state_dict()["streams"]] == [4]


@scenario()
def a_shallow_copy_from_before_the_call_is_compressed_too(world):
    """Accelerate makes one for regional compilation."""
    ddp = DDP(Net())
    twin, optimizer = object.__new__(DDP), momentum_sgd(ddp.parameters())
    vars(twin).update(vars(ddp))
    gradcomp.register_ddp_hook(ddp, optimizer, sparse("DGC"))
    assert_same(train(twin, optimizer, own(world)), plainly(world))


@scenario()
def a_wrapper_that_is_let_go_stops_at_once(world):
    model, method = Net(), sparse("DGC")
    ddp, _ = hooked(method, model)
    ddp(world.rank)
    gc.disable()
    try:
        del ddp
        if world.rank == 0:
            model(0).backward()
    finally:
        gc.enable()
    assert method.stats().collectives == 0


@scenario()
def a_forked_worker_leaves_the_garbage_of_its_parent_alone(world):
    gc.disable()
    try:
        plainly(world)
        if not (child := os.fork()):
            signal.alarm(30)
            gc.collect()
            os._exit(0)
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0


@scenario()
def a_model_may_be_cast_after_the_call(world):
    def run(late):
        ddp, optimizer = hooked(sparse("DGC"), Net(torch.float32).to(late or torch.float64))
        ddp(world.rank).backward()
        optimizer.zero_grad()
        ddp.double()
        for batch in range(2):
            ddp(world.rank, batch).backward()
        optimizer.step()
        return weights(ddp)

    assert_same(run(torch.float32), run(None))


@scenario()
def a_half_that_is_frozen_in_turn_sends_nothing(world):
    ddp, method = DDP(Net()), sparse("DGC")
    halves = list(ddp.module.children())
    optimizers = [momentum_sgd(half.parameters()) for half in halves]
    gradcomp.register_ddp_hook(ddp, optimizers, method)
    for step in range(4):
        halves[step % 2].requires_grad_(True)
        halves[1 - step % 2].requires_grad_(False)
        world.assert_agreed(train(ddp, optimizers[step % 2], own(world), [step]))
    assert method.stats().gradient_bytes == 2 * sum(p.nbytes for p in ddp.parameters())


@scenario()
def ignored_parameters_stay_local_and_buffers_are_synchronized(world):
    model = Net()
    model.register_buffer("count", torch.zeros(1))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["heads.0.weight"])
    ddp, optimizer = hooked(sparse("DGC"), model)
    model.count += 1 + world.rank
    train(ddp, optimizer, own(world), [0])
    alone = Net()
    alone(world.rank, 0).backward()
    assert_same(model.heads[0].weight.grad, alone.heads[0].weight.grad)
    world.assert_agreed([model.count, *weights(model.trunk)])


@scenario()
def a_copy_of_the_model_is_plain_ddp(world):
    ddp, optimizer = hooked(sparse("DGC"))
    train(ddp, optimizer, own(world), range(2))
    for copied in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        world.assert_agreed(join(copied, SGD(copied.parameters()), world))
    assert_same(train(ddp, optimizer, own(world), range(2, 5)), plainly(world))


@scenario()
def a_model_that_is_let_go_is_freed(world):
    ddp, optimizer = hooked(sparse("DGC"))
    train(ddp, optimizer, own(world), range(2))
    parameter = weakref.ref(ddp.module.trunk[0].weight)
    del ddp, optimizer
    for _ in range(3):
        gc.collect()
    assert parameter() is None


@scenario()
def a_process_group_trains_apart_from_the_rest(world):
    group = dist.new_group(list(range(1, world.size)))
    if world.rank == 0:
        with pytest.raises(ValueError, match="not in this process group"):
            gradcomp.transports.TorchDistributed(group)
    else:
        transport = gradcomp.transports.TorchDistributed(group)
        check(DdpWorld(transport), lossless("DGC"), process_group=group)
        check(OptimizerWorld(transport), lossless("DGC"))


@scenario()
def misuse_of_ddp_is_named(world):
    ddp, method = DDP(Net()), gradcomp.DGC()
    optimizer = momentum_sgd(ddp.parameters())
    with pytest.raises(TypeError, match="expected a DistributedDataParallel"):
        gradcomp.register_ddp_hook(ddp.module, optimizer, method)
    with pytest.raises(ValueError, match="none of this model's parameters"):
        gradcomp.register_ddp_hook(ddp, momentum_sgd(Net().parameters()), method)
    with pytest.raises(TypeError, match="compression must be a method"):
        gradcomp.register_ddp_hook(ddp, optimizer, gradcomp.DGC)
    with pytest.raises(TypeError, match="register_ddp_hook"):
        gradcomp.DistributedOptimizer(optimizer, method)
    ddp.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="hook already"):
        gradcomp.register_ddp_hook(ddp, optimizer, method)
    world.assert_agreed(train(ddp, optimizer, own(world)))

    ddp, optimizer = hooked(method)
    with pytest.raises(RuntimeError, match="gradcomp"):
        ddp.register_comm_hook(None, fp16_compress_hook)


@scenario("fully_shard", "FSDP", "FSDP with the original parameters")
def fsdp_is_refused(world, kind):
    from torch.distributed import device_mesh, fsdp

    if kind == "fully_shard":
        model = fsdp.fully_shard(Net(), mesh=device_mesh.init_device_mesh("cpu", (world.size,)))
    else:
        options = {"device_id": torch.device("cpu"), "use_orig_params": kind != "FSDP"}
        model = fsdp.FullyShardedDataParallel(Net(), **options)
    optimizer = momentum_sgd(model.parameters())
    with pytest.raises(TypeError, match="FSDP"):
        gradcomp.register_ddp_hook(model, optimizer, gradcomp.DGC())
    with pytest.raises(TypeError, match="FSDP"):
        gradcomp.DistributedOptimizer(optimizer, gradcomp.DGC())


@scenario()
def a_scheme_refuses_a_model_that_ddp_averages(world):
    before, after = Net(), Net()
    optimizer = gradcomp.DPSGD(momentum_sgd(after.parameters()))
    wrappers = DDP(before), DDP(after)
    with pytest.raises(TypeError, match="DistributedDataParallel averages these"):
        gradcomp.DelayedAveraging(momentum_sgd(before.parameters()))
    with pytest.raises(TypeError, match="DistributedDataParallel averages these"):
        train(wrappers[1], optimizer, own(world))
