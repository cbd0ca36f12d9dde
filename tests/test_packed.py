"""The packed kernels against the reference, at lengths around every boundary."""

import dataclasses
import random

import pytest
import torch

from gradcomp import ops
from gradcomp.ops import Packing
from gradcomp.ops.reference import common
from gradcomp.protocol import NON_FINITE
from gradcomp.segments import DTYPES, Segments
from tests.kernels import BACKENDS, NATIVE, assert_same, backend, guarded, make_feedback, new_status

PACKINGS = [
    Packing("ternary", 2, 2.5),
    *(Packing("levels", bits) for bits in range(2, 9)),
    Packing("ternary", 2, stretch=1.3),
    Packing("threshold", 2, 0.7),
    Packing("tree", 8),
    *(Packing("gaussian", bits) for bits in (1, 2, 3)),
    *(Packing(rule, 1) for rule in ("vote", "scaled_sign", "two_means")),
    *(Packing(rule, 16) for rule in ("float16", "bfloat16")),
]
# Either side of a vector, a word, a tile, a run of sums and a chunk. Rows end inside all of these.
EDGES = (4, 8, 16, 32, 512, 1024, 8192)
SHAPES = [
    *[(0,), (), (2,), (131072 + 513,), (200, 3), (200, 4), (77, 31), (77, 32), (40, 33)],
    *[(3, 511), (3, 512), (3, 513), (1, 9, 70), (9, 15000)],
    *((edge + step,) for edge in EDGES for step in (-1, 0, 1)),
]

every_packing = pytest.mark.parametrize("packing", PACKINGS, ids=lambda p: f"{p.rule}-{p.bits}")


def plain(gradients):
    return ops.Feedback([1.0] * len(gradients.layout))


def pack(gradients, feedback, packing, key=0):
    (payload,), intact = guarded([sum(packing.sizes(gradients.layout))], torch.uint8)
    ops.pack(gradients, feedback, packing, key, payload)
    assert intact()
    return payload


def unpack(payloads, packing, like, scale=1.0):
    flat, intact = guarded([tensor.numel() for tensor in like], like[0].dtype)
    output = Segments.of([tensor.view_as(other) for tensor, other in zip(flat, like)])
    status, peers = new_status(), len(payloads)
    ops.unpack_mean(torch.cat(payloads), peers, packing, output, peers, [scale] * len(like), status)
    assert intact()
    return output.tensors, status.item()


def awkward(shape, dtype):
    """Heavy tails, with zeros and rows of zeros."""
    values = torch.randn(shape) * torch.randn(shape).exp() * (torch.rand(shape) > 0.1)
    if len(shape) > 1:
        values[torch.rand(shape[0]) < 0.3] = 0
        values[torch.rand(shape[0]) < 0.1] /= 50
    return values.to(dtype)


@every_packing
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_equal_the_reference_at_any_thread_count(packing, dtype):
    ranks = [[awkward(shape, dtype) for shape in SHAPES] for _ in range(2)]
    history = [torch.randn(tensor.numel()) for tensor in ranks[0]]

    def run(name, threads):
        first, second = map(Segments.of, ranks)
        feedback = make_feedback(first.layout, history)
        if packing.rule == "vote":
            with pytest.raises(ValueError, match="cannot keep a residual"):
                pack(first, feedback, packing)
            feedback = dataclasses.replace(feedback, residual=None)
        with backend(name, threads):
            payloads = [
                pack(first, feedback, packing, key=2**64 - 2),
                pack(second, plain(second), packing, key=7),
            ]
            output, status = unpack(payloads, packing, ranks[0], scale=0.3)
        assert status == 0
        residuals = feedback.residual.new.tensors if feedback.residual else []
        return payloads, output + residuals + feedback.momentum.new.tensors

    expected = run("reference", 1)
    for name, threads in [*((name, 1) for name in NATIVE), (NATIVE[-1], 3)]:
        actual = run(name, threads)
        if dtype is torch.float64 and packing.rule in (
            "ternary",
            "scaled_sign",
            "two_means",
            "gaussian",
        ):
            # A float64 scale shows the order in which it was summed.
            torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-12)
        else:
            assert_same(actual, expected)


