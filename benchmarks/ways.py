"""The ways in. Each takes a task, and gives it back ready to train on all ranks."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradcomp
from benchmarks.tasks import Task


def ddp(method: gradcomp.Method, task: Task) -> Task:
    model, inputs, optimizer = task
    model = DistributedDataParallel(model)
    gradcomp.register_ddp_hook(model, optimizer, method)
    return model, inputs, optimizer


def mpi(method: gradcomp.Method, task: Task) -> Task:
    model, inputs, optimizer = task
    transport = gradcomp.transports.MPI()
    return model, inputs, gradcomp.DistributedOptimizer(optimizer, method, transport)


def horovod(compression: object, task: Task) -> Task:
    import horovod.torch as hvd

    hvd.init()
    model, inputs, optimizer = task
    return model, inputs, hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)


def average(method: gradcomp.Method, task: Task) -> Task:
    """`average_` on Gloo, before each step."""
    model, _, optimizer = task
    transport = gradcomp.transports.TorchDistributed()
    optimizer.register_step_pre_hook(
        lambda *_: gradcomp.average_([p.grad for p in model.parameters()], method, transport)
    )
    return task


def barrier(task: Task) -> Task:
    """Sends one number, which is the least that keeps the ranks in step."""
    task[2].register_step_pre_hook(lambda *_: dist.all_reduce(torch.zeros(1)))
    return task


def mpi_in_place(task: Task) -> Task:
    """Without gradcomp."""
    from mpi4py import MPI

    def allreduce(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in optimizer.param_groups[0]["params"]:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= MPI.COMM_WORLD.size

    task[2].register_step_pre_hook(allreduce)
    return task
