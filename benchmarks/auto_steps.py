"""Auto's step beside PyTorch's own ways to average, and the cost model beside measured steps.

python -m benchmarks.auto_steps [--tasks ...] [--rates ...] [--round-trip MS] [--predict NAME ...]

Two ranks train under DDP. Each task and link adds a line to --results, from which
benchmarks/auto_report.py makes the tables.
"""

import argparse
import gc
from pathlib import Path

import torch
import torch.distributed as dist

import gradcomp
from benchmarks import contenders, fashion, ways
from benchmarks.tasks import TASKS
from gradcomp.cli.compare import rows, workload
from gradcomp.engine.meter import Meter
from gradcomp.planning.link import measure_link

RESULTS = Path("build/auto_steps.jsonl")
ALONE, BARRIER = "no communication", "barrier"
SECONDS = {"language_model": 5.0}  # for each contender; by default 3


def predict(task: str, names: list[str]) -> dict[str, float]:
    """In ms, as `python -m gradcomp compare` does under a launcher."""
    device = torch.device("cpu")
    load = workload.load(f"benchmarks.tasks:{task}", None, None, device)
    link = measure_link(gradcomp.transports.TorchDistributed(), device, Meter())
    found = (rows.row_for(name, rows.method_for(name, load), load, link, 2) for name in names)
    return {row.method: 1e3 * row.step_seconds for row in found}


def measure(task: str, names: list[str]) -> dict[str, object]:
    predicted, auto = predict(task, names), gradcomp.Auto()
    methods = {"Auto": auto} | {name: rows.METHODS[name]() for name in names}
    make = TASKS[task]
    runs = {ALONE: make(), BARRIER: ways.barrier(make())}
    runs |= {name: way(make()) for name, way in contenders.PEERS.items()}
    runs |= {name: ways.ddp(method, make()) for name, method in methods.items()}
    steps = contenders.median_steps(runs, SECONDS.get(task, 3.0))
    (decision,) = auto.decisions()
    predicted["Auto"] = 1e3 * decision.seconds
    return {"steps": steps, "predicted": predicted, "uses": decision.rungs(), "plan": str(decision)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = ["cnn", "transformer", "wide_cnn", "language_model"]
    parser.add_argument("--tasks", nargs="+", default=tasks, choices=TASKS)
    parser.add_argument("--rates", nargs="+", default=["100mbit", "1gbit", "10gbit", "loopback"])
    parser.add_argument("--round-trip", type=float, default=0, metavar="MS")
    parser.add_argument("--predict", nargs="+", default=[], choices=rows.METHODS, metavar="NAME")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.store:
        for rate in arguments.rates:
            contenders.launch(__spec__.name, rate, ["--rates", rate], arguments.round_trip)
        return

    contenders.connect(arguments.store)
    torch.manual_seed(dist.get_rank())
    for task in arguments.tasks:
        run = {"task": task, "rate": arguments.rates[0], "round_trip": arguments.round_trip}
        run |= measure(task, arguments.predict)
        if dist.get_rank() == 0:
            fashion.record(arguments.results, run)
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
