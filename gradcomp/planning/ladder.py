"""The methods that `Auto` chooses from, and the optimizers that each has been shown to suit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch.optim import Adam, AdamW, Optimizer

from gradcomp.engine.flight import ring_bytes
from gradcomp.integrations.sgd import is_sgd
from gradcomp.methods import FP16, QSGD, Dense, Method, OneBit, PowerSGD, TopK
from gradcomp.methods.coded import Coded
from gradcomp.ops import lowrank
from gradcomp.planning.timeline import Transfer
from gradcomp.segments import Layout

_MOST_MOMENTUM = 0.95  # at 0.99, top-k falls behind dense training


@dataclass(frozen=True)
class Rung:
    make: Callable[..., Method]
    copies: float  # its usual codec time, from docs/accuracy.md, where that is not measured

    def method(self) -> Method:
        return self.make(min_numel=0)

    def payloads(self, layout: Layout) -> list[int]:
        """Each tensor's bytes. One that the method sends dense has its own."""
        method, payloads = self.method(), [slot.nbytes for slot in layout.slots]
        taken = [i for i, s in enumerate(layout.slots) if method.route(s) != method.exchange_small]
        if taken:
            for i, size in zip(taken, _sizes(method, Layout([layout.slots[i] for i in taken]))):
                payloads[i] = size
        return payloads

    def exchange(self, layout: Layout, ranks: int) -> Callable[[int], list[Transfer]]:
        """The rounds for a payload of so many bytes, in a bucket of this type."""
        method = self.method()
        if not isinstance(method, Coded):
            sums = 2 if isinstance(method, PowerSGD) else 1
            return lambda payload: [Transfer(ring_bytes(payload, ranks) / sums, laps=2)] * sums
        if method.is_sharded(layout, ranks):
            return lambda payload: [Transfer(ring_bytes(payload, ranks) / 2, laps=1)] * 2
        return lambda payload: [Transfer(payload * (ranks - 1), laps=1)]


def _sizes(method: Method, layout: Layout) -> Sequence[int]:
    if isinstance(method, Coded):
        return method.coder(layout).sizes(layout)
    if isinstance(method, PowerSGD):
        lefts, rights = lowrank.factor_layouts(layout, method.rank)
        return [left.nbytes + right.nbytes for left, right in zip(lefts.slots, rights.slots)]
    return [slot.nbytes for slot in layout.slots]


RUNGS = {
    "Dense": Rung(Dense, 1.7),
    "FP16": Rung(FP16, 1.4),
    "QSGD(4)": Rung(partial(QSGD, 4), 1.5),
    "PowerSGD(32)": Rung(partial(PowerSGD, 32), 15.5),
    "OneBit": Rung(OneBit, 2.6),
    "PowerSGD(4)": Rung(partial(PowerSGD, 4), 2.7),
    "TopK(0.01)": Rung(partial(TopK, 0.01), 2.2),
}
# Mildest first. docs/choosing.md has the evidence for each. DGC is left out because its ramp
# can be slower than dense training.
LADDERS = {
    "SGD": ("Dense", "FP16", "QSGD(4)", "PowerSGD(4)", "TopK(0.01)"),
    "Adam": ("Dense", "FP16", "QSGD(4)", "PowerSGD(32)", "OneBit", "PowerSGD(4)"),
    "an untested optimizer": ("Dense", "FP16"),
    "an unknown optimizer": ("Dense", "FP16"),
}


def family_of(optimizer: type[Optimizer] | None, named: str | None, betas: Sequence[float]) -> str:
    """A key of LADDERS. `named` is "SGD" or "Adam" if the user has said what the optimizer is like,
    and `betas` are SGD's momenta.
    """
    if named is not None or optimizer is None:
        return named or "an unknown optimizer"
    if is_sgd(optimizer) and round(max(betas, default=0), 6) <= _MOST_MOMENTUM:
        return "SGD"
    return "Adam" if issubclass(optimizer, Adam | AdamW) else "an untested optimizer"
