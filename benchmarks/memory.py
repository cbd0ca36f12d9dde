"""The growth of the process, for each parameter, over 1,000 steps on ResNet-50's shapes.

python -m benchmarks.memory [the start of a method's name ...]
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch

import gradcomp
from benchmarks.codec import CASES, METHODS, Bench


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(name: str) -> None:
    torch.set_num_threads(1)
    bench, method = Bench(CASES["resnet50"]), METHODS[name]()
    parameters = sum(gradient.numel() for gradient in bench.gradients)
    bench.run(lambda: None, warm=0, repeats=1)
    start, grown = resident_bytes(), []
    for steps in (10, 90, 900):
        bench.run(lambda: gradcomp.average_(bench.gradients, method), warm=0, repeats=steps)
        grown.append(f"{(resident_bytes() - start) / parameters:.2f}")
    print(f"| {name} | {' | '.join(grown)} |", flush=True)


if __name__ == "__main__":
    print("| Bytes a parameter | Step 10 | Step 100 | Step 1,000 |")
    print("|---|---|---|---|", flush=True)
    for name in METHODS:
        if not name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        # A process each, or one method would reuse what the last one freed.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
