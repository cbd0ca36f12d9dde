"""The time that each way of averaging adds to a training step, on 2 ranks and a slow link.

python -m benchmarks.end_to_end [--rate 2gbit] [--horovod] [--thin]

Horovod has a run of its own, since its thread never rests and would slow the other ways in.
It throttles the loopback of a network namespace of its own, and needs iproute2.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import gradcomp

VOCABULARY, TOKENS = 256, 64
# 19.2M parameters in 75 tensors, or 1M in 963.
WIDTH, LAYERS = (32, 80) if "--thin" in sys.argv else (512, 6)
WARM, ROUNDS, STEPS_A_ROUND = 3, 10, 3  # all take turns, so that noise falls on all alike

Run = tuple[nn.Module, torch.optim.Optimizer]
METHODS: dict[str, Callable[[], gradcomp.Method]] = {
    "Dense": gradcomp.Dense,
    "DGC after its ramp": lambda: gradcomp.DGC(warmup_steps=0),
    "PowerSGD": gradcomp.PowerSGD,
}


def make_model() -> nn.Module:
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


def plain_ddp(hook: Callable | None = None, state: object = None, **options: int) -> Run:
    model = nn.parallel.DistributedDataParallel(make_model(), **options)
    if hook is not None:
        model.register_comm_hook(state, hook)
    return model, sgd(model)


def peers() -> Iterator[tuple[str, Run]]:
    model = make_model()
    yield "No communication", (model, sgd(model))
    yield "DDP, dense", plain_ddp()
    yield "DDP, fp16 hook", plain_ddp(default_hooks.fp16_compress_hook)
    for rank in (1, 4):
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        # One bucket, since with several this hook hangs on Gloo.
        run = plain_ddp(powerSGD_hook.powerSGD_hook, state, bucket_cap_mb=1000)
        yield f"DDP, PowerSGD hook, rank {rank}", run


def through_horovod() -> Iterator[tuple[str, Run]]:
    import horovod.torch as hvd

    hvd.init()
    methods = {**METHODS, "TopK": gradcomp.TopK, "DGC in its first 50 steps": gradcomp.DGC}
    compressions = {"dense": hvd.Compression.none, "fp16": hvd.Compression.fp16}
    compressions |= {f"gradcomp's {name}": make() for name, make in methods.items()}
    for name, compression in compressions.items():
        model = make_model()
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), compression)
        yield f"Horovod, {name}", (model, optimizer)


def through_ddp_and_mpi() -> Iterator[tuple[str, Run]]:
    from mpi4py import MPI

    for name, make in METHODS.items():
        run = plain_ddp()
        gradcomp.register_ddp_hook(*run, make())
        yield f"DDP, gradcomp's {name}", run

    def allreduce_in_place(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in optimizer.param_groups[0]["params"]:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= MPI.COMM_WORLD.size

    model = make_model()
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(allreduce_in_place)
    yield "MPI, dense", (model, optimizer)
    for name, make in METHODS.items():
        model = make_model()
        optimizer = gradcomp.DistributedOptimizer(sgd(model), make(), gradcomp.transports.MPI())
        yield f"MPI, gradcomp's {name}", (model, optimizer)


def measure(store: str, horovod: bool) -> None:
    torch.set_num_threads(1)
    rank = int(os.environ["HOROVOD_RANK" if horovod else "OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    runs = dict(peers()) | dict(through_horovod() if horovod else through_ddp_and_mpi())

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


def launch(rate: str, horovod: bool) -> int:
    throttle = 'tc qdisc add dev lo root tbf rate "$0" burst 512kb latency 100ms'
    script = f'ip link set lo up && {"true" if rate == "none" else throttle} && exec "$@"'
    namespace = ["unshare", "--net", "--map-root-user", "sh", "-c", script, rate]
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    launcher += ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
    if horovod:
        launcher = [str(Path(sys.executable).with_name("horovodrun")), "-np", "2", "--gloo"]
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", "benchmarks.end_to_end", "--store", f"{folder}/store"]
        worker += sys.argv[1:]
        environment = ["env", "GLOO_SOCKET_IFNAME=lo"]
        return subprocess.call([*namespace, *environment, *launcher, *worker], timeout=1800)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="2gbit", help="in tc's spelling, or none")
    parser.add_argument("--horovod", action="store_true", help="in place of DDP and MPI")
    parser.add_argument("--thin", action="store_true", help="a model of many small tensors")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.store:
        measure(arguments.store, arguments.horovod)
    else:
        sys.exit(launch(arguments.rate, arguments.horovod))
