"""What a scheme's step costs in one process, in copies of the weights; and the ring's traffic.

python -m benchmarks.schemes_cost [case ...]

The optimizer inside does nothing. "Own" is all processor time outside the codec's kernels.
"""

import argparse
import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import gradcomp
from benchmarks import shapes
from benchmarks.codec import CASES, Case, Replay
from benchmarks.schemes_accuracy import using
from gradcomp import DCD, DPSGD, QSGD, Choco, DeepSqueeze, DelayedAveraging, ScaledSign, ops
from gradcomp.transports import Handle, Transport, run_in_threads
from gradcomp.transports.base import Finished

WARM, TIMED = 15, 20  # steps, in whole periods
SCHEMES: dict[str, Callable[..., Any]] = {
    "DelayedAveraging, period 1": partial(DelayedAveraging, delay=2, period=1),
    "DelayedAveraging, period 5": partial(DelayedAveraging, delay=5),
    "DPSGD": DPSGD,
    "DCD, 8 bits": using(DCD, partial(QSGD, 8)),
    "DeepSqueeze, 2 bits": using(DeepSqueeze, partial(QSGD, 2)),
    "Choco, scaled sign": using(Choco, ScaledSign),
    "DPSGD, 5 neighbours": partial(DPSGD, topology="exponential"),
    "DCD, 8 bits, 5 neighbours": using(DCD, partial(QSGD, 8), topology="exponential"),
    "Choco, scaled sign, 5 neighbours": using(Choco, ScaledSign, topology="exponential"),
}


class Echo(Replay):
    """Its neighbours keep sending what this rank did at first."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._filled: set[int] = set()

    def neighbours(
        self, payload: Tensor, peers: Sequence[int], sizes: Sequence[int], room: Tensor, tag: str
    ) -> Handle:
        if room.data_ptr() not in self._filled:
            self._filled.add(room.data_ptr())
            room.view(len(peers), -1).copy_(payload)
        return Finished(room)


class Idle(torch.optim.Optimizer):
    def step(self, closure: None = None) -> None:
        pass


@contextlib.contextmanager
def codec_timed() -> Iterator[list[float]]:
    seconds: list[float] = []

    def timed(op: Callable[..., None], *arguments: Any) -> None:
        start = time.thread_time()
        op(*arguments)
        seconds.append(time.thread_time() - start)

    names = "pack", "unpack_mean", "flatten", "unflatten"
    with mock.patch.multiple(ops, **{name: partial(timed, getattr(ops, name)) for name in names}):
        yield seconds


def cost(wrap: Callable[..., Any], case: Case) -> tuple[float, float]:
    """In copies: a step's own work, and all of it."""
    generator = torch.Generator().manual_seed(0)
    weights = [nn.Parameter(shapes.heavy_tailed(s, generator).to(case.dtype)) for s in case.shapes]
    sources = [weight.detach().clone() for weight in weights]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    optimizer = wrap(Idle(weights, {}), transport=Echo(8))
    copies, steps = [], []
    with codec_timed() as codec:
        for step in range(WARM + TIMED):
            if step == WARM:
                codec.clear()
            start = time.process_time()
            for weight, source in zip(weights, sources):
                weight.grad.copy_(source)
            copies.append(time.process_time() - start)
            start = time.process_time()
            optimizer.step()
            if isinstance(optimizer, DelayedAveraging):
                optimizer._settle()  # so that its threads' work counts
            steps.append(time.process_time() - start)
    unit = TIMED * statistics.median(copies[WARM:])
    return (sum(steps[WARM:]) - sum(codec)) / unit, sum(steps[WARM:]) / unit


def traffic(wrap: Callable[..., Any], ranks: Transport) -> float:
    """What a rank sends in a step, in sizes of the model."""
    weight = nn.Parameter(torch.randn(256, 256))
    optimizer, totals = wrap(Idle([weight], {}), transport=ranks), []
    for _ in range(2):
        weight.grad = torch.randn(256, 256)
        optimizer.step()
        totals.append(optimizer.compression.stats().wire_bytes)
    return (totals[1] - totals[0]) / weight.nbytes


def gathering(optimizer: torch.optim.Optimizer, transport: Transport) -> Any:
    method = ScaledSign(exchange="allgather")
    wrapped = gradcomp.DistributedOptimizer(optimizer, method, transport)
    wrapped.compression = method
    return wrapped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    cases = parser.parse_args().cases or ["resnet50", "resnet50-bf16", "gpt2", "1000-small"]
    torch.set_num_threads(1)
    print("| Own (with the codec) | " + " | ".join(cases) + " |\n" + "|---" * len(cases) + "|---|")
    for name, wrap in SCHEMES.items():
        cells = []
        for case in cases:
            cells.append("{:.1f} ({:.1f})".format(*cost(wrap, CASES[case])))
            gc.collect()
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)

    sizes = 4, 8, 16, 32, 64
    print("\n| Ranks | " + " | ".join(map(str, sizes)) + " |\n" + "|---" * len(sizes) + "|---|")
    ways = {name: SCHEMES[name] for name in ("DPSGD", "Choco, scaled sign")}
    for name, wrap in (ways | {"Scaled sign by allgather": gathering}).items():
        cells = [f"{max(run_in_threads(size, partial(traffic, wrap))):.4f}" for size in sizes]
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
