"""Ordinary training loops on any way in, checked against one plain process."""

import contextlib
import functools
import gc
import random
import time
import types
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD

import gradcomp
from tests.scenarios.models import (
    Dots,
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
from tests.scenarios.registry import BEFORE_THE_STEP, EVERYWHERE
from tests.scenarios.two_rounds import TwoRounds
from tests.scenarios.world import (
    TEMPORAL,
    World,
    assert_same,
    local_state,
    lossless,
    noise,
    through_a_file,
)

scenario, every_method = EVERYWHERE.scenario, EVERYWHERE.every_method


class TrainingWorld(World):
    """Ranks that exchange through backward and an optimizer."""

    def wrap(self, model, method, make=momentum_sgd, **options):
        """The optimizer `make(parameters)`, with `method` averaging its gradients."""
        raise NotImplementedError

    def stepping_after_synchronize(self):
        return contextlib.nullcontext()

    def load_from_rank_0(self, model, optimizer, saved):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    def link(self, method, like):
        model = Dots(torch.zeros_like(tensor) for tensor in like)
        optimizer = self.wrap(model, method)

        def exchange(gradients):
            optimizer.zero_grad()
            model(gradients).backward()
            optimizer.synchronize()
            results = [parameter.grad.clone() for parameter in model]
            with optimizer.skip_synchronize():
                optimizer.step()
            return results

        return exchange


@every_method
def ten_batches_four_to_a_step(world, name):
    """The last step of each epoch is short. One head is used only in a step's first batch."""

    def run(model, optimizer, ranks):
        for epoch in range(2):
            for batch in range(10):
                heads = [0, 1, 2] if batch % 4 == 0 else [0, 1]
                losses = [model(rank, epoch, batch, heads=heads) for rank in ranks]
                (sum(losses) / len(losses)).backward()
                if batch % 4 == 3 or batch == 9:
                    optimizer.step()
                    optimizer.zero_grad()
        return weights(model)

    alone = Net()
    expected = run(alone, momentum_sgd(alone.parameters()), range(world.size))
    for passes in (4, 5):  # with 5, nothing is ever complete before the step
        model = Net()
        optimizer = world.wrap(
            model, lossless(name, bucket_bytes=2000), backward_passes_per_step=passes
        )
        assert_close(run(model, optimizer, [world.rank]), expected)


@scenario()
def auto_measures_the_real_link(world):
    """`Net` is too small to compress, so whatever is measured, the result is the plain mean."""

    def loss_of(model, rank, step):
        return model(rank, step, heads=[(rank + step) % 3])

    check(world, method := gradcomp.Auto(), loss_of)
    (decision,) = method.decisions()
    assert decision.facts.link.measured
    assert decision.facts.family == "SGD"
    assert world.gather(method.explain(show=False)) == [str(decision)] * world.size


# The user's optimizer.

OPTIMIZERS = {
    "plain": functools.partial(SGD, lr=0.05),
    "no decay": functools.partial(momentum_sgd, weight_decay=0),
    "nesterov": functools.partial(momentum_sgd, nesterov=True),
    "dampening": functools.partial(momentum_sgd, dampening=0.3),
    "maximize": functools.partial(momentum_sgd, maximize=True, lr=0.001),
    "foreach": functools.partial(momentum_sgd, foreach=True, nesterov=True),
    "fused": functools.partial(momentum_sgd, fused=True),
    "tensor rate": functools.partial(momentum_sgd, lr=torch.tensor(0.0625)),
    "adamw": torch.optim.AdamW,
    "groups": lambda parameters: momentum_sgd(
        {"params": [p], "momentum": 0.3 * (i % 4), "weight_decay": 0.01 * (i % 3), "lr": 0.1 / i}
        for i, p in enumerate(parameters, 1)
    ),
}


@scenario(*OPTIMIZERS)
def full_density_equals_the_users_optimizer(world, kind):
    for min_numel in (0, 50):
        method = gradcomp.DGC(1.0, masking=False, warmup_steps=2, min_numel=min_numel)
        check(world, method, make=OPTIMIZERS[kind])


@scenario()
def an_sgd_with_its_own_step_sees_every_gradient(world):
    class Normalised(SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad /= parameter.grad.norm()
            return super().step(closure)

    check(world, lossless("DGC"), make=functools.partial(Normalised, lr=0.05, momentum=0.9))


@scenario()
def schedules_of_rate_and_momentum_are_followed(world):
    def run(model, optimizer, loss_at):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(7):
            train(model, optimizer, loss_at, [step])
            schedule.step()
        return weights(model)

    def mean_loss(model, step):
        return sum(model(rank, step) for rank in range(world.size)) / world.size

    model, alone = Net(), Net()
    assert_close(
        run(model, world.wrap(model, lossless("DGC")), own(world)),
        run(alone, momentum_sgd(alone.parameters()), mean_loss),
    )


@scenario()
def momentum_counts_once_wherever_it_is_given(world):
    def run(ours, theirs):
        model = Net()
        make = functools.partial(SGD, lr=0.05, momentum=theirs)
        return train(model, world.wrap(model, sparse("DGC", momentum=ours), make), own(world))

    expected = run(None, 0.9)
    assert_same(run(0.9, 0.9), expected)
    assert_close(run(0.9, 0), expected)
    with pytest.raises(ValueError, match=r"momentum=0\.5 .* SGD has 0\.9"):
        run(0.5, 0.9)


@scenario()
def signum_takes_momentum_from_sgd_and_steps_by_the_vote(world):
    model = Dots([torch.ones(40, dtype=torch.float64)])
    parameter, optimizer = model[0], world.wrap(model, gradcomp.Signum())
    expected, momenta = parameter.detach().clone(), 0
    for step in range(5):
        gradients = torch.stack(noise([(40,)] * world.size, step, dtype=torch.float64))
        optimizer.zero_grad()
        model([gradients[world.rank]]).backward()
        optimizer.step()
        momenta = 0.9 * momenta + gradients
        vote = momenta.sign().sum(0).sign()
        expected -= 0.05 * (vote + 0.01 * expected)
        assert_close([parameter.grad, parameter.detach()], [vote, expected])

    model = Net()
    with pytest.raises(ValueError, match="Signum has no momentum"):
        train(model, world.wrap(model, gradcomp.Signum(), torch.optim.AdamW), own(world))


@scenario()
def per_layer_rules_see_the_models_names(world):
    rules = {"trunk.*.weight": lossless("DGC"), "heads.0.*": lossless("TopK")}
    check(world, gradcomp.PerLayer(rules))


@scenario()
def masking_everything_is_sgd_without_momentum(world):
    model, plain = Net(), Net()
    method = gradcomp.DGC(1.0, warmup_steps=0, min_numel=0)
    make = functools.partial(SGD, lr=0.05)
    assert_close(
        train(model, world.wrap(model, method, functools.partial(make, momentum=0.9)), own(world)),
        train(plain, world.wrap(plain, gradcomp.Dense(), make), own(world)),
    )


@scenario()
def grad_stays_on_the_scale_of_a_gradient(world):
    exchange = world.link(lossless("DGC"), [torch.ones(5)])
    results = [exchange([torch.ones(5)])[0] for _ in range(60)]
    assert 0.99 < results[-1].mean() <= 1.0001


@every_method
def clipping_after_synchronize_is_applied(world, name):
    model, method = Net(), sparse(name)
    optimizer = world.wrap(model, method, functools.partial(SGD, lr=1.0))
    for step in range(3):
        before = weights(model)
        optimizer.zero_grad()
        model(world.rank, step).backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if step == 2:
            with world.stepping_after_synchronize():
                optimizer.step()
        else:
            with optimizer.skip_synchronize():
                optimizer.step()
        moved = torch.cat([(a - b).flatten() for a, b in zip(weights(model), before)]).norm()
        # A threshold is on a gradient's scale, and momentum 0.9 makes a step ten times that.
        assert moved.item() == pytest.approx(0.1 if name in TEMPORAL else 0.01, rel=1e-3)
    assert method.stats().gradient_bytes == 3 * sum(p.nbytes for p in model.parameters())


@BEFORE_THE_STEP.every_method
def edits_before_synchronize_are_exchanged(world, name):
    def run(edit_gradients):
        model = Net()
        optimizer = world.wrap(model, sparse(name))
        for step in range(6):
            factor = 0.5 if step in (2, 3, 5) and world.rank == 0 else 1
            optimizer.zero_grad()
            (model(world.rank, step) * (1 if edit_gradients else factor)).backward()
            for parameter in model.parameters() if edit_gradients and factor != 1 else ():
                parameter.grad *= factor
            optimizer.step()
        return weights(model)

    assert_same(run(edit_gradients=True), run(edit_gradients=False))


@every_method
def a_closure_costs_one_exchange(world, name):
    model, method = Net(), sparse(name)
    optimizer = world.wrap(model, method)
    for step in range(4):

        def closure(step=step):
            optimizer.zero_grad()
            loss = model(world.rank, step)
            loss.backward()
            return loss

        before = method.stats().gradient_bytes
        assert optimizer.step(closure) > 0
    assert method.stats().gradient_bytes - before == sum(p.nbytes for p in model.parameters())
    plain = Net()
    assert_same(weights(model), train(plain, world.wrap(plain, sparse(name)), own(world), range(4)))


@scenario()
def step_hooks_see_gradients_before_and_weights_after(world):
    model = Net()
    optimizer = world.wrap(model, sparse("DGC"))
    before, after = [], []
    optimizer.register_step_pre_hook(
        lambda *_: before.append(all(p.grad is not None for p in model.parameters()))
    )
    optimizer.register_step_post_hook(lambda *_: after.append(weights(model)))
    final = train(model, optimizer, own(world), range(2))
    assert before and all(before)
    calls = len(after) // 2  # in each step; Horovod makes two
    assert calls
    assert_same(after[calls:], [final] * calls)


# Steps that are not taken, and loss scaling.


@every_method
def discarded_gradients_never_happened(world, name):
    model, plain = Net(), Net()
    optimizer = world.wrap(model, sparse(name))
    clears = [optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(set_to_none=False)]
    for step in range(5):
        clears[step % 3]()
        model(world.rank, step, "discarded").backward()
        optimizer.synchronize()
        clears[step % 3]()
        model(world.rank, step).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            optimizer.step()
    assert_same(weights(model), train(plain, world.wrap(plain, sparse(name)), own(world)))


@BEFORE_THE_STEP.scenario()
def a_rank_with_no_batch_after_a_discarded_exchange_keeps_up(world):
    model = Net()
    optimizer = world.wrap(model, sparse("TopK"))
    for step in range(4):
        model.zero_grad(set_to_none=False)
        if (step, world.rank) != (2, 1):
            model(world.rank, step).backward()
        optimizer.synchronize()
        if step != 1:
            with optimizer.skip_synchronize():
                optimizer.step()
    world.assert_agreed(weights(model))


@BEFORE_THE_STEP.scenario()
def results_may_be_replaced_under_skip_synchronize(world):
    def run(replace, skip=True):
        model, scaler = Net(torch.float32), torch.amp.GradScaler("cpu")
        optimizer = world.wrap(model, sparse("DGC", scaler=scaler))
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(world.rank, step)).backward()
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            for parameter in model.parameters() if replace else ():
                parameter.grad = parameter.grad.clone()
            with optimizer.skip_synchronize() if skip else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
        return weights(model)

    assert_same(run(replace=True), run(replace=False))
    with pytest.raises(RuntimeError, match="skip_synchronize"):
        run(replace=True, skip=False)


@BEFORE_THE_STEP.scenario(False, True)
def accumulating_onto_a_compressed_result_is_refused(world, clip):
    def run(method):
        model = Net()
        optimizer = world.wrap(model, method)
        for batch in range(2):
            model(world.rank, batch).backward()
            optimizer.synchronize()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with optimizer.skip_synchronize():
            optimizer.step()

    run(gradcomp.Dense())
    for name in ("TopK", "SignSGD"):
        with pytest.raises(RuntimeError, match="backward_passes_per_step"):
            run(sparse(name))


def scaled_step(model, optimizer, scaler, loss, loop):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if loop == "horovod":
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
    else:
        if loop == "unscale first":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    scaler.update()


@scenario("horovod", "pytorch", "unscale first")
def every_rank_skips_an_overflow_under_a_scaler(world, loop):
    for name in world.methods:
        plain = Net(torch.float32)
        expected = train(plain, world.wrap(plain, sparse(name, scaler=False)), own(world), range(8))
        model = Net(torch.float32)
        optimizer = world.wrap(model, sparse(name))
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(8):
            if step in (0, 5):
                before, loss = scaler.get_scale(), model(world.rank, "bad")
                if world.rank == 1:
                    loss = loss + model.trunk[0].weight[0, 0] * float("inf")
                scaled_step(model, optimizer, scaler, loss, loop)
                assert scaler.get_scale() == before / 2
            scaled_step(model, optimizer, scaler, model(world.rank, step), loop)
        assert_same(weights(model), expected)
        del scaler  # or each method starts with a slow collection, to see if it is garbage


@scenario("horovod", "pytorch", "unscale first")
def the_scaler_may_step_a_wrapper(world, loop):
    plain = Net(torch.float32)
    expected = train(plain, world.wrap(plain, sparse("DGC", scaler=False)), own(world))
    model = Net(torch.float32)
    optimizer = world.wrap(model, sparse("DGC"))
    wrapper = types.SimpleNamespace(
        param_groups=optimizer.param_groups,
        step=optimizer.step,
        zero_grad=optimizer.zero_grad,
        synchronize=lambda: optimizer.synchronize(),
        skip_synchronize=optimizer.skip_synchronize,
    )
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for step in range(5):
        scaled_step(model, wrapper, scaler, model(world.rank, step), loop)
    assert_same(weights(model), expected)


@scenario("late", "unrelated", "two", "frozen heap")
def the_right_scaler_is_found(world, situation):
    plain = Net(torch.float32)
    expected = train(plain, world.wrap(plain, sparse("DGC", scaler=False)), own(world), range(6))
    model = Net(torch.float32)
    optimizer = world.wrap(model, sparse("DGC"))
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=situation == "two")
    if situation in ("unrelated", "two"):
        other = torch.amp.GradScaler("cpu")
        other.scale(torch.ones(()))
    for step in range(6):
        if (situation, step) in (("late", 3), ("frozen heap", 0)):
            scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        if (situation, step) == ("frozen heap", 0):
            gc.freeze()
        scaled_step(model, optimizer, scaler, model(world.rank, step), "horovod")
        if situation in ("unrelated", "two"):
            other.update(2.0**step)
    gc.unfreeze()
    assert_same(weights(model), expected)


