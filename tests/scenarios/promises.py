"""The promises, for every method and every way in. Each takes a world and a method's name."""

import dataclasses
import functools

import pytest
import torch

from gradcomp import checkpoint
from tests.scenarios.world import (
    FORGETFUL,
    LOSSLESS,
    SHAPES,
    VOTING,
    assert_same,
    build,
    local_state,
    lossless,
    noise,
    shard_residuals,
    through_a_file,
    without_momentum,
)

PROMISES = []


def promise(scenario, exempt=()):
    scenario.exempt = exempt
    PROMISES.append(scenario)
    return scenario


def promise_except(exempt):
    return functools.partial(promise, exempt=exempt)


def run(world, exchange, steps, shapes=SHAPES):
    return [exchange(noise(shapes, world.rank, step)) for step in steps]


def settled(name, exchange):
    """A shard's owner needs more than one quantum before it sends any, which takes two steps."""
    if name != "Threshold-sharded":
        return exchange
    return lambda gradients: [exchange(gradients) for _ in range(2)][-1]


def link(world, method, shapes=SHAPES):
    return world.link(method, noise(shapes))


@promise
def replicas_agree(world, name):
    for results in run(world, settled(name, link(world, build(name, warmup_steps=4))), range(6)):
        world.assert_agreed(results)
        assert all(result.any() for result in results)


@promise_except(FORGETFUL)
def nothing_leaks(world, name):
    method = build(name, warmup_steps=4, **without_momentum(name))
    sent = [sum(each) for each in zip(*run(world, link(world, method), range(7)))]
    given = [world.mean(lambda rank, step=step: noise(SHAPES, rank, step)) for step in range(7)]
    residuals = local_state(method, "residual")
    for i, each in enumerate(zip(*given)):
        holders = slice(None, None, getattr(method, "ranks_per_node", 1))
        held = world.gather_tensor(residuals[str(i)])[holders].mean(0) if str(i) in residuals else 0
        owned = shard_residuals(method, str(i), sent[i], world.rank, world.size)
        held += world.gather_tensor(owned).sum(0)
        torch.testing.assert_close(sent[i] + held, sum(each), rtol=0, atol=1e-5)


@promise
def a_step_with_an_overflow_never_happened(world, name):
    expected = run(world, link(world, build(name, warmup_steps=4)), range(6))
    method = build(name, warmup_steps=4)
    exchange = link(world, method)
    faults = [(0, "inf"), (1, "nan"), (0, "nan"), (4, "-inf"), (2, "inf"), (3, "nan")]
    for step, (tensor, fault) in enumerate(faults):
        gradients = noise(SHAPES, world.rank, "bad")
        if world.rank == step % world.size:
            gradients[tensor].view(-1)[-1] = float(fault)
        assert not exchange(gradients)[tensor].isfinite().all()
        assert_same(run(world, exchange, [step]), [expected[step]])
    assert (method.stats().steps, method.stats().skipped_steps) == (6, 6)


@promise
def loss_scaling_is_invisible(world, name):
    expected = run(world, link(world, build(name, warmup_steps=2, scaler=False)), range(5))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    exchange = link(world, build(name, warmup_steps=2, scaler=scaler))
    for step, scale in enumerate([65536.0, 1024.0, 1024.0, 0.25, 2.0**20]):
        scaler.update(scale)
        results = exchange([scale * gradient for gradient in noise(SHAPES, world.rank, step)])
        assert_same([result / scale for result in results], expected[step])


@promise
def resume_is_exact(world, name):
    first = build(name, warmup_steps=8)
    exchange = link(world, first)
    run(world, exchange, range(3))
    saved = first.state_dict()
    expected = run(world, exchange, range(3, 10))

    fresh = build(name, warmup_steps=8)
    fresh.load_state_dict(through_a_file(saved))
    fresh.load_state_dict(through_a_file(fresh.state_dict()))
    assert_same(run(world, link(world, fresh), range(3, 10)), expected)
    first.load_state_dict(through_a_file(saved))
    assert_same(run(world, exchange, range(3, 10)), expected)


@promise
def a_checkpoint_from_before_the_first_step_starts_again(world, name):
    method = build(name, warmup_steps=2)
    saved = through_a_file(method.state_dict())
    exchange = link(world, method)
    expected = run(world, exchange, range(3))
    method.load_state_dict(saved)
    assert_same(run(world, exchange, range(3)), expected)


