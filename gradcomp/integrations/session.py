"""Follows an optimizer through backward, synchronize and step, whichever framework drives it."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradcomp.engine import Engine, Outcome
from gradcomp.integrations import sgd
from gradcomp.integrations.loss_scale import LossScale
from gradcomp.integrations.parameters import Parameters
from gradcomp.methods import Method
from gradcomp.transports import Transport

Closure = Callable[[], Any]


class _Mark(NamedTuple):
    """A gradient as it once was."""

    tensor: weakref.ref[Tensor]
    version: int

    def writes_since(self, gradient: Tensor | None) -> int | None:
        """None if `gradient` is another tensor altogether."""
        if gradient is None or gradient is not self.tensor():
            return None
        return gradient._version - self.version


def _mark(gradient: Tensor) -> _Mark:
    return _Mark(weakref.ref(gradient), gradient._version)


class Session:
    """What is in `.grad` at `synchronize` is exchanged, and `step` makes that exchange count."""

    def __init__(
        self,
        method: Method,
        transport: Transport,
        optimizer: Optimizer,
        optimizer_class: type[Optimizer],
        names: Mapping[Tensor, str],
        sums: bool,
    ) -> None:
        self._optimizer, self._is_sgd = optimizer, sgd.is_sgd(optimizer_class)
        self._scale = LossScale(method.scaler, optimizer)
        self.parameters = Parameters(optimizer, names, self._scale, self._is_sgd, sums)
        self._engine = Engine(method, self.parameters, transport)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._sends_early = True
        self._finished: dict[Tensor, _Mark] = {}  # gradients as backward left them
        self._results: dict[Tensor, _Mark] = {}  # gradients as the untaken exchange left them
        self._stateful: set[str] = set()  # those among them that depend on state
        self._outcome: Outcome | None = None
        self._exchanged_unscaled = False
        self._exchanged_twice: str | None = None

    def ready(self, parameter: Tensor) -> None:
        """Backward has finished this parameter's gradient."""
        name = self.parameters.name_of.get(parameter)
        if name is None or parameter.grad is None:
            return
        with self._lock:
            self._outcome = None
            self._finished.setdefault(parameter, _mark(parameter.grad))
            if self._sends_early:
                self._engine.ready(name)

    def synchronize(self, passes: Mapping[Tensor, int]) -> None:
        """Completes the exchange, given how many backward passes each parameter has seen since the
        last one. It does nothing if there were none, and the last results are still in place.
        """
        writes = {p: mark.writes_since(p.grad) for p, mark in self._results.items()}
        if self._outcome is not None and not passes and None not in writes.values():
            return
        parameters = self.parameters
        # A result that only backward has written to since was never zeroed.
        kept = (parameters.name_of[p] for p, count in writes.items() if count == passes.get(p, 0))
        self._exchanged_twice = next((name for name in kept if name in self._stateful), None)

        # A loop that edits gradients before this call, as clipping does, is waited for from now on.
        self._exchanged_unscaled = self._scale.is_taken_out()  # an edit that leaves no mark
        edited = self._exchanged_unscaled or any(
            mark.writes_since(p.grad) != 0 for p, mark in self._finished.items()
        )
        parameters.outdated = edited and self._sends_early
        self._sends_early, self._finished = not edited, {}
        self._outcome, self._results = None, {}

        self._outcome = outcome = self._engine.finish()
        for name, result in outcome.replaced.items():
            parameters.by_name[name].grad = _like(parameters.by_name[name], result)
        self._results = {p: _mark(p.grad) for p in parameters.name_of if p.grad is not None}
        self._stateful = self._engine.stateful()

    def before_scaler_step(self, scaler: GradScaler) -> None:
        """Call it after `synchronize`, so that every rank's scaler takes the same decision."""
        self._scale.learn_owner(scaler)
        if self._outcome is not None and not self._outcome.finite:
            self._scale.report_overflow(scaler)
            self.discard()

    def discard(self) -> None:
        """The last exchange will not be stepped."""
        self._engine.drop()
        self._outcome, self._results = None, {}

    def step(self, step: Callable[..., Any], closure: Closure | None) -> Any:
        """Runs the optimizer's own `step`. A closure must leave the gradients synchronized."""
        hidden: dict[Tensor, Tensor] = {}

        # SGD calls its closure after the user's step hooks, which should see every gradient.
        def evaluate() -> Any:
            loss = closure() if closure else None
            hidden.update(self._undo_momentum())
            return loss

        try:
            if closure or self._is_sgd:
                loss = step(evaluate)
            else:
                evaluate()
                loss = step()
        finally:
            for parameter, gradient in hidden.items():
                parameter.grad = gradient
        if self._outcome is not None:
            self._engine.commit(self._scale_correction())
            self.discard()
        return loss

    @torch.no_grad()
    def _undo_momentum(self) -> dict[Tensor, Tensor]:
        """Makes momentum that is in the gradients count once. Returns those it took from SGD."""
        if self._outcome is None:
            return {}
        if self._exchanged_twice is not None:
            raise RuntimeError(
                f"the gradient of {self._exchanged_twice!r} was synchronized, added to and "
                "synchronized again, which would lose what compression held back; to accumulate, "
                "set backward_passes_per_step and synchronize once"
            )
        by_name = self.parameters.by_name
        applied = {by_name[name]: rule for name, rule in self._outcome.momentum.items()}
        stepped = sgd.step_with_momentum_applied(self._optimizer, applied) if self._is_sgd else {}
        for parameter, rule in applied.items():
            if parameter in stepped:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.div_(rule.shrink)
        return stepped

    def _scale_correction(self) -> float:
        """1, unless the exchange assumed a scaler that has turned out to be another's."""
        assumed = self.parameters.assumed_scale
        if assumed is None:
            return 1.0
        owner = self._scale.learn_owner()
        return assumed / (owner.get_scale() if owner and not self._exchanged_unscaled else 1.0)


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers need a dense gradient to have its parameter's strides."""
    if gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