# Any model.


@BEFORE_THE_STEP.every_method
def a_rank_with_no_gradient_at_all_keeps_up(world, name):
    def loss_of(model, rank, step):
        return model(rank, step, heads=[0]) if rank == step % world.size else 0

    check(world, lossless(name, bucket_bytes=2000), loss_of)


@every_method
def a_parameter_that_no_rank_uses_stays_put(world, name):
    model, method = Net(), sparse(name)
    optimizer = world.wrap(model, method)
    train(model, optimizer, own(world), range(2))
    before = weights(model.heads[2]), local_state(method).get("heads.2.weight")
    train(model, optimizer, lambda model, step: model(world.rank, step, heads=[world.rank % 2]))
    assert model.heads[2].weight.grad is None
    assert_same((weights(model.heads[2]), local_state(method).get("heads.2.weight")), before)
    world.assert_agreed(weights(model))


@BEFORE_THE_STEP.every_method
def a_parameter_trains_if_any_rank_trains_it(world, name):
    model, method = Net(), lossless(name, bucket_bytes=2000)
    model.heads[0].requires_grad_(world.rank == 0)
    model.heads[1].requires_grad_(False)
    before = weights(model.heads[1])
    optimizer = world.wrap(model, method, functools.partial(SGD, lr=0.1, weight_decay=0.1))
    train(model, optimizer, own(world), [0])
    alone = Net()
    alone(0, 0).backward()
    assert_close(model.heads[0].weight.grad, alone.heads[0].weight.grad / world.size)
    world.assert_agreed(train(model, optimizer, own(world)))
    assert_same(weights(model.heads[1]), before)
    assert "heads.1.weight" not in method.stats().layers