@promise
def a_checkpoint_of_rank_0_or_another_world_keeps_only_the_step_count(world, name):
    trained = build(name, warmup_steps=4)
    running = link(world, trained)
    run(world, running, range(4))
    kind = type(trained).__name__
    (saved,) = checkpoint.parse(kind, trained.state_dict())
    stateless = build(name)
    stateless.load_state_dict(checkpoint.dump(kind, [dataclasses.replace(saved, local={})]))
    expected = run(world, link(world, stateless), range(4, 6))

    for loaders, stamp in (
        (range(world.size), {"rank": 0}),
        ([0], {}),
        (range(world.size), {"world_size": world.size + 1}),
    ):
        foreign = checkpoint.dump(kind, [dataclasses.replace(saved, **stamp)])
        fresh = build(name, warmup_steps=4)
        for method, exchange in ((fresh, link(world, fresh)), (trained, running)):
            if world.rank in loaders:
                method.load_state_dict(foreign)
            assert_same(run(world, exchange, range(4, 6)), expected)


@promise
def awkward_shapes_give_the_right_mean(world, name):
    shapes = [(), (0,), (0, 5), (3,), (1,), (7,), (9,), (33,), (1001,)]
    method = lossless(name, **without_momentum(name))
    (results,) = run(world, link(world, method, shapes), [0], shapes)
    torch.testing.assert_close(results, world.mean(lambda rank: noise(shapes, rank, 0)))

    # All ranks hold the same, since a vote or a quantum between opposite signs can be zero.
    alike = [values + 3 * values.sign() for values in noise(shapes)]
    results = settled(name, link(world, build(name, min_numel=0), shapes))(alike)
    world.assert_agreed(results)
    assert [result.shape for result in results] == shapes
    products = [(a * b).sum() for a, b in zip(results, alike) if a.numel()]
    if name == "EntireModel":  # whose selection can pass a tensor over
        products = [sum(products)]
    assert all(product > 0 for product in products)


@promise
def models_of_one_kind_of_tensor_train(world, name):
    for shapes in ([(50,), (30,)], [(9000,), (100, 100)], [(0,)]):
        exchange = settled(name, link(world, build(name), shapes))
        for results in run(world, exchange, range(2), shapes):
            world.assert_agreed(results)
            assert all(result.any() for result in results if result.numel())


@promise
def zeros_stay_zeros_and_leave_no_trace(world, name):
    zeros = [torch.zeros(shape) for shape in SHAPES]
    dense_first = link(world, build(name, warmup_steps=1))  # so that the step counts agree
    dense_first(zeros)
    expected = run(world, dense_first, [0])
    exchange = link(world, build(name))
    assert_same(exchange(zeros), zeros)
    assert_same(run(world, exchange, [0]), expected)
    constant = exchange([torch.full(shape, 3.0) for shape in SHAPES])
    assert all(result.isfinite().all() and result.any() for result in constant)


@promise
def rows_with_no_gradient_do_not_drift(world, name):
    exchange = link(world, build(name, warmup_steps=3), [(100, 100)])
    for step in range(5):
        (gradient,) = noise([(100, 100)], world.rank, step)
        gradient[:97] = 0
        assert not exchange([gradient])[0][:97].any()


@promise
def each_gradient_keeps_its_type(world, name):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64] * 2
    shapes = [(9000,)] * 4 + [(10,)] * 4

    def gradients(rank):
        return [values.to(dtype) for values, dtype in zip(noise(shapes, rank), dtypes)]

    method = lossless(name, **without_momentum(name))
    results = world.link(method, gradients(0))(gradients(world.rank))
    for result, expected in zip(results, world.mean(gradients)):
        tolerance = 8 * torch.finfo(expected.dtype).eps
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)

    method = build(name)
    results = world.link(method, gradients(0))(gradients(world.rank))
    world.assert_agreed(results)
    assert [result.dtype for result in results] == dtypes
    assert all(piece.itemsize >= 4 for piece in local_state(method, "residual").values())


@promise
def a_float16_mean_does_not_overflow_in_its_sum(world, name):
    # A level of Q-diff's is 1.5 times a constant, and a sample of a tenth about 10 times.
    value = {"QDiff": 39_000.0, "UnbiasedSparse": 5400.0}.get(name, 60_000.0)
    gradients = [torch.full(shape, value, dtype=torch.float16) for shape in [(9000,), (3,)]]
    for result in settled(name, world.link(build(name), gradients))(gradients):
        assert result.isfinite().all() and result.max() > 0
        if name not in VOTING and not name.startswith("Threshold"):  # they send no magnitudes
            assert 5000 < result.max() < 60_100


@promise
def autocast_does_not_reach_the_codec(world, name):
    expected = run(world, link(world, build(name)), range(3))
    with torch.autocast(torch.device(world.device).type):
        assert_same(run(world, link(world, build(name)), range(3)), expected)


