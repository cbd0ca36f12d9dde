"""Trains on Fashion-MNIST over slow links, and times the way to dense training's accuracy.

python -m benchmarks.time_to_accuracy [--tasks ...] [--rates ...] [--only NAME ...] [--seeds ...]

Two ranks train under DDP, and the contenders take turns, so that noise falls on all alike. Each run
adds a line to --results, from which benchmarks/auto_report.py makes the table and the plot. --only
also takes the methods that Auto chooses from, to check their accuracy.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradcomp
from benchmarks import contenders, fashion, ways
from benchmarks.tasks import TASKS
from gradcomp.planning.ladder import RUNGS

RESULTS = Path("build/time_to_accuracy.jsonl")
EPOCHS, TESTS = 3, 18  # the time that the tests take is not counted


def train(task: str, name: str, seed: int, data: fashion.Data) -> Iterator[dict[str, object]]:
    """Yields the results so far after each test, so that runs can take turns."""
    ranks = gradcomp.transports.TorchDistributed()
    images, labels = data["train"]
    torch.manual_seed(seed)
    plain, *_ = made = TASKS[task]()
    method = None if name in contenders.PEERS else _method(name)
    model, _, optimizer = ways.ddp(method, made) if method else contenders.PEERS[name](made)
    steps = EPOCHS * (len(images) // fashion.BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    curve, seconds = [], 0.0
    batches = fashion.batches(len(images), EPOCHS, torch.Generator().manual_seed(seed))
    for _ in range(TESTS):
        start = time.perf_counter()
        for batch in itertools.islice(batches, steps // TESTS):
            mine = batch[ranks.rank :: ranks.size]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(fashion.normalise(images[mine])), labels[mine])
            loss.backward()
            optimizer.step()
            schedule.step()
        seconds += time.perf_counter() - start
        accuracy = torch.tensor(fashion.accuracy(plain, data, ranks) / ranks.size)
        dist.all_reduce(accuracy)
        curve.append([round(seconds, 2), round(accuracy.item(), 2)])
        yield {"curve": curve, "plan": method.explain(show=False) if name == "Auto" else None}


def _method(name: str) -> gradcomp.Method:
    return gradcomp.Auto() if name == "Auto" else RUNGS[name].make()


def main() -> None:
    names = [*contenders.PEERS, "Auto"]
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = ["cnn", "transformer", "wide_cnn"]
    parser.add_argument("--tasks", nargs="+", default=tasks, choices=TASKS)
    parser.add_argument("--rates", nargs="+", default=["100mbit", "1gbit"], help="or loopback")
    parser.add_argument("--only", nargs="+", default=names, choices=[*names, *RUNGS])
    parser.add_argument("--seeds", nargs="+", default=[0], type=int)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    if arguments.store:
        contenders.connect(arguments.store)
        (rate,) = arguments.rates
        data = fashion.load()
        for task, seed in itertools.product(arguments.tasks, arguments.seeds):
            *_, last = zip(*(train(task, name, seed, data) for name in arguments.only))
            for name, result in zip(arguments.only, last) if dist.get_rank() == 0 else ():
                run = {"task": task, "rate": rate, "name": name, "seed": seed}
                fashion.record(arguments.results, run | result)
        dist.destroy_process_group()
        return
    for rate in arguments.rates:
        contenders.launch(__spec__.name, rate, ["--rates", rate])


if __name__ == "__main__":
    main()
