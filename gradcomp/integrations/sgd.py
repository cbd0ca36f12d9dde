"""Reads torch.optim.SGD's momentum, and steps it without applying that momentum twice."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from gradcomp.protocol import Momentum


def is_sgd(optimizer_class: type[Optimizer]) -> bool:
    """A subclass with a step of its own, such as LARS, is some other optimizer."""
    return inspect.unwrap(optimizer_class.step) is inspect.unwrap(SGD.step)


def momentum_of(optimizer: Optimizer, group: Mapping[str, Any], parameter: Tensor) -> Momentum:
    beta = float(group["momentum"])
    if not beta:
        return Momentum()
    # SGD does not dampen a parameter's first gradient.
    dampened = group["dampening"] and "momentum_buffer" in optimizer.state.get(parameter, ())
    return Momentum(beta, bool(group["nesterov"]), float(group["dampening"]) if dampened else 0.0)


@torch.no_grad()
def step_with_momentum_applied(
    optimizer: Optimizer, applied: Mapping[Tensor, Momentum]
) -> dict[Tensor, Tensor]:
    """Steps the parameters whose gradients hold SGD's momentum already, and returns those
    gradients, which SGD itself must not see.

    Weight decay is never compressed, so it keeps its momentum in SGD's own buffer.
    """
    stepped: dict[Tensor, Tensor] = {}
    for group in optimizer.param_groups:
        batches: dict[Momentum, list[Tensor]] = defaultdict(list)
        for parameter in group["params"] if group["momentum"] else ():
            if parameter in applied and parameter.grad is not None:
                batches[applied[parameter]].append(parameter)
                stepped[parameter] = parameter.grad
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        for rule, parameters in batches.items():
            buffers = [_buffer(optimizer, parameter) for parameter in parameters]
            torch._foreach_mul_(buffers, rule.beta)
            if decay:
                torch._foreach_add_(buffers, parameters, alpha=decay * (1 - rule.dampening))
                if rule.nesterov:
                    torch._foreach_add_(parameters, parameters, alpha=-rate * decay)
            carried = rule.beta if rule.nesterov else 1.0
            torch._foreach_add_(parameters, buffers, alpha=-rate * carried)
            descent = rate if group["maximize"] else -rate
            updates = [stepped[parameter] for parameter in parameters]
            torch._foreach_add_(parameters, updates, alpha=descent / rule.shrink)
    return stepped


def _buffer(optimizer: Optimizer, parameter: Tensor) -> Tensor:
    # Made even with no weight decay: hvd.broadcast_optimizer_state hangs unless a rank that has
    # loaded this state has a buffer wherever a fresh rank does.
    state = optimizer.state[parameter]
    if state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    buffer: Tensor = state["momentum_buffer"]
    return buffer
