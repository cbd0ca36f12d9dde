"""Finds the GradScaler in use. All reliance on its private names is here."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from types import FrameType
from typing import Any, NamedTuple

from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from gradcomp.integrations import heap
from gradcomp.methods.base import ScalerChoice


class ScalerStep(NamedTuple):
    scaler: GradScaler
    optimizer: Any


def scaler_step_in_progress() -> ScalerStep | None:
    """The call of `GradScaler.step` that led here, if one did."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is GradScaler.step.__code__:
            return ScalerStep(frame.f_locals["self"], frame.f_locals["optimizer"])
        frame = frame.f_back
    return None


class LossScale:
    """The factor that is in the gradients of one optimizer, or of `average_` if there is none."""

    def __init__(self, choice: ScalerChoice, optimizer: Optimizer | None = None) -> None:
        self._choice, self._optimizer = choice, optimizer
        self._wrapper: Any = None
        self._unrelated: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        if choice is None and _ALIVE.scalers():
            gc.collect()  # a scaler that is garbage by now must not count

    def current(self) -> float:
        scalers = [scaler for scaler in self._active() if scaler not in self._unrelated]
        scales = {1.0 if self._has_unscaled(scaler) else scaler.get_scale() for scaler in scalers}
        # An optimizer's first step shows which scaler is its own. Nothing ever will for average_.
        if len(scales if self._optimizer else scalers) > 1:
            raise RuntimeError(
                f"{len(scalers)} GradScalers are in use; give the method scaler= with the one "
                "that scales these gradients, or scaler=False if none does"
            )
        return scales.pop() if scales else 1.0

    def notice_wrapper(self) -> None:
        """The scaler may know the optimizer only through something that steps it, as Lookahead."""
        if call := scaler_step_in_progress():
            self._wrapper = call.optimizer

    def is_taken_out(self) -> bool:
        """Whether `unscale_` has already been called."""
        return any(map(self._has_unscaled, self._active()))

    def learn_owner(self, known: GradScaler | None = None) -> GradScaler | None:
        """At the optimizer's step: the scaler that has handled it. Others no longer count."""
        if self._choice is not None:
            return self._choice or None
        active = self._active()
        owner = known or next((scaler for scaler in active if self._records(scaler)), None)
        self._unrelated = weakref.WeakSet(scaler for scaler in active if scaler is not owner)
        return owner

    def report_overflow(self, scaler: GradScaler) -> None:
        """Tells a scaler that has only checked this rank's gradients that another's overflowed."""
        for record in self._records(scaler):
            for found in record["found_inf_per_device"].values():
                found.fill_(1.0)

    def _active(self) -> list[GradScaler]:
        if self._choice is not None:
            return [self._choice] if self._choice else []
        return [s for s in _ALIVE.scalers() if s.is_enabled() and s._scale is not None]

    def _has_unscaled(self, scaler: GradScaler) -> bool:
        return any(record["stage"] is OptState.UNSCALED for record in self._records(scaler))

    def _records(self, scaler: GradScaler) -> list[dict[str, Any]]:
        """What the scaler has noted of this optimizer, or of any, since its last update."""
        records = getattr(scaler, "_per_optimizer_states", {})
        ours = id(self._optimizer), id(self._wrapper)
        return [r for key, r in records.items() if self._optimizer is None or key in ours]


class _Alive:
    """Every GradScaler in the process, held weakly.

    Searching the heap is too slow for every step. Each instance holds a reference to its class, so
    the search is repeated only when a class's reference count has moved, or a scaler has died.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: list[weakref.ref[GradScaler]] = []
        self._references = 0

    def scalers(self) -> list[GradScaler]:
        with self._lock:
            if self._references != _count_references() or not all(ref() for ref in self._found):
                self._found = [weakref.ref(scaler) for scaler in heap.instances_of(GradScaler)]
                self._references = _count_references()
            return [scaler for ref in self._found if (scaler := ref())]


def _count_references() -> int:
    return sum(map(sys.getrefcount, heap.classes_of(GradScaler)))


_ALIVE = _Alive()
