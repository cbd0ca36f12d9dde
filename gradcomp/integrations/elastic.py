"""Lets elastic Horovod commit and restore a method's state along with the model's."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradcomp.engine import Engine
from gradcomp.transports import Horovod
from gradcomp.transports.launcher import is_elastic_horovod


def follow(engine: Engine, on_reset: Callable[[], None] = lambda: None) -> None:
    """Adds `engine` to the state of the hvd.elastic.run that led here, if there is one."""
    if not (is_elastic_horovod() and isinstance(engine.transport, Horovod)):
        return
    state, name = _running_state(), f"gradcomp {id(engine)}"
    if state is None:
        return
    if not hasattr(state, "_handlers"):
        raise TypeError("under elastic Horovod, gradcomp needs an hvd.elastic.TorchState")
    if name not in state._handlers:
        state._handlers[name] = _Handler(engine, on_reset)
        state.register_reset_callbacks([on_reset, engine.rejoin])


class _Handler:
    def __init__(self, engine: Engine, on_reset: Callable[[], None]) -> None:
        self._engine, self._on_reset = engine, on_reset
        self.save()

    def save(self) -> None:
        self._saved = self._engine.copy_state()

    def restore(self) -> None:
        self._on_reset()
        self._engine.roll_back(self._saved)

    def sync(self) -> None:
        """Rank 0's residuals are its own."""


def _running_state() -> Any:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "horovod.common.elastic" and frame.f_code.co_name == "wrapper":
            return frame.f_locals["state"]
        frame = frame.f_back
    return None
