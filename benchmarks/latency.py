"""Step times of the delayed and decentralized schemes, over sockets between network namespaces.

python -m benchmarks.latency delayed [--transport mpi] [--busy]   4 ranks, a round trip of 5 steps
python -m benchmarks.latency ring [--transport mpi]               4 and 8 ranks, on two links
python -m benchmarks.latency accuracy --only 'Delay 10, period 5'  15 epochs, on the first link
python -m benchmarks.latency report                               tables, and docs/latency.png

The ranks share this machine's cores with the emulated network, so a step is padded with sleep to a
fixed time, as on an accelerator. With --busy it is not, and the batch is 8 times as large.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import gradcomp
from benchmarks import fashion, network
from benchmarks.schemes_accuracy import using
from gradcomp import Choco, ScaledSign
from gradcomp.transports import MPI, Horovod, TorchDistributed, Transport

RESULTS = Path("build/latency.jsonl")
STEP_MS, EPOCHS = 40, 15
ALONE, STOCK = "No communication", "Synchronous, the library's own"
LINKS = {"100 ms round trip": (100, "none"), "20 Mbit/s": (0, "20mbit")}

Wrap = Callable[..., Any]


# Each way of training, and how many steps it runs for: to warm up, and then timed.
DELAYED: dict[str, tuple[Wrap | None, int, int]] = {
    ALONE: (None, 10, 60),
    STOCK: (None, 3, 8),
    "Synchronous, Dense": (using(gradcomp.DistributedOptimizer, gradcomp.Dense), 3, 8),
    "Delay 20, period 5": (gradcomp.DelayedAveraging, 40, 100),
    "Delay 10, period 5": (partial(gradcomp.DelayedAveraging, delay=10), 30, 100),
    "Delay 50, period 50": (partial(gradcomp.DelayedAveraging, delay=50, period=50), 100, 100),
}
RING: dict[str, tuple[Wrap | None, int, int]] = {
    ALONE: (None, 3, 10),
    STOCK: (None, 3, 8),
    "DPSGD": (gradcomp.DPSGD, 3, 10),
    "DPSGD, overlap": (partial(gradcomp.DPSGD, overlap=True), 3, 10),
    "Choco, scaled sign": (using(Choco, ScaledSign), 3, 20),
    "Choco, scaled sign, overlap": (
        using(Choco, ScaledSign, overlap=True),
        3,
        20,
    ),
}


def connect(name: str, store: str) -> Transport:
    if name == "horovod":
        import horovod.torch as hvd

        hvd.init()
        return Horovod()
    ranks = MPI()
    if name == "gloo":
        dist.init_process_group("gloo", f"file://{store}", rank=ranks.rank, world_size=ranks.size)
        return TorchDistributed()
    return ranks


def synchronous(model: nn.Module, optimizer: Any, ranks: Transport) -> tuple[nn.Module, Any]:
    """Without gradcomp: DDP, Horovod's optimizer, or one MPI allreduce of all gradients."""
    if isinstance(ranks, TorchDistributed):
        return nn.parallel.DistributedDataParallel(model), optimizer
    if isinstance(ranks, Horovod):
        import horovod.torch as hvd

        model.to(memory_format=torch.contiguous_format)  # it takes no other
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())
    from mpi4py import MPI as mpi

    def allreduce(*_: object) -> None:
        gradients = [parameter.grad for parameter in model.parameters()]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / ranks.size
        mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, flat.numpy())
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients])):
            gradient.copy_(mean.view(gradient.shape))

    optimizer.register_step_pre_hook(allreduce)
    return model, optimizer


