"""Notices what a training loop does to gradients between gradcomp's calls."""

import weakref
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor


class Mark:
    """A tensor as it once was."""

    __slots__ = ("tensor", "version")

    def __init__(self, gradient: Tensor) -> None:
        self.tensor, self.version = weakref.ref(gradient), gradient._version

    def writes_since(self, gradient: Tensor | None) -> int | None:
        """None if `gradient` is another tensor altogether."""
        if gradient is None or gradient is not self.tensor():
            return None
        return gradient._version - self.version


class Results:
    """The gradients as an exchange left them, until it is stepped or discarded.

    Exchanging a `stateful` one again would send it in place of what its first exchange held back.
    """

    def __init__(self, parameters: Iterable[Tensor] = (), stateful: Collection[Tensor] = ()):
        self._marks = {p: Mark(grad) for p in parameters if (grad := p.grad) is not None}
        self._stateful = [p for p in self._marks if p in stateful] if stateful else []
        # Clipping and zeroing both count as one write, so one gradient is looked at, just before
        # backward adds to it.
        self._witness = next((p for p in self._stateful if p.requires_grad), None)
        self._hook = None if self._witness is None else self._witness.register_hook(self._look)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def stand(self) -> bool:
        """With no backward since: whether they are still there, perhaps edited in place."""
        left = {p: m.writes_since(p.grad) for p, m in self._marks.items() if p.grad is not None}
        if None in left.values():
            return False
        return not self._marks or any(not n or not _is_clear(p) for p, n in left.items())

    def are_gone(self) -> bool:
        return bool(self._marks) and all(parameter.grad is None for parameter in self._marks)

    def release(self) -> list[Tensor]:
        """The parameters whose results are untouched, which the caller is about to take out."""
        untouched = {p for p, mark in self._marks.items() if mark.writes_since(p.grad) == 0}
        self._stateful = [p for p in self._stateful if p not in untouched]
        if self._witness in untouched:
            self._witness = None
        return list(untouched)

    def reused(self, passes: Mapping[Tensor, int]) -> Tensor | None:
        """A parameter whose stateful result is still part of its gradient, after `passes`."""
        if self._witness is not None and self._witness in passes:
            return self._witness
        for parameter in self._stateful:
            writes = self._marks[parameter].writes_since(parameter.grad)
            if writes == passes.get(parameter, 0) or not (passes or _is_clear(parameter)):
                return parameter
        return None

    def _look(self, _: Tensor) -> None:
        # Once clear, it holds no result, whatever later passes add.
        if self._witness is not None and _is_clear(self._witness):
            self._witness = None


def _is_clear(parameter: Tensor) -> bool:
    return parameter.grad is None or not parameter.grad.to_dense().any()
