"""Kernels against the plain-torch reference and against first principles."""

import random
import sys
import threading
import time

import pytest
import torch

from gradcomp import ops
from gradcomp.ops.backend import kernels_for, table
from gradcomp.protocol import DAMAGED, NON_FINITE
from gradcomp.segments import DTYPES, MisfitError, Segments
from tests.kernels import (
    BACKENDS,
    NATIVE,
    SIZES,
    assert_same,
    backend,
    guarded,
    make_feedback,
    make_state,
    new_status,
)

PATTERNS = {
    "heavy tails": lambda n: torch.randn(n) * torch.randn(n).mul(2).exp(),
    "ascending": lambda n: torch.arange(n).float(),
    "descending": lambda n: torch.arange(n, 0, -1).float(),
    "period 16": lambda n: (torch.arange(n) % 16).float(),
    "period 586": lambda n: (torch.arange(n) % 586).float(),
    "all equal": lambda n: torch.ones(n) * torch.randn(n).sign(),
    "all zero": torch.zeros,
    "mostly zero": lambda n: torch.randn(n) * (torch.rand(n) < 3e-4),
    "few values": lambda n: torch.randint(-3, 4, (n,)).float(),
    "one burst": lambda n: (
        torch.randn(n) * ((torch.arange(n) - n // 3).abs() < 200).mul(1e3).add(1)
    ),
    "subnormal": lambda n: torch.randn(n) * 1e-42,
}


def entries(payload):
    return payload.view(torch.int32)[::2], payload.view(torch.float32)[1::2]


def select(gradients, feedback, keep, masking=False):
    payload = torch.empty(8 * max(0, sum(keep)), dtype=torch.uint8)
    ops.select(gradients, feedback, keep, payload, masking)
    return payload


def top_k(values, keep):
    gradients = Segments.of([values])
    feedback = ops.Feedback([1.0], make_state(gradients.layout))
    return select(gradients, feedback, [keep]), feedback.residual.new.tensors[0]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_select_is_exact_with_ties_to_the_lower_index(name, pattern):
    for size, dtype in ((37, torch.float32), (5003, torch.float64), (300_001, torch.float32)):
        values = PATTERNS[pattern](size).to(dtype)
        order = values.abs().sort(descending=True, stable=True).indices
        for keep in {1, size // 1000 + 1, size // 100 + 1, size // 17, size // 4, size - 1, size}:
            with backend(name):
                payload, residual = top_k(values, keep)
            indices, sent = entries(payload)
            expected = order[:keep].sort().values
            assert torch.equal(indices.long(), expected)
            assert torch.equal(sent, values[expected].float())
            assert torch.equal(residual.index_add(0, expected, sent.to(dtype)), values)


@pytest.mark.parametrize("name", NATIVE)
def test_select_is_exact_when_its_sample_misleads(name):
    size, stride = 512 * 64, 64
    sampled = [i * stride + ((i * 0x9E3779B9) % 2**32 * stride >> 32) for i in range(512)]
    for bias in (1e3, 1e-3):
        values = torch.rand(size) + 1
        values[sampled] *= bias
        with backend(name):
            indices, _ = entries(top_k(values, size // 3)[0])
        order = values.sort(descending=True, stable=True).indices
        assert torch.equal(indices.long(), order[: size // 3].sort().values)


@pytest.mark.parametrize("name", BACKENDS)
def test_select_sends_nan_first_and_infinity_next(name):
    values = torch.randn(5000)
    values[4000], values[17] = float("nan"), -float("inf")
    with backend(name):
        assert entries(top_k(values, 1)[0])[0].tolist() == [4000]
        assert entries(top_k(values, 2)[0])[0].tolist() == [17, 4000]


@pytest.mark.parametrize("name", BACKENDS)
def test_a_float64_beyond_float32_stays_finite(name):
    values = torch.tensor([1.0, -1e300], dtype=torch.float64)
    with backend(name):
        payload, residual = top_k(values, 1)
    assert entries(payload)[1].tolist() == [torch.finfo(torch.float32).min]
    assert residual.tolist() == [1.0, -1e300]


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0.001, 0.3])
def test_sparse_kernels_equal_the_reference_at_any_thread_count(name, dtype, density):
    sizes = [*SIZES, 600_000]  # enough in all for streaming stores
    keep = [min(size, int(size * density) + 1) for size in sizes]
    scale = [1 + i / 3 for i in range(len(sizes))]
    history = [torch.randn(size) for size in sizes]
    ranks = [[torch.randn(size).to(dtype) for size in sizes] for _ in range(3)]

    def run(name, threads):
        results, payloads = [], []
        with backend(name, threads):
            for rank, tensors in enumerate(ranks):
                gradients = Segments.of(tensors)
                feedback = make_feedback(gradients.layout, history)
                payloads.append(select(gradients, feedback, keep, masking=rank != 1))
                results += feedback.residual.new.tensors + feedback.momentum.new.tensors
                assert all(
                    map(torch.equal, (t.float() for t in feedback.residual.old.tensors), history)
                )
            output, intact = guarded(sizes, dtype)
            status = new_status()
            for tensors in (output, [torch.empty_like(tensor) for tensor in output]):
                ops.scatter_mean(
                    torch.cat(payloads), 3, keep, Segments.of(tensors), 3, scale, status
                )
                results += tensors
        assert intact() and status.item() == 0
        return results + payloads

    expected = run("reference", 1)
    for threads in (1, 3):
        assert_same(run(name, threads), expected)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masking", [False, True])
def test_dense_kernels_equal_the_reference_at_any_thread_count(name, dtype, masking):
    sizes = [*SIZES, 600_000]
    history = [torch.randn(size) for size in sizes]
    tensors, _ = guarded(sizes, dtype)
    gradients = Segments.of([tensor.normal_() for tensor in tensors])

    def run(name, threads):
        feedback = make_feedback(gradients.layout, history)
        (flat, *output), intact = guarded([sum(sizes), *sizes], dtype)
        status = new_status()
        with backend(name, threads):
            ops.flatten(gradients, feedback, [0.7] * len(sizes), flat, masking)
            ops.unflatten(flat, Segments.of(output), 3, status)
        assert intact() and status.item() == 0
        return [flat, *output, *feedback.residual.new.tensors, *feedback.momentum.new.tensors]

    expected = run("reference", 1)
    for threads in (1, 3):
        assert_same(run(name, threads), expected)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1.0, 0.5, 1.5, 1 / 3, 1e-3, 1 + 2**-11, 1 + 2**-8])
def test_every_16_bit_value_rounds_as_in_torch(name, dtype, scale):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    flat = torch.empty_like(values)
    with backend(name):
        ops.flatten(Segments.of([values]), ops.Feedback([1.0]), [scale], flat)
    assert_same(flat, (values.float() * scale).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sum_squares_has_the_same_bits_on_every_kernel(dtype):
    segments = Segments.of([torch.randn(size).mul(300).to(dtype) for size in [*SIZES, 600_000]])
    results = []
    for name in BACKENDS:
        for threads in (1, 3):
            with backend(name, threads):
                results.append(ops.sum_squares(segments))
    torch.testing.assert_close(results[-1], results[0], rtol=1e-12, atol=0)
    assert all(torch.equal(result, results[-1]) for result in results[2:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NATIVE)
def test_combine_equals_the_reference(name, dtype):
    sizes = [size for size in SIZES if size < 10_000] + [131_073]
    values = [torch.randn(size) for size in sizes]

    def run(chosen):
        (first, intact), (second, _) = (guarded(sizes, dtype) for _ in range(2))
        for tensor, other, value in zip(first, second, values):
            tensor.copy_(value), other.copy_(value.flip(0))
        x = Segments.of(first)
        y, (wide, unset) = Segments(x.layout, second), make_state(x.layout, values)
        with backend(chosen, threads=2):
            ops.combine(
                (unset, [(0.3, x), (-1.7, y)]),
                (x, [(1, unset), (0.1, wide), (1, x)]),
                (wide, [(1, x), (-1, wide)]),
                (y, []),
            )
        assert intact()
        return [each.tensors for each in (x, y, wide, unset)]

    assert_same(run(name), run("reference"))


def test_combine_refuses_operands_of_another_layout():
    x = Segments.of([torch.zeros(8)])
    for other in (torch.zeros(9), torch.zeros(8).half(), torch.zeros(8).double()):
        with pytest.raises(ValueError, match="one layout"):
            ops.combine((x, [(1, Segments.of([other]))]))


@pytest.mark.parametrize("name", BACKENDS)
def test_decoders_report_a_result_that_overflows_its_type(name):
    for position in (0, 31, 32):
        values = torch.zeros(33)
        values[position] = 60_000
        output = Segments.of([torch.empty(33, dtype=torch.float16)])
        for divisor, expected in ((1, 0), (0.5, NON_FINITE)):
            sparse, dense = new_status(), new_status()
            with backend(name):
                ops.scatter_mean(top_k(values, 1)[0], 1, [1], output, divisor, [1.0], sparse)
                ops.unflatten(values.half(), output, divisor, dense)
            assert sparse.item() == dense.item() == expected


@pytest.mark.parametrize("name", NATIVE)
def test_fuzzed_payloads_are_refused_or_decoded_as_the_reference_does(name):
    chance = random.Random(0)
    verdicts = set()
    for _ in range(300):
        sizes = [chance.choice([1, 5, 100, 9000]) for _ in range(chance.randint(1, 3))]
        keep = [chance.randint(1, min(size, 20)) for size in sizes]
        gradients = Segments.of([torch.randn(size) for size in sizes])
        feedback = ops.Feedback([1.0] * len(sizes), make_state(gradients.layout))
        payloads = select(gradients, feedback, keep).repeat(2)
        for _ in range(chance.randint(1, 2)):
            if chance.random() < 0.5:
                payloads[chance.randrange(len(payloads))] ^= 1 << chance.randrange(8)
            else:
                word = chance.choice([-1, 0, *sizes, 2**31 - 1, -(2**31)])
                payloads.view(torch.int32)[chance.randrange(len(payloads) // 4)] = word
        results = []
        for which in ("reference", name):
            output, intact = guarded(sizes, torch.float32)
            status = new_status()
            with backend(which):
                ops.scatter_mean(payloads, 2, keep, Segments.of(output), 2, feedback.gain, status)
            assert intact()
            assert status.item() != DAMAGED or all((tensor == 7).all() for tensor in output)
            results.append([status, *output])
        assert_same(*results)
        verdicts.add(status.item())
    assert {0, DAMAGED} <= verdicts


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0.001, 0.3, 1])
def test_sample_equals_the_reference(name, dtype, density):
    keep = [min(size, int(size * density) + 1) for size in SIZES]
    history = [torch.randn(size) for size in SIZES]
    gradients = Segments.of([torch.randn(size).to(dtype) for size in SIZES])
    gradients.tensors[-2][-1] = torch.inf

    def run(name, threads):
        feedback = make_feedback(gradients.layout, history)
        payload = torch.empty(8 * sum(keep), dtype=torch.uint8)
        with backend(name, threads):
            ops.sample(gradients, feedback, keep, payload, key=2**63 + 5)
        return [*entries(payload), *feedback.residual.new.tensors]

    expected = run("reference", 1)
    assert expected[1][-keep[-1] - keep[-2]].isnan()
    for threads in (1, 3):
        assert_same(run(name, threads), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0.001, 0.3, 1])
def test_thin_equals_the_reference(dtype, density):
    keep = [min(size, int(size * density) + 1) for size in SIZES]
    makers = list(PATTERNS.values())
    gradients = Segments.of([makers[i % len(makers)](n).to(dtype) for i, n in enumerate(SIZES)])

    def run(name, threads):
        payload = torch.empty(8 * sum(keep), dtype=torch.uint8)
        with backend(name, threads):
            ops.thin(gradients, [0.3] * len(keep), keep, payload, key=2**63 + 5)
        return entries(payload)

    expected = run("reference", 1)
    for name in NATIVE:
        assert_same(run(name, 3), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_adding_entries_to_state_and_to_a_base_equals_the_reference(dtype):
    keep, factors = [size // 3 for size in SIZES], [0.3 + i for i in range(len(SIZES))]
    gradients = Segments.of([torch.randn(size).to(dtype) for size in SIZES])
    history = [torch.randn(size) for size in SIZES]
    payload = select(gradients, make_feedback(gradients.layout, history), keep)

    def run(name):
        state, status = make_state(gradients.layout, history).old, new_status()
        output, intact = guarded(SIZES, dtype)
        with backend(name):
            ops.add_entries(payload, keep, state, factors)
            base = ops.Base(state, factors[::-1])
            ops.scatter_mean(payload, 1, keep, Segments.of(output), 3, factors, status, base)
        assert intact() and status == 0
        return [*state.tensors, *output]

    expected = run("reference")
    for name in NATIVE:
        assert_same(run(name), expected)


def test_arguments_are_checked_before_a_pointer_crosses():
    gradients = Segments.of([torch.randn(10)])
    other = Segments.of([torch.randn(9)])
    feedback = ops.Feedback([1.0], make_state(gradients.layout))
    payload = select(gradients, feedback, [2])
    for keep in ([11], [-1], [1, 1]):
        with pytest.raises(ValueError, match="keep"):
            select(gradients, feedback, keep)
    with pytest.raises(ValueError, match="residual does not match"):
        select(other, feedback, [2])
    with pytest.raises(ValueError, match="should be 16 elements"):
        ops.scatter_mean(payload[:-1], 1, [2], gradients, 1, [1.0], new_status())
    with pytest.raises(ValueError, match="should be 10 elements"):
        ops.unflatten(torch.zeros(9), gradients, 1, new_status())
    with pytest.raises(MisfitError):
        Segments.of([torch.randn(20)[::2]])
    with pytest.raises(TypeError, match="no memory"):
        Segments.of([torch.empty(3, device="meta")])
    with backend("sse9"), pytest.raises(ValueError, match="GRADCOMP_CPU is 'sse9'"):
        ops.sum_squares(gradients)


def test_kernels_release_the_gil():
    """With forced switches off, the other thread runs only if this one lets go of the lock."""
    segments = Segments.of([torch.ones(1 << 22)])
    kernels, rows = kernels_for(segments.layout), table(segments)
    sums = torch.empty(1, dtype=torch.float64)
    address, go, ran = sums.data_ptr(), threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        deadline = time.monotonic() + 20
        while not ran and time.monotonic() < deadline:
            kernels.sum_squares(rows, address)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()
