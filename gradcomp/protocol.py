"""How a method talks to the engine: it is handed a context, and yields the rounds it needs."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradcomp.segments import Layout, Segments, State

# Bits of a step's status word, as in csrc/common/segment.h.
NON_FINITE = 1
DAMAGED = 2


@dataclass(frozen=True)
class Round:
    """One collective.

    `shares` gives each tensor's bytes of the payload, for statistics; by default they follow size.
    `followed` says that another round comes next, which may then start during backward. It must
    be the same on all ranks. A `relayed` payload is made from other ranks', and counts as traffic
    but not as this rank's payload, unless it carries another round's, which is `standing_for`.
    """

    payload: Tensor
    shares: Sequence[float] | None = None
    followed: bool = False
    relayed: bool = False
    standing_for: Round | None = None


@dataclass(frozen=True)
class AllReduce(Round):
    """Answered with the sum over ranks of a flat floating-point payload, which it may overwrite."""


@dataclass(frozen=True)
class AllGather(Round):
    """Answered with all ranks' flat uint8 payloads, end to end in rank order.

    Payloads are of one length, unless `sizes` lists each rank's.
    """

    sizes: Sequence[int] | None = None


@dataclass(frozen=True)
class AllToAll(Round):
    """Sends each rank its part of a flat uint8 payload, and is answered with the parts for this
    one, end to end in rank order. `sent` and `received` list their lengths. Parts that stay
    `within_nodes` are not counted as traffic.
    """

    sent: Sequence[int] = ()
    received: Sequence[int] = ()
    within_nodes: bool = False


@dataclass(frozen=True, kw_only=True)
class Neighbours(Round):
    """Sends a flat uint8 payload to each of `peers`, and is answered with theirs, end to end.

    Peers are in rank order, and each lists this rank in turn. `sizes` lists the lengths of their
    payloads. The answer may be written to `room`, which must be of its length.
    """

    peers: Sequence[int]
    sizes: Sequence[int]
    room: Tensor


Exchange = Generator[Round, Tensor, None]
Rounds = Generator[Round, Tensor, Tensor]


def gather_ragged(
    payload: Tensor, relayed: bool = False
) -> Generator[Round, Tensor, tuple[Tensor, ...]]:
    """Every rank's payload, where lengths differ. Use it with `yield from`."""
    sizes = _lengths((yield AllGather(_encoded([len(payload)]), followed=True, relayed=relayed)))
    gathered = yield AllGather(payload, sizes=sizes, relayed=relayed)
    return tuple(gathered.split(sizes))


def swap_ragged(
    payload: Tensor, peers: Sequence[int]
) -> Generator[Round, Tensor, tuple[Tensor, ...]]:
    """Each neighbour's payload, where lengths differ."""
    length = _encoded([len(payload)])
    each, room = [len(length)] * len(peers), length.repeat(len(peers))
    sizes = _lengths((yield Neighbours(length, followed=True, peers=peers, sizes=each, room=room)))
    theirs = yield Neighbours(payload, peers=peers, sizes=sizes, room=payload.new_empty(sum(sizes)))
    return tuple(theirs.split(sizes))


def scatter_ragged(parts: Sequence[Tensor]) -> Generator[Round, Tensor, tuple[Tensor, ...]]:
    """Sends part i to rank i, where lengths differ. Another round must follow."""
    sent, each = list(map(len, parts)), [torch.int64.itemsize] * len(parts)
    received = _lengths((yield AllToAll(_encoded(sent), followed=True, sent=each, received=each)))
    theirs = yield AllToAll(torch.cat(list(parts)), followed=True, sent=sent, received=received)
    return tuple(theirs.split(received))


def _encoded(lengths: Sequence[int]) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int64, device="cpu").view(torch.uint8)


def _lengths(encoded: Tensor) -> list[int]:
    lengths = encoded.view(torch.int64).tolist()
    if not all(0 <= length < 1 << 40 for length in lengths):
        raise RuntimeError("a payload's length arrived damaged; the step was dropped")
    return lengths


class Momentum(NamedTuple):
    """A momentum rule, in the convention of torch.optim.SGD."""

    beta: float = 0.0
    nesterov: bool = False
    dampening: float = 0.0

    @property
    def shrink(self) -> float:
        """What brings an update made with this rule back to the scale of a gradient."""
        return (1 - self.beta) / (1 - self.dampening) if self.beta < 1 > self.dampening else 1.0


class StateOf(Protocol):
    def __call__(
        self, piece: str, layout: Layout = ..., *, scaled: bool = ..., written: bool = ...
    ) -> State:
        """A named piece of this rank's state, zero at first.

        It is shaped like the bucket, or like a `layout` that is derived from the bucket's. A piece
        that is `scaled` is in units of the gradient, and is corrected if the loss scale turns out
        to have been another. Unless it is `written` in this step, only its old side may be used.
        """


@dataclass
class Context:
    """One bucket's exchange in one step.

    A method reads `gradients`, yields its rounds, and only after the last overwrites `gradients`
    with the ranks' sum over `divisor`. It must get the same bits on every rank, and set NON_FINITE
    in `status` if any of them is not finite, as the ops that decode do.
    """

    gradients: Segments
    step: int  # steps taken before this one
    rank: int
    size: int
    nodes: tuple[int, ...]  # each rank's machine, numbered in order of their first ranks
    divisor: int  # `size`, or 1 where the user asked for a sum
    status: Tensor
    state: StateOf
    # Flat memory for this step alone. Asking for the same at every step saves its page faults.
    scratch: Callable[[int, torch.dtype], Tensor]
    loss_scale: Callable[[], float]
    # The wrapped optimizer's rule for each tensor, or None if there is no optimizer.
    optimizer_momentum: Callable[[], Sequence[Momentum] | None]
    gain: float = 1.0  # multiplies the gradients as they are read
    # The names that have no gradient on any rank, for a method that does not overlap backward.
    unused: Set[str] = frozenset()
    # Set for the tensors whose results have momentum in them, so that the optimizer adds none.
    applied_momentum: Sequence[Momentum | None] = ()
    voted: bool = False  # set if the results are not means, so that no gradient may be added


Route = Callable[[Context], Exchange]
