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
from gradcomp.integrations.own_gradients import OwnGradients
from gradcomp.integrations.parameters import Parameters
from gradcomp.methods import Method
from gradcomp.transports import Transport

Closure = Callable[[], Any]


class Session:
    """What is in `.grad` at `synchronize` is exchanged, and `step` makes that exchange count.

    Args:
        only: Picks the optimizer's parameters that it exchanges.
        rewinds: Whether it keeps this rank's own gradients, for `rewind`. A plain mean needs none.
    """

    def __init__(
        self,
        method: Method,
        transport: Transport,
        optimizer: Optimizer,
        optimizer_class: type[Optimizer],
        names: Mapping[Tensor, str],
        sums: bool = False,
        only: Callable[[Tensor], bool] | None = None,
        rewinds: bool = False,
    ) -> None:
        self._is_sgd, self._stepper = sgd.is_sgd(optimizer_class), sgd.MomentumStepper(optimizer)
        self._scale = LossScale(method.scaler, optimizer)
        self.parameters = Parameters(optimizer, names, self._scale, optimizer_class, sums, only)
        _retire_predecessors(method, self.parameters)
        self.engine = Engine(method, self.parameters, transport)
        self.parameters.keeps_copy, self._own = rewinds, OwnGradients()
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._sends_early = True
        self._finished: dict[Tensor, Mark] = {}  # gradients as backward left them
        self._results = Results()
        self._outcome: Outcome | None = None
        self._exchanged_unscaled = False
        self._exchanged_twice: str | None = None
        self._hidden: dict[Tensor, Tensor] = {}  # gradients that SGD must not see in this step

    @property
    def is_exchanged(self) -> bool:
        """Whether an exchange awaits its step."""
        return self._outcome is not None

    def ready(self, parameter: Tensor) -> None:
        """Backward has finished this parameter's gradient."""
        name, gradient = self.parameters.name_of.get(parameter), parameter.grad
        if name is None or gradient is None:
            return
        with self._lock:
            self._outcome = None
            self._finished.setdefault(parameter, Mark(gradient))
            if self._sends_early:
                self.engine.ready(name)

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

        self._own.forget()
        self._outcome = outcome = self.engine.finish(self._keep_own)
        for name, result in outcome.replaced.items():
            parameters.by_name[name].grad = _like(parameters.by_name[name], result)
        stateful = {parameters.by_name[name] for name in self.engine.stateful() | outcome.voted}
        self._results = Results(parameters.name_of, stateful)

    def rewind(self) -> bool:
        """Call it before a backward. Results that await their step give way to this rank's own
        gradients, which can be added to and exchanged afresh. Returns whether there were any.
        """
        outcome, self._outcome = self._outcome, None
        untouched = self._results.release() if outcome is not None and outcome.finite else []
        self._own.restore(untouched)
        return bool(untouched)

    def stand_by(self) -> None:
        """Takes part in the others' exchange with no gradient. Its engine may commit that."""
        self.discard()
        held = {parameter: parameter.grad for parameter in self.parameters.listed()}
        for parameter in held:
            parameter.grad = None
        self.synchronize({})
        for parameter, gradient in held.items():
            parameter.grad = gradient
        self._forget()

    def reset(self) -> None:
        """Forgets a backward that an error has cut short."""
        self._finished = {}
        self.discard()

    def close(self) -> None:
        self.discard()
        self.engine.close()

    def before_scaler_step(self, scaler: GradScaler) -> None:
        """Call it after `synchronize`, so that every rank's scaler takes the same decision."""
        self._scale.learn_owner(scaler)
        if self._outcome is not None and not self._outcome.finite:
            self._scale.report_overflow(scaler)
            self.discard()

    def discard(self) -> None:
        """The last exchange will not be stepped."""
        self.engine.drop()
        self._forget()

    def _keep_own(self) -> None:
        if self.parameters.keeps_copy:
            self._own.keep(self.parameters.listed())

    def _forget(self) -> None:
        self._results.close()
        self._outcome, self._results = None, Results()

    def step(self, step: Callable[..., Any], closure: Closure | None) -> Any:
        """Runs the optimizer's own `step`. A closure must leave the gradients synchronized."""
        try:
            closure = self.begin_step(closure)
            loss = step(closure) if closure else step()
        finally:
            self._show_gradients()
        self.end_step()
        return loss

    def begin_step(self, closure: Closure | None) -> Closure | None:
        """The closure to give the optimizer's step. It may be called again within that step."""
        self._scale.notice_wrapper()

        # SGD calls its closure after the user's step hooks, which should see every gradient.
        def evaluate() -> Any:
            loss = closure() if closure else None
            self._undo_momentum()
            return loss

        if closure or self._is_sgd:
            return evaluate
        evaluate()
        return None

    def end_step(self) -> None:
        self._show_gradients()
        if self._outcome is not None:
            # Gradients that were cleared before the step have not been used.
            if not self._results.are_gone():
                self.engine.commit(self._scale_correction())
            self.discard()

    def _show_gradients(self) -> None:
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden = {}

    @torch.no_grad()
    def _undo_momentum(self) -> None:
        """Makes momentum that is in the gradients count once."""
        if self._outcome is None:
            return
        if self._exchanged_twice is not None:
            raise RuntimeError(
                f"the gradient of {self._exchanged_twice!r} was synchronized, added to or "
                "replaced, and synchronized again, which would lose what compression held back; "
                "to accumulate, set backward_passes_per_step, or under DDP clip only before a "
                "step; to replace a result, step under skip_synchronize(); to discard one, call "
                "the optimizer's zero_grad()"
            )
        by_name = self.parameters.by_name
        applied = {by_name[name]: rule for name, rule in self._outcome.momentum.items()}
        self._outcome.momentum = {}
        stepped = self._stepper.step(applied) if self._is_sgd else {}
        self._hidden.update(stepped)
        for parameter, rule in applied.items():
            if parameter in stepped:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.div_(rule.shrink)

    def _scale_correction(self) -> float:
        """1, unless the exchange assumed a scaler that has turned out to be another's."""
        assumed = self.parameters.assumed_scale
        if assumed is None:
            return 1.0
        owner = self._scale.learn_owner()
        return assumed / (owner.get_scale() if owner and not self._exchanged_unscaled else 1.0)


def _retire_predecessors(method: Method, parameters: Parameters) -> None:
    """A checkpoint could not tell their state from that of a new optimizer of the same tensors."""
    for stream in list(method.streams):
        if (
            isinstance(stream, Engine)
            and isinstance(stream.source, Parameters)
            and stream.source.name_of.keys() == parameters.name_of.keys()
        ):
            stream.close()


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers need a dense gradient to have its parameter's strides."""
    if gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
