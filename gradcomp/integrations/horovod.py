"""Takes over the exchange of one hvd.DistributedOptimizer. All use of its private names is here.

Horovod sums whatever `compress` returns, which cannot carry indices. So the first `compress` finds
the optimizer that called it, hands Horovod an empty placeholder, and reroutes that optimizer to a
`Session`. Horovod makes a new class for each optimizer, so changing that class affects no other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import horovod
import horovod.torch as hvd
import torch
from torch import Tensor

from gradcomp import transports
from gradcomp.engine import gather_json
from gradcomp.integrations import elastic
from gradcomp.integrations.broadcast import broadcast_parameters
from gradcomp.integrations.loss_scale import scaler_step_in_progress
from gradcomp.integrations.session import Closure, Session
from gradcomp.methods import Method
from gradcomp.transports.launcher import is_elastic_horovod

_KNOWN_VERSION = "0.28."
_PRIVATE_NAMES = (
    "_allreduce_delay",
    "_allreduce_grad_async",
    "_groups",
    "_handles",
    "_make_hook",
    "_parameter_names",
    "_requires_update",
    "_should_synchronize",
    "_synchronized",
)
_OURS = object()  # stands in Horovod's table where it expects the handle of an allreduce


def take_over(method: Method) -> Tensor:
    """Call it from `compress`. Returns the placeholder."""
    frames = list(_optimizer_frames(sys._getframe()))
    if not frames:
        raise TypeError(
            f"{type(method).__name__} works as the compression= of hvd.DistributedOptimizer; "
            "to average tensors yourself, call gradcomp.average_(tensors, method)"
        )
    optimizer = frames[0].f_locals["self"]
    if not hasattr(optimizer, "_gradcomp"):  # a group calls `compress` once for each member
        _check(optimizer)
        optimizer._gradcomp = binding = _Binding(method, optimizer)
        if any(frame.f_code.co_name == "synchronize" for frame in frames):
            _forget_filled_gradient(optimizer, frames[0].f_locals["p"])
            optimizer._handles = _Interrupter(optimizer._handles, binding.synchronize)
    return _placeholder()


class _Binding:
    def __init__(self, method: Method, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._hooked: set[Tensor] = set(optimizer._requires_update)
        self._placeholders_settled = False
        horovod_class = type(optimizer)
        users_class = horovod_class.__base__
        assert users_class is not None
        self.session = Session(
            method,
            transports.Horovod(optimizer.process_set),
            optimizer,
            users_class,
            optimizer._parameter_names,
            sums=optimizer.op == hvd.Sum,
        )
        optimizer._groups = None  # buckets do their job
        horovod_class.__bases__ = (self._between(users_class),)
        horovod_class.synchronize = lambda _: self._synchronize_for(sys._getframe(1))
        horovod_class._allreduce_grad_async = lambda _, parameter: self._ready(parameter)

    def _between(self, users_class: Any) -> type:
        """A class for Horovod's `super()` calls to pass through on their way to the user's."""
        binding, session = self, self.session

        class Compressed(users_class):  # type: ignore[misc]
            def step(self, closure: Closure | None = None) -> Any:
                return session.step(super().step, closure and binding._synchronizing(closure))

            def zero_grad(self, *args: Any, **kwargs: Any) -> None:
                session.discard()
                super().zero_grad(*args, **kwargs)

            @property
            def _step_supports_amp_scaling(self) -> bool:
                # GradScaler.step asks this before it looks at any gradient. Were they still this
                # rank's own, one rank could skip the step and leave the others waiting.
                if call := scaler_step_in_progress():
                    if self._should_synchronize or self._handles:
                        binding.synchronize_unasked()
                    session.before_scaler_step(call.scaler)
                return False

        return Compressed

    def _reset(self) -> None:
        self._placeholders_settled = False  # a new worker has some of its own
        self.session.reset()

    def _ready(self, parameter: Tensor) -> tuple[object, None]:
        self.session.ready(parameter)
        return _OURS, None

    def _synchronizing(self, closure: Closure) -> Closure:
        def evaluate() -> Any:
            loss = closure()
            self.synchronize_unasked()
            return loss

        return evaluate

    def _synchronize_for(self, caller: FrameType) -> None:
        # Horovod's step synchronizes before its closure has made the gradients.
        early = _is_horovods(caller) and caller.f_locals.get("closure") is not None
        if not early or self._optimizer._handles:
            self.synchronize()

    def synchronize_unasked(self) -> None:
        self.synchronize()
        self._optimizer._synchronized = False  # or Horovod warns the user of a second call

    def synchronize(self) -> None:
        optimizer = self._optimizer
        elastic.follow(self.session.engine, self._reset)
        handles, optimizer._handles = optimizer._handles, {}
        if not self._placeholders_settled:
            self._placeholders_settled = True
            _settle_placeholders(optimizer, handles)
            if is_elastic_horovod():
                # Horovod syncs a new worker's weights, and then lets a dummy step decay them.
                parameters, transport = self.session.parameters, self.session.engine.transport
                broadcast_parameters(parameters.by_name, transport=transport)
        delays, full = optimizer._allreduce_delay, optimizer.backward_passes_per_step
        passes = {parameter: full - delay for parameter, delay in delays.items() if delay != full}
        delays.update(dict.fromkeys(passes, full))
        self.session.synchronize(passes)
        optimizer._synchronized = True

        # Horovod hooks only what was trainable when it was made.
        for parameter in self.session.parameters.name_of.keys() - self._hooked:
            if parameter.requires_grad:
                self._hooked.add(parameter)
                delays[parameter] = full
                parameter.register_post_accumulate_grad_hook(optimizer._make_hook(parameter))


class _Interrupter(dict[Any, Any]):
    """Horovod's table of handles, for when its own `synchronize` is already running.

    That goes on to loop over `items()`, so ours runs there and leaves it nothing to do.
    """

    def __init__(self, handles: dict[Any, Any], synchronize: Callable[[], None]) -> None:
        super().__init__(handles)
        self._synchronize = synchronize

    def items(self) -> Any:
        self._synchronize()
        return ()


def _forget_filled_gradient(optimizer: Any, parameter: Any) -> None:
    """Horovod has just put zeros in place of a missing gradient, which would count as a use."""
    if parameter not in optimizer._handles and not parameter.grad.to_dense().any():
        parameter.grad = None


def _settle_placeholders(optimizer: Any, handles: dict[Any, Any]) -> None:
    """Ends the collectives that Horovod started before it was rerouted.

    Which these are depends on each rank's order of hooks, so ranks compare lists, and each joins
    those that it lacks with empty tensors.
    """
    names = optimizer._parameter_names
    mine: dict[tuple[Any, ...], Any] = {}
    for key, (handle, _) in dict.items(handles):
        if isinstance(key, tuple):
            mine["group", names[key[0]], len(key)] = handle
        elif callable(handle):
            dtype = str(key.dtype).removeprefix("torch.")
            mine[("sparse", names[key], dtype, key.grad.sparse_dim(), *key.shape)] = handle
        elif isinstance(handle, int):
            mine["single", names[key]] = handle
    for theirs in gather_json(transports.Horovod(optimizer.process_set), list(mine)):
        for started in map(tuple, theirs):
            if started not in mine:
                mine[started] = _join(optimizer, *started)
    for handle in mine.values():
        handle() if callable(handle) else hvd.synchronize(handle)


def _join(optimizer: Any, kind: str, name: str, *details: Any) -> Any:
    """Starts the collective that Horovod's optimizer would have, with nothing in it."""
    options = {"name": name, "op": optimizer.op, "process_set": optimizer.process_set}
    if kind == "group":
        return hvd.grouped_allreduce_async_([_placeholder() for _ in range(*details)], **options)
    if kind == "sparse":
        dtype, sparse_dim, *shape = details
        device = optimizer.param_groups[0]["params"][0].device
        nothing = torch.empty(0, dtype=getattr(torch, dtype), device=device).to_sparse()
        nothing.sparse_resize_and_clear_(shape, sparse_dim, len(shape) - sparse_dim)
        return hvd.sparse_allreduce_async(nothing, **options)
    factor = optimizer.gradient_predivide_factor
    return hvd.allreduce_async_(
        _placeholder(), prescale_factor=1 / factor, postscale_factor=factor, **options
    )


def _placeholder() -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


def _optimizer_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The calls of Horovod's optimizer that led here, innermost first."""
    while frame is not None:
        if _is_horovods(frame) and "self" in frame.f_locals:
            yield frame
            if frame.f_code.co_name in ("hook", "synchronize"):
                return
        frame = frame.f_back


def _is_horovods(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "horovod.torch.optimizer"


def _check(optimizer: Any) -> None:
    if hasattr(optimizer, "_starting_models"):
        raise ValueError(
            "op=hvd.Adasum combines whole updates, which gradcomp cannot compress; "
            "use hvd.Average or hvd.Sum"
        )
    missing = [name for name in _PRIVATE_NAMES if not hasattr(optimizer, name)]
    if missing or not horovod.__version__.startswith(_KNOWN_VERSION):
        lacks = f", whose optimizer lacks {', '.join(missing)}" if missing else ""
        raise RuntimeError(
            f"gradcomp knows Horovod {_KNOWN_VERSION}x, and this is {horovod.__version__}{lacks}; "
            "`python -m gradcomp install-horovod` builds the right one"
        )
    if optimizer.op not in (hvd.Average, hvd.Sum):
        raise ValueError("gradcomp needs op=hvd.Average or op=hvd.Sum")
