"""The time that every method adds to a step through every way in, on 2 ranks and plain loopback.

python -m benchmarks.every_way [--methods NAME ...] [--tasks ...]

Each method takes turns with a step that has no communication.
"""

import argparse
import gc
import inspect
from collections import defaultdict

import torch.distributed as dist

import gradcomp
from benchmarks import contenders, ways
from benchmarks.tasks import TASKS
from gradcomp.cli.compare import rows

# Horovod is last, since its thread never rests.
WAYS = {"`average_`": ways.average, "DDP": ways.ddp, "MPI": ways.mpi, "Horovod": ways.horovod}
METHODS = rows.METHODS | {
    "Threshold": lambda: gradcomp.Threshold(0.02),
    "Auto": lambda: gradcomp.Auto(optimizer="SGD"),
}


def added_ms(task: str, way: str, name: str) -> float:
    make = METHODS[name]
    takes_momentum = way == "`average_`" and "momentum" in inspect.signature(make).parameters
    method = make(momentum=0.9) if takes_momentum else make()
    method.warmup_steps = 0
    runs = {"alone": TASKS[task](), name: WAYS[way](method, TASKS[task]())}
    steps = contenders.median_steps(runs, seconds=0.25, warm=5 if name == "Auto" else 3)
    return steps[name] - steps["alone"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS, metavar="NAME")
    parser.add_argument("--tasks", nargs="+", default=["cnn", "language_model"], choices=TASKS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.store:
        return contenders.launch(__spec__.name, "loopback", [])

    contenders.connect(arguments.store)
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for way in WAYS:
        for task in arguments.tasks:
            for name in arguments.methods:
                ms = added_ms(task, way, name)
                cells[name, task].append(f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}")
                gc.collect()
    if dist.get_rank() == 0:
        columns = [f"{task}, {way}" for task in arguments.tasks for way in WAYS]
        print(f"| Added, ms | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for name in arguments.methods:
            row = [cell for task in arguments.tasks for cell in cells[name, task]]
            print(f"| {name} | {' | '.join(row)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
