"""What all methods share: settings, warm-up, checkpoints, statistics and Horovod's entry points."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradcomp import checkpoint
from gradcomp.checkpoint import Saved
from gradcomp.methods import arguments
from gradcomp.methods.allreduce import allreduce_gradients
from gradcomp.protocol import Context, Exchange, Route
from gradcomp.segments import Slot
from gradcomp.stats import Stats

ScalerChoice = GradScaler | Literal[False] | None


class Options(TypedDict, total=False):
    """The keywords that every method takes."""

    warmup_steps: int
    min_numel: int
    scaler: ScalerChoice
    bucket_bytes: int | None


class Stream(Protocol):
    """A running use of a method, which holds the state: one optimizer, or one `average_` loop."""

    def snapshot(self) -> Saved | None: ...

    def match(self, unclaimed: list[Saved]) -> None:
        """Removes an entry that fits this stream. Raises ValueError if only others are left."""

    def restart(self) -> None:
        """Takes its state from the method's `unclaimed` at its next step."""

    def stats(self) -> Stats: ...


class Method(ABC):
    """A way to average gradients. A subclass writes `exchange`.

    Its public attributes that are numbers, strings, methods or None are its settings, which all
    ranks must share.

    Args:
        warmup_steps: Steps before full compression.
        min_numel: Tensors with fewer elements go dense.
        scaler: The GradScaler that scales these gradients, False if none does, or None to find it.
        bucket_bytes: Gradient bytes that are encoded and sent together, or None to choose.
    """

    is_exact = False  # whether every result is the plain mean
    needs_shapes = False  # whether it could not take the model as one vector
    nests = True  # whether another method, or a scheme, can hold it
    # Whether its state is complete when it yields its last round, the only one not `followed`.
    pipelines = False

    def __init__(
        self,
        *,
        warmup_steps: int = 0,
        min_numel: int = 8192,
        scaler: ScalerChoice = None,
        bucket_bytes: int | None = None,
        **unknown: object,
    ) -> None:
        if unknown:  # Python's own message would name this class, which the user never called
            kind = type(self)
            listed = inspect.signature(kind).parameters.values()
            own = [each.name for each in listed if each.kind is not each.VAR_KEYWORD]
            raise TypeError(
                f"{kind.__name__} has no argument {min(unknown)!r}; among those that it takes are "
                f"{', '.join(dict.fromkeys([*own, *Options.__annotations__]))}"
            )
        self.warmup_steps = arguments.count("warmup_steps", warmup_steps)
        self.min_numel = arguments.count("min_numel", min_numel)
        if bucket_bytes is not None:
            bucket_bytes = arguments.count("bucket_bytes", bucket_bytes, least=1)
        self.bucket_bytes = bucket_bytes
        if not (scaler is None or scaler is False or isinstance(scaler, GradScaler)):
            raise TypeError(f"scaler must be a GradScaler, False or None, not {scaler!r}")
        self.scaler: ScalerChoice = scaler
        self.streams: list[Stream] = []
        self.unclaimed: list[Saved] = []  # loaded, and waiting for a stream's first step

    @abstractmethod
    def exchange(self, context: Context) -> Exchange:
        """Averages one bucket, compressed. `Context` has the contract."""

    def exchange_early(self, context: Context) -> Exchange:
        """Averages one bucket during the warm-up."""
        return allreduce_gradients(context)

    def exchange_small(self, context: Context) -> Exchange:
        """Averages one bucket of the tensors that are too small to compress."""
        return allreduce_gradients(context)

    def survey(self, slots: Sequence[Slot]) -> dict[str, object]:
        """Sees all tensors before they are routed. Returns what else ranks must agree on, or raises
        ValueError, which then reaches every rank.
        """
        return {}

    def route(self, slot: Slot) -> Route:
        """What exchanges this tensor. Only tensors with equal routes share a bucket."""
        return self.exchange_small if slot.numel < max(1, self.min_numel) else self._exchange_large

    def is_inseparable(self, slot: Slot) -> bool:
        """Whether this tensor must share its bucket with all others that could."""
        return False

    def inner_methods(self) -> Sequence[Method]:
        return ()

    def compensated(self) -> Method:
        """This method, with a residual for all that it loses on the way to the mean and back."""
        raise ValueError(f"{type(self).__name__} cannot keep a residual for each direction")

    def _exchange_large(self, context: Context) -> Exchange:
        early = context.step < self.warmup_steps
        return self.exchange_early(context) if early else self.exchange(context)

    @property
    def overlaps(self) -> bool:
        """Whether a bucket can start before backward ends. If not, `prepare` is called first."""
        return True

    def prepare(self, contexts: Sequence[Context]) -> None:  # noqa: B027
        """Sees the whole gradient before any of it is sent, in a method that does not overlap."""

    def settings(self) -> dict[str, float | str | None]:
        return {
            name: repr(value) if isinstance(value, Method) else value
            for name, value in vars(self).items()
            if name != "scaler"
            and not name.startswith("_")
            and isinstance(value, int | float | str | Method | None)
        }

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"

    if not TYPE_CHECKING:  # which would take this to mean that any attribute exists

        def __getattr__(self, name):
            cause = "" if "streams" in vars(self) else "; its __init__ must call super().__init__()"
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{cause}")

    def stats(self) -> Stats:
        """This rank's totals so far."""
        return Stats.total([stream.stats() for stream in self.streams])

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, as of the last step that was taken."""
        running = [saved for stream in self.streams if (saved := stream.snapshot())]
        return checkpoint.dump(type(self).__name__, [*running, *self.unclaimed])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a checkpoint: exactly, if every rank loads its own.

        Otherwise the step count carries over, and residuals and momenta restart from zero.
        """
        unclaimed = checkpoint.parse(type(self).__name__, state_dict)
        unmatched = list(unclaimed)
        for stream in self.streams:
            stream.match(unmatched)
        for stream in self.streams:
            stream.restart()
        self.unclaimed = unclaimed

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is a fresh method that has loaded this one's checkpoint."""
        unclaimed = checkpoint.parse(type(self).__name__, self.state_dict())
        return {**vars(self), "streams": [], "unclaimed": unclaimed}

    def compress(self, tensor: Tensor | None = None) -> tuple[Tensor, None]:
        """Called by hvd.DistributedOptimizer, whose exchange this method then takes over."""
        if tensor is None:  # Horovod's own compressors are classes
            raise TypeError(
                "compression= takes an instance: write gradcomp.DGC(), not gradcomp.DGC"
            )
        # The one import from a layer above: Horovod is handed nothing but the method.
        from gradcomp.integrations import horovod

        return horovod.take_over(self), None

    def decompress(self, tensor: Tensor, context: None) -> Tensor:
        """Reached only by an optimizer whose gradients are all sparse, which Horovod handles."""
        return tensor


def check_method(compression: object) -> None:
    if not isinstance(compression, Method):
        raise TypeError(
            f"compression must be a method, such as gradcomp.DGC(), not {compression!r}"
        )