@promise
def memory_layout_does_not_matter(world, name):
    def odd(tensors, rank):
        turned = tensors[0].t().contiguous().t()
        form = torch.contiguous_format if rank == 1 else torch.channels_last
        return [turned, *tensors[1:3], tensors[3].contiguous(memory_format=form), tensors[4]]

    def even(tensors):
        # Random draws and blocks follow rank 0's order in memory. Top-k has neither.
        if name in ("DGC", "TopK", "Dense"):
            return tensors
        return [*tensors[:3], odd(tensors, 0)[3], tensors[4]]

    plain = world.link(build(name), even(noise(SHAPES)))
    expected = [plain(even(noise(SHAPES, world.rank, step))) for step in range(3)]
    exchange = world.link(build(name), odd(noise(SHAPES), world.rank))
    for step in range(3):
        gradients = odd(noise(SHAPES, world.rank, step), world.rank)
        results = exchange(gradients)
        # The order of a dense sum follows the position in memory.
        torch.testing.assert_close(results, expected[step])
        assert [result.stride() for result in results] == [each.stride() for each in gradients]


@promise
def ranks_that_differ_all_raise(world, name):
    last = world.rank == world.size - 1
    other = "TopK" if name == "Dense" else "Dense"
    for method, shapes, cause in (
        (
            build(other if last else name),
            SHAPES,
            f"the method is '{name.split('-')[0]}' on rank 0, but '{other}'",
        ),
        (build(name, min_numel=5 + last), SHAPES, "min_numel is 5 on rank 0, but 6 on rank"),
        (build(name), [(3, 4 + last), (5,)], r"tensor '0' is \(3, 4\) .* but \(3, 5\)"),
        (build(name), [(3,)] * (2 + last), "tensor '2' is missing on rank 0"),
    ):
        with pytest.raises(ValueError, match=cause):
            run(world, link(world, method, shapes), [0], shapes)


@promise
def a_checkpoint_of_another_model_raises_on_every_rank(world, name):
    trained = build(name)
    run(world, link(world, trained), [0])
    shapes = [(300, 40), *SHAPES[1:]]
    method = build(name)
    if world.rank == 0:
        method.load_state_dict(trained.state_dict())
    with pytest.raises(ValueError, match=r"'0' has shape \(40, 300\) in the checkpoint"):
        run(world, link(world, method, shapes), [0], shapes)


@promise
def checkpoints_from_different_steps_raise_on_every_rank(world, name):
    method = build(name)
    exchange = link(world, method)
    saved = [run(world, exchange, [step]) and method.state_dict() for step in range(2)]
    method.load_state_dict(saved[world.rank % 2])
    with pytest.raises(ValueError, match=r"different steps: \[1, 2\]"):
        run(world, exchange, [2])


@promise
def the_program_is_undisturbed(world, name):
    generator_state = torch.get_rng_state()
    method = build(name)
    exchange = link(world, method)
    run(world, exchange, range(2))
    held = method.stats().state_bytes
    run(world, exchange, range(5))
    shards = 2 * sum(piece.nbytes for piece in local_state(method, "shard residual").values())
    arrays = 5 if name == "EstK" else 2  # that the method's authors keep, at most
    most = shards + 2 * arrays * sum(tensor.nbytes for tensor in noise(SHAPES))
    assert method.stats().state_bytes == held <= most
    assert torch.equal(torch.get_rng_state(), generator_state)


@promise
def collectives_follow_buckets_not_tensors(world, name):
    def collectives(tensors):
        shapes = [(10, 10)] * tensors
        method = build(name, min_numel=0, bucket_bytes=200 * tensors)
        exchange = link(world, method, shapes)
        run(world, exchange, [0], shapes)
        before = method.stats().collectives
        run(world, exchange, [1], shapes)
        return method.stats().collectives - before

    # Buckets of one, two or four rounds each, and the census.
    buckets = 1 if name == "EntireModel" else 2
    rounds = (1,) if name in LOSSLESS else (1, 2, 4)
    assert (
        collectives(1000 if name != "Int8" else 100)
        == collectives(2)
        in [buckets * n + 1 for n in rounds]
    )


@promise
def no_step_moves_more_than_dense_training(world, name):
    method = build(name, warmup_steps=4)
    exchange = link(world, method)
    run(world, exchange, [0])
    for step in range(5):
        before = method.stats()
        run(world, exchange, [step])
        after = method.stats()
        census = 2 * world.size
        dense = after.dense_wire_bytes - before.dense_wire_bytes
        assert after.wire_bytes - before.wire_bytes <= dense + census
