"""What the schemes with a mixing rate share."""

from abc import abstractmethod
from typing import Any

from torch.optim import Optimizer

from gradcomp import ops
from gradcomp.methods import Method, arguments
from gradcomp.schemes import holdings, pairing
from gradcomp.schemes.base import NamedParameters
from gradcomp.schemes.gossip import Gossip
from gradcomp.schemes.holdings import Holdings, Model
from gradcomp.schemes.pairing import Codec
from gradcomp.transports import Transport

_RINGS_GAIN = 4 / 3
_ROUNDED_AWAY = "pull that was rounded away"


class Damped(Gossip):
    """Tensors that go dense are mixed in full, unless the user has given a rate."""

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
        codecs = pairing.codecs_for_neighbours(compression, type(self).__name__)
        defaults = {} if gamma else {codec: self._rate_on_a_ring(codec) for codec in codecs}
        super().__init__(optimizer, compression, topology, transport, overlap, named_parameters)
        self._rates: dict[Codec | None, float] = dict.fromkeys([*codecs, None], gamma or 1.0)
        for codec, rate in defaults.items():
            rate *= _RINGS_GAIN / max(_RINGS_GAIN, self.topology.gain)
            self._rates[codec] = float(f"{rate:.2g}")  # which unlike machines agree on

    @property
    def gamma(self) -> float:
        """The mixing rate. If tensors have several, the least."""
        return min(self._rates.values())

    @abstractmethod
    def _rate_for(self, lost: float) -> float:
        """Given the share of a tensor's squared norm that the codec loses."""

    def _first_holdings(self) -> Holdings:
        layouts = self._weights.layouts
        has_halves = any(layout.dtype is not layout.state_dtype for layout in layouts)
        return {_ROUNDED_AWAY: holdings.zeros(layouts)} if has_halves else {}

    def _pulling(self, model: Model, bucket: int, pull: ops.Terms) -> list[ops.Assignment]:
        """A damped pull is often too small to change a 16-bit weight, so it adds up beside it."""
        weights = model[bucket]
        if weights.dtype is weights.layout.state_dtype or _ROUNDED_AWAY not in self._held:
            return super()._pulling(model, bucket, pull)
        rest = self._held[_ROUNDED_AWAY][bucket]
        return [
            (rest, [*pull, (1, rest), (1, weights)]),
            (weights, [(1, rest)]),
            (rest, [(1, rest), (-1, weights)]),
        ]

    def _rate_on_a_ring(self, codec: Codec) -> float:
        lost = pairing.lost_share(codec, with_residual=True)
        if not lost < 1:
            raise ValueError(
                f"{type(self).__name__} would diverge with {type(codec).__name__}, whose error is "
                "no smaller than what it is given"
            )
        return self._rate_for(lost)

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "gamma": list(self._rates.values())}
