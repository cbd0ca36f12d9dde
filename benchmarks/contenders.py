"""PyTorch's own ways to average under DDP, and how contenders are started and timed."""

import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks import network
from benchmarks.tasks import Task

_TURNS = 20


def plain_ddp(
    task: Task, hook: Callable | None = None, state: object = None, **options: int
) -> Task:
    model = DistributedDataParallel(task[0], **options)
    if hook is not None:
        model.register_comm_hook(state, hook)
    return model, *task[1:]


def powersgd_hook(rank: int, task: Task) -> Task:
    """It starts as early as it can, and has one bucket, since with several it hangs on Gloo."""
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
    return plain_ddp(task, powerSGD_hook.powerSGD_hook, state, bucket_cap_mb=1000)


PEERS: dict[str, Callable[[Task], Task]] = {
    "dense": plain_ddp,
    "fp16 hook": partial(plain_ddp, hook=default_hooks.fp16_compress_hook),
    "PowerSGD hook, rank 1": partial(powersgd_hook, 1),
    "PowerSGD hook, rank 4": partial(powersgd_hook, 4),
}


def median_steps(runs: Mapping[str, Task], seconds: float, warm: int = 5) -> dict[str, float]:
    """Each run's median step in ms. They take turns, so that noise falls on all alike, and each is
    given about `seconds` after its `warm` steps.
    """

    def timed(run: Task, steps: int) -> list[float]:
        (model, inputs, optimizer), times = run, []
        dist.barrier()
        for _ in range(steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            output = model(inputs).flatten(0, -2)
            labels = torch.randint(output.shape[1], output.shape[:1])
            nn.functional.cross_entropy(output, labels).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
        return times

    for *_, optimizer in runs.values():  # the labels are random, and must not kill the units
        for group in optimizer.param_groups:
            group["lr"] /= 100
    paces = torch.tensor([timed(run, warm)[-1] for run in runs.values()])
    dist.broadcast(paces, 0)
    counts = [max(3, round(seconds / pace)) for pace in paces.tolist()]
    times: dict[str, list[float]] = {name: [] for name in runs}
    order, chance = list(zip(runs.items(), counts)), random.Random(0)
    for turn in range(_TURNS):
        chance.shuffle(order)  # each leaves the caches and the allocator in its own state
        for (name, run), count in order:
            times[name] += timed(run, count * (turn + 1) // _TURNS - count * turn // _TURNS)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def launch(module: str, rate: str, options: list[str], round_trip_ms: float = 0) -> None:
    """Runs `module` as two ranks, with this program's options, then `options` and --store."""
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, "-m", module, *sys.argv[1:], *options]
        print(
            network.run_pair(rate, [*worker, "--store", f"{folder}/store"], round_trip_ms), end=""
        )


def connect(store: str) -> None:
    """Two ranks of one thread, which mpirun or horovodrun has started, meet in the file `store`."""
    torch.set_num_threads(1)
    # Once malloc has freed a block this large it reuses its memory, which makes steps a third
    # shorter. That must not happen between one measurement and the next.
    torch.empty(30 << 20, dtype=torch.uint8)
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
