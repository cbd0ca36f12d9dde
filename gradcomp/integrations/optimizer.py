"""`DistributedOptimizer`, for ranks that have neither Horovod's optimizer nor DDP."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradcomp.integrations import hooks
from gradcomp.integrations.broadcast import broadcast_parameters
from gradcomp.integrations.loss_scale import scaler_step_in_progress
from gradcomp.integrations.session import Closure, Session
from gradcomp.integrations.wrapper import OptimizerWrapper, names_of
from gradcomp.methods import Method, arguments
from gradcomp.methods.base import check_method
from gradcomp.transports import Transport
from gradcomp.transports.detect import chosen
from gradcomp.transports.launcher import is_elastic_horovod


class DistributedOptimizer(OptimizerWrapper):
    """Averages gradients over the ranks before each step. All ranks must make it together.

    It starts by copying rank 0's parameters to the others.

    Args:
        optimizer: Any torch optimizer. Its state and parameter groups are this one's.
        compression: A method, such as `gradcomp.DGC()`.
        transport: By default whichever of Horovod, torch.distributed and MPI is running.
        named_parameters: `model.named_parameters()`, for `PerLayer`, statistics and errors.
        backward_passes_per_step: In which pass buckets start to leave. Any number of passes gives
            the right result, but a wrong one here loses the overlap with backward.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        compression: Method,
        transport: Transport | None = None,
        *,
        named_parameters: Iterable[tuple[str, Tensor]] | None = None,
        backward_passes_per_step: int = 1,
    ) -> None:
        check_method(compression)
        self._full = arguments.count("backward_passes_per_step", backward_passes_per_step, least=1)
        if is_elastic_horovod():
            raise RuntimeError("under elastic Horovod, use hvd.DistributedOptimizer")
        super().__init__(optimizer)
        inner, transport = self._inner, chosen(transport)
        self._passes: dict[Tensor, int] = {}
        self._synchronizes = True
        names = names_of(named_parameters or ())
        self._session = session = Session(compression, transport, self, type(inner), names)
        try:
            broadcast_parameters(session.parameters.by_name, transport=transport)
        except ValueError:
            session.close()
            raise
        vars(inner)["_gradcomp"] = self.synchronize  # keeps this alive, if only `inner` is kept
        self._hooks = hooks.GradientHooks(self._count)
        self._hooks.watch(session.parameters.name_of)
        hooks.follow_steps(inner, session, self._synchronize_for_step)

    def synchronize(self) -> None:
        """Puts the mean in `.grad` now, as clipping needs. `step` does not exchange it again."""
        passes, self._passes = self._passes, {}
        self._session.synchronize(passes)
        self._hooks.watch(self._session.parameters.name_of)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a step after `synchronize` whose results were replaced by other tensors."""
        self._synchronizes = False
        try:
            yield
        finally:
            self._synchronizes = True

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        if closure is not None:
            return self.optimizer.step(closure, **options)
        self._synchronize_for_step()  # before any wrapper or hook can look at a gradient
        with self.skip_synchronize() if self._synchronizes else contextlib.nullcontext():
            return self.optimizer.step(**options)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._passes.clear()
        self._session.discard()
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler.step asks this before it looks at any gradient. Were they still this rank's
        # own, one rank could skip the step and leave the others waiting.
        if call := scaler_step_in_progress():
            self._synchronize_for_step()
            self._session.before_scaler_step(call.scaler)
        return False

    def _count(self, parameter: Tensor) -> None:
        self._passes[parameter] = passes = self._passes.get(parameter, 0) + 1
        if passes >= self._full:
            self._session.ready(parameter)

    def _synchronize_for_step(self) -> None:
        if self._synchronizes or self._passes:
            self.synchronize()
