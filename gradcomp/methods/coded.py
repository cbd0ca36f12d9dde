"""What the methods that send an encoded payload share: the choice of exchange."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Method, Options
from gradcomp.methods.coder import Coder
from gradcomp.methods.exchanges import exchange_gathered, exchange_sharded
from gradcomp.methods.feedback import feedback_for, no_feedback
from gradcomp.protocol import Context, Exchange
from gradcomp.segments import Layout

if TYPE_CHECKING:
    from typing_extensions import Unpack

ExchangeChoice = Literal["allgather", "sharded"] | None


class CodedOptions(Options, total=False):
    exchange: ExchangeChoice
    seed: int


class Coded(Method):
    """A subclass names its `coder`.

    Args:
        exchange: "allgather", "sharded", or None to choose by the number of ranks.
        seed: Chooses the random draws, in a method that has any.
    """

    pipelines = True
    error_feedback = False
    rounds_values = True  # whether it can be a sparse method's `values`

    def __init__(
        self, *, exchange: ExchangeChoice = None, seed: int = 0, **options: Unpack[Options]
    ) -> None:
        if exchange not in ("allgather", "sharded", None):
            raise ValueError(f"exchange must be 'allgather', 'sharded' or None, not {exchange!r}")
        super().__init__(**options)
        self._exchange_choice = exchange
        self.seed = arguments.count("seed", seed)

    def settings(self) -> dict[str, float | str | None]:
        return {**super().settings(), "exchange": self._exchange_choice}

    @abstractmethod
    def coder(self, layout: Layout) -> Coder: ...

    def exchange(self, context: Context) -> Exchange:
        return self.send(context, self.coder(context.gradients.layout))

    def compensated(self) -> Method:
        if self._exchange_choice == "allgather":
            raise ValueError("the mean is compressed in the sharded exchange; leave exchange= out")
        twin = copy.copy(self)
        twin.error_feedback, twin._exchange_choice = True, "sharded"
        return twin

    def feedback(self, context: Context) -> tuple[ops.Feedback, Sequence[float]]:
        """The prologue for a bucket, and what to multiply each decoded tensor by."""
        return feedback_for(context) if self.error_feedback else no_feedback(context)

    def prefers_sharded(self, ranks: int, gathered_cost: float) -> bool:
        """`gathered_cost` is allgather's traffic over a dense allreduce's."""
        return ranks > 4 or (ranks > 2 and gathered_cost > 0.25)

    def is_sharded(self, layout: Layout, ranks: int) -> bool:
        """It must not depend on a bucket's tensors, or a new plan could strand a shard's state."""
        if self._exchange_choice is not None:
            return self._exchange_choice == "sharded"
        fraction = self.coder(layout).bits / 8 / layout.dtype.itemsize
        return self.prefers_sharded(ranks, ranks * fraction / 2)

    def send(self, context: Context, coder: Coder) -> Exchange:
        sharded = self.is_sharded(context.gradients.layout, context.size)
        exchange = exchange_sharded if sharded else exchange_gathered
        return exchange(context, coder, *self.feedback(context), self.seed)