def train(
    name: str, way: tuple[Wrap | None, int, int], data: fashion.Data, ranks: Transport, busy: bool
) -> dict[str, float]:
    wrap, warm, timed = way
    model, generator = fashion.seeded_model(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    if name == STOCK:
        model, optimizer = synchronous(model, optimizer, ranks)
    elif wrap is not None:
        optimizer = wrap(optimizer, transport=ranks)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, warm + timed)
    images, labels = data["train"]
    ranks.allreduce(torch.zeros(1), "together").wait()
    for step, batch in zip(range(warm + timed), fashion.batches(len(images), EPOCHS, generator)):
        if step == warm:
            start = time.perf_counter()
        ends = time.perf_counter() + (0 if busy else STEP_MS / 1e3)
        mine = batch[ranks.rank :: ranks.size].repeat(8 if busy else 1)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(fashion.normalise(images[mine])), labels[mine])
        time.sleep(max(0, ends - time.perf_counter()))
        loss.backward()
        optimizer.step()
        schedule.step()
        if ranks.rank == 0 and step % 500 == 499:
            print(f"step {step + 1}, {time.perf_counter() - start:.0f} s", file=sys.stderr)
    step_ms = 1e3 * (time.perf_counter() - start) / timed
    if hasattr(optimizer, "drain"):
        optimizer.drain(model)
    own = torch.tensor([step_ms, fashion.accuracy(model, data, ranks)], dtype=torch.float64)
    means = ranks.allreduce(own, "score").wait() / ranks.size
    return dict(zip(("step_ms", "accuracy"), means.tolist()))


def work(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    ranks, data = connect(arguments.transport, arguments.store), fashion.load()
    ways = RING if arguments.what == "ring" else DELAYED
    for name in arguments.only or ways:
        way = ways[name]
        if arguments.what == "accuracy" and name != ALONE:
            way = way[0], way[1], EPOCHS * (len(data["train"][0]) // fashion.BATCH) - way[1]
        result = train(name, way, data, ranks, arguments.busy)
        if ranks.rank == 0:
            print(json.dumps({"way": name, **result}), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


def launch(ranks: int, link: tuple[float, str], *more: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", "benchmarks.latency", *sys.argv[1:], *more]
        output = network.run(ranks, *link, [*worker, "--store", f"{folder}/store"])
    return list(map(json.loads, output.splitlines()))


def measure(arguments: argparse.Namespace) -> None:
    if arguments.what == "ring":
        cases = {f"{n} ranks, {name}": (n, link) for name, link in LINKS.items() for n in (4, 8)}
    else:
        (alone,) = launch(4, (0, "none"), "--only", ALONE)
        cases = {"busy" if arguments.busy else "padded": (4, (5 * alone["step_ms"], "none"))}
    for case, (ranks, link) in cases.items():
        for run in launch(ranks, link):
            labels = {"what": arguments.what, "transport": arguments.transport, "case": case}
            fashion.record(RESULTS, {**labels, **run})


def report() -> None:
    from matplotlib import pyplot

    tables: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for run in map(json.loads, RESULTS.read_text().splitlines()):  # a later run replaces an earlier
        tables[run["what"]][f"{run['transport']}, {run['case']}"][run["way"]] = run["step_ms"]
    figure, sides = pyplot.subplots(2, figsize=(10, 7), layout="constrained")
    titles = "4 ranks, and a round trip of 5 steps", "A ring against allreduce"
    for axes, title, what, ways in zip(sides, titles, ("delayed", "ring"), (DELAYED, RING)):
        cases = tables[what]
        print("\n| ms a step | " + " | ".join(cases) + " |\n" + "|---" * len(cases) + "|---|")
        for i, way in enumerate(ways):
            times = [case.get(way, math.nan) for case in cases.values()]
            print(f"| {way} | " + " | ".join(f"{t:.1f}" if t > 0 else "" for t in times) + " |")
            places = [j + (i + 0.5) / (len(ways) + 1) - 0.43 for j in range(len(cases))]
            axes.bar(places, times, 1 / (len(ways) + 1), label=way)
        axes.set_xticks(range(len(cases)), [name.replace(", ", "\n") for name in cases], fontsize=8)
        axes.set(title=title, ylabel="ms a step", yscale="log", ylim=(20, None))
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig("docs/latency.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["delayed", "ring", "accuracy", "report"])
    parser.add_argument("--transport", choices=["mpi", "gloo", "horovod"], default="mpi")
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--only", nargs="+", help="the names of some ways of training")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.what == "report":
        report()
    else:
        work(arguments) if arguments.store else measure(arguments)