@every_packing
@pytest.mark.parametrize("size", [1e-43, 1e-36, 1e-20, 1e20, 1e36])
def test_tiny_and_huge_values_stay_finite_and_equal_the_reference(packing, size):
    tensors = [awkward(shape, torch.float32) * size for shape in [(1500,), (20, 40)]]
    tensors[0][700] = 1
    gradients, results = Segments.of(tensors), []
    for name in BACKENDS:
        with backend(name):
            results.append(unpack([pack(gradients, plain(gradients), packing)], packing, tensors))
    assert_same(results, [(results[0][0], 0)] * len(results))


@every_packing
@pytest.mark.parametrize("name", BACKENDS)
def test_a_value_that_is_not_finite_reaches_the_result(packing, name):
    for shape in [(1100,), (25, 44), (275, 4)]:
        clean = Segments.of([torch.randn(shape)])
        for position, fault in [(0, "inf"), (600, "-inf"), (1099, "nan"), (5, "-nan")]:
            bad = Segments.of([torch.zeros(shape)])
            bad.tensors[0].view(-1)[position] = float(fault)
            with backend(name):
                payloads = [pack(each, plain(each), packing) for each in (clean, bad, clean)]
                (result,), status = unpack(payloads, packing, clean.tensors)
            assert status == NON_FINITE and not result.isfinite().all()


@every_packing
def test_any_bytes_decode_in_bounds_as_in_the_reference(packing):
    chance = random.Random(0)
    for _ in range(20):
        like = [torch.empty(chance.choice(SHAPES[1:3] + SHAPES[4:13])) for _ in range(2)]
        size = sum(packing.sizes(Segments.of(like).layout))
        payloads = list(torch.randint(256, (2, size), dtype=torch.uint8))
        results = []
        for name in BACKENDS:
            with backend(name):
                results.append(unpack(payloads, packing, like))
        assert_same(results, results[:1] * len(results))
        with pytest.raises(ValueError, match="packed payloads should be"):
            unpack([payloads[0][:-1]], packing, like)


def test_the_layout_is_the_documented_one():
    values = torch.zeros(512 + 17)
    values[[16 * 9 + 2, 512 + 16]] = torch.tensor([7.0, -7.0])
    values[16 * 10 + 2] = -7.0
    gradients = Segments.of([values])
    payload = pack(gradients, plain(gradients), Packing("levels", 3)).clone()
    assert payload[-8:].view(torch.float32).tolist() == [7, 7]
    words = payload[:-8].view(torch.int32).long() & 2**32 - 1
    assert len(words) == 3 * 16 + 2
    # Column 2 has 3 at its bit 27, and -3 across its first two words. So has the tail, at bit 48.
    expected = {2: 0b011 << 27 | 0b01 << 30, 16 + 2: 0b1, 49: 0b101 << 16}
    assert {i: word for i, word in enumerate(words.tolist()) if word} == expected


def test_draws_are_uniform_and_unrelated_to_their_neighbours():
    def draws(call):
        return common.draw(common.random_key(call, 1), 1 << 20, "cpu").double() / 2**32

    values = draws(0)
    for other in [draws(1), draws(2), *(values.roll(lag) for lag in (1, 2, 16, 512, 4096, 65536))]:
        cells = ((values * 32).floor() * 32 + (other * 32).floor()).long().bincount()
        # Chi-squared with 1,023 degrees of freedom, whose deviation is 45.
        assert abs((cells - 1024).square().sum() / 1024 - 1023) < 5 * 45


def test_a_rule_and_width_that_no_kernel_has_are_refused():
    for rule, bits in [("levels", 9), ("vote", 2), ("other", 1)]:
        with pytest.raises(ValueError, match="no rule"):
            Packing(rule, bits)
