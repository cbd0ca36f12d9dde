"""The cost of a whole `average_` step in one process, in copies of the gradient.

python -m benchmarks.codec [case ...] [--methods NAME ...] [--threads N]

GRADCOMP_CPU=reference times the plain-torch reference.
"""

import argparse
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

import gradcomp
from benchmarks import shapes
from gradcomp.ops.backend import REFERENCE, cpu_backend
from gradcomp.transports import Lone
from gradcomp.transports.replay import Replay

Make = Callable[..., gradcomp.Method]

WITH_GPU_KERNELS: dict[str, Make] = {
    "Dense": gradcomp.Dense,
    "DGC, 0.1%": partial(gradcomp.DGC, momentum=0.9, warmup_steps=0),
    "TopK, 1%": partial(gradcomp.TopK, warmup_steps=0),
    "RandomK, 10%": gradcomp.RandomK,
    "Threshold": partial(gradcomp.Threshold, 0.015),  # about 1% of these gradients pass
    "TernGrad": gradcomp.TernGrad,
    "QSGD, 4 bits": gradcomp.QSGD,
    "QSGD, 8 bits": partial(gradcomp.QSGD, 8),
    "OneBit": gradcomp.OneBit,
    "ScaledSign": gradcomp.ScaledSign,
    "SignSGD": gradcomp.SignSGD,
    "Signum": partial(gradcomp.Signum, 0.9),
    "FP16": gradcomp.FP16,
    "BF16": gradcomp.BF16,
    "PowerSGD, rank 4": partial(gradcomp.PowerSGD, warmup_steps=0),
    "DGC, 16-bit values": partial(
        gradcomp.DGC, momentum=0.9, values=gradcomp.FP16(), warmup_steps=0
    ),
    "EstK, 1%": partial(gradcomp.EstK, momentum=0.9),
    "QDiff, momentum 0.99": partial(gradcomp.QDiff, momentum=0.99),
    "Dynamic8Bit": gradcomp.Dynamic8Bit,
    "DoubleSqueeze(TernGrad)": lambda **options: gradcomp.DoubleSqueeze(
        gradcomp.TernGrad(**options)
    ),
    "EntireModel(TopK)": partial(gradcomp.EntireModel, gradcomp.TopK()),
}
METHODS: dict[str, Make] = WITH_GPU_KERNELS | {
    "UnbiasedSparse, 10%": gradcomp.UnbiasedSparse,
    "ThreeLC": gradcomp.ThreeLC,
    "QSGD, Elias": partial(gradcomp.QSGD, elias=True),
}
# What these send, and so their time, takes this many steps to settle.
SETTLING = {gradcomp.QDiff: 100, gradcomp.ThreeLC: 100, gradcomp.GradiVeQ: 101}


@dataclass(frozen=True)
class Case:
    shapes: list[shapes.Shape]
    dtype: torch.dtype = torch.float32
    peers: int = 1
    options: dict[str, int] = field(default_factory=dict)
    used_rows: float = 1.0  # of the first tensor; an embedding's other rows are zero


CASES = {
    "resnet50": Case(shapes.resnet50()),
    "resnet50-bf16": Case(shapes.resnet50(), torch.bfloat16),
    "resnet50-x10": Case(shapes.resnet50() * 10),
    "resnet50-8-peers": Case(shapes.resnet50(), peers=8),
    "resnet50-64-peers": Case(shapes.resnet50(), peers=64),
    "gpt2": Case(shapes.gpt2()),
    "gpt2-few-rows": Case(shapes.gpt2(), used_rows=0.01),
    "1000-small": Case([(32, 32 + i % 64) for i in range(1000)]),
    "1000-small-compressed": Case(
        [(32, 32 + i % 64) for i in range(1000)], options={"min_numel": 0}
    ),
}


class Bench:
    """Times a step beside a copy, in turns. The copy also refills the gradients."""

    def __init__(self, case: Case) -> None:
        generator = torch.Generator().manual_seed(0)
        self._case, self._turn = case, 0
        # Longer than needed, so that each step can see other values at every position.
        self._pools = [
            shapes.heavy_tailed((torch.Size(shape).numel() + 16 * 128,), generator).to(case.dtype)
            for shape in case.shapes
        ]
        self._unused = torch.rand(case.shapes[0][0], generator=generator) > case.used_rows
        self.gradients = [torch.empty(shape, dtype=case.dtype) for shape in case.shapes]

    def run(self, step: Callable[[], object], warm: int, repeats: int) -> tuple[float, float]:
        """The median seconds of a copy, and of a step."""
        copies, steps = [], []
        for _ in range(warm + repeats):
            self._turn += 1
            start = 16 * (self._turn % 128)
            pairs = [
                (gradient, pool[start : start + gradient.numel()].view_as(gradient))
                for gradient, pool in zip(self.gradients, self._pools)
            ]
            copies.append(_seconds(lambda pairs=pairs: [a.copy_(b) for a, b in pairs]))
            if self._case.used_rows < 1:
                self.gradients[0][self._unused] = 0
            steps.append(_seconds(step))
        return statistics.median(copies[warm:]), statistics.median(steps[warm:])

    def average(self, method: gradcomp.Method, repeats: int) -> tuple[float, float]:
        """As `run`, for a step of `method`."""
        peers = self._case.peers
        transport = Replay(peers) if peers > 1 else Lone()
        warm = max(repeats // 3, peers, SETTLING.get(type(method), 0) if repeats > 3 else 0)
        return self.run(lambda: gradcomp.average_(self.gradients, method, transport), warm, repeats)

    def cast(self) -> None:
        """What Horovod's fp16 compression does to every gradient."""
        for gradient in self.gradients:
            gradient.set_(gradient.half().to(gradient.dtype))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--methods", nargs="+", default=[""], help="the starts of their names")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    chosen = [name for name in METHODS if name.startswith(tuple(arguments.methods))]
    if not chosen:
        parser.error(f"no such method; there are {'; '.join(METHODS)}")
    torch.set_num_threads(arguments.threads)

    cases = arguments.cases or list(CASES)
    rows: dict[str, list[str]] = defaultdict(list)
    for case in map(CASES.__getitem__, cases):
        bench, copies = Bench(case), []
        repeats = 3 if cpu_backend() == REFERENCE else 15
        for name in chosen:
            copy, step = bench.average(METHODS[name](**case.options), repeats)
            rows[name].append(f"{step / copy:.1f}")
            copies.append(copy)
            gc.collect()  # a method and its engine refer to each other
        copy, step = bench.run(bench.cast, warm=2, repeats=7)
        rows["Horovod's fp16 cast"].append(f"{step / copy:.1f}")
        rows["One copy, ms"].append(f"{statistics.median(copies) * 1e3:.1f}")
    print("| Copies | " + " | ".join(cases) + " |\n" + "|---" * (len(cases) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
