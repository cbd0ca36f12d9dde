"""A format for a bucket's payload, which either exchange can carry."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from gradcomp import ops
from gradcomp.segments import Layout, Segments


class Coder(ABC):
    """A payload is each tensor's part, end to end, so that any run of parts is a payload too.

    Given a residual, a coder must lose less than it was given, or that would grow without bound.
    """

    varies = False  # if so, a payload travels as the message that `shorten` makes of it

    @property
    @abstractmethod
    def bits(self) -> float:
        """For an element of a large tensor, before any shortening."""

    def for_means(self) -> "Coder":
        """The coder, of the same format, for a second encoding that has no residual."""
        return self

    @abstractmethod
    def sizes(self, layout: Layout) -> Sequence[int]:
        """Each tensor's bytes, in whole words."""

    @abstractmethod
    def encode(self, tensors: Segments, feedback: ops.Feedback, key: int, payload: Tensor) -> None:
        """With the contract of `ops.pack`."""

    @abstractmethod
    def decode(
        self,
        payloads: Tensor,
        peers: int,
        output: Segments,
        divisor: float,
        scale: Sequence[float],
        status: Tensor,
    ) -> None:
        """With the contract of `ops.unpack_mean`."""

    def shorten(self, payload: Tensor, layout: Layout) -> Tensor:
        """Without loss. By default it suits payloads in which few bits are set."""
        return ops.bit_list.shorten(payload)

    def restore(self, message: Tensor, payload: Tensor, layout: Layout, status: Tensor) -> None:
        """Undoes `shorten` into `payload`, or sets DAMAGED in `status`."""
        ops.bit_list.restore(message, payload, status)


class EntropyCoder(Coder):
    """A coder whose payloads are shortened by one of the entropy codes."""

    varies = True

    @abstractmethod
    def code(self, layout: Layout) -> ops.entropy.Code: ...

    def shorten(self, payload: Tensor, layout: Layout) -> Tensor:
        return self.code(layout).shorten(payload)

    def restore(self, message: Tensor, payload: Tensor, layout: Layout, status: Tensor) -> None:
        self.code(layout).restore(message, payload, status)
