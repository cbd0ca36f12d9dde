"""Index lists, lists of bits and the entropy codes, against plain statements of their formats."""

import math

import pytest
import torch

from gradcomp import ops
from gradcomp.ops import Packing, bit_list, indices
from gradcomp.ops.reference import bits as reference
from gradcomp.segments import Segments
from tests.kernels import BACKENDS, assert_same, backend, guarded, new_status

# Sizes and counts: every width of low bits, and lists that fill a word or just do not.
LISTS = [(0, 0), (9, 0), (1, 1), (33, 33), (64, 32), (65, 32), (1000, 31), (70_001, 9000)]
LISTS += [(2**31 - 1024, 1), *((3 << bits, 3) for bits in range(30))]


@pytest.mark.parametrize("width", [1, 2])
def test_index_lists_equal_the_reference_and_come_back(width):
    sizes, keep = zip(*LISTS)

    def entries(peer):
        """Spread, at the start, and at the end."""
        spread = [torch.arange(k) * (n - 1) // max(1, k - 1) for n, k in LISTS]
        ends = [torch.arange(k) + (n - k) * (peer - 1) for n, k in LISTS]
        chosen = torch.cat(ends if peer else spread).int()
        return torch.stack([chosen, torch.randint_like(chosen, -(2**31), 2**31 - 1)][:width], 1)

    given, results = [entries(peer) for peer in range(3)], []
    for name in BACKENDS:
        payloads, intact = guarded([4 * sum(indices.words(sizes, keep, width))] * 3, torch.uint8)
        with backend(name, threads=2):
            for each, payload in zip(given, payloads):
                indices.pack(each, sizes, keep, payload)
            assert_same(
                indices.unpack(torch.cat(payloads), 3, sizes, keep, width), torch.cat(given)
            )
            damaged = torch.cat(payloads).roll(1)
            results.append([*payloads, indices.unpack(damaged, 3, sizes, keep, width)])
        assert intact()
    assert_same(results, results[:1] * len(results))


@pytest.mark.parametrize("density", [0.25, 0.01, 0.001, 0.0007])
def test_an_index_takes_two_bits_more_than_its_gap(density):
    count = int(10**7 * density)
    assert 32 * indices.words((10**7,), (count,), 1)[0] / count < math.log2(1 / density) + 2.01


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("words", [0, 1, 15, 16, 17, 4095, 4097, 20_000])
def test_a_bitmap_survives_as_a_list_that_is_never_longer(name, words):
    for share, most in ((0, 0), (0.001, 0.015), (0.03, 0.23), (0.5, 1)):
        bitmap = reference.to_bytes((torch.rand(32 * words) < share).byte())
        (restored,), intact = guarded([words], torch.int32)
        with backend(name):
            message = bit_list.shorten(bitmap)
            bit_list.restore(message, restored.view(torch.uint8), status := new_status())
        assert intact() and status == 0 and torch.equal(restored.view(torch.uint8), bitmap)
        assert len(message) <= min(len(bitmap), most * len(bitmap) + 16)


def as_text(data):
    return "".join(map(str, reference.to_bits(data, 8).tolist()))


def omega(number):
    code = "0"
    while number > 1:
        code, number = f"{number:b}{code}", number.bit_length() - 1
    return code


def test_omega_has_eliass_codes():
    assert list(map(omega, (1, 2, 3, 4, 16))) == ["0", "100", "110", "101000", "10100100000"]


def in_omega(part, count, bits):
    data, header = part.tensor_split([Packing("levels", bits).code_bytes(count)])
    text, last = as_text(header), -1
    for at, level in enumerate(reference.unpack_codes(data, count, bits).tolist()):
        if level:
            text, last = text + omega(at - last) + "01"[level < 0] + omega(abs(level)), at
    return text + omega(count - last)


def in_zero_runs(part, count, bits):
    data, header = part.tensor_split([Packing("ternary", bits).code_bytes(count)])
    digits = [
        (1, 2, None, 0)[byte >> shift & 3] for byte in data.tolist() for shift in (0, 2, 4, 6)
    ]
    digits += [1] * (-len(digits) % 5)
    coded = []
    for a, b, c, d, e in zip(*[iter(digits)] * 5):
        byte = 81 * a + 27 * b + 9 * c + 3 * d + e
        if byte == 121 and coded and coded[-1] in (121, *range(243, 255)):
            coded[-1] = max(243, coded[-1] + 1)
        else:
            coded.append(byte)
    return as_text(torch.tensor(coded, dtype=torch.uint8)) + as_text(header)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("scheme", "packing", "spell"),
    [
        ("zero_runs", Packing("ternary", 2), in_zero_runs),
        *(("omega", Packing("levels", bits), in_omega) for bits in (2, 3, 4, 8)),
    ],
)
def test_a_code_has_its_format_on_every_instruction_set(scheme, packing, spell, dtype):
    sizes = [1, 5, 0, 79, 80, 511, 512, 513, 3000, 9000]
    shares = [1, 1, 1, 0.5, 0, 0.1, 0.02, 0.3, 0.05, 0.001]
    values = [torch.randn(n, dtype=dtype) * (torch.rand(n) < p) for n, p in zip(sizes, shares)]
    tensors = Segments.of(values)
    lengths = packing.sizes(tensors.layout)
    payload = torch.empty(sum(lengths), dtype=torch.uint8)
    ops.pack(tensors, ops.Feedback([1.0] * len(sizes)), packing, 0, payload)
    parts = zip(payload.split(lengths), sizes)
    expected = "".join(spell(part, count, packing.bits) for part, count in parts if count)
    code = ops.entropy.Code(scheme, packing.bits, sizes, lengths)
    for name in BACKENDS:
        (restored,), intact = guarded([len(payload)], torch.uint8)
        with backend(name):
            message = code.shorten(payload)
            code.restore(message, restored, status := new_status())
        assert as_text(message) == expected + "0" * (-len(expected) % 32)
        assert intact() and status == 0 and torch.equal(restored, payload)


def test_a_payload_that_a_code_would_lengthen_goes_as_it_is():
    values = torch.randn(1001).view(torch.uint8)
    code = ops.entropy.Code("repeats", 32, [1000], [4004])
    code.restore(code.shorten(values), restored := torch.empty_like(values), status := new_status())
    assert code.shorten(values) is values and torch.equal(restored, values) and status == 0
    with pytest.raises(ValueError, match="cannot be coded"):
        ops.entropy.Code("repeats", 32, [1002], [4004]).shorten(values)
