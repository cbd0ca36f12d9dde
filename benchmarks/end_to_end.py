"""The time that each way of averaging adds to a training step, on 2 ranks and a slow link.

python -m benchmarks.end_to_end [--rate 2gbit]

It throttles the loopback of a network namespace of its own, and needs iproute2.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import gradcomp

VOCABULARY, WIDTH, LAYERS, TOKENS = 256, 512, 6, 64
WARM, ROUNDS, STEPS_A_ROUND = 3, 10, 3  # all take turns, so that noise falls on all alike

HOROVOD: dict[str, Callable[[], Any]] = {
    "Horovod, dense": lambda: hvd.Compression.none,
    "Horovod, fp16": lambda: hvd.Compression.fp16,
    "Horovod, gradcomp.Dense": gradcomp.Dense,
    "Horovod, gradcomp.TopK": gradcomp.TopK,
    "Horovod, gradcomp.DGC after its ramp": lambda: gradcomp.DGC(warmup_steps=0),
    "Horovod, gradcomp.DGC in its first 50 steps": gradcomp.DGC,
}


def make_model() -> nn.Module:
    """19.2M parameters."""
    torch.manual_seed(0)
    blocks = (
        nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0.0, batch_first=True)
        for _ in range(LAYERS)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def step_ms(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> list[float]:
    times = []
    dist.barrier()
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (1, TOKENS + 1))
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        optimizer.step()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def ddp_fp16() -> nn.Module:
    model = nn.parallel.DistributedDataParallel(make_model())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


def ddp_powersgd(rank: int) -> nn.Module:
    # One bucket, since with several this hook hangs on Gloo.
    model = nn.parallel.DistributedDataParallel(make_model(), bucket_cap_mb=1000)
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def measure(store: str, rank: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    hvd.init()
    others: dict[str, Callable[[], nn.Module]] = {
        "No communication": make_model,
        "DDP, dense": lambda: nn.parallel.DistributedDataParallel(make_model()),
        "DDP, fp16 hook": ddp_fp16,
        "DDP, PowerSGD hook, rank 1": lambda: ddp_powersgd(1),
        "DDP, PowerSGD hook, rank 4": lambda: ddp_powersgd(4),
    }
    models = {name: make() for name, make in others.items()}
    runs = {name: (model, sgd(model)) for name, model in models.items()}
    for name, compression in HOROVOD.items():
        model = make_model()
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), compression())
        runs[name] = model, optimizer

    torch.manual_seed(rank)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for steps in [WARM] + [STEPS_A_ROUND] * ROUNDS:
        for name, run in runs.items():
            times[name] += step_ms(*run, steps)
    medians = {name: statistics.median(each[WARM:]) for name, each in times.items()}
    if rank == 0:
        print("| Averaging | Step, ms | Added, ms |\n|---|---|---|")
        for name, ms in medians.items():
            print(f"| {name} | {ms:.0f} | {ms - medians['No communication']:.0f} |")
    dist.destroy_process_group()


def launch(rate: str) -> int:
    throttle = 'tc qdisc add dev lo root tbf rate "$0" burst 512kb latency 100ms'
    script = f'ip link set lo up && {"true" if rate == "none" else throttle} && exec "$@"'
    namespace = ["unshare", "--net", "--map-root-user", "sh", "-c", script, rate]
    launcher = [str(Path(sys.executable).with_name("horovodrun")), "-np", "2", "--gloo"]
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", "benchmarks.end_to_end", "--store", f"{folder}/store"]
        environment = ["env", "GLOO_SOCKET_IFNAME=lo"]
        return subprocess.call([*namespace, *environment, *launcher, *worker], timeout=1800)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="2gbit", help="in tc's spelling, or none")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.store:
        measure(arguments.store, int(os.environ["HOROVOD_RANK"]))
    else:
        sys.exit(launch(arguments.rate))
