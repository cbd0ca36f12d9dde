"""What an integration tells the engine, and what it gets back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from gradcomp.protocol import Momentum
from gradcomp.segments import Slot


class Source(Protocol):
    """Where gradients come from."""

    sums: bool  # whether the user wants the ranks' sum, not their mean
    gain: float  # multiplies the gradients as they are read
    partial: bool  # whether a step may hold only some of the tensors that have state
    gradual: bool  # whether gradients are announced one by one, during backward
    keeps_copy: bool  # whether it copies the gradients before an exchange that is lossy
    optimizer_class: type[Optimizer] | None  # of what will use the results, if that is known

    def slots(self) -> list[Slot]:
        """Every tensor, in the model's order. Asked at each handshake."""

    def frozen(self) -> Collection[str]:
        """The tensors for which this rank expects no gradient."""

    def changed(self, planned: Collection[str]) -> bool:
        """Whether an exchange of the `planned` tensors, as begun, would now be the wrong one."""

    def gradients(self, names: Sequence[str]) -> list[Tensor | None]: ...

    def momentum(self, names: Sequence[str]) -> Sequence[Momentum] | None:
        """The optimizer's rule for each, or None if no optimizer will see `Outcome.momentum`."""

    def loss_scale(self) -> float: ...

    def fingerprint(self) -> int:
        """Tells it from a checkpoint's other sources that have the same names and shapes."""


@dataclass
class Outcome:
    """A finished exchange. Most gradients were overwritten in place."""

    finite: bool = True
    # Results where this rank's gradient was missing, sparse, strided or shared with another.
    replaced: dict[str, Tensor] = field(default_factory=dict)
    # Tensors with no gradient on any rank. They have no result, and their state stays.
    unused: set[str] = field(default_factory=set)
    # The momentum that is already in a result, which is `shrink` times the update.
    momentum: dict[str, Momentum] = field(default_factory=dict)
    voted: set[str] = field(default_factory=set)  # results that are not means
