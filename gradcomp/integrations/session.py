"""Follows an optimizer through backward, synchronize and step, whichever framework drives it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradcomp.engine import Engine, Outcome
from gradcomp.integrations import sgd
from gradcomp.integrations.loss_scale import LossScale
from gradcomp.integrations.marks import Mark, Results
from gradcomp.integrations.parameters import Parameters
from gradcomp.methods import Method
from gradcomp.transports import Transport

Closure = Callable[[], Any]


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
        self._is_sgd, self._stepper = sgd.is_sgd(optimizer_class), sgd.MomentumStepper(optimizer)
        self._scale = LossScale(method.scaler, optimizer)
        self.parameters = Parameters(optimizer, names, self._scale, self._is_sgd, sums)
        self._engine = Engine(method, self.parameters, transport)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._sends_early = True
        self._finished: dict[Tensor, Mark] = {}  # gradients as backward left them
        self._results = Results()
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
            self._finished.setdefault(parameter, Mark.of(parameter.grad))
            if self._sends_early:
                self._engine.ready(name)

    def synchronize(self, passes: Mapping[Tensor, int]) -> None:
        """Completes the exchange, given how many backward passes each parameter has seen since the
        last one. It does nothing if there were none, and the last results are still in place.
        """
        if self._outcome is not None and not passes and self._results.stand():
            return
        parameters = self.parameters
        reused = self._results.reused(passes)
        self._exchanged_twice = None if reused is None else parameters.name_of[reused]

        # A loop that edits gradients before this call, as clipping does, is waited for from now on.
        self._scale.notice_wrapper()
        self._exchanged_unscaled = self._scale.is_taken_out()  # an edit that leaves no mark
        edited = self._exchanged_unscaled or any(
            mark.writes_since(p.grad) != 0 for p, mark in self._finished.items()
        )
        parameters.outdated = edited and self._sends_early
        self._sends_early, self._finished = not edited, {}
        self._forget()

        self._outcome = outcome = self._engine.finish()
        for name, result in outcome.replaced.items():
            parameters.by_name[name].grad = _like(parameters.by_name[name], result)
        stateful = {parameters.by_name[name] for name in self._engine.stateful()}
        self._results = Results(parameters.name_of, stateful)

    def before_scaler_step(self, scaler: GradScaler) -> None:
        """Call it after `synchronize`, so that every rank's scaler takes the same decision."""
        self._scale.learn_owner(scaler)
        if self._outcome is not None and not self._outcome.finite:
            self._scale.report_overflow(scaler)
            self.discard()

    def discard(self) -> None:
        """The last exchange will not be stepped."""
        self._engine.drop()
        self._forget()

    def _forget(self) -> None:
        self._results.close()
        self._outcome, self._results = None, Results()

    def step(self, step: Callable[..., Any], closure: Closure | None) -> Any:
        """Runs the optimizer's own `step`. A closure must leave the gradients synchronized."""
        hidden: dict[Tensor, Tensor] = {}
        self._scale.notice_wrapper()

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
                f"the gradient of {self._exchanged_twice!r} was synchronized, added to or "
                "replaced, and synchronized again, which would lose what compression held back; "
                "to accumulate, set backward_passes_per_step; to replace a result, step under "
                "skip_synchronize(); to discard one, call the optimizer's zero_grad()"
            )
        by_name = self.parameters.by_name
        applied = {by_name[name]: rule for name, rule in self._outcome.momentum.items()}
        stepped = self._stepper.step(applied) if self._is_sgd else {}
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
