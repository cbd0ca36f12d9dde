"""Reads torch.optim.SGD's momentum, and steps it without applying that momentum twice."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from gradcomp.integrations.marks import Mark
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


class MomentumStepper:
    """Steps the parameters whose gradients hold SGD's momentum already.

    Weight decay is never compressed, so it keeps its momentum in SGD's own buffer.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._zero_buffers: dict[Tensor, Mark] = {}  # by parameter; these need not be read
        # hvd.broadcast_optimizer_state writes into what state_dict() gives it, and leaves no mark.
        optimizer.register_state_dict_pre_hook(lambda _: self._zero_buffers.clear())

    @torch.no_grad()
    def step(self, applied: Mapping[Tensor, Momentum]) -> dict[Tensor, Tensor]:
        """Returns the gradients that it used, which SGD itself must not see."""
        stepped: dict[Tensor, Tensor] = {}
        for parameter in self._zero_buffers.keys() - applied.keys():  # SGD steps these itself
            del self._zero_buffers[parameter]
        for group in self._optimizer.param_groups:
            batches: dict[tuple[Momentum, Tensor | None], list[Tensor]] = defaultdict(list)
            for parameter in group["params"] if group["momentum"] else ():
                if parameter in applied and parameter.grad is not None:
                    # Alone, a tensor stays in a CPU's cache. Together, they save a GPU launches.
                    alone = parameter if parameter.is_cpu else None
                    batches[applied[parameter], alone].append(parameter)
                    stepped[parameter] = parameter.grad
            rate, decay = float(group["lr"]), float(group["weight_decay"])
            descent = rate if group["maximize"] else -rate
            for (rule, _), parameters in batches.items():
                if decay or not all(map(self._has_zero_buffer, parameters)):
                    self._decay(parameters, rule, rate, decay)
                updates = [stepped[parameter] for parameter in parameters]
                torch._foreach_add_(parameters, updates, alpha=descent / rule.shrink)
        return stepped

    def _decay(self, parameters: list[Tensor], rule: Momentum, rate: float, decay: float) -> None:
        buffers = list(map(self._buffer, parameters))
        torch._foreach_mul_(buffers, rule.beta)
        if decay:
            torch._foreach_add_(buffers, parameters, alpha=decay * (1 - rule.dampening))
            if rule.nesterov:
                torch._foreach_add_(parameters, parameters, alpha=-rate * decay)
        carried = rule.beta if rule.nesterov else 1.0
        torch._foreach_add_(parameters, buffers, alpha=-rate * carried)

    def _buffer(self, parameter: Tensor) -> Tensor:
        # Made even with no weight decay: hvd.broadcast_optimizer_state hangs unless a rank that
        # has loaded this state has a buffer wherever a fresh rank does.
        state = self._optimizer.state[parameter]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        buffer: Tensor = state["momentum_buffer"]
        return buffer

    def _has_zero_buffer(self, parameter: Tensor) -> bool:
        buffer, known = self._buffer(parameter), self._zero_buffers.get(parameter)
        if known is None or known.writes_since(buffer) != 0:
            if not buffer.is_cpu or buffer.to_dense().any():  # looking would stall a GPU
                return False
            self._zero_buffers[parameter] = Mark(buffer)
        return True
