"""A format for a bucket's payload, which either exchange can carry."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from gradcomp import ops
from gradcomp.segments import Layout, Segments


class Coder(ABC):
    """A payload is each tensor's part, end to end, so that any run of parts is a payload too."""

    has_few_bits_set = False  # if so, payloads travel as lists of those, and vary in size

    def for_means(self) -> "Coder":
        """The coder, of the same format, for the sharded exchange's second encoding."""
        return self

    @abstractmethod
    def sizes(self, layout: Layout) -> Sequence[int]:
        """Each tensor's bytes."""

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
