"""What the schemes with a mixing rate share."""

from abc import abstractmethod
from typing import Any

from torch.optim import Optimizer

from gradcomp.methods import Method, arguments
from gradcomp.schemes import pairing
from gradcomp.schemes.base import NamedParameters
from gradcomp.schemes.gossip import Gossip
from gradcomp.schemes.pairing import Codec
from gradcomp.transports import Transport


class Damped(Gossip):
    def __init__(
        self,
        optimizer: Optimizer,
        compression: Method,
        topology: Any = "ring",
        gamma: float | None = None,
        transport: Transport | None = None,
        *,
        overlap: bool = False,
        named_parameters: NamedParameters = None,
    ) -> None:
        if gamma is not None:
            gamma = arguments.number("gamma", gamma, lambda x: 0 < x <= 1, "above 0 and at most 1")
        self._rates: dict[Codec | None, float] = {}
        for codec in pairing.codecs_for_neighbours(compression, type(self).__name__):
            self._rates[codec] = gamma or self._default_rate(codec)
        self._rates[None] = gamma or 1.0
        super().__init__(optimizer, compression, topology, transport, overlap, named_parameters)

    @property
    def gamma(self) -> float:
        """The mixing rate. If tensors have several, the least."""
        return min(self._rates.values())

    @abstractmethod
    def _rate_for(self, codec: Codec, lost: float) -> float:
        """Given the share of a tensor's squared norm that the codec loses."""

    def _default_rate(self, codec: Codec) -> float:
        lost = pairing.lost_share(codec, with_residual=True)
        if not lost < 1:
            raise ValueError(
                f"{type(self).__name__} would diverge with {type(codec).__name__}, whose error is "
                "no smaller than what it is given"
            )
        return float(f"{self._rate_for(codec, lost):.2g}")  # which unlike machines agree on

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "gamma": list(self._rates.values())}
