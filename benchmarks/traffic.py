"""Bytes that the busiest rank sends in a step, for 2 to 64 ranks stepped in one process.

python -m benchmarks.traffic [the start of a method's name ...]

tests/scenarios/traffic.py checks the same count against the network interface, with 8 real ranks.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch

import gradcomp
from benchmarks import shapes
from benchmarks.codec import METHODS
from gradcomp.transports import Transport, run_in_threads

RANKS = (2, 4, 8, 16, 32, 64)
WARM, STEPS = 5, 2  # Threshold's traffic rises while its residual fills
# ResNet-50's first two stages, with 1.4M elements, so that 64 ranks and their state fit in memory.
SHAPES = shapes.resnet50()[:72]
ROWS = {**METHODS, "QSGD, 4 bits, by allgather": partial(gradcomp.QSGD, exchange="allgather")}


def bytes_a_step(make: Callable[[], gradcomp.Method], transport: Transport) -> float:
    method, generator = make(), torch.Generator().manual_seed(transport.rank)
    pool = [shapes.heavy_tailed(shape, generator) for shape in SHAPES]
    totals = []
    for step in range(WARM + STEPS):
        gradcomp.average_([values.roll(step) for values in pool], method, transport)
        totals.append(method.stats().wire_bytes)
    return (totals[-1] - totals[WARM - 1]) / STEPS


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| kB a step | " + " | ".join(f"{size} ranks" for size in RANKS) + " |")
    print("|---" * (len(RANKS) + 1) + "|")
    for name, make in ROWS.items():
        if not name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        most = (max(run_in_threads(size, partial(bytes_a_step, make))) for size in RANKS)
        print(f"| {name} | " + " | ".join(f"{each / 1e3:,.0f}" for each in most) + " |", flush=True)