@every_method
def parameters_can_be_unfrozen_or_added_later(world, name):
    def run(model, wrap, ranks):
        model.trunk[0].requires_grad_(False)
        first = [*model.trunk.parameters(), *model.heads[0].parameters()]
        method = lossless(name, **{"momentum": None} if name in TEMPORAL else {})
        optimizer = wrap(model, method, lambda _: momentum_sgd(first))
        for step in range(7):
            if step == 2:
                model.trunk[0].requires_grad_(True)
            if step == 4:
                # In full, since Horovod's optimizer forgets the defaults of the one it wraps.
                settings = {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.1}
                optimizer.add_param_group({"params": model.heads[1].parameters(), **settings})
            if step == 5:
                model.trunk[2].requires_grad_(False)
            model.zero_grad()
            (sum(model(rank, step) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
        return weights(model)

    expected = run(Net(), lambda model, _, make: make(model), range(world.size))
    assert_close(run(Net(), world.wrap, [world.rank]), expected)


@scenario()
def a_frozen_parameter_may_be_of_any_type(world):
    model = Net()
    model.codes = nn.Parameter(torch.arange(8, dtype=torch.uint8), requires_grad=False)
    check(world, lossless("DGC"), model=model)


@scenario()
def ranks_may_list_parameters_in_different_orders(world):
    model = Net()
    parameters = list(model.parameters())[:: -1 if world.rank else 1]
    optimizer = world.wrap(model, sparse("DGC"), lambda _: momentum_sgd(parameters))
    plain = Net()
    expected = train(plain, world.wrap(plain, sparse("DGC")), own(world))
    assert_same(train(model, optimizer, own(world)), expected)


@every_method
def tied_and_sparse_embeddings_train(world, name):
    make = functools.partial(SGD, lr=0.05, momentum=0.9)
    check(world, lossless(name), model=Words(is_sparse=False, tied=True), make=make)
    check(world, lossless(name), model=Words(is_sparse=True), make=make)


@every_method
def awkward_models_learn_while_compressed(world, name):
    for model in (Words(is_sparse=True), Words(is_sparse=False, tied=True)):
        optimizer = world.wrap(model, sparse(name), functools.partial(SGD, lr=0.01))
        before = sum(model(rank, 2) for rank in range(world.size))
        world.assert_agreed(train(model, optimizer, own(world), range(8)))
        assert sum(model(rank, 2) for rank in range(world.size)) < before


@scenario()
def sparse_adam_gets_sparse_gradients(world, **options):
    def loss_of(table, rank, step):
        return table(torch.tensor([rank, step, 7])).square().sum()

    torch.manual_seed(0)
    table = nn.Embedding(40, 6, sparse=True, dtype=torch.float64)
    check(world, lossless("DGC"), loss_of, table, torch.optim.SparseAdam, **options)


@scenario()
def cleared_gradients_are_freed_without_the_cyclic_collector(world):
    model = Net()
    optimizer = world.wrap(model, sparse("DGC"))
    train(model, optimizer, own(world), range(2))
    gc.disable()
    try:
        train(model, optimizer, own(world), range(2))
        gradients = [weakref.ref(parameter.grad) for parameter in model.parameters()]
        optimizer.zero_grad()
        assert all(gradient() is None for gradient in gradients)
    finally:
        gc.enable()


@BEFORE_THE_STEP.scenario()
def gradients_that_share_memory_get_their_own_results(world):
    def run(shared):
        pair = nn.ParameterList(torch.zeros(shape) for shape in ((60, 1), (1, 60)))
        groups = [{"params": [pair[0]]}, {"params": [pair[1]], "momentum": 0.5}]
        optimizer = world.wrap(pair, sparse("DGC"), lambda _: momentum_sgd(groups))
        for step in range(3):
            (gradient,) = noise([(60,)], world.rank, step)
            pair[0].grad = gradient.view(60, 1)
            pair[1].grad = (gradient if shared else gradient.clone()).view(1, 60)
            optimizer.step()
        return weights(pair)

    assert_same(run(shared=True), run(shared=False))


@BEFORE_THE_STEP.scenario()
def a_compiled_model_trains(world):
    def run(compiled):
        model = Net()
        loss = torch.compile(model.loss, backend="aot_eager") if compiled else model.loss
        inputs = functools.partial(noise, [(4, 12)], world.rank, dtype=torch.float64)
        return train(model, world.wrap(model, sparse("DGC")), lambda _, step: loss(*inputs(step)))

    assert_close(run(compiled=True), run(compiled=False))


@scenario()
def two_rounds_with_delays_give_the_same_bits(world):
    def run(chance):
        model = Dots(torch.zeros(300 + i) for i in range(20))
        for parameter in model if chance else ():
            parameter.register_hook(lambda _: time.sleep(chance.random() * 0.004))

        def loss_at(model, step):
            return model(noise([p.shape for p in model], world.rank, step))

        return train(model, world.wrap(model, TwoRounds(min_numel=0, bucket_bytes=1)), loss_at)

    expected = run(None)
    assert_same(run(random.Random(world.rank)), expected)
    world.assert_agreed(expected)


@BEFORE_THE_STEP.scenario()
def two_optimizers_with_delays_give_the_same_bits(world):
    def run(delay):
        parts = nn.ModuleList(nn.ParameterList([torch.zeros(300)]) for _ in range(2))
        named = list(parts.named_parameters())
        optimizers = [world.wrap(part, gradcomp.Dense(), named_parameters=named) for part in parts]
        for step in range(6):
            for part, direction in zip(parts, noise([(300,)] * 2, world.rank, step)):
                (part[0] @ direction).backward()
                time.sleep(delay)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return weights(parts)

    assert_same(run(0), run(0.03))


# Checkpoints.


@BEFORE_THE_STEP.scenario()
def two_optimizers_share_one_method_and_resume(world):
    def start():
        model, method = Net(), sparse("DGC", warmup_steps=4)
        parts = model.trunk, model.heads
        named = list(model.named_parameters())
        return model, method, [world.wrap(part, method, named_parameters=named) for part in parts]

    def run(model, optimizers, steps):
        for step in steps:
            model.zero_grad()
            model(world.rank, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return weights(model)

    model, method, optimizers = start()
    run(model, optimizers, range(3))
    saved = through_a_file([item.state_dict() for item in (model, method, *optimizers)])
    expected = run(model, optimizers, range(3, 6))
    model, method, optimizers = start()
    for item, state in zip((model, method, *optimizers), saved):
        item.load_state_dict(state)
    assert_same(run(model, optimizers, range(3, 6)), expected)


@scenario()
def twins_that_share_one_method_resume_in_either_order(world):
    def start():
        models, method = nn.ModuleList([Net(), Net()]), sparse("DGC")
        return models, method, [world.wrap(model, method) for model in models]

    def run(models, optimizers, steps):
        for step in steps:
            train(models[step % 2], optimizers[step % 2], own(world), [step])
        return weights(models)

    models, method, optimizers = start()
    run(models, optimizers, range(5))
    saved = through_a_file([item.state_dict() for item in (method, models, *optimizers)])
    expected = run(models, optimizers, range(5, 9))
    for again, ours, theirs in (start(), (models, method, optimizers)):
        for item, state in zip((ours, again, *theirs), through_a_file(saved)):
            item.load_state_dict(state)
        assert_same(run(again, theirs, range(5, 9)), expected)

    models, method, optimizers = start()
    method.load_state_dict(saved[0])
    with pytest.raises(ValueError, match="several optimizers"):
        run(models, optimizers, [0])


@every_method
def the_usual_checkpoint_of_rank_0_resumes(world, name):
    make = functools.partial(momentum_sgd, weight_decay=0)
    model, method = Net(), sparse(name)
    optimizer = world.wrap(model, method, make)
    train(model, optimizer, own(world))
    saved = through_a_file([item.state_dict() for item in (model, optimizer, method)])

    model, method = Net(), sparse(name)
    optimizer = world.wrap(model, method, make)
    world.load_from_rank_0(model, optimizer, saved)
    if world.rank == 0:
        method.load_state_dict(saved[2])
    world.assert_agreed(train(model, optimizer, own(world)))
    assert method.state_dict()["streams"][0]["steps"] == 10


def train_and_save(world, name):
    model, method = Net(torch.float32), sparse(name, warmup_steps=16)
    optimizer = world.wrap(model, method)
    train(model, optimizer, own(world), range(10))
    saved = through_a_file([item.state_dict() for item in (model, optimizer, method)])
    final = train(model, optimizer, own(world), range(10, 20))
    torch.save((saved, final), world.folder / f"{name}-{world.rank}.pt")


def resume_in_the_middle_of_warm_up(world, name):
    """For new processes, after `train_and_save`."""
    model, method = Net(torch.float32), sparse(name, warmup_steps=16)
    optimizer = world.wrap(model, method)
    saved, final = torch.load(world.folder / f"{name}-{world.rank}.pt", weights_only=True)
    for item, state in zip((model, optimizer, method), saved):
        item.load_state_dict(state)
    assert_same(train(model, optimizer, own(world), range(10, 20)), final)
