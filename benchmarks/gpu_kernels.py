"""Each CUDA kernel on one float32 tensor: microseconds, GB/s, and that speed over a copy's.

python -m benchmarks.gpu_kernels

Bytes are the fewest that the job could move, whatever the kernel reads again.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_timing import Timer, Work, parser, table
from gradcomp import ops
from gradcomp.engine.memory import allocate_state
from gradcomp.ops import Packing, bit_list, lowrank
from gradcomp.segments import Segments, State

SHAPES = {"1K": (32, 32), "1M": (1024, 1024), "32M": (8192, 4096), "1B": (32768, 32768)}
PACKINGS = [
    Packing("ternary", 2, 2.5),
    Packing("levels", 4),
    Packing("vote", 1),
    Packing("scaled_sign", 1),
    Packing("two_means", 1),
    Packing("float16", 16),
    Packing("threshold", 2, 0.015),
]
RANK = 4


def kernels(gradients: Segments) -> Iterator[tuple[str, float, Work]]:
    """Each with its bytes for an element. Some read what an earlier one has left."""
    layout, one = gradients.layout, [1.0]
    empty = partial(torch.empty, device=layout.device)
    status = torch.zeros(1, dtype=torch.int32, device=layout.device)
    residual = State(allocate_state(layout), allocate_state(layout))
    residual.old.tensors[0].zero_()
    plain, fed = ops.Feedback(one), ops.Feedback(one, residual)

    flat = empty(layout.numel)
    yield "flatten", 8, partial(ops.flatten, gradients, plain, one, flat)
    yield "unflatten", 8, partial(ops.unflatten, flat, gradients, 2, status)
    yield "sum_squares", 4, partial(ops.sum_squares, gradients)

    for density in (0.001, 0.01):
        keep = [max(1, int(layout.numel * density))]
        entries = empty(ops.ENTRY_BYTES * keep[0], dtype=torch.uint8)
        yield f"select, {density:.1%}", 12, partial(ops.select, gradients, fed, keep, entries)
    yield "sample, 1%", 12, partial(ops.sample, gradients, fed, keep, entries, 1)
    for peers in (1, 8):
        arguments = entries.repeat(peers), peers, keep, gradients, peers, one, status
        yield (
            f"scatter_mean, {peers} of 1%",
            4 + 0.08 * peers,
            partial(ops.scatter_mean, *arguments),
        )

    for packing in PACKINGS:
        codes, width = empty(sum(packing.sizes(layout)), dtype=torch.uint8), packing.bits / 8
        work = partial(ops.pack, gradients, plain, packing, 1, codes)
        yield f"pack, {packing.rule}", 4 + width, work
        for peers in (1, 8) if packing.rule in ("ternary", "two_means") else (1,):
            arguments = codes.repeat(peers), peers, packing, gradients, peers, one, status
            work = partial(ops.unpack_mean, *arguments)
            yield f"unpack_mean, {peers} of {packing.rule}", 4 + peers * width, work
    yield "shorten, and its read", 0.25, partial(bit_list.shorten, codes)
    yield "restore", 0.25, partial(bit_list.restore, bit_list.shorten(codes).clone(), codes, status)

    sides = lowrank.factor_layouts(layout, RANK)
    factors = lowrank.Factors(RANK, *(empty(side.numel).normal_() for side in sides))
    yield "multiply, rank 4", 12, partial(lowrank.multiply, gradients, fed, factors)
    work = partial(lowrank.orthonormalise, factors.left, sides[0])
    yield "orthonormalise, rank 4", 8 * sides[0].numel / layout.numel, work
    yield "project, rank 4", 8, partial(lowrank.project, gradients, factors)
    yield "reconstruct, rank 4", 4, partial(lowrank.reconstruct, factors, gradients, 1, one, status)


def main() -> None:
    device = parser(__doc__).parse_args().device
    sizes = list(SHAPES)[: None if device.type == "cuda" else 1]
    with table("µs, GB/s, share of a copy's speed", *sizes) as rows:
        for size in sizes:
            timer = Timer([SHAPES[size]], device)
            copy = timer.copy()
            timed = [("A copy", 8.0, copy)]
            timed += [
                (*row, timer.gpu(work)) for *row, work in kernels(Segments.of(timer.gradients))
            ]
            for name, width, seconds in timed:
                speed, share = width * timer.numel / seconds, width / seconds * copy / 8
                rows[name].append(f"{seconds * 1e6:.0f}, {speed / 1e9:.0f}, {share:.2f}")


if __name__ == "__main__":
    main()
